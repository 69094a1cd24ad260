from jaxtyping import Float
from torch import Tensor

from popcorn import Choice, Sizes, Use, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._mesa import MESA_INPUTS, Moments
from popcorn.kernels.linear_attention._own_state import only
from popcorn.kernels.linear_attention._stateful import head_dims

# Added to each denominator, so that steps past convergence change nothing.
GUARD = 1e-5


def _empty_results(given: Arguments) -> tuple[Tensor, ...]:
    v = given["v"]
    return v.new_empty(v.shape), *(widened(v.new_empty(given[name].shape)) for name in ("prev_h_kk", "prev_h_kv"))


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(-1, keepdim=True)


def _times(row: Tensor, matrix: Tensor) -> Tensor:
    return (row[..., None] * matrix).sum(-2)


def _conjugate_gradient(matrix: Tensor, target: Tensor, iterations: int) -> Tensor:
    """Starts from the solution for the matrix's diagonal alone."""
    solution = target / (matrix.diagonal(0, -2, -1) + GUARD)
    direction = residual = target - _times(solution, matrix)
    for _ in range(iterations):
        image, error = _times(direction, matrix), _dot(residual, residual)
        distance = error / (_dot(direction, image) + GUARD)
        solution, residual = solution + distance * direction, residual - distance * image
        direction = residual + _dot(residual, residual) / (error + GUARD) * direction
    return solution


@register_kernel(
    formula="[H G] = exp(g) [H G] + beta k [k v]^T, o = G^T x, for (H + diag(lamb)) x = q by conjugate gradients",
    inputs={**MESA_INPUTS, "prev_h_kk": Moments()},
    options={"max_cg_iterations": Choice((30, 2))},
    sized_by=["max_cg_iterations"],
    sizes=Sizes(
        # The defaults of FLA's MesaNet model.
        [head_dims(16, 128, 128)],
        # One step has no positions.
        checks=only({"aligned": head_dims(2, 48, 40), "odd": head_dims(3, 17, 19), "broad": head_dims(2, 128, 128)})
        | {"far": None},
        tokens=(1, 16, 64),
        uses=[
            Use({}, ("g", "lamb", "beta", "prev_h_kk", "prev_h_kv"), tokens=(1, 16), grad=False),
            Use({}, ("prev_h_kk", "prev_h_kv"), grad=False),
        ],
    ),
    lengths=("batch",),
    widths=("key_dim", "value_dim"),
    rows="batch",
    follows_autocast=False,
    empty_results=_empty_results,
)
def mesa_net_decode(
    q: Float[Tensor, "batch heads key_dim"],
    k: Float[Tensor, "batch heads key_dim"],
    v: Float[Tensor, "batch heads value_dim"],
    g: Float[Tensor, "batch heads"],
    lamb: Float[Tensor, "heads key_dim"],
    beta: Float[Tensor, "batch heads"],
    prev_h_kk: Float[Tensor, "batch heads key_dim key_dim"],
    prev_h_kv: Float[Tensor, "batch heads key_dim value_dim"],
    max_cg_iterations: int = 30,
) -> tuple[
    Float[Tensor, "batch heads value_dim"],
    Float[Tensor, "batch heads key_dim key_dim"],
    Float[Tensor, "batch heads key_dim value_dim"],
]:
    """One token of mesa_net, solved by conjugate gradients. Returns the output and both new states."""
    decay, written = widened(g).exp()[..., None, None], (widened(k) * beta[..., None])[..., None]
    h_kk = decay * prev_h_kk + written * k[..., None, :]
    h_kv = decay * prev_h_kv + written * v[..., None, :]
    solution = _conjugate_gradient(h_kk + lamb.diag_embed(), widened(q), max_cg_iterations)
    return _times(solution, h_kv).to(v.dtype), h_kk, h_kv

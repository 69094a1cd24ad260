import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Rule, Sizes, Use, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels.attention._declaring import heads
from popcorn.kernels.positional import Table, batch_and_seq


def _other_table_batch(arguments: Arguments) -> Arguments:
    """Shared tables become one a sequence, and the reverse."""
    rows = range(len(arguments["q"]) if len(arguments["cos"]) == 1 else 1)
    return {name: torch.cat([arguments[name][:1].roll(row, 1) for row in rows]) for name in ("cos", "sin")}


def _one_kv_head(arguments: Arguments) -> Arguments:
    return {"k": arguments["k"][:, :1].contiguous()}


@register_kernel(
    formula="x * cos + concat(-x2, x1) * sin, for x = (x1, x2) in q and k",
    inputs={"cos": Table(sine=False, doubled=True), "sin": Table(sine=True, doubled=True)},
    rules=[
        Rule("q", "an even head_dim", lambda dims: dims["head_dim"] % 2 == 0),
        Rule("cos", "cos_batch equal to 1 or batch", lambda dims: dims["cos_batch"] in (1, dims["batch"])),
    ],
    hard_values={"the other batching of the tables": _other_table_batch, "one kv head": _one_kv_head},
    sizes=Sizes(
        # Llama 3 8B, Llama 3.2 1B, Gemma 2 9B.
        models=[heads(32, 8, 128), heads(32, 8, 64), heads(16, 8, 256)],
        lengths=lambda tokens: batch_and_seq(tokens) | {"cos_batch": 1},
        checks={
            "aligned": heads(6, 2, 80),
            "odd": heads(3, 1, 18),
            "long": heads(3, 3, 32),
            "broad": heads(72, 9, 512),
            "many": heads(16, 16, 8) | {"batch": 2**16 + 1, "seq": 2},
            **dict.fromkeys(("wide", "wide-odd", "widest")),
        },
        # A norm of each head, as in Qwen3, gives queries and keys the stream's dtype.
        uses=[Use({}, mixed_at=("aligned",), projected=names) for names in (("q", "k"), ())],
    ),
    lengths=("batch", "seq", "cos_batch"),
    rows="seq",
    follows_autocast=False,
    reads_tables=True,
)
def rope(
    q: Float[Tensor, "batch q_heads seq head_dim"],
    k: Float[Tensor, "batch kv_heads seq head_dim"],
    cos: Float[Tensor, "cos_batch seq head_dim"],
    sin: Float[Tensor, "cos_batch seq head_dim"],
) -> tuple[Float[Tensor, "batch q_heads seq head_dim"], Float[Tensor, "batch kv_heads seq head_dim"]]:
    """Rotates queries and keys as Llama does. Each table row holds its angles twice."""

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return (x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]).to(x.dtype)

    return rotated(q), rotated(k)

import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Rule, Sizes, register_kernel
from popcorn.kernels.positional import Table, batch_and_seq


def _heads(heads: int, head_dim: int, half: int) -> dict[str, int]:
    return {"heads": heads, "head_dim": head_dim, "half": half}


@register_kernel(
    formula="(x1 * cos - x2 * sin, x2 * cos + x1 * sin) over the first 2 * half features",
    inputs={"cos": Table(sine=False), "sin": Table(sine=True)},
    rules=[Rule("cos", "2 * half at most head_dim", lambda dims: 2 * dims["half"] <= dims["head_dim"])],
    sizes=Sizes(
        # Llama 3 8B, GPT-2, and Pythia 6.9B, which rotates a quarter of each head.
        models=[_heads(32, 128, 64), _heads(12, 64, 32), _heads(32, 128, 16)],
        lengths=batch_and_seq,
        checks={
            "aligned": _heads(6, 96, 24),
            "odd": _heads(3, 19, 9),
            "long": _heads(3, 32, 16),
            "broad": _heads(72, 512, 256),
            "many": _heads(16, 16, 8) | {"batch": 2**16 + 1, "seq": 2},
            **dict.fromkeys(("wide", "wide-odd", "widest")),
        },
    ),
    lengths=("batch", "seq"),
    rows="seq",
    follows_autocast=False,
    reads_tables=True,
)
def rotary_embedding(
    x: Float[Tensor, "batch seq heads head_dim"],
    cos: Float[Tensor, "seq half"],
    sin: Float[Tensor, "seq half"],
    interleaved: bool = False,
) -> Float[Tensor, "batch seq heads head_dim"]:
    """Rotates pairs of features: neighbours if `interleaved`, else `half` apart. Features past them pass through."""
    half = cos.shape[-1]
    cos, sin = cos[:, None], sin[:, None]
    if interleaved:
        first, second = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    else:
        first, second = x[..., :half], x[..., half : 2 * half]
    pair = (first * cos - second * sin, second * cos + first * sin)
    rotated = (torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)).to(x.dtype)
    return rotated if 2 * half == x.shape[-1] else torch.cat((rotated, x[..., 2 * half :]), -1)

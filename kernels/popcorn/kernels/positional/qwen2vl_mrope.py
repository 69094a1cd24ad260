from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import ArgumentError, Choice, Sizes, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._declaring import heads
from popcorn.kernels.positional import Table, batch_and_seq
from popcorn.kernels.positional._heads import head_checks


def _check_sections(sections: Sequence[int], head_dim: int) -> None:
    three = isinstance(sections, tuple | list) and len(sections) == 3
    if not (three and all(isinstance(size, int) and size >= 0 for size in sections) and 2 * sum(sections) == head_dim):
        expected = f"three sizes that add up to half of head_dim={head_dim}"
        raise ArgumentError(f"qwen2vl_mrope: argument 'mrope_section': expected {expected}, got {sections!r}")


@register_kernel(
    formula="rope(q, k, cos, sin), with section i of each half of a head from cos[i] and sin[i]",
    inputs={"cos": Table(sine=False, doubled=True), "sin": Table(sine=True, doubled=True)},
    options={"mrope_section": Choice(((16, 24, 24),))},
    sizes=Sizes(
        # Qwen2-VL 7B and 2B.
        models=[heads(28, 4, 128), heads(12, 2, 128)],
        lengths=batch_and_seq,
        checks=head_checks(aligned=128, odd=None) | {"far": heads(1, 1, 128)},
    ),
    lengths=("batch", "seq"),
    rows="seq",
    follows_autocast=False,
    reads_tables=True,
)
def qwen2vl_mrope(
    q: Float[Tensor, "batch q_heads seq head_dim"],
    k: Float[Tensor, "batch kv_heads seq head_dim"],
    cos: Float[Tensor, "3 batch seq head_dim"],
    sin: Float[Tensor, "3 batch seq head_dim"],
    mrope_section: Sequence[int],
) -> tuple[Float[Tensor, "batch q_heads seq head_dim"], Float[Tensor, "batch kv_heads seq head_dim"]]:
    """Rotates by time, height and width as Qwen2-VL does. Each table row holds its angles twice."""
    _check_sections(mrope_section, q.shape[-1])

    def by_section(tables: Tensor) -> Tensor:
        parts = tables.split([*mrope_section, *mrope_section], -1)
        return torch.cat([part[place % 3] for place, part in enumerate(parts)], -1)[:, None]

    cos, sin = by_section(cos), by_section(sin)

    def rotated(x: Tensor) -> Tensor:
        first, second = widened(x).chunk(2, -1)
        return (widened(x) * cos + torch.cat((-second, first), -1) * sin).to(x.dtype)

    return rotated(q), rotated(k)

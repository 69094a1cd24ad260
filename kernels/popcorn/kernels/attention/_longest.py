"""Lets whoever makes boundaries on the host tell a kernel their longest sequence, which it cannot wait to find out."""

from torch import Tensor


def with_longest(cu_seqlens: Tensor, length: int) -> Tensor:
    """Only for boundaries that nothing will write to."""
    vars(cu_seqlens)["_popcorn_longest"] = length
    return cu_seqlens


def longest(cu_seqlens: Tensor, total: int) -> int:
    """A length that no sequence exceeds."""
    return getattr(cu_seqlens, "_popcorn_longest", total)

"""The GPUs that the kernels are compiled for, and what one block may ask of each.

The limits are those of the CUDA C++ Programming Guide's table of compute capabilities, and of AMD's for the MI300.
"""

from typing import NamedTuple

MOST_THREADS = 1024
TENSOR_MEMORY_COLUMNS = 512


class Card(NamedTuple):
    """`backend`, `arch` and `warp_size` are Triton's target."""

    backend: str
    arch: int | str
    warp_size: int
    shared_kib: int

    def has(self, capability):
        """AMD's has float8 too, but in other formats."""
        return divmod(self.arch if self.backend == "cuda" else 80, 10) >= capability


CARDS = {
    "sm_80": Card("cuda", 80, 32, 163),
    "sm_86": Card("cuda", 86, 32, 99),
    "sm_89": Card("cuda", 89, 32, 99),
    "sm_90": Card("cuda", 90, 32, 227),
    "sm_100": Card("cuda", 100, 32, 227),
    "sm_120": Card("cuda", 120, 32, 99),
    "gfx942": Card("hip", "gfx942", 64, 64),
}

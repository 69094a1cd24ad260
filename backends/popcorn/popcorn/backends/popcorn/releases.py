"""Limits for kernels that an older Triton cannot compile. `nox -s versions` finds them."""

from popcorn.declare.manifest import Limit
from popcorn.evidence.environment import TRITON_DISTRIBUTIONS
from popcorn.implementations import backends


def triton_from(release: str) -> Limit:
    """Where there is no Triton at all, the manifest says so."""
    return Limit(
        f"needs Triton {release} or later",
        lambda case: not backends.supports(f"<{release}", backends.library_version(TRITON_DISTRIBUTIONS) or ""),
    )


TUPLES = triton_from("3.3")

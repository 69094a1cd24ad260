"""`fill --untuned`, which holds even where POPCORN_AUTOTUNE=1 would let a library search for its tiles."""

from popcorn.implementations import untuned
from popcorn.implementations.untuned import LABEL as LABEL
from popcorn.implementations.untuned import labelled as labelled
from popcorn.implementations.untuned import usual_first as usual_first


def skip_search(package: str) -> None:
    """For the rest of this process, whoever calls `package`'s kernels."""
    untuned.intercept_searches()
    untuned.everywhere.add(package)

"""Real models' widths for the activations that take one tensor."""

from popcorn import Sizes, Use


def pointwise_sizes(*widths: int, uses: tuple[Use, ...] = ()) -> Sizes:
    """One wide row is enough to check, since no element depends on another."""
    checks = dict.fromkeys(("broad", "wide-odd", "widest"))
    return Sizes(models=[{"hidden": width} for width in widths], checks=checks, uses=uses)

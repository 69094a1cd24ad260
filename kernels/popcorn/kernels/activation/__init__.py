"""Activations and gates."""

from popcorn import Sizes

# The MLPs of Llama 3 8B, gpt-oss and Llama 3.2 1B.
MLP_SIZES = Sizes(models=[{"hidden": width} for width in (14336, 2880, 8192)])

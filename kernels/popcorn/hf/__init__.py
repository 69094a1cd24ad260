"""Routes a model's norms, rotary embedding, attention, gated MLP and loss through dispatch."""

from popcorn.hf.decode import release_graphs
from popcorn.hf.patching import patch, unpatch
from popcorn.hf.report import PatchReport, UnsupportedModelError

__all__ = ["PatchReport", "UnsupportedModelError", "patch", "release_graphs", "unpatch"]

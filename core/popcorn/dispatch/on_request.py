"""Keeps a backend whose import changes the process out of every choice that its user did not ask for."""

import sys

from popcorn.dispatch.implementation import Implementation
from popcorn.evidence.store import switched_on


def withheld(impl: Implementation) -> str | None:
    """Why only a call that names this implementation may load it, or None if any call may."""
    manifest = impl.manifest
    if manifest is None or (module := manifest.on_request) is None:
        return None
    switch = f"POPCORN_{manifest.name.upper()}"
    if sys.modules.get(module) is not None or switched_on(switch):
        return None
    return (
        f"is used only on request, because importing {module} changes the process: "
        f"import it first, set {switch}=1, or pass backend={impl.name!r}"
    )

"""What `tools/prerequisites.py` fetched for the tests."""

import os

import pytest


def provided(name, default=""):
    """Where it is. Without it the test is skipped, or in CI fails."""
    if not (place := os.environ.get(f"POPCORN_TEST_{name.upper()}", default)):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"no {name} here: `python dev.py check` fetches it, or says why it cannot")
    return place


def pretrained_model():
    return provided("model", "HuggingFaceTB/SmolLM2-135M-Instruct")

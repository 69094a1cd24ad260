"""A user's own Triton kernel is fingerprinted through whatever wraps it."""

import runpy

import pytest

from popcorn.evidence.fingerprints.live import LiveFingerprint

SOURCE = """
import triton
import triton.language as tl

SCALE = tl.constexpr(2.0)
CONFIGS = [triton.Config({"BLOCK": 64}, num_warps=2), triton.Config({"BLOCK": 128})]

@triton.jit
def scaled(value):
    return value * SCALE

def body(x_ptr, count: tl.int64, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK > 0, "an empty block")
    places = tl.arange(0, BLOCK)
    tl.store(x_ptr + places, scaled(tl.load(x_ptr + places)), mask=EVEN or places < count)

even = triton.heuristics({"EVEN": lambda given: given["count"] % given["BLOCK"] == 0})
kernel = triton.autotune(CONFIGS, key=["count"], restore_value=["x_ptr"])(even(triton.jit(body)))

def entry(x):
    kernel[(1,)](x, len(x))
"""


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("value * SCALE", "value + SCALE", True),
        ("2.0", "3.0", True),
        ('"BLOCK": 128', '"BLOCK": 32', True),
        ("== 0", "== 1", True),
        ("tl.int64", "tl.int32", True),
        (', restore_value=["x_ptr"]', "", True),
        ("places", "offsets", False),
        ("an empty block", "no elements", False),
        ("scaled", "_doubled", False),
    ],
)
def test_its_body_helpers_configurations_and_heuristics_count(old, new, stale, tmp_path, triton_device):
    def fingerprint(name, source):
        (tmp_path / name).write_text(source)
        return LiveFingerprint(runpy.run_path(str(tmp_path / name))["entry"]).value

    assert (fingerprint("before.py", SOURCE) != fingerprint("after.py", SOURCE.replace(old, new))) == stale

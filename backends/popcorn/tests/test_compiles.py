"""Every kernel compiles for every card and stays within its limits. `nox -s cards` tries every tile."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cards import CARDS

import popcorn.backends.popcorn as backend
from popcorn.backends.popcorn import float8

ROOT = Path(backend.__file__).parent
DECLARED = {
    ".".join((*path.relative_to(ROOT).with_suffix("").parts, name))
    for path in ROOT.rglob("*.py")
    for name in re.findall(r"^@Kernel\ndef (\w+)", path.read_text(), re.MULTILINE)
}
STREAMING = ("norm_kernels", "glu", "softmax", "rotary_kernels", "loss_kernels", "logprob_kernels", "grouped")
# The least shared memory of each maker's.
TIGHTEST = ("sm_86", "gfx942")
# They read a few numbers for each row.
SCALAR = {
    "float8.operand_kernels.largest_scale",
    "loss_kernels.reduce",
    "routed.routing_kernels.share_gradient",
    "routed.routing_kernels.sort",
    "state_space.scan_kernels.sum_decays",
}


def compiled_for(jobs, cache):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    # Under Bazel, a script's own folder is not on the path.
    env.pop("PYTHONSAFEPATH", None)
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), *jobs]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode in (0, 3), result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    jobs = "quick:sm_90:whole", "lengths:sm_90", f"worst:{','.join(TIGHTEST)}"
    return compiled_for(jobs, tmp_path_factory.mktemp("triton"))


def launched(compiled, calls, card):
    found = [each for each in compiled if (each["calls"], each["card"]) == (calls, card)]
    assert [each for each in found if "failed" in each] == []
    return found


def declared_for(card):
    return {name for name in DECLARED if CARDS[card].has(float8.CAPABILITY) or not name.startswith("float8")}


def assert_fit(kernels):
    # A launch that is refused for its pipeline is tried again with a shallower one. These plan theirs beforehand.
    assert [each for each in kernels if each["refused"] and each["kernel"].startswith(("norm", "delta"))] == []
    assert {each["kernel"] for each in kernels} == declared_for(kernels[0]["card"])


def test_the_kernels_that_stream_rows_compile_to_wide_loads(compiled):
    kernels = launched(compiled, "quick", "sm_90")
    assert {each["kernel"] for each in kernels} >= {name for name in DECLARED if name.startswith(STREAMING)}
    assert {each["kernel"] for each in kernels if not each["vectorised"]} <= SCALAR


@pytest.mark.parametrize("card", TIGHTEST)
def test_every_kernel_at_its_widest_fits_the_tightest_cards(card, compiled):
    assert_fit(launched(compiled, "worst", card))


def test_hopper_keeps_whole_pipelines_and_no_later_length_compiles_a_kernel_again(compiled):
    kernels = launched(compiled, "lengths", "sm_90")
    assert len(kernels) > 30 and {(each["tokens"], each["refused"]) for each in kernels} == {(48, None)}


@pytest.mark.slow
@pytest.mark.parametrize("card", [card for card in CARDS if card not in TIGHTEST])
def test_every_kernel_at_its_widest_fits_the_other_cards(card, tmp_path):
    assert_fit(launched(compiled_for([f"worst:{card}"], tmp_path), "worst", card))


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_80", "sm_90", "sm_100"])
def test_every_kernel_compiles_to_wide_loads(card, tmp_path):
    kernels = launched(compiled_for([f"usual:{card}:whole"], tmp_path), "usual", card)
    assert {each["kernel"] for each in kernels} == declared_for(card)
    assert {each["kernel"] for each in kernels if not each.get("vectorised", True)} <= SCALAR

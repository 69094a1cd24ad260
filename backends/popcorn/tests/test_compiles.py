import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The shared memory that one block may use.
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles(capability, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("ahead_of_time.py")
    result = subprocess.run([sys.executable, script, str(capability)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    declared, compiled = json.loads(result.stdout)
    assert {each["kernel"] for each in compiled} == set(declared)
    assert all(each["bytes"] and each["shared"] <= SHARED_BYTES[capability] for each in compiled)
    assert {each["kernel"] for each in compiled if not each["vectorised"]} <= {"loss_kernels.reduce"}

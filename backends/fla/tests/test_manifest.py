"""Every adapter in the manifest, against the pinned library."""

import importlib.metadata
import inspect
import os
import subprocess
import sys

import pytest

from popcorn import KERNELS
from popcorn.backends.fla import MANIFEST
from popcorn.implementations.backends import supports

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")


def name_of(adapter):
    return f"fla:{adapter.variant}" if adapter.variant else "fla"


@pytest.mark.parametrize("adapter", MANIFEST.adapters, ids=lambda adapter: f"{adapter.op}[{name_of(adapter)}]")
def test_it_loads_and_takes_the_references_parameters(adapter, triton_device):
    op = KERNELS[adapter.op]
    function = op.definition.named(name_of(adapter)).load()
    landed = op.spec.call(inspect.signature(function).bind, {name: name for name in op.spec.signature.parameters})
    # Whatever is not a string was gathered by *rest or **options.
    assert {name: given for name, given in landed.arguments.items() if isinstance(given, str) and given != name} == {}
    # Empty calls go to the reference of the op that has the adapter's name.
    assert function.__name__ == adapter.op


def test_no_op_is_offered_twice_under_one_name():
    offers = [(adapter.op, name_of(adapter)) for adapter in MANIFEST.adapters]
    assert len(offers) == len(set(offers))


def test_the_declared_range_holds_the_version_that_these_tests_run():
    assert all(supports(MANIFEST.versions, importlib.metadata.version(name)) for name in MANIFEST.distributions)


def test_reading_the_manifest_imports_neither_the_library_nor_triton():
    script = "import sys, popcorn.backends.fla; print(*{'fla', 'triton', 'transformers'} & set(sys.modules))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr

"""The ranges that users get, the manifests' and the pins that are tested must agree."""

import shlex
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from popcorn.implementations.backends import own_manifests

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_oldest_environment_has_the_floor_of_every_dependency():
    lines = (ROOT / "tests/requirements-oldest.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for needed in map(Requirement, PROJECT["dependencies"]):
        (floor,) = needed.specifier
        assert floor.operator == ">=" and Version(pins[needed.name]) == Version(floor.version), needed


@pytest.mark.parametrize("name", ["fa4", "fla", "liger", "quack", "unsloth"])
def test_an_extra_installs_the_range_that_its_manifest_takes_and_advises(name):
    manifest, extra = own_manifests()[name], PROJECT["optional-dependencies"][name]
    library = Requirement(extra[0])
    assert (library.name, library.specifier) == (manifest.distributions[0], SpecifierSet(manifest.versions))
    assert "==" not in manifest.versions and set(extra) <= set(shlex.split(manifest.install))

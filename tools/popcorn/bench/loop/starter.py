"""`start`: writes a first candidate, from Popcorn's own kernel or from the op's signature."""

import argparse
import importlib.util
from pathlib import Path

from popcorn import Op
from popcorn.bench.loop.attempts import one_op
from popcorn.bench.loop.contenders import DEFAULT_NAME
from popcorn.bench.loop.sources import RESERVED, Sources
from popcorn.bench.terminal import CommandError, Exit, say
from popcorn.implementations import backends

_FIRST_PARTY = "popcorn"
_FROM_REFERENCE = """\
import popcorn

op = popcorn.KERNELS["{op}"]


@op.register("{name}")
def {op}({parameters}):
    return op.reference({arguments})
"""
_REGISTRATION = """

import popcorn

_op = popcorn.KERNELS["{op}"]
_op.register("{name}", limits=_op.definition.named("{backend}").limits)({function})
"""


def run(args: argparse.Namespace) -> Exit:
    op, file = one_op(args.op), args.impl
    if file.suffix != ".py" or not file.stem.isidentifier() or file.stem in RESERVED:
        raise CommandError(f"--impl {file}: expected a name that Python can import as yours, like my_{op.name}.py")
    entry = _first_party_entry(op)
    if args.origin == _FIRST_PARTY and entry is None:
        raise CommandError(f"Popcorn has no kernel of its own for {op.name}: pass --from torch")
    sources = _copy_kernel(op, entry, file) if entry and args.origin != "torch" else _call_reference(op, file)
    paths = [file.parent / name for name in sorted(sources.files)]
    if taken := next((path for path in paths if path.exists()), None):
        raise CommandError(f"{taken} exists already: choose another --impl")
    sources.write(file.parent)
    say("\n".join(f"Wrote {path}" for path in paths))
    return Exit.OK


def _first_party_entry(op: Op) -> str | None:
    manifest = backends.manifests().get(_FIRST_PARTY)
    adapters = manifest.adapters if manifest else ()
    return next((each.entry for each in adapters if each.op == op.name and not each.variant), None)


def _call_reference(op: Op, file: Path) -> Sources:
    by_place, by_name = op.spec.positional, op.spec.keyword_only
    parameters = ", ".join([*by_place, *["*"] * bool(by_name), *by_name])
    arguments = ", ".join([*by_place, *(f"{name}={name}" for name in by_name)])
    text = _FROM_REFERENCE.format(op=op.name, name=DEFAULT_NAME, parameters=parameters, arguments=arguments)
    return Sources(file.name, {file.name: text.encode()})


def _copy_kernel(op: Op, entry: str, file: Path) -> Sources:
    """The adapter becomes the candidate, and the backend's modules that it reaches become a package beside it."""
    package, parts = f"{backends.PACKAGE}.{_FIRST_PARTY}", f"{file.stem}_parts"
    found = importlib.util.find_spec(package)
    assert found is not None and found.origin is not None
    folder = Path(found.origin).parent
    files = {
        f"{parts}/{path.relative_to(folder).as_posix()}": path.read_bytes().replace(package.encode(), parts.encode())
        for path in folder.rglob("*.py")
    }
    module, _, function = entry.partition(":")
    registration = _REGISTRATION.format(op=op.name, name=DEFAULT_NAME, backend=_FIRST_PARTY, function=function)
    files[file.name] = files[f"{parts}/{module.replace('.', '/')}.py"] + registration.encode()
    files[f"{parts}/__init__.py"] = b""
    return Sources.gather(file.name, files.get)

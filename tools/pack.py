"""Packs Popcorn and a backend's pinned wheels into one archive, for a GPU host that has no package index.

On the host:  tar -xf ARCHIVE && python popcorn-BACKEND/run.py fill --backend BACKEND --out results
"""

import argparse
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from environments import BACKENDS, ROOT, bench_environment, bench_variables, entries, import_roots, lock_file

RUNNER = '''\
"""Popcorn's command line, from this folder's packages and the host's torch."""

import os
import site
import sys
from pathlib import Path

for name, value in {variables!r}.items():
    os.environ.setdefault(name, value)
host = sys.path[1:]
del sys.path[:]
# Unlike PYTHONPATH, this reads the wheels' .pth files.
site.addsitedir(str(Path(__file__).resolve().parent / "site"))
sys.path += host

from popcorn.bench.cli import main

sys.exit(main())
'''


def _listed(backend: str) -> list[str]:
    """The wheels to pack and, marked with "!", the top-level folders of theirs to leave out."""
    return [*entries(ROOT / "core" / "pack.txt"), *entries(ROOT / "backends" / backend / "pack.txt")]


def pins_to_pack(backend: str) -> list[str]:
    lock = lock_file(bench_environment(backend))
    locked = {pin.partition("==")[0]: pin for pin in entries(lock)}
    names = [name for name in _listed(backend) if not name.startswith("!")]
    if missing := [name for name in names if name not in locked]:
        raise SystemExit(f"{', '.join(missing)} is in a pack.txt but not in {lock.relative_to(ROOT)}")
    return [locked[name] for name in names]


def _fetch(backend: str, python: str, machine: str, site: Path) -> None:
    pins, listed = pins_to_pack(backend), _listed(backend)
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in range(17, 35)] + [f"manylinux2014_{machine}"]
    with tempfile.TemporaryDirectory() as wheels:
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", wheels]
        command += ["--python-version", python, *(f"--platform={platform}" for platform in platforms)]
        if subprocess.run([*command, *pins], check=False).returncode:
            raise SystemExit(f"pip could not fetch the wheels for Python {python} on {machine}")
        for wheel in Path(wheels).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                for member in archive.infolist():
                    if f"!{member.filename.partition('/')[0]}" in listed:
                        continue
                    extracted = Path(archive.extract(member, site))
                    if (member.external_attr >> 16) & 0o111:
                        extracted.chmod(0o755)


def _copy_project(site: Path) -> None:
    for root in import_roots():
        shutil.copytree(
            root / "popcorn", site / "popcorn", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
        )


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def pack(backend: str, python: str, machine: str, out: Path) -> None:
    # Native libraries repeat each other, which only a large dictionary finds.
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 192 << 20}]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, f"popcorn-{backend}")
        _fetch(backend, python, machine, folder / "site")
        _copy_project(folder / "site")
        (folder / "run.py").write_text(RUNNER.format(variables=bench_variables(backend)))
        draft = Path(scratch, "archive")
        with lzma.open(draft, "wb", filters=filters) as stream, tarfile.open(fileobj=stream, mode="w") as archive:
            archive.add(folder, folder.name, filter=_anonymous)
        out.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="the host's Python, like 3.12")
    parser.add_argument("--machine", default="x86_64", help="the host's processor (default: x86_64)")
    parser.add_argument("--out", type=Path, help="the archive (default: dist/popcorn-BACKEND.tar.xz)")
    args = parser.parse_args()
    out = args.out or ROOT / "dist" / f"popcorn-{args.backend}.tar.xz"
    pack(args.backend, args.python, args.machine, out)
    print(f"{out} ({out.stat().st_size / 1e6:.1f} MB). On the host:")
    print(f"  tar -xf {out.name} && python popcorn-{args.backend}/run.py fill --backend {args.backend} --out results")


if __name__ == "__main__":
    main()

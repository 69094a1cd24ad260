"""A folder of evidence: `records/<op>/*.parquet`, and `cache/<op>.jsonl` derived from them."""

import contextlib
import importlib.util
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from popcorn.errors import StoreError
from popcorn.evidence import cache
from popcorn.evidence.field_types import DAMAGE, well_typed
from popcorn.evidence.files import clear_drafts, write_atomically
from popcorn.evidence.record import FORMAT_VERSION, Record, distinct

Origin = Literal["local", "pulled", "shipped"]
# Under the local cache. Rewriting this one file is what puts a pull into use.
PULL_FILE = os.path.join("pulled", "current.json")


class Store:
    """Reading never raises: what could not be used is described in `problems`."""

    def __init__(self, root: Path, read_only: bool = False, origin: Origin = "local") -> None:
        self.root = root
        self.read_only = read_only
        self.origin = origin
        self.problems: list[str] = []

    def records_folder(self, op: str) -> Path:
        return self.root / "records" / op

    def cache_path(self, op: str) -> Path:
        return self.root / "cache" / f"{op}.jsonl"

    def ops(self) -> list[str]:
        recorded = {path.parent.name for path in self.root.glob("records/*/*.parquet")}
        return sorted(recorded | {path.stem for path in self.root.glob("cache/*.jsonl")})

    def segment_names(self, op: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.records_folder(op)) if _is_segment(name))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            self._unreadable(self.records_folder(op), error)
            return []

    def records(self, op: str) -> list[Record]:
        return self._parse(op, self._contents(op))[0]

    def entries(self, op: str) -> list[cache.Entry]:
        """From the cache if it matches the records; otherwise from the records, and the cache is rewritten."""
        contents = self._contents(op)
        path, may_write = self.cache_path(op), not self.read_only
        for folder in (path.parent, self.records_folder(op)) if may_write else ():
            clear_drafts(folder)
        try:
            entries, sources = cache.decode(path, path.read_bytes(), trusted=self.origin == "shipped")
            if sources == _checksums(contents):
                return entries
        except (FileNotFoundError, NotADirectoryError):
            if not contents:
                return []
        except OSError as error:
            self._unreadable(path, error)
        except StoreError as error:
            self.problems.append(str(error))
            may_write = may_write and not isinstance(error, cache.NewerCacheError)
        records, sources = self._parse(op, contents)
        entries = cache.summarise(records)
        if may_write:
            # The cache only saves time, so a folder that cannot take it still works.
            with contextlib.suppress(OSError):
                write_atomically(path, cache.encode(entries, sources))
        return entries

    def expected_cache(self, op: str) -> bytes:
        records, sources = self._parse(op, self._contents(op))
        return cache.encode(cache.summarise(records), sources)

    def append(self, records: Iterable[Record]) -> list[Path]:
        """One new file for each op and environment. Raises StoreError if the folder cannot take it."""
        from popcorn.evidence import segments

        groups = defaultdict(list)
        for record in distinct(records):
            groups[record.op, record.environment].append(record)
        try:
            return [segments.write(self.records_folder(op), group) for (op, _), group in groups.items()]
        except OSError as error:
            raise StoreError(
                f"cannot write records under {self.root} ({error.strerror}): make it writable, "
                "or set POPCORN_CACHE_DIR to a folder that is"
            ) from error

    def replace(self, old: Iterable[Path], records: Iterable[Record]) -> list[Path]:
        """Writes first and deletes after, so an interruption leaves duplicates and never a gap."""
        new = self.append(records)
        for path in set(old) - set(new):
            path.unlink(missing_ok=True)
        return new

    def _contents(self, op: str) -> dict[str, bytes]:
        contents: dict[str, bytes] = {}
        names = self.segment_names(op)
        while True:
            for name in names:
                path = self.records_folder(op) / name
                try:
                    contents[name] = contents.get(name) or path.read_bytes()
                except FileNotFoundError:
                    continue
                except OSError as error:
                    self._unreadable(path, error)
            # A file that vanished was folded into a new one by its writer.
            listed, names = names, self.segment_names(op)
            if set(listed) <= set(names):
                return {name: content for name, content in contents.items() if name in listed}

    def _parse(self, op: str, contents: dict[str, bytes]) -> tuple[list[Record], cache.Sources]:
        if not contents:
            return [], {}
        from popcorn.evidence import segments

        records, readable = [], {}
        for name, content in contents.items():
            sound, problem = segments.read(self.records_folder(op) / name, content)
            records += sound
            if problem:
                self.problems.append(problem)
            else:
                readable[name] = content
        return distinct(record for record in records if record.op == op), _checksums(readable)

    def _unreadable(self, path: Path, error: OSError) -> None:
        self.problems.append(f"{path} cannot be read ({error.strerror}): fix its permissions or delete it")


def _is_segment(name: str) -> bool:
    return name.endswith(".parquet") and not name.startswith(".")


def _checksums(contents: dict[str, bytes]) -> cache.Sources:
    return {name: zlib.crc32(content) for name, content in contents.items()}


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def local_root() -> str:
    if chosen := os.environ.get("POPCORN_CACHE_DIR"):
        return os.path.expanduser(chosen)
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "popcorn")


def local_store() -> Store:
    return Store(Path(local_root()))


def shipped_store() -> Store | None:
    found = None if switched_on("POPCORN_SKIP_REPORTS") else importlib.util.find_spec("popcorn.reports")
    return Store(Path(found.origin).parent, read_only=True, origin="shipped") if found and found.origin else None


class Pull(NamedTuple):
    """What `popcorn pull` last fetched. `folder` lies beside PULL_FILE, and `digest` is of everything in it."""

    repo: str
    revision: str
    folder: str
    digest: str
    format: int = FORMAT_VERSION


def last_pull() -> Pull | None:
    path = Path(local_root(), PULL_FILE)
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT_VERSION:
            raise StoreError(f"{path} has the newer format {fields['format']}: upgrade popcorn-dispatch")
        pull = well_typed(Pull(**fields))
        if not re.fullmatch("[0-9a-f]{32}", pull.folder) or not path.with_name(pull.folder).is_dir():
            raise ValueError(pull.folder)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, *DAMAGE) as error:
        raise StoreError(f"{path} is damaged or cannot be read: run `popcorn pull` again") from error
    return pull


def pulled_store() -> Store | None:
    store = Store(Path(local_root(), PULL_FILE).parent, read_only=True, origin="pulled")
    try:
        if (pull := last_pull()) is None:
            return None
        store.root /= pull.folder
    except StoreError as error:
        store.problems.append(str(error))
    return store


def all_stores() -> list[Store]:
    """Local first: its evidence overlays the others'."""
    return [store for store in (local_store(), pulled_store(), shipped_store()) if store is not None]

"""A dataset repository on the Hub. Files come into memory, so no name from the server reaches the disk."""

import contextlib
import hashlib
import re
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, constants, errors, get_token, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from popcorn.bench.hub import transport
from popcorn.bench.terminal import CommandError, Exit
from popcorn.errors import PopcornError

MOST_FILES = 20_000
MOST_FILE_BYTES = 2**24
MOST_BYTES = 2**28
TOKEN_REMEDY = "set HF_TOKEN, or run `hf auth login`"
_RECORDS = re.compile(r"records/([A-Za-z_]\w{0,99})/\w[\w.+-]{0,254}\.parquet", re.ASCII)
_BUSY = (408, 429, 500, 502, 503, 504)
_ATTEMPTS = 3
_PAUSE_SECONDS = 1.0
_SILENCE_SECONDS = 120.0


class Remote:
    """One commit of the repository, so that a branch which moves meanwhile cannot mix two."""

    def __init__(self, repo: str, revision: str) -> None:
        self.repo, self.revision, self._api = repo, revision, HfApi()
        with self._talking():
            self.commit = _commit_id(self._resolve())

    def _resolve(self) -> str | None:
        """The client does not retry this request."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._api.dataset_info(self.repo, revision=self.revision, expand=["sha"]).sha
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in _BUSY:
                    raise
            time.sleep(_PAUSE_SECONDS)
        return self._api.dataset_info(self.repo, revision=self.revision, expand=["sha"]).sha

    def listing(self) -> tuple[dict[str, list[RepoFile]], list[str]]:
        """Each op's record files, and the paths of Parquet files that do not fit the layout."""
        with self._talking():
            tree = self._api.list_repo_tree(self.repo, recursive=True, revision=self.commit, repo_type="dataset")
            entries = list(islice(tree, MOST_FILES + 1))
            if len(entries) > MOST_FILES:
                raise CommandError(f"{self.repo} is over the limit of {MOST_FILES} files", Exit.FAILED)
            by_op: dict[str, list[RepoFile]] = {}
            strays = []
            for file in (entry for entry in entries if isinstance(entry, RepoFile)):
                if found := _RECORDS.fullmatch(file.path):
                    by_op.setdefault(found[1], []).append(file)
                elif file.path.endswith(".parquet"):
                    strays.append(file.path)
            require_within_limits({file.path: file.size for files in by_op.values() for file in files})
        return by_op, strays

    def download(self, file: RepoFile) -> bytes:
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt * _PAUSE_SECONDS)
            with self._talking():
                content, fault = self._fetch(file)
            if len(content) > file.size:
                raise CommandError(f"{file.path} is larger than the {file.size} bytes listed for it", Exit.FAILED)
            if fault is None and _matches(file, content):
                return content
        if fault is not None:
            raise CommandError(f"the download of {file.path} was interrupted ({fault}): try again", Exit.CANNOT_RUN)
        raise CommandError(f"{file.path} arrived damaged: it does not match its checksum", Exit.FAILED)

    def _fetch(self, file: RepoFile) -> tuple[bytes, Exception | None]:
        """The client's own download takes any size, unpacks any encoding and checks no hash."""
        url = hf_hub_url(self.repo, file.path, repo_type="dataset", revision=self.commit)
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        content, timeout = bytearray(), constants.HF_HUB_DOWNLOAD_TIMEOUT
        with transport.undecoded(url, headers=headers, timeout=timeout, retry_on_status_codes=_BUSY) as chunks:
            try:
                for chunk in chunks:
                    content += chunk
                    if len(content) > file.size:
                        break
            except Exception as error:
                return bytes(content), error
        return bytes(content), None

    def add(self, files: Mapping[str, Path], message: str) -> str:
        """One commit on the branch, with all the files or none."""
        with self._talking():
            additions = [CommitOperationAdd(name, path) for name, path in files.items()]
            made = self._api.create_commit(
                self.repo, additions, commit_message=message, repo_type="dataset", revision=self.revision
            )
            return _commit_id(made.oid)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            with transport.silence_limited(_SILENCE_SECONDS):
                yield
        except PopcornError:
            raise
        # The client passes on whatever its HTTP library, its uploader or a malformed answer raises.
        except Exception as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> CommandError:
        if isinstance(error, errors.HFValidationError):
            return CommandError(f"{self.repo!r} is not a repository's name: expected ORG/NAME")
        if isinstance(error, errors.GatedRepoError):
            return CommandError(f"{self.repo} is gated: ask for access, then {TOKEN_REMEDY}", Exit.CANNOT_RUN)
        # The Hub answers a stranger's question about a missing repository with 401, as if it were private.
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.RepositoryNotFoundError) or (status == 401 and not get_token()):
            return CommandError(
                f"there is no dataset {self.repo} at {self._api.endpoint}: check --repo. "
                f"If it is private, {TOKEN_REMEDY}"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return CommandError(f"{self.repo} has no revision {self.revision!r}: check --revision")
        if isinstance(error, errors.HfHubHTTPError) and status in (401, 403):
            refusal = f"the token was refused for {self.repo} ({error.server_message or status})"
            return CommandError(f"{refusal}: {TOKEN_REMEDY}, with one that has access", Exit.CANNOT_RUN)
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        return CommandError(f"a request to {self._api.endpoint} for {self.repo} failed: {cause}", Exit.CANNOT_RUN)


def require_within_limits(sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if not 0 <= size <= MOST_FILE_BYTES:
            raise CommandError(f"{name} is over the limit of {MOST_FILE_BYTES >> 20} MiB for one file", Exit.FAILED)
    if sum(sizes.values()) > MOST_BYTES:
        raise CommandError(f"the dataset's records are over the limit of {MOST_BYTES >> 20} MiB", Exit.FAILED)


def _commit_id(text: str | None) -> str:
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", text or ""):
        raise ValueError(f"{text!r} is not a commit's id")
    return str(text)


def _matches(file: RepoFile, content: bytes) -> bool:
    if file.lfs:
        return hashlib.sha256(content).hexdigest() == file.lfs.sha256
    blob = b"blob %d\0%b" % (len(content), content)
    return file.blob_id in (hashlib.sha1(blob, usedforsecurity=False).hexdigest(), hashlib.sha256(blob).hexdigest())

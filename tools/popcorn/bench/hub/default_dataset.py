"""The dataset that this release reads by default. None is published yet."""

import os

from popcorn.bench.terminal import CommandError

REPO: str | None = None
REVISION: str | None = None


def repo_named(given: str | None) -> str:
    repo = (os.environ.get("POPCORN_REPORTS_REPO", "") if given is None else given).strip() or REPO
    if not repo:
        raise CommandError(
            "no dataset is configured, and this release pins none: pass --repo ORG/NAME, or set POPCORN_REPORTS_REPO"
        )
    return repo


def revision_named(repo: str, given: str | None) -> str:
    """The pinned revision means nothing in another repository."""
    return (given or "").strip() or (REVISION if repo == REPO else None) or "main"

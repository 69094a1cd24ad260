"""Declares `pull` and `publish`. Their code, and the Hub's client, load only when one of them runs."""

import argparse

from popcorn.bench.arguments import Commands, path
from popcorn.bench.terminal import Exit


def _pull(args: argparse.Namespace) -> Exit:
    from popcorn.bench.hub import pull

    return pull.run(args)


def _publish(args: argparse.Namespace) -> Exit:
    from popcorn.bench.hub import publish

    return publish.run(args)


def add_commands(command: Commands) -> None:
    repo = "a dataset repository, like ORG/NAME (default: POPCORN_REPORTS_REPO, or the one that this release pins)"
    sub = command("pull", _pull, "fetch the evidence in a dataset repository on the Hugging Face Hub")
    sub.add_argument("--repo", metavar="R", help=repo)
    sub.add_argument("--revision", metavar="REV", help="a commit, tag or branch (default: the pinned one, or main)")

    sub = command("publish", _publish, "add records to a dataset repository, and print the revision to pin")
    sub.add_argument("folders", nargs="*", type=path, metavar="DIR", help="folders of results (default: the cache)")
    sub.add_argument("--repo", metavar="R", help=repo)
    sub.add_argument("--revision", default="main", metavar="BRANCH", help="the branch to add to (default: main)")
    sub.add_argument("--out", type=path, metavar="DIR", help="write the records here for review, and upload nothing")

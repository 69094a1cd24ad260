"""Deals the cases of a plan out to shards."""

import argparse
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")

# The size of Slurm's largest array, unless a cluster raises it.
MOST_SHARDS = 1000


class Shard(NamedTuple):
    """`number` counts from 1."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    @classmethod
    def parse(cls, text: str) -> "Shard":
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
            raise argparse.ArgumentTypeError(f"expected I/N like 1/4, with 1 <= I <= N <= {MOST_SHARDS}, got {text!r}")
        return cls(int(found[1]), int(found[2]))

    def share(self, rounds: Iterable[Sequence[Sequence[Item]]]) -> Iterator[Item]:
        """Each round is a list of groups. Shards differ by at most one item, in each round and in all.

        A group stays whole where that allows, since its cases share compiled kernels.
        """
        dealt = 0
        for groups in rounds:
            size = sum(map(len, groups))
            room = [len(range((slot - dealt) % self.total, size, self.total)) for slot in range(self.total)]
            dealt += size
            for group in sorted(groups, key=len, reverse=True):
                while group:
                    slot = room.index(max(room))
                    taken, group = group[: room[slot]], group[room[slot] :]
                    room[slot] -= len(taken)
                    if slot + 1 == self.number:
                        yield from taken

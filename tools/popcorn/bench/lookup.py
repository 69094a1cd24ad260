"""Turns what a user typed into ops, backends and devices."""

from collections.abc import Iterable, Sequence

import torch

from popcorn import KERNELS, Op
from popcorn.bench.terminal import CommandError, Exit
from popcorn.declare.messages import unknown_name
from popcorn.evidence.environment import default_device, resolve_device


def split_names(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.strip() for word in words for name in word.split(",") if name.strip()))


def unknown(what: str, name: str, known: Iterable[str]) -> CommandError:
    return CommandError(unknown_name(what, name, known))


def ops_named(words: Sequence[str]) -> list[Op]:
    names = split_names(words) or list(KERNELS)
    for name in names:
        if name not in KERNELS:
            raise unknown("op", name, KERNELS)
    return [KERNELS[name] for name in names]


def device_named(name: str | None) -> torch.device:
    if name is None:
        return default_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise CommandError(f"--device {name}: expected cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise CommandError(f"--device {name}: this machine has {count or 'no'} CUDA GPU", Exit.CANNOT_RUN)
    return resolve_device(device)

"""Tells apart the ways in which a call can raise."""

import re

import torch

# After one of these the CUDA context is unusable until the process ends.
_STICKY = (
    "illegal memory access",
    "illegal instruction",
    "illegal address",
    "misaligned address",
    "device-side assert",
    "unspecified launch failure",
    "uncorrectable ecc",
    "launch timed out",
    "invalid program counter",
    "hardware stack error",
)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cublas_status_alloc_failed")
_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'\":]+)+[/\\]")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f]")
_LONGEST_REASON = 300


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or _mentions(error, _OUT_OF_MEMORY)


def is_sticky(error: BaseException) -> bool:
    return _mentions(error, _STICKY)


def _mentions(error: BaseException, phrases: tuple[str, ...]) -> bool:
    text = str(error).lower()
    return any(phrase in text for phrase in phrases)


def describe(error: BaseException) -> str:
    """One line with no folder names, because records are shared."""
    return scrub(f"{type(error).__name__}: {error}")


def scrub(text: str) -> str:
    return " ".join(_FOLDERS.sub("", _TERMINAL_CODES.sub("", text)).split())[:_LONGEST_REASON]

"""Tells apart the ways in which a call can raise."""

import torch

from popcorn.evidence.record import scrub

# After one of these the CUDA context is unusable until the process ends.
_STICKY = (
    "illegal memory access",
    "illegal instruction",
    "illegal address",
    "misaligned address",
    # torch ends every CUDA error, however harmless, with advice on "device-side assertions".
    "device-side assert triggered",
    "global/shared address space",
    "uncorrectable nvlink",
    "cuda error: unknown error",
    "unspecified launch failure",
    "uncorrectable ecc",
    "launch timed out",
    "invalid program counter",
    "hardware stack error",
)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cublas_status_alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or _mentions(error, _OUT_OF_MEMORY)


def is_sticky(error: BaseException) -> bool:
    return _mentions(error, _STICKY)


def _mentions(error: BaseException, phrases: tuple[str, ...]) -> bool:
    text = str(error).lower()
    return any(phrase in text for phrase in phrases)


def describe(error: BaseException) -> str:
    return scrub(f"{type(error).__name__}: {error}")

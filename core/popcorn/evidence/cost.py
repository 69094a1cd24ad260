"""The one number by which implementations are ranked."""

from popcorn.evidence.record import Timing

# Past this many tokens a training step's matrix products keep the GPU's queue full.
QUEUED_TOKENS = 2048
QUEUED_HOST_SHARE = 0.25


def cost_us(timing: Timing, tokens: int, grad: bool) -> float:
    """GPU-busy time, plus the host time that the GPU would spend waiting.

    Decoding waits for all of it. A large training step hides most of it behind earlier work.
    """
    if timing.busy_us is None:
        return timing.host_us
    exposed = QUEUED_HOST_SHARE if grad and tokens > QUEUED_TOKENS else 1.0
    return timing.busy_us + exposed * max(0.0, timing.host_us - timing.busy_us)


def scaled(timing: Timing, factor: float) -> Timing:
    """The timing expected for `factor` times the data: a GPU's work grows, its host time does not."""
    if timing.busy_us is None:
        return timing._replace(host_us=timing.host_us * factor)
    return timing._replace(busy_us=timing.busy_us * factor)

"""The one number by which implementations are ranked."""

from popcorn.evidence.record import Timing

# Past this many tokens a training step's matrix products begin to outlast its host work.
QUEUED_TOKENS = 1024


def cost_us(timing: Timing, tokens: int, grad: bool) -> float:
    """GPU-busy time, plus the host time that the GPU would spend waiting.

    Decoding waits for all of it. The larger a training step, the more of it hides behind earlier work.
    """
    if timing.busy_us is None:
        return timing.host_us
    exposed = QUEUED_TOKENS / tokens if grad and tokens > QUEUED_TOKENS else 1.0
    return timing.busy_us + exposed * max(0.0, timing.host_us - timing.busy_us)


def scaled(timing: Timing, factor: float) -> Timing:
    """The timing expected for `factor` times the data: a GPU's work grows, its host time does not."""
    if timing.busy_us is None:
        return timing._replace(host_us=timing.host_us * factor)
    return timing._replace(busy_us=timing.busy_us * factor)

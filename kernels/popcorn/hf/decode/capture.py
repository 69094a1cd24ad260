"""All that needs a GPU: a stream beside the caller's, on which work is recorded and replayed."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from popcorn.evidence.garbage import collection_paused
from popcorn.hf.decode.held import Uncapturable
from popcorn.hf.decode.waits import refuse_waits
from popcorn.torch_private import abandon_pool


class Lane:
    """The caller's own work, and its waits for that, go on while a replay runs."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise Uncapturable("the model is not on a CUDA GPU")
        self._stream = torch.cuda.Stream(device)

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Runs it twice, and records a third call. Gives what starts a replay, and the tensor that each one fills.

        Drop an earlier recording first: torch may free the stream's cuBLAS workspace with it.
        """
        # Kernels are checked and compiled here, which cannot happen in a capture.
        work()
        refuse_waits(work)
        with self._after_the_caller():
            graph, result = _captured(work)
        self.join()

        def start() -> None:
            with self._after_the_caller():
                graph.replay()

        return start, result

    def join(self) -> None:
        """The caller's stream waits for all that was started. The host does not."""
        torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def finish(self) -> None:
        """The host waits for both streams, since the next call may come on a third."""
        self.join()
        torch.cuda.current_stream(self._stream.device).synchronize()

    def _after_the_caller(self) -> contextlib.AbstractContextManager[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return torch.cuda.stream(self._stream)


def _captured(work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    # A capture allocates from a pool of its own, and cannot free what other pools have cached.
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    try:
        with _capturing(graph):
            return graph, work()
    except RuntimeError:
        # Random numbers raise from a capture's start until one ends well.
        with warnings.catch_warnings(action="ignore"), _capturing(torch.cuda.CUDAGraph()):
            pass
        raise


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """`torch.cuda.graph` may collect garbage first, which takes longer than the capture."""
    pool = torch.cuda.graph_pool_handle()
    with collection_paused():
        # A weight that autocast has cast already would be read from that copy for ever.
        torch.clear_autocast_cache()
        # Other threads, such as a data loader's, may go on allocating.
        # What this makes for the random generator must also serve captures outside inference mode.
        with torch.inference_mode(False):
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            try:
                graph.capture_end()
            except RuntimeError:
                abandon_pool(torch.cuda.current_device(), pool)
                raise

"""QuACK's kernels assume aligned rows, in the incoming gradient too."""

from torch import Tensor

from popcorn.kernels._adapting import dense, refuse_second_order


def _dense_gradients(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    refuse_second_order()
    return tuple(None if gradient is None else dense(gradient) for gradient in gradients)


def guarded(output: Tensor) -> Tensor:
    """Call it on what a QuACK autograd function returns, or on a reshape of that."""
    if output.grad_fn is not None:
        output.grad_fn.register_prehook(_dense_gradients)
    return output

"""Stands in for a CUDA graph on a CPU. Like one, it repeats operators on the same memory, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from popcorn.hf.decode.held import Uncapturable


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise Uncapturable("its step waits for the GPU")
        result = operator(*args, **kwargs or {})
        is_view = operator.is_view or operator is torch.ops.aten._unsafe_view.default
        if not is_view and all(map(torch.is_tensor, tree_leaves(result))):
            # Aliases keep the memory, whatever becomes of the tensors.
            self.entries.append((operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    def play(self):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.entries:
                for kept, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    kept.copy_(new)


class Lane:
    """`events` has "record" and "replay", in the order in which they came."""

    events: list[str]

    def __init__(self, device):
        pass

    def record(self, work):
        work()
        torch.clear_autocast_cache()
        with Tape() as tape:
            result = work()
        self.events.append("record")

        def start():
            self.events.append("replay")
            tape.play()

        return start, result

    def join(self):
        pass

    finish = join

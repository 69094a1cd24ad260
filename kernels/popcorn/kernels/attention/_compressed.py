"""What native sparse attention shares with its compressed branch."""

import torch
from torch import Tensor

from popcorn import Choice
from popcorn.kernels.attention._declaring import sequences

BLOCK_SIZE = Choice((64, 32))


def past_two_blocks(tokens: int) -> dict[str, int]:
    """A shorter sequence has no choice among blocks to make."""
    lengths = sequences(tokens)
    return lengths | {"seq": lengths["seq"] + 128 * (lengths["seq"] < 128)}


def finished_blocks(start: int, end: int, blocks: int, block_size: int, device: torch.device) -> Tensor:
    """[queries, blocks]: whether a block's last token is at or before each query from `start` to `end`."""
    return (torch.arange(blocks, device=device) + 1) * block_size <= torch.arange(start, end, device=device)[
        :, None
    ] + 1

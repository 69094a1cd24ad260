import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Projection, Rule, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.sequence._sequences import TRAINING_TOKENS, TWO_CHUNKS, from_chunks, in_chunks, sequence_sizes


@register_kernel(
    formula="(I + tril(A, -1))^-1, for each block of block_size tokens",
    inputs={"A": Projection()},
    rules=[Rule("A", "a block_size of at least 1", lambda dims: dims["block_size"] >= 1)],
    sizes=sequence_sizes(
        # Qwen3-Next's delta rule.
        [{"heads": 32, "block_size": 64}],
        {
            "aligned": {"heads": 3, "block_size": 64} | TWO_CHUNKS,
            "odd": {"heads": 3, "block_size": 17} | TWO_CHUNKS,
            "long": {"heads": 2, "block_size": 32},
            "broad": {"heads": 33, "block_size": 16} | TWO_CHUNKS,
            "many": {"heads": 16, "block_size": 16, "batch": 4100, "seq": 2},
            "huge": None,
        },
        tokens=TRAINING_TOKENS,
    ),
    lengths=("batch", "seq"),
    rows="batch",
    follows_autocast=False,
)
def solve_tril(A: Float[Tensor, "batch seq heads block_size"]) -> Float[Tensor, "batch seq heads block_size"]:
    """Inverts I + A for the square blocks stacked along `seq`, reading only what lies below their diagonals."""
    size = A.shape[-1]
    blocks = in_chunks(widened(A), size).transpose(2, 3)
    identity = torch.eye(size, dtype=blocks.dtype, device=A.device)
    inverses = torch.linalg.solve_triangular(blocks, identity.expand_as(blocks), upper=False, unitriangular=True)
    return from_chunks(inverses.transpose(2, 3), A.shape[1]).to(A.dtype).contiguous()

"""Scans, gates and shifts."""

from popcorn.declare.manifest import Adapter, Limit, at_most


def one_of(dim: str, *sizes: int) -> Limit:
    return Limit(f"needs {dim} in {sizes}", lambda case: case.dims[dim] in sizes)


# A chunk is one block, and a block's sides are powers of two.
_CHUNK = one_of("chunk_size", *(2**power for power in range(9)))
# One block holds a whole row.
_ROW = at_most("hidden", 16384)

ADAPTERS: tuple[Adapter, ...] = (
    Adapter("chunk_global_cumsum", "utilities:chunk_global_cumsum"),
    Adapter("chunk_local_cumsum", "utilities:chunk_local_cumsum", (_CHUNK,)),
    Adapter("kda_gate", "utilities:kda_gate", (at_most("key_dim", 1024),)),
    Adapter("kda_gate_cumsum", "utilities:kda_gate_cumsum", (_CHUNK,)),
    Adapter("logsumexp", "utilities:logsumexp"),
    Adapter("mean_pooling", "utilities:mean_pooling", (_CHUNK,)),
    Adapter("solve_tril", "utilities:solve_tril", (one_of("block_size", 16, 32, 64),)),
    Adapter("rwkv7_addcmul", "rwkv:rwkv7_addcmul", (_ROW,)),
    Adapter("rwkv7_gate_output", "rwkv:rwkv7_gate_output", (at_most("head_dim", 1024),)),
    Adapter("rwkv7_k_update", "rwkv:rwkv7_k_update", (_ROW,)),
    Adapter("token_shift", "rwkv:token_shift"),
)

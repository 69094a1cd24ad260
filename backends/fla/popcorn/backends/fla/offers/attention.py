"""Softmax attention and its variants."""

from popcorn.backends.fla.offers.utilities import one_of
from popcorn.declare.manifest import Adapter, Limit, at_most, option_is
from popcorn.kernels._attention_limits import ONE_DTYPE, little_padding

_POWERS_OF_TWO = (16, 32, 64, 128, 256)


def _tile(dim: str) -> Limit:
    """These kernels round a width up to a power of two, and a matrix product needs 16."""
    return Limit(f"needs 8 < {dim} <= 256", lambda case: 8 < case.dims[dim] <= 256)


_USUAL = (ONE_DTYPE, at_most("head_dim", 256))
_CAUSAL = (*_USUAL, option_is("causal", True), option_is("softcap", None))
_LENGTHS = Limit("needs seq >= kv_seq / 2", little_padding)
_SPARSE = (
    ONE_DTYPE,
    one_of("block_size", *_POWERS_OF_TWO),
    Limit(
        f"needs q_heads / kv_heads in {_POWERS_OF_TWO}",
        lambda case: case.dims["q_heads"] // case.dims["kv_heads"] in _POWERS_OF_TWO,
    ),
)
_FEW_BLOCKS = Limit(
    "needs block_count <= block_size / 2", lambda case: 2 * case.dims["block_count"] <= case.dims["block_size"]
)

ADAPTERS: tuple[Adapter, ...] = (
    Adapter("attn", "attention:attn", (*_CAUSAL, _LENGTHS)),
    Adapter("attn_varlen", "attention:attn_varlen", _CAUSAL),
    Adapter("forgetting_attn", "attention:forgetting_attn", _USUAL),
    Adapter("wall_attn", "attention:wall_attn", _USUAL),
    Adapter("path_attn", "attention:path_attn", (ONE_DTYPE, one_of("head_dim", *_POWERS_OF_TWO[:-1]))),
    Adapter("deltaformer", "attention:deltaformer", (ONE_DTYPE, one_of("head_dim", *_POWERS_OF_TWO))),
    Adapter("nsa", "sparse_attention:nsa", (*_SPARSE, _tile("head_dim"), _FEW_BLOCKS)),
    Adapter("nsa_compression", "sparse_attention:nsa_compression", (*_SPARSE, _tile("key_dim"), _tile("value_dim"))),
)

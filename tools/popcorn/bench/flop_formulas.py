"""The matrix FLOPs of the built-in ops whose reference does other work than a kernel must: it masks, or it loops."""

from collections.abc import Callable

from popcorn.declare.case import Case
from popcorn.declare.spec import OpSpec


def _product(multiplications: int, case: Case, *factors: set[str]) -> int:
    """Each factor is the set of inputs that it comes from. A backward repeats the product for each that learns."""
    return 2 * multiplications * (1 + sum(not factor.isdisjoint(case.grad) for factor in factors))


def _attention(case: Case, pairs: int) -> int:
    """Scores, then a weighted sum, over the `pairs` of a query and a key that one head sees in the whole batch."""
    dims = case.dims
    pairs *= dims.get("q_heads", dims.get("heads", 0))
    keys, values = (dims.get(name, dims.get("head_dim", 0)) for name in ("key_dim", "value_dim"))
    scores = _product(pairs * keys, case, {"q"}, {"k"})
    return scores + _product(pairs * values, case, set(case.dtypes) - {"v"}, {"v"})


def _pairs(queries: int, keys: int, causal: bool, window: int | None) -> int:
    """The last query stands at the last key."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    def up_to(ahead: int) -> int:
        """The pairs whose key is at most this far ahead of its query."""
        last = keys + ahead
        return triangle(last) - triangle(last - queries) - triangle(ahead) + triangle(ahead - queries)

    reach = window or queries + keys
    return up_to(0 if causal else reach - 1) - up_to(-reach)


def _masked(case: Case) -> int:
    dims, options = case.dims, case.options
    pairs = _pairs(
        dims["seq"], dims.get("kv_seq", dims["seq"]), options.get("causal", True), options.get("window_size")
    )
    return _attention(case, dims["batch"] * pairs)


def _packed(case: Case) -> int:
    """A case does not hold the sequences' lengths. Equal ones are the least work."""
    count, options = case.dims["boundaries"] - 1, case.options
    length, longer = divmod(case.dims["total"], count)
    short, long = (_pairs(size, size, options["causal"], options["window_size"]) for size in (length, length + 1))
    return _attention(case, (count - longer) * short + longer * long)


def _cached(case: Case) -> int:
    """A case does not hold the spans, so its cache counts as full."""
    pairs = _pairs(1, case.dims["capacity"] + 1, True, case.options["window_size"])
    return _attention(case, case.dims["batch"] * pairs)


def _neighbourhood(case: Case) -> int:
    dims = case.dims
    reach = dims["kernel_size"] // 2
    pairs = sum(max(dims["seq"] - abs(step) * dims["dilation"], 0) for step in range(-reach, reach + 1))
    return _attention(case, dims["batch"] * pairs)


def _finished_blocks(case: Case) -> int:
    """A block is seen by the queries from its last token on."""
    seq, size = case.dims["seq"], case.dims["block_size"]
    return _attention(case, case.dims["batch"] * sum(seq - end + 1 for end in range(size, seq + 1, size)))


def _convolved(case: Case) -> int:
    """Only the outputs on and under the diagonal are kept."""
    dims = case.dims
    side = dims["seq"] + 2 * case.options["padding"] - dims["kernel_size"] + 1
    outputs = dims["batch"] * dims["out_channels"] * _pairs(side, side, True, None)
    return _product(outputs * dims["channels"] * dims["kernel_size"] ** 2, case, {"scores"}, {"weight"})


def _experts(case: Case) -> int:
    dims = case.dims
    each = dims["batch"] * dims["seq"] * dims["top_k"] * dims["hidden"] * dims["intermediate"]
    gate_and_up = sum(_product(each, case, {"x"}, {weight}) for weight in ("gate_weight", "up_weight"))
    return gate_and_up + _product(each, case, {"x", "gate_weight", "up_weight"}, {"down_weight"})


def _routed(case: Case) -> int:
    dims = case.dims
    each = dims["..."] * dims["top_k"] * dims["hidden"] * dims["intermediate"]
    gate_and_up = _product(2 * each, case, {"x"}, {"gate_up_weight"})
    return gate_and_up + _product(each, case, {"x", "gate_up_weight", "gate_up_bias"}, {"down_weight"})


FORMULAS: dict[str, Callable[[Case], int]] = {
    **dict.fromkeys(("attn", "forgetting_attn", "wall_attn", "based", "rebased"), _masked),
    "attn_varlen": _packed,
    "decode_attn": _cached,
    "neighborhood_attn": _neighbourhood,
    "nsa_compression": _finished_blocks,
    "multi_token_attention": _convolved,
    "momoe": _experts,
    "experts": _routed,
}


def formula_for(spec: OpSpec) -> Callable[[Case], int] | None:
    return FORMULAS.get(spec.name) if spec.reference.__module__.startswith("popcorn.kernels.") else None

"""The calls whose kernels `ahead_of_time.py` compiles. Each function of `CALLS` gives an op's cases."""

from popcorn.backends.popcorn import MANIFEST, configs
from popcorn.declare.plan import check_cases, dims_for, usual_case

OFFERED = [
    (adapter.op, f"popcorn:{adapter.variant}" if adapter.variant else "popcorn")
    for adapter in MANIFEST.adapters
    if not adapter.plain_torch
]
ATTENTION = ("attn", "attn_varlen")
# These have no backward.
DECODING = ("decode_attn", "decode_glu", "decode_qkv")
SLOW_TO_COMPILE = (*ATTENTION, *DECODING, "norm_rope", "experts", "gated_delta_rule", "causal_conv1d", "mamba2_scan")
FLOAT8 = ("float8_linear", "float8_qkv", "float8_mlp", "float8_norm")
NORMS = ("rms_norm", "add_rms_norm", "layer_norm", "rms_norm_gated")
LIKE_ANOTHER = ("geglu", "rotary_embedding", "selective_log_softmax", "attn")
MIXED, FLOAT32 = ("bfloat16", "bfloat16", "float32"), ("float32",) * 3
GPT_OSS = {"gate_up_bias": True, "down_bias": True, "interleaved": True, "limit": 7.0}


def thin(spec, tokens, **fixed):
    """The first model's dims, cut to what a CPU draws and multiplies quickly."""
    model = spec.sizes.models[0]
    most = 256 if "intermediate" in model else 4096
    return dims_for(spec, tokens, {n: 1001 if n == "vocab" else min(size, most) for n, size in model.items()} | fixed)


def usual(spec):
    """A model's training step and, where that has kernels of its own, its decoding and a row wider than any tile."""
    # A thinner row of float8s leaves each thread too few bytes for a wide load.
    widths = {"hidden": 2048} if spec.name == "float8_mlp" else {}
    dims = thin(spec, 48 if spec.name in SLOW_TO_COMPILE else 4, **widths)
    yield usual_case(spec, dims, "bfloat16", spec.name not in DECODING)
    if spec.name in DECODING:
        yield usual_case(spec, thin(spec, 1), "bfloat16", False)
    if len(spec.dims) == 2 and spec.name not in FLOAT8:
        yield usual_case(spec, dims | {spec.widths[0]: 40000}, "float32", True)
    if "states" in spec.dims:
        yield usual_case(spec, thin(spec, 1), "bfloat16", False, {"initial_state": True, "output_final_state": True})
    if spec.name == "experts":
        yield usual_case(spec, dims, "bfloat16", True, GPT_OSS)


def quick(spec):
    return () if spec.name in (*SLOW_TO_COMPILE, *FLOAT8) else usual(spec)


def checks(spec):
    return [item.case for item in check_cases(spec, "cuda") if item.thorough]


def sizes(spec):
    """Tokens and dims that between them reach every tile, first those that ask the most of a card."""
    match spec.name:
        case "attn" | "attn_varlen":
            return [(48, {"q_heads": 2, "kv_heads": 1, "head_dim": width}) for width in (256, 128, 64)]
        case "decode_attn":
            return [(1, {"q_heads": 64, "kv_heads": 1, "head_dim": width}) for width in (256, 128, 64)]
        case "decode_glu" | "decode_qkv":
            return [(tokens, {"hidden": 4096}) for tokens in (64, 32, 16, 1)]
        case "gated_delta_rule":
            widths = (256, 512), (128, 128), (64, 64), (255, 67)
            return [(48, {"heads": 1, "value_heads": 2, "key_dim": k, "value_dim": v}) for k, v in widths]
        case "mamba2_scan":
            widths = (128, 256), (128, 128), (64, 256), (64, 128)
            return [(48, {"heads": 2, "groups": 1, "head_dim": p, "state_dim": n}) for p, n in widths]
        case "causal_conv1d":
            return [(48, {"width": 8}), (48, {"width": 4}), (48, {"channels": 1001})]
        case "experts":
            return [(600, {"experts": 2, "top_k": 2, "hidden": hidden}) for hidden in (256, 255)]
        case "momoe":
            return [(tokens, {"experts": 2, "top_k": 2}) for tokens in (600, 64, 4)]
        case "rope" | "norm_rope":
            return [(4, {"head_dim": width}) for width in (1024, 256, 128, 64)]
        case "rotary_embedding":
            return [(4, {"head_dim": width, "half": width // 2}) for width in (1024, 128, 64)]
        case "swiglu" | "geglu" | "swiglu_mlp" | "lora_mlp":
            return [(4, {})]
        case "float8_linear" | "float8_qkv":
            return [(4, {"hidden": 16384} | dict.fromkeys(spec.dims[2:], 48))]
        case "float8_mlp":
            return [(4, {"hidden": 32, "intermediate": width}) for width in (8192, 14336)]
        case "float8_norm":
            return [(4, {"hidden": width}) for width in (8192, 6144, 4096, 2048, 1024, 512, 256, 128)]
    if "vocab" in spec.dims:
        return [(tokens, {"hidden": 16, "vocab": 32768}) for tokens in (4, configs.LOSS_FEW_ROWS)]
    widths = [*reversed(configs.SOFTMAX)] if spec.name == "softmax" else [6144, 16384, *configs.NORM_FORWARD]
    return [(4, {spec.widths[0]: width}) for width in dict.fromkeys([*widths[:2], 40000, *widths])]


def mixed(spec, tokens, fixed, mix, present, grad=True):
    """`mix` has the dtypes of the first tensor, the other activations and the parameters."""
    changes = {param.name: present for param in spec.tensors if param.optional}
    if present and spec.name == "experts":
        changes |= GPT_OSS
    if present and spec.name in (*ATTENTION, "decode_attn"):
        changes["softcap"] = 30.0
    if spec.name in DECODING:
        return usual_case(spec, thin(spec, tokens, **fixed), mix[0], False, changes)
    case = usual_case(spec, thin(spec, tokens, **fixed), "float32", grad, changes)
    floats = [param for param in spec.present(case) if param.floating]
    dtypes = {param.name: mix[1 if spec.has_length(param) else 2] for param in floats} | {floats[0].name: mix[0]}
    autocast = mix[0] if spec.follows_autocast and mix[0] != "float32" else None
    return case._replace(dtypes=case.dtypes | dtypes, autocast=autocast)


def worst(spec):
    """The widest tiles, in the dtypes that need the most shared memory."""
    if spec.name in LIKE_ANOTHER:
        return
    (tokens, fixed), *others = sizes(spec)
    yield mixed(spec, tokens, fixed, MIXED, True)
    if spec.name in (*NORMS, "momoe", "mamba2_scan"):
        yield mixed(spec, tokens, fixed, FLOAT32, True)
    if spec.name in NORMS:
        yield mixed(spec, *others[0], MIXED, True)
    if "states" in spec.dims:
        yield mixed(spec, 1, fixed, MIXED, False, grad=False)


def sweep(spec):
    """Every tile, in each size of dtypes, with the optional tensors and once without, and decoding.

    What is slow to compile gets all that at its widest alone. float16 needs what bfloat16 does, but for the scan,
    which multiplies it in float32.
    """
    mixes = [MIXED, FLOAT32, ("bfloat16", "float32", "float32")]
    mixes += [("float16", "float16", "float32")] if spec.name == "mamba2_scan" else []
    for place, (tokens, fixed) in enumerate(sizes(spec)):
        if place and spec.name in SLOW_TO_COMPILE:
            yield mixed(spec, tokens, fixed, MIXED, True)
            continue
        yield mixed(spec, tokens, fixed, ("bfloat16",) * 3, False)
        yield from (mixed(spec, tokens, fixed, mix, True) for mix in mixes)
        if "states" in spec.dims or spec.name == "experts":
            yield mixed(spec, 1, fixed, MIXED, False, grad=False)


def lengths(spec):
    """After 48 tokens: one, and counts on both sides of every multiple that Triton or a tile could notice.

    Counts of heads and of choices, and a window, change too where no kernel is to depend on them.
    """
    numbers = {48: 2, 1: 1, 2: 16, 15: 3, 16: 2, 17: 16, 33: 1, 127: 3, 128: 2, 511: 1, 513: 1, 1000: 1, 2051: 1}
    for tokens, number in numbers.items():
        fixed, changes = {}, {}
        match spec.name:
            case "attn_varlen":
                fixed = {"q_heads": number, "kv_heads": 1}
                changes = {"causal": number != 1, "window_size": None if number == 2 else number}
            case "experts":
                fixed, changes = {"top_k": number}, GPT_OSS
            case "gated_delta_rule":
                fixed = {"heads": number, "value_heads": number * (1 + tokens % 2)}
            case "mamba2_scan":
                fixed = {"heads": number}
            case "causal_conv1d":
                fixed = {"channels": 64 * number}
            case "decode_attn":
                fixed = {"q_heads": 2, "kv_heads": 1, "batch": tokens, "capacity": number**2}
                changes = {"window_size": None if number == 2 else number}
            case "rope":
                fixed = {"q_heads": 4, "kv_heads": 2}
            case "float8_mlp" | "float8_norm":
                fixed = dict.fromkeys(spec.widths, 256)
            case "rms_norm" | "add_rms_norm" | "swiglu" | "geglu" | "linear_cross_entropy" | "linear_logprobs":
                fixed = dict.fromkeys(spec.widths, 256)
            case _:
                return
        yield usual_case(spec, thin(spec, tokens, **fixed), "bfloat16", spec.name not in DECODING, changes)


CALLS = {calls.__name__: calls for calls in (usual, quick, checks, worst, sweep, lengths)}

"""A base model's twin for decoding: the same weights and code, with its attentions and MLPs on the decoding ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from popcorn.hf.attending import window_cap_and_sinks
from popcorn.hf.attention import attention_forward, through
from popcorn.hf.decode.cache import Pending
from popcorn.hf.decode.held import Uncapturable
from popcorn.hf.float8 import is_float8
from popcorn.hf.lora import around_attention
from popcorn.hf.mlp import GATES, MlpForm, mlp_forward
from popcorn.hf.rebind import rebound
from popcorn.hf.rotation import STYLES, rotate, with_head_norms
from popcorn.hf.stand_in import QKV, stand_in, together
from popcorn.hf.swap import Forward, own_recipe, stock_class
from popcorn.kernels import decode_attn, decode_glu, decode_qkv
from popcorn.nn.operand import operand_dtype


def twin_of(module: Any, defers: bool) -> Any:
    """With `defers`, the rotation is left to attention's kernel."""
    if module is None or not module._modules:
        return module
    twin, (maker, *variant) = stand_in(module, {}), own_recipe(module) or (None,)
    vars(twin).pop("forward", None)
    if maker is attention_forward:
        stock: Any = stock_class(module)
        forward = _attention_forward(stock, defers, *variant)
        vars(twin)["forward"] = functools.partial(forward, stand_in(module, _projections(module)))
    elif _is_plain_mlp(module):
        vars(twin)["forward"] = functools.partial(_mlp, module, variant[0])
    else:
        vars(twin)["_modules"] = {name: twin_of(child, defers) for name, child in module._modules.items()}
    return twin


def ops_of(base: Any) -> set[str]:
    """The decoding ops that its twin would call."""
    attentions = (each for each in base.modules() if own_recipe(each)[:1] == (attention_forward,))
    products = {decode_qkv: any(map(_projections, attentions)), decode_glu: any(map(_is_plain_mlp, base.modules()))}
    return {decode_attn.name, *(op.name for op, is_called in products.items() if is_called)}


def _is_plain(layer: Any) -> bool:
    return (type(layer) is nn.Linear or is_float8(layer)) and layer.weight.is_contiguous()


def _casts_nothing(x: Tensor, *layers: Any) -> bool:
    return all(x.dtype is layer.weight.dtype is operand_dtype(layer.weight) for layer in layers)


def _is_plain_mlp(mlp: Any) -> bool:
    if (made := own_recipe(mlp))[:1] != (mlp_forward,) or made[-1] != MlpForm():
        return False
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    return all(map(_is_plain, layers)) and layers[0].bias is layers[1].bias is None


def _mlp(mlp: Any, gate: str, *args: Tensor, **kwargs: Tensor) -> Any:
    (x,), layers = (*args, *kwargs.values()), (mlp.gate_proj, mlp.up_proj)

    def in_turn(*_: Any) -> Any:
        return GATES[gate](*(layer(x) for layer in layers))

    if not _casts_nothing(x, *layers):
        return mlp.down_proj(in_turn())
    return mlp.down_proj(decode_glu.lean(x, *(layer.weight for layer in layers), gate, otherwise=in_turn))


def _projections(attention: Any) -> dict[str, Callable[[Tensor], Any]]:
    layers = [attention._modules.get(name) for name in QKV]
    if not all(map(_is_plain, layers)) or len({layer.in_features for layer in layers}) > 1:
        return {}

    def project(x: Tensor) -> Any:
        def in_turn(*_: Any) -> list[Tensor]:
            return [F.linear(x, layer.weight, layer.bias) for layer in layers]

        parameters = (getattr(layer, name) for name in ("weight", "bias") for layer in layers)
        return decode_qkv.lean(x, *parameters, otherwise=in_turn) if _casts_nothing(x, *layers) else in_turn()

    return together(QKV, project)


@functools.cache
def _attention_forward(stock: Any, defers: bool, styles: Any, unmasked: bool, lora: bool, head_norms: bool) -> Forward:
    """The last four are the variant of the patched forward."""
    functions = {name: _defer if defers and style == "halves" else STYLES[style].function for name, style in styles}
    forward = rebound(stock.forward, **functions, **through(stock, _attend))
    forward = around_attention(forward) if lora else forward
    return with_head_norms(forward) if head_norms else forward


class _Unrotated:
    """Takes the place of a rotated tensor, on its way to the attention function. Any other use of it raises."""

    def __init__(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        self.heads, self.tables = heads, (cos, sin)


def _defer(q: Tensor, k: Tensor, cos: Any, sin: Tensor) -> Any:
    if type(cos) is Tensor and cos.shape == (len(q), 1, q.shape[3]) and q.dtype is k.dtype is cos.dtype:
        return _Unrotated(q, cos, sin), _Unrotated(k, cos, sin)
    return rotate(q, k, cos, sin)


def _attend(own: Any, module: Any, q: Any, pending: Pending, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    if options.get("dropout"):
        raise Uncapturable("its attention has dropout, and the model is in training mode")
    layer, k = pending.layer, pending.key
    if type(q) is _Unrotated:
        q, k, tables = q.heads, k.heads, q.tables
    else:
        tables = layer.unturned
    window, softcap, sinks = window_cap_and_sinks(own, module, options)
    # A sliding layer of the cache forgets keys, whatever the attention's own window.
    window = min(filter(None, (window, layer.window)), default=None)
    dtype = layer.keys.dtype
    q, k, v, cos, sin = (each.squeeze(-2).to(dtype) for each in (q, k, v, *tables))
    output, key = decode_attn.lean(
        q, k, v, layer.keys, layer.values, layer.starts, layer.ends, cos, sin, options.get("scaling"), window, softcap,
        None if sinks is None else sinks.to(dtype), otherwise=decode_attn.reference,
    )  # fmt: skip
    layer.newest = key, v
    return output[:, None], None

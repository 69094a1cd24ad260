"""Puts the linear layers of a patched model's attentions and MLPs in float8, and fuses what surrounds them."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from popcorn.hf import attention, float8, mlp, norms, swap
from popcorn.hf.outlook import Widths
from popcorn.hf.replica import is_linear, unwrapped
from popcorn.hf.report import PatchReport
from popcorn.hf.rules.base import keeps_state
from popcorn.hf.stand_in import QKV
from popcorn.kernels import _float8_weights

# The report names every attention and every MLP under these, whether it replaced them or not.
_OWNERS = ("attn", *mlp.GATES)


def require_device(model: nn.Module) -> None:
    if widths := Widths.of(model):
        float8.require_float8(widths.place())


def convert(model: nn.Module, report: PatchReport) -> None:
    names = {module: name for name, module in model.named_modules()}
    owners = {name for switch in _OWNERS for found in (report.replaced, report.left) for name in found.get(switch, ())}
    converted = [module for module, name in names.items() if name in owners and _convert_layers(module, names, report)]
    if "float8" not in report.replaced | report.left:
        report.left["float8"] = {"": "no attention or gated MLP in it has linear layers"}
    for module in converted:
        _fuse(module)
    for layer in names:
        if swap.own_recipe(layer)[:1] == (norms.layer_forward,):
            _hand_over(layer, converted)


def release(module: Any) -> None:
    if swap.recipe(module)[:1] == (float8.linear_forward,) and type(module.weight) is nn.Parameter:
        _float8_weights.release(module.weight)


def _obstacle(linear: Any) -> str | None:
    if swap.stock_class(linear) is not nn.Linear or is_parametrized(linear) or swap.obstacle(linear):
        return "it is not torch's own plain linear layer"
    if not (float8.is_sharded(linear) or type(linear.weight) in (nn.Parameter, Tensor)):
        return "its weight is quantised, or split among ranks by something other than FSDP"
    return "16 does not divide its widths" if linear.in_features % 16 or linear.out_features % 16 else None


def _convert_layers(owner: nn.Module, names: dict[nn.Module, str], report: PatchReport) -> bool:
    """Returns whether any is now in float8. An adapter's own small layers stay as they are."""
    children = (unwrapped(child) for child in owner.children())
    linears = [getattr(child, "get_base_layer", lambda child=child: child)() for child in children if is_linear(child)]
    for linear in map(unwrapped, linears):
        if reason := _obstacle(linear):
            report.left.setdefault("float8", {})[names[linear]] = reason
        elif not swap.is_swapped(linear):
            swap.swap(linear, nn.Linear, float8.linear_forward)
            report.replaced.setdefault("float8", []).append(names[linear])
    return any(map(float8.is_float8, owner.modules()))


def _swap_again(module: nn.Module, maker: swap.Maker, *variant: Any) -> None:
    swap.restore(module)
    swap.swap(module, swap.stock_class(module), maker, *variant)


def _shares_input(module: nn.Module) -> bool:
    """Whether its q, k and v have one width of input, and a stand-in may run its forward."""
    stock = swap.stock_class(module)
    widths = {getattr(module._modules.get(name), "in_features", name) for name in QKV}
    return len(widths) == 1 and not (attention.interface_obstacle(stock) or keeps_state(stock.forward))


def _fuse(module: nn.Module) -> None:
    made = swap.own_recipe(module)
    if made[:1] == (mlp.mlp_forward,) and made[-1].up and not made[-1].limit:
        _swap_again(module, float8.around_mlp, tuple(made[-1][:3]), *made)
    elif made[:1] == (attention.attention_forward,) and _shares_input(module):
        _swap_again(module, float8.around_attention, *made)


def _hand_over(layer: Any, converted: list[nn.Module]) -> None:
    """Tells the norm before each converted module to round for it."""
    maker, gemma, phi, norm_class, form, *rest = swap.own_recipe(layer)
    readers = {name for name, child in layer.named_children() if unwrapped(child) in converted}
    for reader, name in (("self_attn", "input_layernorm"), ("mlp", norms.fused_norm_name(gemma))):
        if reader in readers and (own := norms.plain_form(layer._modules[name])):
            _swap_again(layer._modules[name], norms.norm_forward, False, own._replace(float8=True))
    if "mlp" in readers:
        _swap_again(layer, maker, gemma, phi, norm_class, form._replace(float8=True), *rest)

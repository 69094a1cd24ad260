"""Gives one module another forward, by moving it to a subclass of its own class.

Unlike a method stored on the instance, a class survives `deepcopy` and `DataParallel`, and compiles like any other.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

# The code that torch 2.5's Dynamo generates for a forward looks this name up among the forward's globals.
import torch  # noqa: F401
from torch.nn import Module
from torch.nn.modules import module as every_module

from popcorn.hf.wrappers import chain, home, redirected

Forward = Callable[..., Any]
# Takes the stock class and a variant's settings, and returns the new forward, which may bring `other_methods`.
Maker = Callable[..., Forward]
_DECORATORS = ("transformers.", "kernels.")


def by_name(names: Sequence[str], args: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, args))  # noqa: B905 - torch 2.5's Dynamo fails on strict=False


@functools.cache
def _subclass(base: Any, stock: Any, maker: Maker, variant: tuple[Any, ...]) -> type[Any]:
    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        return _rebuild, (base, stock, maker, variant), self.__getstate__()

    patched = maker(stock, *variant)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        # Whoever kept this function, as a wrapper does, gets the module's own forward once it has been unpatched.
        return (patched if isinstance(self, kind) else type(self).forward)(self, *args, **kwargs)

    # Dynamo keeps its compiled graphs on the code object.
    forward.__code__ = forward.__code__.replace()
    # transformers reads a model's class name, its module and its forward's signature. accelerate would strip the patch
    # along with its own wrapper, if `__wrapped__` led past it.
    del functools.update_wrapper(forward, stock.forward, updated=()).__wrapped__
    vars(forward)["__signature__"] = inspect.signature(stock.forward)
    members = {"forward": forward, "_popcorn_base": base, "__module__": base.__module__, "__doc__": base.__doc__}
    members |= {"_popcorn_recipe": (maker, *variant), **getattr(patched, "other_methods", {})}
    if base.__reduce_ex__ is object.__reduce_ex__:
        members["__reduce_ex__"] = reduce
    kind = type(base.__name__, (base,), members)
    return kind


def _rebuild(base: Any, stock: Any, maker: Maker, variant: tuple[Any, ...]) -> Module:
    """Pickles name this function and the makers, so they cannot move."""
    module: Module = object.__new__(_subclass(base, stock, maker, variant))
    return module


@functools.cache
def _extended(kind: Any, methods: Callable[[Any], dict[str, Any]]) -> type[Any]:
    base, made = vars(kind).get("_popcorn_base", kind), vars(kind).get("_popcorn_recipe", ())
    members = {"_popcorn_base": base, "_popcorn_recipe": made, "__module__": base.__module__, "__doc__": base.__doc__}

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        inner = kind.__reduce_ex__(self, protocol)[:2] if made else (kind.__new__, (kind,))
        return _rebuild_extended, (*inner, methods), self.__getstate__()

    if base.__reduce_ex__ is object.__reduce_ex__:
        members["__reduce_ex__"] = reduce
    return type(base.__name__, (kind,), members | methods(base))


def _rebuild_extended(make: Callable[..., Module], arguments: tuple[Any, ...], methods: Any) -> Module:
    """Pickles name this function and `methods`, so they cannot move."""
    extend(module := make(*arguments), methods)
    return module


def extend(module: Any, methods: Callable[[Any], dict[str, Any]]) -> None:
    """Gives it the methods made for its unpatched class, beside any new forward. `restore` undoes both."""
    module.__class__ = _extended(module.__class__, methods)


def is_swapped(module: Module) -> bool:
    return hasattr(type(module), "_popcorn_base")


def recipe(module: Any) -> tuple[Any, ...]:
    """The maker of its forward and the variant, also through a wrapper that passes attributes on."""
    return getattr(module, "_popcorn_recipe", ())


def own_recipe(module: Module) -> tuple[Any, ...]:
    """The same, but empty for a wrapper, or for a class that FSDP has derived from the patched one."""
    return vars(type(module)).get("_popcorn_recipe", ())  # type: ignore[no-any-return]


def stock_class(module: Module) -> type[Any]:
    """The class whose forward it has, under any decorators and any patch."""
    kinds: list[Any] = [kind for kind in type(module).__mro__ if "forward" in vars(kind)]
    kinds = [kind for kind in kinds if not hasattr(kind, "_popcorn_base")]
    innermost = chain(kinds[0].forward)[-1]
    return [kind for kind in kinds if chain(kind.forward)[-1] is innermost][-1]  # type: ignore[no-any-return]


def obstacle(module: Module) -> str | None:
    """Why a call of this module may do more than its class's forward shows."""
    stock, own, links = stock_class(module), vars(module), chain(type(module).forward)
    # accelerate keeps the forward that it wraps, to move tensors between devices around it.
    called = own.get("_old_forward") or own.get("forward") or module.forward
    reachable = redirected(called, module, links, obstacle) is not called
    # transformers decorates its forwards, some through its `kernels` library, and a layer's again in a subclass.
    homes = [home(link) for link in links]
    own_code = homes[-1] == stock.__module__ and all(each.startswith(_DECORATORS) for each in homes[:-1])
    # Whoever overrides a library's forward has a reason, even one that no probe can see.
    library = stock.__module__.startswith("transformers")
    overrides = not library and any("forward" in vars(kind) for kind in stock.__mro__[1:] if kind is not Module)
    return None if reachable and own_code and not overrides else "its forward is not transformers' own"


def swap(module: Any, stock: Any, maker: Maker, *variant: Any) -> None:
    _move(module, _subclass(module.__class__, stock, maker, variant))


def restore(module: Any) -> None:
    _move(module, _without_patch(module.__class__))


@functools.cache
def _without_patch(kind: Any) -> Any:
    if "_popcorn_base" in vars(kind):
        return kind._popcorn_base
    if not hasattr(kind, "_popcorn_base"):
        return kind
    # FSDP2 derived a class of its own from the patched one. Any forward there only wraps the patched forward.
    members = {name: member for name, member in vars(kind).items() if name != "forward"}
    return type(kind.__name__, tuple(map(_without_patch, kind.__bases__)), members)


def _move(module: Module, kind: type[Any]) -> None:
    before = chain(type(module).forward)
    module.__class__ = kind
    vars(module).update({name: redirected(value, module, before, kind.forward) for name, value in vars(module).items()})


def is_plain(module: Module) -> bool:
    """Whether nothing would notice if the module's work were done without calling it."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and ("forward" not in module.__dict__ or keeps_forward(module))


def keeps_forward(module: Module) -> bool:
    """Earlier releases of transformers leave it on the instance, once they have collected a layer's outputs."""
    forward = module.forward
    return type(forward) is MethodType and forward.__self__ is module and forward.__func__ is type(module).forward


def all_modules_have_hooks() -> bool:
    forward = every_module._global_forward_hooks or every_module._global_forward_pre_hooks
    return bool(forward or every_module._global_backward_hooks or every_module._global_backward_pre_hooks)

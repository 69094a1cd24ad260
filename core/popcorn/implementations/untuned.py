"""A library's Triton kernels take one configuration each, in place of compiling and racing dozens.

That is the one with which they are judged. It holds in a call through Popcorn and in that call's backward, while the
library searches as usual for whoever calls it directly.
"""

import copy
import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from popcorn.torch_private import running_node

# As a local version label, it keeps the library's version in range, and says how a record was made.
LABEL = "untuned"
# Lets the libraries search in calls through Popcorn too.
SWITCH = "POPCORN_AUTOTUNE"
_USUAL = {"num_warps": 4, "num_stages": 2}


class _Calling(threading.local):
    package: str | None = None


_calling = _Calling()
# The packages that search for nobody in this process.
everywhere: set[str] = set()


def labelled(version: str) -> str:
    return version if version.endswith(LABEL) else f"{version}{'.' if '+' in version else '+'}{LABEL}"


def usual_first(configs: Sequence[Any]) -> list[Any]:
    """By distance from four warps, two stages, and the middle of each tile size on offer."""
    settings = [config.all_kwargs() for config in configs]

    def distance(setting: dict[str, Any]) -> float:
        total = 0.0
        for name, value in setting.items():
            if type(value) is int and value > 0:
                offered = sorted({each[name] for each in settings if type(each.get(name)) is int and each[name] > 0})
                total += abs(math.log(value / _USUAL.get(name, offered[len(offered) // 2])))
        return total

    return [config for config, _ in sorted(zip(configs, settings, strict=True), key=lambda pair: distance(pair[1]))]


def _settling_copy(tuner: Any) -> Any:
    """Takes the first such configuration that runs. It shares no choice with `tuner`, in memory or on disk."""
    twin, kind = copy.copy(tuner), type(tuner)

    def run_once(call: Any, quantiles: Sequence[float]) -> list[float]:
        call()
        return [0.0] * len(quantiles)

    def prune_configs(kwargs: dict[str, Any]) -> list[Any]:
        twin.settled = False
        return usual_first(kind.prune_configs(twin, kwargs))

    def bench_until_one_runs(*args: Any, **kwargs: Any) -> Any:
        times = [math.inf] if twin.settled else kind._bench(twin, *args, **kwargs)
        twin.settled |= times[0] < math.inf
        return times

    twin.cache, twin.cache_results = {}, False
    twin.do_bench, twin.prune_configs, twin._bench = run_once, prune_configs, bench_until_one_runs
    return twin


def is_untuned(package: str) -> bool:
    if package == _calling.package or package in everywhere:
        return True
    return getattr(running_node(), "popcorn_untuned", None) == package


@functools.cache
def intercept_searches() -> None:
    from triton.runtime.autotuner import Autotuner

    search = Autotuner.run

    @functools.wraps(search)
    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_untuned((tuner.base_fn.__module__ or "").partition(".")[0]):
            return search(tuner, *args, **kwargs)
        if not hasattr(tuner, "popcorn_twin"):
            tuner.popcorn_twin = _settling_copy(tuner)
        return search(tuner.popcorn_twin, *args, **kwargs)

    Autotuner.run = run


def _nodes_of(values: Iterable[Any]) -> set[Any]:
    return {value.grad_fn for value in values if isinstance(value, Tensor)} - {None}


def _mark_backward(package: str, results: Any, arguments: Iterable[Any]) -> None:
    """The backward runs later and on another thread, so the call's own autograd functions carry the mark."""
    waiting = _nodes_of(results if isinstance(results, tuple) else (results,))
    seen = _nodes_of(arguments) | {None} if waiting else set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting.update(earlier for earlier, _ in node.next_functions)
            if isinstance(node, BackwardCFunction):
                vars(node)["popcorn_untuned"] = package


def without_search(package: str, function: Callable[..., Any]) -> Callable[..., Any]:
    intercept_searches()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        outer, _calling.package = _calling.package, package
        try:
            results = function(*args, **kwargs)
        finally:
            _calling.package = outer
        _mark_backward(package, results, (*args, *kwargs.values()))
        return results

    return call

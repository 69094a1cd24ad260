"""`fill --untuned`: a library's Triton kernels take one configuration each, in place of compiling and racing dozens."""

import functools
import math
from collections.abc import Sequence
from typing import Any

# As a local version label, it keeps the library's version in range, and ranks the record below a tuned one.
LABEL = "untuned"
_USUAL = {"num_warps": 4, "num_stages": 2}


def labelled(version: str) -> str:
    return f"{version}{'.' if '+' in version else '+'}{LABEL}"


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


@functools.cache
def skip_search(package: str) -> None:
    """For the rest of this process, `package`'s kernels take the first such configuration that runs."""
    from triton.runtime.autotuner import Autotuner

    prune, bench, from_disk = Autotuner.prune_configs, Autotuner._bench, getattr(Autotuner, "check_disk_cache", None)

    def owns(tuner: Any) -> bool:
        return bool(tuner.base_fn.__module__.partition(".")[0] == package)

    def run_once(call: Any, quantiles: Sequence[float]) -> list[float]:
        call()
        return [0.0] * len(quantiles)

    def prune_configs(tuner: Any, kwargs: dict[str, Any]) -> Any:
        if not owns(tuner):
            return prune(tuner, kwargs)
        tuner.do_bench, tuner.settled = run_once, False
        return usual_first(prune(tuner, kwargs))

    def bench_until_one_runs(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if owns(tuner) and tuner.settled:
            return [math.inf]
        times = bench(tuner, *args, **kwargs)
        tuner.settled = owns(tuner) and times[0] < math.inf
        return times

    def check_disk_cache(tuner: Any, key: Any, configs: Any, search: Any) -> Any:
        # The disk is shared with the user's own programs, which must not take this choice for a tuned one.
        return search() if owns(tuner) or from_disk is None else from_disk(tuner, key, configs, search)

    Autotuner.prune_configs, Autotuner._bench = prune_configs, bench_until_one_runs
    Autotuner.check_disk_cache = check_disk_cache

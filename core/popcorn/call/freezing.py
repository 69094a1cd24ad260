"""`popcorn.freeze` and `popcorn.load_frozen`."""

from popcorn.call.registry import KERNELS
from popcorn.call.settings import settings
from popcorn.errors import DispatchError
from popcorn.evidence.lines import Location
from popcorn.workload.frozen import Frozen, FrozenChoice


def freeze(path: Location) -> None:
    """Writes today's choice for each case that this process has dispatched. `load_frozen` makes them binding."""
    settings.look()
    with settings.lock:
        routers = [router for router in settings.routers if router.chooser.ranker.seen]
    routers = [router for router in routers if getattr(KERNELS.get(router.spec.name), "_router", None) is router]
    choices = list(settings.frozen.choices) if settings.frozen else []
    for router in () if settings.frozen else routers:
        router.look()
        for asked in list(router.chooser.ranker.seen.values()):
            choices.append(FrozenChoice.of(router.definition, router.chooser.order(*asked)[0], *asked))
    if not choices:
        raise DispatchError("nothing to freeze: run your step first, so that dispatch sees its calls")
    Frozen(path, choices).write()


def load_frozen(path: Location | None) -> None:
    """From now on, automatic dispatch runs what the file says. None goes back to ranking."""
    settings.look()
    settings.frozen = None if path is None else Frozen.read(path)
    settings.changed()

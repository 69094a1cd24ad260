"""Runs transformers' sampling loop on a stand-in for the model, whose call is a replay.

The loop waits for the GPU after each token, to learn whether to stop. So the next step starts as soon as its token is
chosen, on another stream, and the loop's Python and its wait go on beside it. After an early stop, one step is unused.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutput

from popcorn.hf.decode import capture
from popcorn.hf.decode.conditions import PREPARE, assumptions, dispatch_state, has_own, obstacle
from popcorn.hf.decode.held import HELD, Held, NotNow, Uncapturable
from popcorn.hf.decode.step import Start, Step
from popcorn.hf.decode.turns import TURNS
from popcorn.measure.faults import describe, is_out_of_memory, is_sticky

# A cache has room for this many new tokens, or for half as many again as it holds, and then grows.
HEADROOM, CAPACITY_UNIT = 1024, 256
_OTHER_LOOPS = {
    "_beam_search": "beam search is not captured",
    "_assisted_decoding": "assisted decoding is not captured",
}


def methods(stock: Any) -> dict[str, Any]:
    """Pickles name this function and the next."""
    return _methods(stock, True)


def methods_rotating_apart(stock: Any) -> dict[str, Any]:
    """For a model that works on its queries or keys after their rotation."""
    return _methods(stock, False)


def _methods(stock: Any, defers: bool) -> dict[str, Any]:
    @functools.wraps(stock._sample)
    def sample(self: Any, input_ids: Tensor, **given: Any) -> Any:
        held, config = HELD.setdefault(self, Held()), given["generation_config"]
        run = _Run(self, held, defers, given["stopping_criteria"])
        with TURNS.generating(), contextlib.ExitStack() as cleanup:
            if given.get("synced_gpus") or config.is_assistant:
                run.refuse("it generates in step with other ranks, or as another model's assistant")
            elif held.in_use.acquire(blocking=False):
                cleanup.callback(held.in_use.release)
            else:
                run.refuse("another call of generate is using its cache")
            return run.sample(stock._sample, input_ids, given)

    def uncaptured(name: str) -> Any:
        @functools.wraps(getattr(stock, name))
        def loop(self: Any, *args: Any, **kwargs: Any) -> Any:
            HELD.setdefault(self, Held()).note(_OTHER_LOOPS[name])
            with TURNS.generating():
                return getattr(stock, name)(self, *args, **kwargs)

        return loop

    return {"_sample": sample} | {name: uncaptured(name) for name in _OTHER_LOOPS}


class _Recorded(Step):
    def record(self, lane: capture.Lane, model: Any, defers: bool, start: Start) -> None:
        self.lane, (self.replay, logits) = lane, lane.record(self.work(model, defers, start))
        self.output = CausalLMOutput(logits=logits)

    def launch(self, tokens: Tensor) -> None:
        self.tokens.copy_(tokens)
        self.replay()


class _Criteria(StoppingCriteriaList):  # type: ignore[misc]
    """They are the first to see a new token."""

    def __init__(self, own: Any, run: "_Run") -> None:
        super().__init__(own)
        self._own, self._run = own, run
        self._only_read = all(type(each).__module__.startswith("transformers.") for each in own)

    def __call__(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        TURNS.give_way()
        if self._only_read:
            self._run.look_ahead(input_ids)
            return self._own(input_ids, *args, **kwargs)
        # Someone else's may rewrite the token.
        are_done = self._own(input_ids, *args, **kwargs)
        self._run.look_ahead(input_ids)
        return are_done


class _Run:
    """The model, as the loop of one call sees it. The prompt goes to the model itself."""

    def __init__(self, model: Any, held: Held, defers: bool, criteria: Any) -> None:
        self._model, self._held, self._defers = model, held, defers
        self._most_tokens = criteria.max_length or torch.inf
        self._positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or torch.inf
        self._step: _Recorded | None = None
        self._is_refused = self._is_ahead = False
        # transformers' own way from one step's inputs to the next is in the replay. Any other is run, and watched.
        self._is_watched = has_own(model, PREPARE)
        # The tokens in the cache once all steps that the loop has asked for are done, and those still to be chosen.
        self._length, self._to_come = 0, 0.0
        # The loop's arguments, and how many tokens their mask and positions lack.
        self._arguments: dict[str, Any] = {}
        self._lacking = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def sample(self, loop: Any, input_ids: Tensor, given: dict[str, Any]) -> Any:
        try:
            return loop(self, input_ids, **given | {"stopping_criteria": _Criteria(given["stopping_criteria"], self)})
        finally:
            if self._step:
                is_given = getattr(self._start.cache, "_is_user_defined", False)
                self._end(self._step, is_given or given["generation_config"].return_dict_in_generate)

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        prepare = functools.partial(self._model.prepare_inputs_for_generation, input_ids, *args, **kwargs)
        if not self._step:
            return prepare()
        try:
            if self._length == self._step.cache.capacity:
                self._grow(self._step)
            if not self._is_watched:
                return {"input_ids": input_ids[:, -1:]}
            self._start.require_alike(given := prepare())
            return given
        except Uncapturable as error:
            self.refuse(str(error))
        self._end(self._step, True)
        if self._lacking:
            update = self._model._update_model_kwargs_for_generation
            self._arguments |= update(CausalLMOutput(), self._arguments, num_new_tokens=self._lacking)
        return prepare(**self._arguments)

    def _update_model_kwargs_for_generation(self, outputs: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._step and not self._is_watched:
            self._arguments, self._lacking = model_kwargs, self._lacking + 1
            return model_kwargs
        return self._model._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kwargs)

    def look_ahead(self, input_ids: Tensor) -> None:
        self._to_come = self._most_tokens - input_ids.shape[1]
        # A step that is never asked for must not read past a table of learned positions.
        if self._step and self._to_come > 0 and self._length < min(self._step.cache.capacity, self._positions):
            self._step.launch(input_ids[:, -1:])
            self._is_ahead = True

    def __call__(self, **given: Any) -> Any:
        if not (self._step or self._is_refused):
            self._begin(given)
        if not (step := self._step):
            return self._model(**given)
        if not self._is_ahead:
            step.launch(given["input_ids"])
        step.lane.join()
        self._length, self._is_ahead = self._length + 1, False
        return step.output

    def _grow(self, full: _Recorded) -> None:
        self._held.step = None
        del full.replay
        step = self._recorded()
        step.take_over(full)
        self._held.step = self._step = step

    def _begin(self, given: dict[str, Any]) -> None:
        try:
            self._start = Start(given)
            self._length = self._start.length
            self._step = self._held_or_new()
        except Uncapturable as error:
            return self.refuse(str(error))
        self._held.note(None)
        self._step.begin(self._start)

    def refuse(self, reason: str) -> None:
        self._is_refused = True
        self._held.note(reason)

    def _end(self, step: _Recorded, cache_is_needed: bool) -> None:
        self._step = None
        step.lane.join()
        if cache_is_needed:
            step.cache.append_to(self._start.cache, self._start.length, self._length)
        step.lane.finish()

    def _held_or_new(self) -> _Recorded:
        held, start = self._held, self._start
        key = start.layout, start.settings, assumptions(self._model, start.layout.device)
        if held.key != (key, dispatch_state()):
            held.key, held.step, held.refusal = None, None, obstacle(self._model)
        # `release_graphs` may empty `held` at any time.
        step: _Recorded | None = held.step
        if step and step.cache.capacity < self._capacity():
            step = held.step = None
        try:
            step = held.step = step or (None if held.refusal else self._recorded())
        except NotNow:
            raise
        except Uncapturable as error:
            held.refusal = str(error)
        # Warming up may have checked a kernel.
        held.key = key, dispatch_state()
        if not step:
            raise Uncapturable(held.refusal)
        return step

    def _capacity(self) -> int:
        room = int(max(1, min(self._to_come, max(HEADROOM, self._length // 2))))
        return -(-(self._length + room) // CAPACITY_UNIT) * CAPACITY_UNIT

    def _recorded(self) -> _Recorded:
        lanes, layout = self._held.lanes, self._start.layout
        lane = lanes[layout.device] = lanes.get(layout.device) or capture.Lane(layout.device)
        try:
            with TURNS.alone():
                step = _Recorded(layout, self._capacity())
                step.record(lane, self._model, self._defers, self._start)
        except Exception as error:
            if isinstance(error, Uncapturable) or is_sticky(error):
                raise
            if is_out_of_memory(error):
                raise NotNow("the GPU has no room for a preallocated cache") from None
            raise Uncapturable(f"its capture raised {describe(error).splitlines()[0]}") from None
        return step

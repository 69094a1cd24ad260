"""Finds a training batch's padding, documents and labelled rows, from one copy to the host."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.hf.documents import DOCUMENTS, Documents, no_mask
from popcorn.hf.layers import FEATURES, FLAT, PACKED, layouts_of
from popcorn.hf.packing import FLASH, document_starts, lengths_between, may_make_cache
from popcorn.hf.swap import is_plain, is_swapped
from popcorn.hf.tokenwise import may_use_documents
from popcorn.hf.transfer import Readback, is_readable, to_device

# With more of the rows labelled, picking them out saves too little.
MOST_LABELLED = 0.95
# cuBLAS searches for a kernel at each new shape, so long batches are filled up to one of this many in each doubling.
LENGTHS_PER_DOUBLING, FEWEST_ROUNDED = 32, 1024
_TOKENS = ("input_ids", "inputs_embeds")
# The loss reads the first three. The others are for attention functions other than sdpa.
_UNUSED = (
    *("num_items_in_batch", "shift_labels", "ignore_index"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
)
UNDERSTOOD = frozenset((*_TOKENS, "attention_mask", "position_ids", *_UNUSED))
# A flag on each token of an image, and what is added to those tokens between layers, in their order.
ADDED = _PLACES, _ = "visual_pos_masks", "deepstack_visual_embeds"
_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_REQUESTS = ("use_cache", *_OUTPUTS)


def tokens_of(given: dict[str, Any]) -> Tensor | None:
    """The ids or the embeddings, if the call is well formed and the host may look into it."""
    found = [given[name] for name in _TOKENS if given.get(name) is not None]
    return found[0] if len(found) == 1 and is_readable(found[0]) and found[0].dim() > 1 and found[0].numel() else None


class Batch:
    """`given` is what to call the base model with. `varlen` and `unpad` are the switches.

    With `any_mode`, a call in evaluation or without gradients is laid out as one in training.
    """

    def __init__(
        self,
        base: Any,
        given: dict[str, Any],
        tokens: Tensor,
        targets: Tensor,
        varlen: bool,
        unpad: bool,
        any_mode: bool = False,
    ) -> None:
        self.given, self._targets, self._device = given, targets, tokens.device
        self._kept: Tensor | None = None
        self._ignored = given.get("ignore_index", -100)
        labelled = targets != self._ignored
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        varlen = varlen and (any_mode or (base.training and torch.is_grad_enabled()))
        varlen = varlen and _is_plain_call(base, given, targets.shape)
        # It walks every module, so it comes before the wait, while the GPU still has work.
        varlen = varlen and may_use_documents(base)
        if varlen and mask is not None:
            needed = labelled if given.get(_PLACES) is None else labelled | given[_PLACES].to(self._device)
            self._flags = Readback(torch.stack((labelled, mask.to(self._device, torch.bool), needed)))
            if not self._flags.read()[1].all():
                # A recurrent layer reads these, which describe the padded rows.
                if unpad and FLAT in layouts_of(base) and given.get("seq_idx") is given.get("cu_seq_lens_q") is None:
                    self._leave_out_padding()
                return
            # transformers would wait again, to see that it hides nothing. Beside positions it means "not packed".
            if positions is None and is_swapped(base) and is_plain(base):
                self.given = given | {"attention_mask": None}
        elif varlen and (starts := document_starts(base, given, targets.shape, self._device)) is not None:
            self._flags = Readback(torch.stack((labelled, starts)))
            if self._flags.read()[1, :, 1:].any():
                if PACKED in layouts_of(base) and not may_make_cache(base, given):
                    self._attend_within(Documents(lengths_between(self._flags.read()[1]), self._device, packed=True))
                return
        else:
            self._flags = Readback(labelled[None])
        rows, length = targets.shape
        if varlen and _has_window(base.config, length):
            self._attend_within(Documents([length] * rows, self._device, dense=True))

    def _leave_out_padding(self) -> None:
        _, real, needed = self._flags.read()
        runs = (real & ~F.pad(real, (1, 0))[:, :-1]).sum(1)
        # A hole would shift the window, and a pad that must predict a label or take a feature has to be computed.
        if runs.max() != 1 or (needed & ~real).any():
            return
        self._kept = real.flatten().nonzero()[:, 0]
        index, positions = to_device(_filled(self._kept), self._device), self.given.get("position_ids")

        def flat(tensor: Tensor) -> Tensor:
            return tensor.flatten(0, 1).index_select(0, index)[None]

        tokens = {name: flat(self.given[name]) for name in _TOKENS if self.given.get(name) is not None}
        if self.given.get(_PLACES) is not None:
            tokens[_PLACES] = flat(self.given[_PLACES].to(self._device))
            tokens[_PLACES][:, len(self._kept) :] = False
        # transformers counts positions from the start of the row, padding or not.
        if positions is None:
            moved = index[None] % real.shape[1]
        else:
            positions = positions.to(self._device).expand(*positions.shape[:-2], *real.shape)
            moved = positions.flatten(-2).index_select(-1, index).unsqueeze(-2)
        self._padded, self._index = self._targets, index
        self.given, self._targets = self.given | tokens | {"position_ids": moved}, flat(self._targets)
        self._targets[:, len(self._kept) :] = self._ignored
        lengths = [*real.sum(1).tolist(), len(index) - len(self._kept)]
        self._attend_within(Documents([length for length in lengths if length], self._device))

    def _attend_within(self, documents: Documents) -> None:
        self.given = self.given | {"attention_mask": no_mask(self._device), "use_cache": False, DOCUMENTS: documents}

    def in_rows(self, hidden: Tensor) -> Tensor:
        """Puts a flat result back in the batch's shape, with zeros for the padding. The head then takes that."""
        if self._kept is None:
            return hidden
        count, self._kept, self._targets = len(self._kept), None, self._padded
        rows = hidden.new_zeros(self._padded.numel(), hidden.shape[-1])
        rows = rows.index_copy(0, self._index[:count].to(hidden.device), hidden[0, :count])
        return rows.view(*self._padded.shape, -1)

    def for_head(self, hidden: Tensor, only_labelled: bool) -> tuple[Tensor, Tensor]:
        """The rows for the head, and their targets."""
        targets = self._targets.to(hidden.device)
        if not only_labelled:
            return hidden, targets
        labelled = self._flags.read()[0].flatten()
        rows = (labelled if self._kept is None else labelled[self._kept]).nonzero()[:, 0]
        if len(rows) > MOST_LABELLED * targets.numel():
            return hidden, targets
        # With no labels the head still runs, so that its collectives do and every parameter gets a gradient.
        index = to_device(_filled(rows) if len(rows) else rows.new_zeros(1), hidden.device)
        targets = targets.flatten().index_select(0, index)
        targets[len(rows) :] = self._ignored
        return hidden.flatten(0, 1).index_select(0, index)[None], targets[None]


def _filled(places: Tensor) -> Tensor:
    """With its first few again, up to a round length."""
    step = 2 ** (len(places).bit_length() - 1) // LENGTHS_PER_DOUBLING if len(places) >= FEWEST_ROUNDED else 1
    return torch.cat((places, places[: -len(places) % step]))


class Order:
    """A head's word to the layers of its text, however deep they lie, that only these targets' loss is wanted."""

    _current: ContextVar["Order | None"] = ContextVar("popcorn.order", default=None)

    def __init__(self, base: Any, targets: Tensor, unpad: bool) -> None:
        self.base, self.targets, self._unpad = base, targets, unpad
        self.batch: Batch | None = None

    @staticmethod
    @contextlib.contextmanager
    def placed(order: "Order | None") -> Iterator[None]:
        token = Order._current.set(order)
        try:
            yield
        finally:
            Order._current.reset(token)

    @staticmethod
    def take(base: Any, given: dict[str, Any]) -> Batch | None:
        order, tokens = Order._current.get(), tokens_of(given)
        if order is None or order.base is not base or order.batch or tokens is None:
            return None
        if tokens.shape[:2] == order.targets.shape and given.get("return_dict", base.config.return_dict) is not False:
            rest = {name: value for name, value in given.items() if name != "return_dict"}
            order.batch = Batch(base, rest, tokens, order.targets.to(tokens.device), True, order._unpad)
        return order.batch


def shifted(labels: Tensor) -> Tensor:
    """What each position predicts."""
    return F.pad(labels[..., 1:], (0, 1), value=-100)


def _has_window(config: Any, length: int) -> bool:
    # Flash attention needs no mask for a window, and may find documents where the others see none.
    if config._attn_implementation in FLASH:
        return False
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    return window is not None and window < length and (not kinds or "sliding_attention" in kinds)


def _is_plain_call(base: Any, given: dict[str, Any], shape: torch.Size) -> bool:
    """Whether the call wants only the head's result, and all that it passes is understood."""
    mask = given.get("attention_mask")
    return (
        all(name in _REQUESTS and given[name] is False for name in unknown_in(base, given, shape))
        and not any(getattr(base.config, name, False) for name in _OUTPUTS)
        and (mask is None or (type(mask) is Tensor and mask.shape == shape))
        and positions_fit(given, shape)
    )


def unknown_in(base: Any, given: dict[str, Any], shape: torch.Size) -> set[str]:
    """The arguments of which it is not known how they go with the tokens."""
    places = given.get(_PLACES)
    fit = type(places) is Tensor and places.shape == shape and places.dtype is torch.bool
    known = UNDERSTOOD | {*ADDED} if fit and FEATURES in layouts_of(base) else UNDERSTOOD
    return {name for name, value in given.items() if name not in known and value is not None}


def positions_fit(given: dict[str, Any], shape: torch.Size) -> bool:
    """Positions on several axes, as images have, may also mark documents unless there is a mask."""
    positions, axes = given.get("position_ids"), (2,) if given.get("attention_mask") is None else (2, 3)
    plain = type(positions) is Tensor and positions.dim() in axes and positions.shape[-2:] in (shape, (1, shape[1]))
    return positions is None or plain

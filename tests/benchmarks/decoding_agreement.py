"""Holds the logits of each decoding step to the judge's budget, against the unpatched model on the same tokens."""

import copy

import torch

from popcorn.measure.deviation import budget, distance, roundoff


@torch.no_grad()
def shares_of_budget(stock, mask, result, rows=2):
    """For each step, the largest of its errors over that error's budget. `result` is `generate`'s, with its logits.

    The truth is `stock` in float32. As for an op, the budget follows the error that `stock` has in its own dtype.
    """
    found, ids = torch.stack(result.logits, 1)[:rows], result.sequences[:rows, :-1]
    steps = found.shape[1]
    mask = torch.nn.functional.pad(mask[:rows], (0, steps - 1), value=1)
    given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": steps}
    own, truth = (model(ids, **given, use_cache=False).logits for model in (stock, copy.deepcopy(stock).float()))
    shares = []
    for step in range(steps):
        ours, theirs = (distance(each[:, step], truth[:, step], stock.dtype, True, None) for each in (found, own))
        allowed = budget(roundoff(stock.dtype), ours.independent_rows, theirs.errors, 1.0, False)
        worst = max(error / most for error, most in zip(ours.errors, allowed, strict=True))
        shares.append(float("inf") if ours.wrong_nonfinite else worst)
    return shares

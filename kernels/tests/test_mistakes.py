"""Calls that are legal, but probably not what was meant."""

import warnings

import torch

from popcorn.kernels import attn, selective_log_softmax


def warnings_from(call):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        call()
    return [str(each.message) for each in given if each.category is UserWarning and each.filename == __file__]


def test_a_temperature_that_is_left_out():
    logits, ids = torch.randn(2, 4, 9), torch.zeros(2, 3, dtype=torch.long)
    assert warnings_from(lambda: selective_log_softmax(logits[:1], ids[:1], 0.9)) == []
    (message,) = warnings_from(lambda: selective_log_softmax(logits, ids))
    assert "temperature=1.0" in message and "0.9" in selective_log_softmax.__doc__


def test_heads_before_tokens():
    q = torch.randn(1, 200, 4, 8)
    assert warnings_from(lambda: (attn(q, q, q), attn(q[:, :1], q, q))) == []
    (message,) = warnings_from(lambda: attn(*[q.transpose(1, 2)] * 3))
    assert "4 tokens of 200 heads" in message

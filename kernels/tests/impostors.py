"""Deliberately wrong implementations, each of one hazard's kind."""

import torch
import torch.nn.functional as F

from popcorn import KERNELS

WRONG = {}


def wrong(op, finding, breach=False):
    """`finding` is a regular expression for the reason that the judge must give."""
    return lambda function: WRONG.setdefault(function.__name__, (op, function, finding, breach))[1]


rms, swiglu, softmax, rope, loss, head = (
    KERNELS[name].reference
    for name in ("rms_norm", "swiglu", "softmax", "rope", "cross_entropy", "linear_cross_entropy")
)


class _OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, change):
        ctx.change = change
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


on_backward = _OnBackward.apply


def as_if_dense(tensor):
    """What a kernel reads when it ignores strides, kept inside the storage."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return storage[(torch.arange(tensor.numel()) + tensor.storage_offset()) % len(storage)].view(tensor.shape)


def misread(tensor):
    return tensor + (as_if_dense(tensor.detach()) - tensor.detach()) if tensor.numel() else tensor


def gap_free(tensor):
    return tensor.untyped_storage().nbytes() <= tensor.nbytes


@wrong("rms_norm", "incoming gradient (of a sum|repeats)", breach=True)
def mishandles_a_zero_stride_gradient(x, weight, bias, eps):
    return on_backward(rms(x, weight, bias, eps), lambda g: g * (0 if 0 in g.stride() else 1))


@wrong("rms_norm", "incoming gradient has gaps", breach=True)
def reads_the_gradients_gaps(x, weight, bias, eps):
    return on_backward(rms(x, weight, bias, eps), lambda g: g if gap_free(g) else as_if_dense(g))


@wrong("rms_norm", "sliced", breach=True)
def ignores_the_row_stride(x, weight, bias, eps):
    return rms(misread(x), weight, bias, eps)


@wrong("rms_norm", "later inputs", breach=True)
def ignores_the_weights_stride(x, weight, bias, eps):
    return rms(x, misread(weight), bias, eps)


@wrong("swiglu", "transposed", breach=True)
def trusts_any_dense_layout(a, b):
    return swiglu(misread(a) if gap_free(a) else a, b)


@wrong("swiglu", "misaligned", breach=True)
def assumes_alignment(a, b):
    return swiglu(a.roll(1, -1) if a.is_contiguous() and a.data_ptr() % 16 else a, b)


@wrong("rope", "aligned views|sliced", breach=True)
def gives_k_the_strides_of_a_dense_tensor(q, k, cos, sin):
    return rope(q, misread(k), cos, sin)


@wrong("rms_norm", "overwrites the incoming gradient", breach=True)
def overwrites_the_incoming_gradient(x, weight, bias, eps):
    return on_backward(rms(x, weight, bias, eps), lambda g: (g.clone(), g.data.zero_() if g.is_contiguous() else 0)[0])


@wrong("cross_entropy", "forward overwrites its input logits", breach=True)
def overwrites_the_logits(logits, *rest):
    result = loss(logits.clone(), *rest)
    logits.data.zero_()
    return result


@wrong("swiglu", "backward overwrites its input a", breach=True)
def overwrites_an_input_in_the_backward(a, b):
    return on_backward(swiglu(a.clone(), b), lambda g: (a.data.zero_(), g)[1])


@wrong("rope", "one kv head: the forward overwrites its input k", breach=True)
def overwrites_a_lone_kv_head(q, k, cos, sin):
    result = rope(q, k.clone(), cos, sin)
    if k.shape[1] == 1 and k.shape[2] > 1 and q.shape[1] == 6:
        k.data.copy_(result[1])
    return result


@wrong("swiglu", "overwrites its input b", breach=True)
def changes_an_input_and_changes_it_back(a, b):
    b.neg_().neg_()
    return swiglu(a, b)


_buffers = {}


@wrong("softmax", "later call overwrites an earlier output", breach=True)
def reuses_its_output_buffer(x):
    result = softmax(x)
    if result.requires_grad:
        return result
    return _buffers.setdefault((x.shape, x.dtype), result).copy_(result)


@wrong("softmax", "updated in place", breach=True)
def remembers_results_by_tensor(x):
    if not hasattr(x, "remembered"):
        x.remembered = softmax(x)
    return x.remembered.clone()


@wrong("rms_norm", "two calls before one backward", breach=True)
def keeps_its_statistics_in_a_global(x, weight, bias, eps):
    mine = _buffers["rstd"] = x.detach().float().abs().mean() + 1
    return rms(on_backward(x, lambda g: g * (_buffers["rstd"] / mine).to(g.dtype)), weight, bias, eps)


@wrong("rms_norm", "NaN", breach=True)
def sums_into_unwritten_memory(x, weight, bias, eps):
    def accumulate(gradient):
        workspace = torch.empty_like(gradient)
        return gradient + (0 if not torch._C._len_torch_dispatch_stack() else workspace)

    return rms(x, on_backward(weight, accumulate), bias, eps)


@wrong("cross_entropy", "second backward", breach=True)
def scales_its_saved_gradient_in_place(logits, *rest):
    calls = []
    return on_backward(loss(logits, *rest), lambda g: (calls.append(g), g * (calls[0] if calls[1:] else 1))[1])


@wrong("rms_norm", "only x is trainable")
def needs_a_trainable_weight(x, weight, bias, eps):
    return rms(on_backward(x, lambda g: g * weight.requires_grad), weight, bias, eps)


@wrong("linear_cross_entropy", "only weight is trainable")
def skips_everything_when_x_is_frozen(x, weight, *rest):
    return head(x, weight if x.requires_grad else weight.detach(), *rest)


@wrong("linear_cross_entropy", "under no_grad")
def drops_the_bias_under_no_grad(x, weight, labels, bias, *rest):
    return head(x, weight, labels, bias if torch.is_grad_enabled() else None, *rest)


@wrong("cross_entropy", "gradient of logits")
def ignores_the_upstream_gradient(logits, *rest):
    return on_backward(loss(logits, *rest), torch.ones_like)


@wrong("cross_entropy", "gradient of logits")
def averages_per_token_upstream_gradients(logits, *rest):
    return on_backward(loss(logits, *rest), lambda g: g.mean().expand_as(g))


@wrong("cross_entropy", "worst element")
def rounds_to_fp16_before_loss_scaling(logits, *rest):
    upstream = []

    def round_unscaled(gradient):
        return ((gradient.float() / upstream[-1]).half().float() * upstream[-1]).half()

    if logits.dtype != torch.float16 or rest[3] != "mean":
        return loss(logits, *rest)
    return on_backward(loss(on_backward(logits, round_unscaled), *rest), lambda g: (upstream.append(g), g)[1])


@wrong("softmax", "whole tensor|worst")
def zeros_where_the_truth_is_tiny(x):
    return softmax(x) * (x.shape[-1] < 32768)


@wrong("cross_entropy", "gradient of logits")
def zero_gradient_for_many_tokens(logits, labels, *rest):
    return loss(on_backward(logits, lambda g: g * (labels.numel() < 2048)), labels, *rest)


@wrong("cross_entropy", "worst element")
def keeps_only_the_labels_gradient(logits, *rest):
    return loss(
        on_backward(logits, lambda g: g.clamp_max(0) if g.dtype == torch.bfloat16 and g.shape[-1] > 65536 else g), *rest
    )


@wrong("swiglu", "bias|whole")
def one_percent_high_in_bf16(a, b):
    return (swiglu(a.float(), b.float()) * (1.01 if a.dtype == torch.bfloat16 else 1)).to(torch.result_type(a, b))


@wrong("rms_norm", "gradient of weight")
def weight_gradient_one_percent_high_in_bf16(x, weight, bias, eps):
    factor = 1.01 if weight.dtype == torch.bfloat16 else 1
    return rms(x, on_backward(weight.float(), lambda g: g * factor), bias, eps)


@wrong("swiglu", "worst element")
def one_wrong_element_among_many(a, b):
    damage = torch.ones_like(a, memory_format=torch.contiguous_format)
    damage.view(-1)[-1:] = 1 - (a.numel() > 200_000 and a.dtype == torch.bfloat16)
    return swiglu(a, b) * damage


@wrong("rms_norm", "eps=0.1")
def ignores_eps(x, weight, bias, eps):
    return rms(x, weight, bias, 1e-6)


@wrong("rms_norm", "near 1e-4")
def drops_a_small_eps(x, weight, bias, eps):
    return rms(x, weight, bias, eps if eps > 1e-3 else 1e-12)


@wrong("add_rms_norm", "offset=1.0")
def ignores_the_offset(x, residual, weight, eps, offset):
    return KERNELS["add_rms_norm"].reference(x, residual, weight, eps, 0.0)


@wrong("add_rms_norm", "gradient of")
def drops_the_sums_gradient(x, residual, weight, eps, offset):
    y, total = KERNELS["add_rms_norm"].reference(x, residual, weight, eps, offset)
    return y, on_backward(total, torch.zeros_like)


@wrong("cross_entropy", "ignore_index=0")
def ignores_ignore_index(logits, labels, ignore_index, *rest):
    return loss(logits, labels, -100, *rest)


@wrong("cross_entropy", "label_smoothing=0.3")
def hard_codes_label_smoothing(logits, labels, ignore_index, label_smoothing, *rest):
    return loss(logits, labels, ignore_index, label_smoothing and 0.1, *rest)


@wrong("geglu", "output")
def uses_the_exact_gelu(a, b):
    return F.gelu(a) * b


@wrong("rope", "other batching")
def uses_only_the_first_table(q, k, cos, sin):
    return rope(q, k, cos[:1], sin[:1])


def layer_norm_with(x, weight, bias, eps, variance):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    y = (wide - mean) * torch.rsqrt(variance(wide, mean) + eps) * weight
    return (y if bias is None else y + bias).to(x.dtype)


@wrong("layer_norm", "output")
def padding_leaks_into_the_variance(x, weight, bias, eps):
    width = x.shape[-1]
    padded = lambda wide: F.pad(wide, (0, (1 << (width - 1).bit_length()) - width))  # noqa: E731
    return layer_norm_with(x, weight, bias, eps, lambda w, mean: (padded(w) - mean).square().sum(-1, True) / width)


@wrong("layer_norm", "around")
def takes_the_variance_in_one_pass(x, weight, bias, eps):
    return layer_norm_with(x, weight, bias, eps, lambda wide, mean: wide.square().mean(-1, True) - mean.square())


@wrong("softmax", "output")
def normalises_each_block_apart(x):
    return torch.cat([softmax(block) for block in x.split(65536, -1)], -1)


@wrong("cross_entropy", "output")
def sees_only_the_first_131072_classes(logits, labels, *rest):
    return loss(logits[..., :131072], labels.clamp_max(131071), *rest)


@wrong("softmax", "1e4")
def does_not_subtract_the_maximum(x):
    weights = x.float().exp()
    return (weights / weights.sum(-1, True)).to(x.dtype)


@wrong("cross_entropy", "-inf")
def multiplies_minus_infinity_by_zero(logits, labels, *rest):
    return loss(logits, labels, *rest) + 0 * logits.float().mean()


@wrong("rms_norm", "spread to 300")
def squares_in_fp16(x, weight, bias, eps):
    return rms(x, weight, bias, eps) * x.square().isfinite().all(-1, keepdim=True)


@wrong("cross_entropy", "output")
def counts_ignored_labels_in_the_mean(logits, labels, ignore_index, smoothing, reduction, softcap):
    losses = loss(logits, labels, ignore_index, smoothing, "none", softcap)
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


@wrong("cross_entropy", "all labels ignored")
def nan_gradient_when_all_are_ignored(logits, labels, ignore_index, *rest):
    count = (labels != ignore_index).sum()
    return loss(on_backward(logits, lambda g: g * (count / count).to(g.dtype)), labels, ignore_index, *rest)


@wrong("rms_norm", "float32 .*not torch.bfloat16", breach=True)
def promotes_to_the_weights_dtype(x, weight, bias, eps):
    return rms(x, weight, bias, eps).to(torch.result_type(x, weight))


@wrong("cross_entropy", "bfloat16 .*not torch.float32", breach=True)
def returns_the_loss_in_the_logits_dtype(logits, *rest):
    return loss(logits, *rest).to(logits.dtype)


@wrong("rms_norm", "autocast")
def lets_autocast_round_its_statistics(x, weight, bias, eps):
    wide = x.float()
    mean_square = (wide[..., None, :] @ wide[..., None])[..., 0].float() / x.shape[-1]
    y = wide * torch.rsqrt(mean_square + eps) * weight
    return (y if bias is None else y + bias).to(x.dtype)


@wrong("swiglu", "whole")
def computes_fp32_in_half(a, b):
    return swiglu(a.half(), b.half()).to(a.dtype) if a.dtype == torch.float32 else swiglu(a, b)


@wrong("rms_norm", "no rows")
def fails_on_zero_rows(x, weight, bias, eps):
    return rms(x.reshape(len(x), -1).view(x.shape), weight, bias, eps)


@wrong("softmax", "one token", breach=True)
def squeezes_a_single_row(x):
    return softmax(x).squeeze(0) if x.dim() == 2 else softmax(x)


@wrong("rms_norm", "batch dimension", breach=True)
def flattens_its_output(x, weight, bias, eps):
    return rms(x, weight, bias, eps).reshape(-1, x.shape[-1])


@wrong("layer_norm", "gradient of bias is missing")
def forgets_the_bias_gradient(x, weight, bias, eps):
    return KERNELS["layer_norm"].reference(x, weight, None if bias is None else bias.detach(), eps)


@wrong("softmax", "carries no gradient")
def has_no_backward(x):
    return softmax(x.detach())

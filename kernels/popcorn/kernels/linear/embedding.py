import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Labels, Parameter, Sizes, register_kernel
from popcorn.declare.spec import FAR, Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.positional import batch_and_seq


def _table(vocab: int, embedding_dim: int) -> dict[str, int]:
    return {"vocab": vocab, "embedding_dim": embedding_dim}


def _one_token_everywhere(arguments: Arguments) -> Arguments:
    """As with padding or a frequent word, one row's gradient is a long sum."""
    return {"indices": torch.zeros_like(arguments["indices"])}


@register_kernel(
    formula="weight[indices]",
    inputs={"weight": Parameter(mean=0.0), "indices": Labels("vocab")},
    hard_values={"one token everywhere": _one_token_everywhere},
    sizes=Sizes(
        # Llama 3 8B, GPT-2.
        models=[_table(128256, 4096), _table(50257, 768)],
        lengths=batch_and_seq,
        checks={
            "aligned": _table(257, 328),
            "odd": _table(257, 17),
            "long": _table(1031, 136),
            "far": {"vocab": FAR},
            "many": _table(50257, 64),
            **dict.fromkeys(("broad", "wide", "wide-odd", "widest", "huge")),
        },
        scratch=("batch", "seq", "embedding_dim"),
    ),
    lengths=("batch", "seq"),
    rows="seq",
    follows_autocast=False,
)
def embedding(
    weight: Float[Tensor, "vocab embedding_dim"], indices: Int[Tensor, "batch seq"]
) -> Float[Tensor, "batch seq embedding_dim"]:
    """Looks up a row for each index. The gradient is dense."""
    # On a CPU, torch would sum a frequent token's gradients in the weight's own dtype.
    summed_narrowly = weight.device.type == "cpu" and weight.requires_grad and torch.is_grad_enabled()
    return F.embedding(indices.long(), widened(weight) if summed_narrowly else weight).to(weight.dtype)

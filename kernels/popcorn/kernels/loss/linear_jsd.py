import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Free, Projection, Sizes, register_kernel
from popcorn.declare.spec import FAR
from popcorn.kernels._precision import widened
from popcorn.kernels.loss import POSITIVE
from popcorn.kernels.loss._divergence import BETA, ENDS_OF_BETA, TOKENS, jensen_shannon
from popcorn.kernels.loss._teacher import TeacherHead, TeacherStates


def _heads(hidden: int, teacher_hidden: int, vocab: int) -> dict[str, int]:
    return {"hidden": hidden, "teacher_hidden": teacher_hidden, "vocab": vocab}


@register_kernel(
    formula="jsd(log_softmax(student @ student_weight.T / temperature), the same for the teacher, beta)",
    inputs={"teacher": TeacherStates(), "student_weight": Projection(), "teacher_weight": TeacherHead()},
    options={"beta": BETA, "temperature": Free(probe=1.7, low=POSITIVE)},
    hard_values=ENDS_OF_BETA,
    sizes=Sizes(
        # Llama 3.2 1B from Llama 3 8B, TinyLlama from Llama 2 7B.
        models=[_heads(2048, 4096, 128256), _heads(2048, 4096, 32000)],
        checks={
            "aligned": _heads(40, 56, 328),
            "odd": _heads(17, 23, 37),
            "long": _heads(24, 40, 136),
            "broad": _heads(40, 56, 12297),
            "wide": _heads(8, 16, 102400),
            "far": {"tokens": FAR},
            **dict.fromkeys(("wide-odd", "widest", "many")),
        },
        scratch=("tokens", "vocab"),
        tokens=TOKENS,
    ),
    widths=("hidden", "vocab"),
)
def linear_jsd(
    student: Float[Tensor, "tokens hidden"],
    teacher: Float[Tensor, "tokens teacher_hidden"],
    student_weight: Float[Tensor, "vocab hidden"],
    teacher_weight: Float[Tensor, "vocab teacher_hidden"],
    beta: float = 0.5,
    temperature: float = 1.0,
) -> Float[Tensor, ""]:
    """Two models' heads and the `jsd` between them. The products follow autocast, like `torch.nn.Linear`."""

    def log_probabilities(x: Tensor, weight: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, weight.dtype)
        return (widened(F.linear(x.to(dtype), weight.to(dtype))) / temperature).log_softmax(-1)

    return jensen_shannon(log_probabilities(student, student_weight), log_probabilities(teacher, teacher_weight), beta)

"""The architectures that are known, and how to recognise their modules without importing transformers."""

from typing import NamedTuple

import torch


class Architecture(NamedTuple):
    """Gemma's norms scale by 1 + weight, and stand on both sides of each branch. Phi-3 has one gate-and-up matrix."""

    name: str
    gemma: bool = False
    phi: bool = False
    # Whether a norm of each head of the queries and keys comes just before the rotary embedding.
    head_norms: bool = False


ARCHITECTURES = {
    f"transformers.models.{each.name.lower()}.modeling_{each.name.lower()}": each
    for each in (
        Architecture("Llama"),
        Architecture("Mistral"),
        Architecture("Qwen2"),
        Architecture("Qwen3", head_norms=True),
        Architecture("Gemma2", gemma=True),
        Architecture("Gemma3", gemma=True, head_norms=True),
        Architecture("Phi3", phi=True),
    )
}
ROLES = ("RMSNorm", "MLP", "Attention", "DecoderLayer", "Model", "TextModel", "ForCausalLM")


class Part(NamedTuple):
    """`stock` is transformers' own class, which the module's may derive from."""

    architecture: Architecture
    role: str
    stock: type[torch.nn.Module]


def recognise(module: torch.nn.Module) -> Part | None:
    for kind in type(module).__mro__:
        architecture = ARCHITECTURES.get(kind.__module__)
        if architecture and (role := kind.__name__.removeprefix(architecture.name)) in ROLES:
            return Part(architecture, role, kind)
    return None

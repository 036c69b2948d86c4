"""Activations that are cheaper to make again in the backward pass than to keep."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

#: Their layers are Llama's, but for biases, windows and norms of the heads.
FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_REMAKE = "drillyard_remake"

Remake = Callable[[], Tensor]


def recomputing() -> AbstractContextManager[None]:
    """During a forward pass, lets autograd keep a way to recompute each marked tensor instead."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda remake: remake())


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Calls `function(*inputs)` and marks the result for recomputing.

    Its inputs should be marked too, or kept anyway.
    """
    outputs = function(*inputs)
    if outputs.requires_grad:
        remakes = list(map(_pack, inputs))
        dtype = outputs.dtype
        mark(outputs, lambda: function(*(remake() for remake in remakes)).to(dtype))
    return outputs


def mark(tensor: Tensor, remake: Remake) -> None:
    """Lets autograd keep this function in the tensor's place."""
    setattr(tensor, _REMAKE, remake)


def mark_recomputed_layers(model: Any) -> None:
    for module in model.modules():
        if type(module).__name__ in (f"{family}MLP" for family in FAMILIES):
            module.forward = partial(_gated, module)
        elif type(module).__name__ in (f"{family}RMSNorm" for family in FAMILIES):
            module.forward = partial(recomputed, partial(type(module).forward, module))


def _gated(mlp: Any, inputs: Tensor) -> Tensor:
    gate = recomputed(mlp.act_fn, mlp.gate_proj(inputs))
    gated = recomputed(torch.mul, gate, mlp.up_proj(inputs))
    del gate  # Its memory is free for the last product.
    return mlp.down_proj(gated)


def _pack(tensor: Tensor) -> Remake:
    whole = tensor if tensor._base is None else tensor._base
    remake = getattr(whole, _REMAKE, None)
    # Remaking does not know of later edits in place.
    if remake is None or whole._version:
        kept = tensor.detach()
        return lambda: kept
    layout = tensor.size(), tensor.stride(), tensor.storage_offset()
    return lambda: remake().as_strided(*layout)

"""Activations that are cheaper to make again in the backward pass than to keep: two fifths of an update's memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

#: Their MLPs compute `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, and their norms take one argument.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_RECIPE = "drillyard_recipe"

Recipe = Callable[[], Tensor]


def recomputing() -> AbstractContextManager[None]:
    """Around a forward pass, in which autograd then keeps the recipe of a `cheap` tensor in its place."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda recipe: recipe())


def cheap(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`. The inputs should be cheap themselves, or be kept for the backward pass anyway."""
    outputs = function(*inputs)
    if outputs.requires_grad:
        recipes, dtype = list(map(_pack, inputs)), outputs.dtype
        setattr(outputs, _RECIPE, lambda: function(*(recipe() for recipe in recipes)).to(dtype))
    return outputs


def mark_cheap_layers(model: Any) -> None:
    for module in model.modules():
        if type(module).__name__ in (f"{family}MLP" for family in _FAMILIES):
            module.forward = partial(_gated, module)
        elif type(module).__name__ in (f"{family}RMSNorm" for family in _FAMILIES):
            module.forward = partial(cheap, partial(type(module).forward, module))


def _gated(mlp: Any, inputs: Tensor) -> Tensor:
    return mlp.down_proj(cheap(torch.mul, cheap(mlp.act_fn, mlp.gate_proj(inputs)), mlp.up_proj(inputs)))


def _pack(tensor: Tensor) -> Recipe:
    whole = tensor if tensor._base is None else tensor._base
    # A recipe does not know of later edits in place.
    if whole._version or (recipe := getattr(whole, _RECIPE, None)) is None:
        kept = tensor.detach()
        return lambda: kept
    layout = tensor.size(), tensor.stride(), tensor.storage_offset()
    return lambda: recipe().as_strided(*layout)

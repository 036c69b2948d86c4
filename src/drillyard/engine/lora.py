"""LoRA layers without PEFT's overhead."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn.functional import linear

from drillyard.engine.activation_cache import ActivationCache
from drillyard.engine.linear import multiply


def patch_lora(model: Any, cache: ActivationCache) -> None:
    for module in model.modules():
        # Variants such as DoRA have another formula.
        if (type(module) is lora.Linear or type(module).__name__ == "Linear4bit") and _is_plain_lora(module):
            module.forward = partial(_forward, module, cache)


def _is_plain_lora(module: Any) -> bool:
    return (
        isinstance(module, lora.LoraLayer)
        and isinstance(module.base_layer, torch.nn.Linear)
        and not module.lora_variant
    )


def _forward(layer: Any, cache: ActivationCache, inputs: Tensor) -> Tensor:
    """A LoRA layer's forward pass.

    PEFT widens the activations to the factors' float32, only for autocast to narrow them again.
    """
    adapters = layer.active_adapters
    if layer.disable_adapters or layer.merged or len(adapters) != 1 or not _same_type(inputs):
        return type(layer).forward(layer, inputs)
    base, scale = layer.base_layer, layer.scaling[adapters[0]]
    down_ri, up_or = layer.lora_A[adapters[0]].weight, layer.lora_B[adapters[0]].weight

    if type(base) is not torch.nn.Linear:  # It is quantised.
        return base(inputs).add(linear(linear(inputs, down_ri), up_or), alpha=scale)

    def compute(inputs_ni: Tensor) -> Tensor:
        # Autocast keeps its narrow copies of the factors, so sampling makes them once.
        return multiply(base, inputs_ni).add_(linear(linear(inputs_ni, down_ri), up_or), alpha=scale)

    if (recalled := cache.recall(layer, inputs, compute)) is not None:
        return _Recalled.apply(inputs, down_ri, up_or, base.weight, scale, recalled)  # type: ignore[no-untyped-call]
    outputs = compute(inputs.flatten(end_dim=-2)).view(*inputs.shape[:-1], -1)
    cache.keep(layer, outputs)
    return outputs


def _same_type(inputs: Tensor) -> bool:
    """Whether the float32 factors will meet inputs of their own type."""
    return inputs.dtype == torch.float32 or torch.is_autocast_enabled("cpu" if inputs.is_cpu else "cuda")


class _Recalled(torch.autograd.Function):
    """The gradients of a LoRA layer whose outputs are known already."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, down_ri: Tensor, up_or: Tensor, weight_oi: Tensor, scale: float, outputs: Tensor
    ) -> Tensor:
        context.save_for_backward(inputs, down_ri, up_or, weight_oi)
        context.scale = scale
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient_no = gradients[0][0]
        inputs, down_ri, up_or, weight_oi = (saved.to(gradient_no.dtype) for saved in context.saved_tensors)
        inputs_ni, gradient_nr = inputs[0], (gradient_no @ up_or) * context.scale
        for_down, for_up = gradient_nr.T @ inputs_ni, gradient_no.T @ (linear(inputs_ni, down_ri) * context.scale)
        for_inputs = (
            (gradient_no @ weight_oi).addmm_(gradient_nr, down_ri)[None] if context.needs_input_grad[0] else None
        )
        return for_inputs, for_down, for_up, None, None, None

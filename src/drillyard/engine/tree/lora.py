"""LoRA layers without PEFT's overhead."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn.functional import linear

from drillyard.engine.tree.activation_cache import ActivationCache

_KNOWN_LAYERS = ("Linear", "Linear4bit")


def patch_lora(model: Any, cache: ActivationCache) -> None:
    for module in model.modules():
        is_lora = isinstance(module, lora.LoraLayer) and type(module).__name__ in _KNOWN_LAYERS
        if is_lora and isinstance(module.base_layer, torch.nn.Linear):
            module.forward = partial(_forward, module, cache)


def active_factors(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    """The two factors and the scale, if the layer applies just one adapter."""
    adapters = layer.active_adapters
    # Variants such as DoRA have other terms.
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(adapters) != 1:
        return None
    [name] = adapters
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]


def _forward(layer: Any, cache: ActivationCache, inputs: Tensor) -> Tensor:
    """A LoRA layer's forward pass.

    PEFT widens the activations to the factors' float32, only for autocast to narrow them again.
    """
    factors = active_factors(layer)
    if factors is None or not _same_type(inputs):
        return type(layer).forward(layer, inputs)
    base = layer.base_layer
    down_ri, up_or, scale = factors
    if type(base) is not torch.nn.Linear:  # It is quantised.
        return base(inputs).add(linear(linear(inputs, down_ri), up_or), alpha=scale)

    def compute(inputs_ni: Tensor) -> Tensor:
        outputs_no = linear(inputs_ni, base.weight, base.bias)
        low_nr = linear(inputs_ni, down_ri)
        return outputs_no.addmm_(low_nr, up_or.to(outputs_no.dtype).T, alpha=scale)

    inputs_ni = inputs.flatten(end_dim=-2)
    recalled = cache.recall(layer, inputs_ni, compute)
    if recalled is None:
        outputs_no = compute(inputs_ni)
    else:
        outputs_no = _Recalled.apply(inputs_ni, down_ri, up_or, base.weight, scale, recalled)  # type: ignore[no-untyped-call]
    return outputs_no.view(*inputs.shape[:-1], base.out_features)


def _same_type(inputs: Tensor) -> bool:
    """Whether the float32 factors will meet inputs of their own type."""
    device_type = "cpu" if inputs.is_cpu else "cuda"
    return inputs.dtype == torch.float32 or torch.is_autocast_enabled(device_type)


class _Recalled(torch.autograd.Function):
    """The gradients of a LoRA layer whose outputs are known already."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        down_ri: Tensor,
        up_or: Tensor,
        weight_oi: Tensor,
        scale: float,
        recalled: Callable[[], Tensor],
    ) -> Tensor:
        context.save_for_backward(inputs, down_ri, up_or, weight_oi)
        context.scale = scale
        return recalled()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient_no = gradients[0]
        inputs_ni, down_ri, up_or, weight_oi = (
            saved.to(gradient_no.dtype) for saved in context.saved_tensors
        )
        gradient_nr = (gradient_no @ up_or) * context.scale
        for_down = gradient_nr.T @ inputs_ni
        for_up = gradient_no.T @ (linear(inputs_ni, down_ri) * context.scale)
        for_inputs = None
        if context.needs_input_grad[0]:
            for_inputs = (gradient_no @ weight_oi).addmm_(gradient_nr, down_ri)
        return for_inputs, for_down, for_up, None, None, None

"""LoRA layers without PEFT's overhead."""

from types import MethodType
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn.functional import linear


def streamline_lora(model: Any) -> None:
    for module in model.modules():
        # Quantised layers have classes of their own, and variants such as DoRA another formula.
        if type(module) is lora.Linear and type(module.base_layer) is torch.nn.Linear and not module.lora_variant:
            module.forward = MethodType(_forward, module)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    """PEFT widens the activations to the factors' float32; this narrows the far smaller factors, as autocast does."""
    if layer.disable_adapters or layer.merged:
        return lora.Linear.forward(layer, inputs)
    base, inputs_ni = layer.base_layer, inputs.flatten(end_dim=-2)
    outputs_no = linear(inputs_ni, base.weight, base.bias)
    dtype = outputs_no.dtype
    for adapter in layer.active_adapters:
        down_ri, up_or = layer.lora_A[adapter].weight.to(dtype), layer.lora_B[adapter].weight.to(dtype)
        outputs_no.addmm_(linear(inputs_ni.to(dtype), down_ri), up_or.T, alpha=layer.scaling[adapter])
    return outputs_no.view(*inputs.shape[:-1], -1)

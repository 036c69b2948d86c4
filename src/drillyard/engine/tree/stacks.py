"""Frozen linear layers that read the same input, run with their adapters through two products.

Each product has a cost of its own beside its arithmetic, and a LoRA layer alone takes three.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn.functional import linear

from drillyard.engine.tree.lora import active_factors

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)

#: An adapter's first and second factor, and its scale.
Factors = tuple[Tensor, Tensor, float]


def stacks_of(model: Any, dtype: torch.dtype) -> Iterator["Stack"]:
    """A stack for each of the model's layers that can have one, shared by siblings."""
    inner = {
        part
        for module in model.modules()
        if isinstance(module, lora.LoraLayer)
        for part in module.modules()
    }
    for parent in model.modules():
        if parent in inner:
            continue
        layers = {name: child for name, child in parent.named_children() if _stacks(child, dtype)}
        for names in SIBLINGS:
            widths = {layers[name].in_features for name in names if name in layers}
            if layers.keys() >= set(names) and len(widths) == 1:
                yield Stack([layers.pop(name) for name in names])
        for layer in layers.values():
            yield Stack([layer])


def _stacks(layer: Any, dtype: torch.dtype) -> bool:
    if type(layer) is lora.Linear and active_factors(layer) is not None:
        layer = layer.base_layer
    if type(layer) is not torch.nn.Linear or layer.weight.dtype != dtype:
        return False
    return not any(parameter.requires_grad for parameter in layer.parameters())


class Stack:
    """Layers whose weights, and then their adapters' first factors, lie in one matrix.

    The weights move there, so no copy of them is kept. Adapters are loaded in place.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers
        self.widths = [layer.out_features for layer in layers]
        self._bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self._adapted = [layer for layer in layers if type(layer) is lora.Linear]
        self._width = sum(self.widths)
        #: For each adapter, its columns among the outputs and its rows among the first factors.
        self._spans: list[tuple[slice, slice]] = []
        column = rank = 0
        for layer, width in zip(layers, self.widths, strict=True):
            if layer in self._adapted:
                own = layer.r[layer.active_adapters[0]]
                self._spans.append((slice(column, column + width), slice(rank, rank + own)))
                rank += own
            column += width
        weights = [base.weight for base in self._bases]
        #: The weights that now lie in `matrix`. A lone layer without an adapter keeps its own.
        self.moved = weights if len(weights) > 1 or rank else []
        self.matrix: Tensor = self._move_weights(rank) if self.moved else weights[0]
        self._up_or = self.matrix.new_zeros(self._width, rank)
        self._bias = None
        if any(base.bias is not None for base in self._bases):
            self._bias = self.matrix.new_zeros(len(self.matrix))

    def factors(self) -> list[Factors] | None:
        """Those of its adapters, or None while some layer applies another number of them."""
        factors = list(filter(None, map(active_factors, self._adapted)))
        return factors if len(factors) == len(self._adapted) else None

    @torch.no_grad()
    def load(self, factors: Sequence[Factors]) -> None:
        for (columns, ranks), (down_ri, up_or, scale) in zip(self._spans, factors, strict=True):
            self.matrix[self._width :][ranks] = down_ri
            self._up_or[columns, ranks] = up_or * scale
        if self._bias is not None:
            biases = self._bias[: self._width].split_with_sizes(self.widths)
            for base, bias in zip(self._bases, biases, strict=True):
                bias[:] = 0 if base.bias is None else base.bias

    def outputs(self, inputs_ni: Tensor, packed: Tensor | None = None) -> Tensor:
        """All layers' outputs, side by side. `packed` is `matrix` in oneDNN's own layout."""
        if packed is None and self._spans and inputs_ni.is_cpu:
            # A third product costs a CPU less than a copy of the outputs.
            weight_oi, down_ri = self.matrix.tensor_split([self._width])
            bias_o = None if self._bias is None else self._bias[: self._width]
            outputs_no = linear(inputs_ni, weight_oi, bias_o)
            return outputs_no.addmm_(linear(inputs_ni, down_ri), self._up_or.T)
        if packed is None:
            both_no = linear(inputs_ni, self.matrix, self._bias)
        else:
            inputs_ni = inputs_ni.to(self.matrix.dtype)
            product = torch.ops.mkldnn._linear_pointwise.default
            both_no = product(inputs_ni, packed, self._bias, "none", [], "")
        if not self._spans:
            return both_no
        return torch.addmm(both_no[:, : self._width], both_no[:, self._width :], self._up_or.T)

    def gradients(
        self, inputs_ni: Tensor, gradient_no: Tensor, factors: Sequence[Factors], *, onward: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """From the gradient at the outputs: that at the inputs if `onward`, and each factor's."""
        weight_oi, down_ri = self.matrix.tensor_split([self._width])
        for_inputs_ni = gradient_no @ weight_oi if onward else None
        if not factors:
            return for_inputs_ni, []
        self.load(factors)  # Another adapter may have run since the forward pass.
        gradient_nr = gradient_no @ self._up_or
        if for_inputs_ni is not None:
            for_inputs_ni.addmm_(gradient_nr, down_ri)
        for_down_ri = gradient_nr.T @ inputs_ni
        for_up_or = gradient_no.T @ (inputs_ni @ down_ri.T)
        for_factors = []
        for (columns, ranks), (_, _, scale) in zip(self._spans, factors, strict=True):
            for_factors += [for_down_ri[ranks], for_up_or[columns, ranks].float() * scale]
        return for_inputs_ni, for_factors

    def _move_weights(self, rank: int) -> Tensor:
        weights = self.moved
        down_ri = weights[0].new_zeros(rank, weights[0].shape[1])
        matrix = torch.cat([*(weight.detach() for weight in weights), down_ri])
        by_layer = matrix[: self._width].split_with_sizes(self.widths)
        for weight, rows in zip(weights, by_layer, strict=True):
            weight.data = rows
        return matrix

"""A model's stacks, and how sampling runs through them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.tree.activation_cache import ActivationCache
from drillyard.engine.tree.packing import PackedWeights
from drillyard.engine.tree.stacks import Stack, stacks_of


class FusedLayers:
    def __init__(self, model: Any, dtype: torch.dtype, activations: ActivationCache) -> None:
        self.stacks = list(stacks_of(model, dtype))
        _release_checkpoint(model, self.stacks)
        self.activations = activations
        self.packed = PackedWeights()
        #: The stacks that hold the sampler's adapters. It is empty outside `sampling`.
        self.loaded: set[Stack] = set()
        self._model = model

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Within it the layers are fused, and take no gradient. Their weights must not change."""
        loaded = []
        for stack in self.stacks:
            factors = stack.factors()
            if factors is not None:
                stack.load(factors)
                loaded.append(stack)
        forwards = {layer: vars(layer).get("forward") for stack in loaded for layer in stack.layers}
        hook = self._model.register_forward_pre_hook(lambda *_: self.packed.before_pass(loaded))
        try:
            self.loaded = set(loaded)
            for stack in loaded:
                siblings = _Siblings(stack, self)
                for index, layer in enumerate(stack.layers):
                    vars(layer)["forward"] = partial(siblings.forward, index)
            yield
        finally:
            hook.remove()
            self.loaded = set()
            for layer, forward in forwards.items():
                vars(layer).pop("forward", None)
                if forward:
                    layer.forward = forward

    def sample(self, stack: Stack, inputs_ni: Tensor) -> Tensor:
        """The outputs of a loaded stack."""
        return stack.outputs(inputs_ni, self.packed.copies.get(stack))


def _release_checkpoint(model: Any, stacks: Sequence[Stack]) -> None:
    """Copies the few weights that no stack has moved, since they keep the whole file mapped."""
    moved = {weight for stack in stacks for weight in stack.moved}
    frozen = [weight for weight in model.parameters() if weight.is_cpu and not weight.requires_grad]
    rest = [weight for weight in frozen if weight not in moved]
    if 2 * sum(weight.nbytes for weight in rest) < sum(weight.nbytes for weight in frozen):
        for weight in rest:
            weight.data = weight.data.clone()


class _Siblings:
    """A stack's layers as a model calls them, one by one. The first call computes for all."""

    def __init__(self, stack: Stack, fused: FusedLayers) -> None:
        self._stack = stack
        self._fused = fused
        #: The latest input, and the outputs for it that no layer has fetched yet.
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forward(self, index: int, inputs: Tensor) -> Tensor:
        stack = self._stack
        if inputs is not self._inputs or index not in self._outputs:
            outputs_no = self._fused.sample(stack, inputs.reshape(-1, inputs.shape[-1]))
            together = outputs_no.view(*inputs.shape[:-1], sum(stack.widths))
            self._outputs = dict(enumerate(together.split_with_sizes(stack.widths, -1)))
        outputs = self._outputs.pop(index).contiguous()
        self._inputs = inputs if self._outputs else None
        layer = stack.layers[index]
        if hasattr(layer, "lora_A") and outputs.shape[:-2] == (1,):
            self._fused.activations.keep(layer, outputs[0])
        return outputs

"""The decoder layers of Llama and its like, in a third of the operators, over frozen weights.

A layer is four stacks, each behind a cheap step such as a norm. The backward pass makes that step
again, so that a token keeps little more than the stacks' outputs, and nothing where sampling did.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.tree.fused import FusedLayers
from drillyard.engine.tree.passes import Layout
from drillyard.engine.tree.recompute import FAMILIES, mark
from drillyard.engine.tree.stacks import Stack

Step = Callable[[Tensor], Tensor]


def install_blocks(model: Any, fused: FusedLayers) -> None:
    """Lets each layer that can run as a block do so in every pass that has a layout."""
    stacks = {tuple(stack.layers): stack for stack in fused.stacks}
    names = [f"{family}DecoderLayer" for family in FAMILIES]
    layers = [module for module in model.modules() if type(module).__name__ in names]
    rotation = _Rotation()
    for layer in layers:
        attention, mlp = layer.self_attn, layer.mlp
        needed = [
            (attention.q_proj, attention.k_proj, attention.v_proj),
            (attention.o_proj,),
            (mlp.gate_proj, mlp.up_proj),
            (mlp.down_proj,),
        ]
        trained = [name for name, weight in layer.named_parameters() if weight.requires_grad]
        if all(key in stacks for key in needed) and all("lora_" in name for name in trained):
            own = [stacks[key] for key in needed]
            layer.forward = _Block(layer, own, fused, rotation, is_last=layer is layers[-1]).forward


def has_plain_head(model: Any) -> bool:
    """Whether its logits are just a frozen layer's outputs, and so can be made a few at a time."""
    is_known = type(model).__name__ in [f"{family}ForCausalLM" for family in FAMILIES]
    return is_known and not any(weight.requires_grad for weight in model.lm_head.parameters())


class _Block:
    def __init__(
        self,
        layer: Any,
        stacks: Sequence[Stack],
        fused: FusedLayers,
        rotation: "_Rotation",
        *,
        is_last: bool,
    ) -> None:
        self._layer = layer
        self._stacks = stacks
        self._fused = fused
        self._rotation = rotation
        self._is_last = is_last
        self._attention = attention = layer.self_attn
        self._first_norm = _norm(layer.input_layernorm)
        self._second_norm = _norm(layer.post_attention_layernorm)
        self._gate = partial(_gated, layer.mlp.act_fn.forward)
        self._head_norms = []
        if hasattr(attention, "q_norm"):
            self._head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)]
        self._heads, self._groups, _ = (width // attention.head_dim for width in stacks[0].widths)
        self._window = getattr(attention, "sliding_window", None)
        if type(layer).__name__.startswith("Mistral"):  # Its layers share the model's window.
            self._window = attention.config.sliding_window

    def forward(self, hidden_1ni: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layout = kwargs.get("tree_layout")
        if layout is None or not self._is_ready():
            return type(self._layer).forward(self._layer, hidden_1ni, *args, **kwargs)
        cos_1nd, sin_1nd = kwargs["position_embeddings"]
        run = partial(self._run_layer, layout, cos_1nd, sin_1nd)
        layer = self._layer
        # transformers does this within the forward pass that a block replaces.
        if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
            return layer._gradient_checkpointing_func(run, hidden_1ni)
        return run(hidden_1ni)

    def _run_layer(
        self, layout: Layout, cos_1nd: Tensor, sin_1nd: Tensor, hidden_1ni: Tensor
    ) -> Tensor:
        into_heads, from_heads, widening, narrowing = self._stacks
        inputs_ni = hidden_ni = hidden_1ni.squeeze(0)
        states_no = self._run(into_heads, self._first_norm, hidden_ni)
        step: Step = partial(self._attend, layout, cos_1nd, sin_1nd)
        # Where sampling kept what follows it, attention runs in the backward pass alone, and keeps
        # nothing. But a pass that wants no logits is run for its keys and values.
        if not (self._fused.activations.has_all(from_heads) and layout.wanted.shape[0]):
            states_no, step = step(states_no), _unchanged
        # After the last attention, a token matters only if its logits are wanted.
        skips = self._is_last and len(layout.wanted) < len(hidden_ni)
        if skips:
            hidden_ni = hidden_ni.index_select(0, layout.wanted)
            states_no = states_no.index_select(0, layout.wanted)
        run = partial(self._run, keeps=not self._is_last)
        hidden_ni = hidden_ni + run(from_heads, step, states_no)
        wide_no = run(widening, self._second_norm, hidden_ni)
        hidden_ni = hidden_ni + run(narrowing, self._gate, wide_no)
        if skips:
            hidden_ni = inputs_ni.index_copy(0, layout.wanted, hidden_ni)
        return hidden_ni.unsqueeze(0)

    def _is_ready(self) -> bool:
        if self._fused.loaded:
            return self._fused.loaded.issuperset(self._stacks)
        return all(stack.factors() is not None for stack in self._stacks)

    def _attend(
        self, layout: Layout, cos_1nd: Tensor, sin_1nd: Tensor, states_no: Tensor
    ) -> Tensor:
        attention, heads, groups = self._attention, self._heads, self._groups
        states_1nhd = states_no.view(1, states_no.shape[0], -1, attention.head_dim)
        turning_1nhd, value_1ngd = states_1nhd.split_with_sizes([heads + groups, groups], 2)
        if self._head_norms:
            parts = zip(self._head_norms, turning_1nhd.split([heads, groups], 2), strict=True)
            turning_1nhd = torch.cat([norm(part) for norm, part in parts], dim=2)
        turned_1hnd = self._rotation.turn(turning_1nhd, cos_1nd, sin_1nd).transpose(1, 2)
        query_1hnd, key_1gnd = turned_1hnd.split_with_sizes([heads, groups], 1)
        value_1gnd = value_1ngd.transpose(1, 2)
        outputs_1nhd = layout.attend(
            attention.layer_idx, query_1hnd, key_1gnd, value_1gnd, attention.scaling, self._window
        )
        return outputs_1nhd.reshape(states_no.shape[0], -1)

    def _run(self, stack: Stack, step: Step, inputs_ni: Tensor, *, keeps: bool = True) -> Tensor:
        """The stack's outputs for `step(inputs_ni)`."""
        activations = self._fused.activations
        if self._fused.loaded:
            outputs_no = self._fused.sample(stack, step(inputs_ni))
            if keeps:
                activations.keep(stack, outputs_no)
            return outputs_no
        factors = stack.factors() or []

        def compute(some_ni: Tensor) -> Tensor:
            stack.load(factors)
            return stack.outputs(step(some_ni))

        recalled = activations.recall(stack, inputs_ni, compute)
        tensors = [factor for down_ri, up_or, _ in factors for factor in (down_ri, up_or)]
        make = recalled or partial(compute, inputs_ni)
        outputs_no = _Stacked.apply(make, stack, step, factors, inputs_ni, *tensors)  # type: ignore[no-untyped-call]
        if recalled:
            mark(outputs_no, recalled)
        return outputs_no


class _Stacked(torch.autograd.Function):
    """The gradients of a step and the stack behind it, from the step's inputs alone."""

    @staticmethod
    def forward(
        context: Any,
        make: Callable[[], Tensor],
        stack: Stack,
        step: Step,
        factors: Any,
        inputs_ni: Tensor,
        *_: Tensor,
    ) -> Tensor:
        context.save_for_backward(inputs_ni)
        context.parts = stack, step, factors
        return make()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        stack, step, factors = context.parts
        onward = context.needs_input_grad[4]
        inputs_ni = context.saved_tensors[0].detach().requires_grad_(onward)
        with torch.enable_grad():
            stepped_ni = step(inputs_ni)
        for_inputs_ni, for_factors = stack.gradients(
            stepped_ni, gradients[0], factors, onward=onward
        )
        if for_inputs_ni is not None and stepped_ni is not inputs_ni:
            # Attention also leads to a shared prefix, whose gradients add up in the same way.
            torch.autograd.backward(stepped_ni, for_inputs_ni)
            for_inputs_ni = inputs_ni.grad
        return None, None, None, None, for_inputs_ni, *for_factors


class _Rotation:
    """The rotary encoding, whose tables all layers of a pass share."""

    def __init__(self) -> None:
        self._sin_1nd: Tensor | None = None

    def turn(self, states_1nhd: Tensor, cos_1nd: Tensor, sin_1nd: Tensor) -> Tensor:
        half = sin_1nd.shape[2] // 2
        if sin_1nd is not self._sin_1nd:
            signed_1nd = torch.cat([-sin_1nd[..., :half], sin_1nd[..., half:]], dim=2)
            self._tables = cos_1nd.unsqueeze(2), signed_1nd.unsqueeze(2)
            self._sin_1nd = sin_1nd
        cos_1n1d, signed_1n1d = self._tables
        return torch.addcmul(states_1nhd * cos_1n1d, states_1nhd.roll(half, 3), signed_1n1d)


def _norm(module: Any) -> Step:
    weight = module.weight
    shape, epsilon = tuple(weight.shape), module.variance_epsilon

    def normed(inputs: Tensor) -> Tensor:
        if inputs.requires_grad and torch.is_grad_enabled():
            return _Normed.apply(inputs, weight, epsilon)  # type: ignore[no-untyped-call]
        return torch.rms_norm(inputs, shape, weight, epsilon)

    return normed


class _Normed(torch.autograd.Function):
    """An RMS norm of frozen weights. On a CPU, autograd would take a dozen passes over float32."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.epsilon = epsilon
        return torch.rms_norm(inputs, weight.shape, weight, epsilon)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """A layer norm's kernel at a mean of zero, without the term that comes from its mean."""
        inputs, weight = context.saved_tensors
        [gradient], width = gradients, len(weight)
        lengths = torch.linalg.vector_norm(inputs.float(), dim=-1, keepdim=True)
        scales = (lengths.square() / width + context.epsilon).rsqrt()
        only_inputs = [True, False, False]
        for_inputs, _, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, [width], scales * 0, scales, weight.float(), None, only_inputs
        )
        from_mean = (gradient * weight).mean(dim=-1, keepdim=True) * scales
        return for_inputs.add_(from_mean.to(inputs.dtype)), None, None


def _gated(activation: Step, wide_no: Tensor) -> Tensor:
    gate_ni, up_ni = wide_no.chunk(2, dim=1)
    return activation(gate_ni) * up_ni


def _unchanged(inputs_ni: Tensor) -> Tensor:
    return inputs_ni

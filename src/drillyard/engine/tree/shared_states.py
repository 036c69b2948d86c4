"""A layer's keys or values, of which every block of attention takes its own copies."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.tree.recompute import recomputed


class SharedStates:
    """States whose copies' gradients are summed in float32.

    Left to autograd, they would be summed in the states' own 16 bits, and a GPU rounds after every
    term. The sum for a prompt then stops growing after a few hundred answers.
    """

    def __init__(self, states: Tensor, node_axis: int) -> None:
        self._total = _Total(states.shape, node_axis)
        self._states = states
        if states.requires_grad:
            self._states = _Source.apply(states, self._total)  # type: ignore[no-untyped-call]

    def copies(self, nodes_k: Tensor) -> Tensor:
        """The states of these nodes, which may repeat."""
        if not self._states.requires_grad:
            return self._states.index_select(self._total.axis, nodes_k)
        return recomputed(partial(_Copies.apply, self._total, nodes_k), self._states)


class _Total:
    """The sum of the copies' gradients so far."""

    def __init__(self, shape: torch.Size, axis: int) -> None:
        self.shape = shape
        self.axis = axis
        self.sums: Tensor | None = None


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, total: _Total, nodes_k: Tensor, states: Tensor) -> Tensor:
        context.nodes_k = nodes_k
        context.total = total
        return states.index_select(total.axis, nodes_k)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        total = context.total
        if total.sums is None:
            total.sums = gradients[0].new_zeros(total.shape, dtype=torch.float32)
        total.sums.index_add_(total.axis, context.nodes_k, gradients[0].float())
        return None, None, None


class _Source(torch.autograd.Function):
    """Autograd reaches it after all the copies, so it hands on their finished sum."""

    @staticmethod
    def forward(context: Any, states: Tensor, total: _Total) -> Tensor:
        context.set_materialize_grads(False)
        context.total = total
        context.dtype = states.dtype
        return states.view_as(states)

    @staticmethod
    def backward(context: Any, *_: Tensor | None) -> tuple[Tensor | None, None]:
        sums = context.total.sums
        if sums is None:
            return None, None
        context.total.sums = None
        return sums.to(context.dtype), None

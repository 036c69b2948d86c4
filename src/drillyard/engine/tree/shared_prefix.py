"""The prefix that all trees of an update begin with."""

from typing import Any

import torch
from torch import Tensor

from drillyard.engine.tree.attention import Slot, TreeLayout
from drillyard.engine.tree.passes import run_pass
from drillyard.engine.tree.recompute import recomputed, recomputing
from drillyard.engine.trie import Segment


class _Recorder:
    def __init__(self) -> None:
        self.states: dict[Slot, Tensor] = {}

    def extend(self, slot: Slot, nodes_n: Tensor, size: int, states_1gnd: Tensor) -> Tensor:
        # Activation checkpointing runs a layer again, outside the graph.
        self.states.setdefault(slot, states_1gnd)
        return states_1gnd

    def earlier(self, slot: Slot) -> None:
        return None


class SharedPrefix:
    """A prefix that runs forwards once before the trees, and backwards once after them.

    They depend on it only through its keys and values, so the gradients at those are all it needs.
    """

    def __init__(self, model: Any, prefix: Segment, device: torch.device) -> None:
        recorder = _Recorder()
        with recomputing():
            run_pass(model, TreeLayout([prefix], prefix.path[:0], device, recorder))
        self.tokens = prefix.tokens
        self._states = recorder.states
        # In float32, since the gradients of many trees add up here.
        self._cuts = {
            slot: states.detach().float().requires_grad_(states.requires_grad)
            for slot, states in self._states.items()
        }

    @property
    def has_graph(self) -> bool:
        """Whether a gradient can flow back into it. Reentrant checkpointing leaves none."""
        return any(states.requires_grad for states in self._states.values())

    def extend(self, slot: Slot, nodes_n: Tensor, size: int, states_1gnd: Tensor) -> Tensor:
        return recomputed(
            lambda cut, own: torch.cat([cut.to(own.dtype), own], dim=2),
            self._cuts[slot],
            states_1gnd,
        )

    def earlier(self, slot: Slot) -> Tensor:
        return self._cuts[slot]

    def backward(self) -> None:
        reached = {slot: cut.grad for slot, cut in self._cuts.items() if cut.grad is not None}
        states = [self._states[slot] for slot in reached]
        gradients = [grad.to(self._states[slot].dtype) for slot, grad in reached.items()]
        torch.autograd.backward(states, gradients)

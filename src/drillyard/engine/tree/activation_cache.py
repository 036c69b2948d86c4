"""What the adapted layers put out while sampling, kept so that the update need not compute it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from drillyard.core.rows import Indices


@dataclass
class _Outputs:
    """One layer's outputs, and how many rows it has put there."""

    rows_no: Tensor
    count: int = 0


@dataclass(frozen=True)
class _Placement:
    """The row in the cache of each token of a pass of the update, and the tokens that have none."""

    rows_n: Tensor
    missing_m: Tensor


class ActivationCache:
    """Layer outputs by trie node. While no weight changes, they depend on the node's past alone."""

    def __init__(self) -> None:
        #: The most nodes whose outputs are kept. A change must be followed by `clear`.
        self.room = 0
        self._outputs: dict[object, _Outputs] = {}
        self.clear()

    def clear(self) -> None:
        """Forgets all outputs. Their memory stays, or each step would touch other pages."""
        self._nodes = np.arange(0)
        for kept in self._outputs.values():
            kept.count = 0
        #: The number of nodes in the sampler's running pass, if there is room for it.
        self._keeping: int | None = None
        self._placement: _Placement | None = None

    @contextmanager
    def keeping(self, nodes: Indices) -> Iterator[None]:
        """Keeps the layers' outputs during a pass of the sampler."""
        if len(self._nodes) + len(nodes) <= self.room:
            self._nodes = np.concatenate([self._nodes, nodes])
            self._keeping = len(nodes)
        try:
            yield
        finally:
            self._keeping = None

    @contextmanager
    def recalling(self, twins: Indices | None) -> Iterator[None]:
        """Reuses the kept outputs during a pass of the update.

        `twins` holds the sampler's node for each of the pass's own, or -1. None reuses nothing.
        """
        self._placement = None if twins is None else self._place(twins)
        try:
            yield
        finally:
            self._placement = None

    def keep(self, layer: object, outputs_no: Tensor) -> None:
        count = self._keeping
        if count != outputs_no.shape[0]:
            return
        kept = self._outputs.get(layer)
        if kept is None or kept.rows_no.shape[0] != self.room:
            kept = _Outputs(outputs_no.new_empty(self.room, outputs_no.shape[1]))
            self._outputs[layer] = kept
        end = len(self._nodes)
        kept.rows_no[end - count : end] = outputs_no
        kept.count += count

    def has_all(self, layer: object) -> bool:
        """Whether the layer's outputs are kept for every token of the update's running pass."""
        placement, kept = self._placement, self._outputs.get(layer)
        if placement is None or kept is None:
            return False
        return kept.count == len(self._nodes) and not len(placement.missing_m)

    def recall(
        self, layer: object, inputs_ni: Tensor, compute: Callable[[Tensor], Tensor]
    ) -> Callable[[], Tensor] | None:
        """A function that gathers the layer's outputs. `compute` supplies the rows not kept."""
        placement = self._placement
        if placement is None or layer not in self._outputs:
            return None
        kept = self._outputs[layer]
        # An expert sees a choice of tokens, and a shared layer runs twice in a pass.
        if len(inputs_ni) != len(placement.rows_n) or kept.count != len(self._nodes):
            return None
        gather = partial(kept.rows_no.index_select, 0, placement.rows_n)
        missing_m = placement.missing_m
        if not len(missing_m):
            return gather
        with torch.no_grad():
            computed_mo = compute(inputs_ni.index_select(0, missing_m))
        return lambda: gather().index_copy_(0, missing_m, computed_mo)

    def _place(self, twins: Indices) -> _Placement | None:
        # The last entry stands for the nodes that have no twin.
        row_of = np.full(max(self._nodes.max(initial=0), twins.max()) + 2, -1)
        row_of[self._nodes] = np.arange(len(self._nodes))
        rows = row_of[twins]
        if rows.max() < 0:
            return None
        missing = np.flatnonzero(rows < 0)
        return _Placement(torch.from_numpy(rows.clip(0)), torch.from_numpy(missing))

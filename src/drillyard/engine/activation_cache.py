"""What the adapted layers put out while sampling, kept for the update, which would compute the same again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drillyard.engine.rows import Indices


@dataclass(frozen=True)
class _Placement:
    """Where the kept rows belong in a pass of the update."""

    size: int
    #: For each pass of the sampler, the place of each row; `size` for one that is not needed.
    places: list[Tensor]
    missing_m: Tensor
    last: bool


class ActivationCache:
    """Layer outputs that sampling keeps for the update.

    While no weight changes, a layer's output at a trie node depends on that node's past alone.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self, room: int = 0) -> None:
        """Empties the cache. From now on, the outputs at up to `room` nodes are kept."""
        self._room = room
        self._passes: list[Indices] = []
        self._outputs: dict[object, list[tuple[Tensor, int]]] = {}
        #: The number of nodes in the sampler's running pass, if there is room for it.
        self._keeping: int | None = None
        self._placement: _Placement | None = None

    @contextmanager
    def keeping(self, nodes: Indices) -> Iterator[None]:
        """Keeps the layers' outputs during a pass of the sampler."""
        if len(nodes) <= self._room:
            self._room -= len(nodes)
            self._passes.append(nodes)
            self._keeping = len(nodes)
        try:
            yield
        finally:
            self._keeping = None

    @contextmanager
    def recalling(self, twins: Indices, *, last: bool) -> Iterator[None]:
        """Reuses the kept outputs during a pass of the update, given the sampler's node for each of its own, or -1."""
        if self._passes:
            size, kept = len(twins), np.concatenate(self._passes)
            # The last entry takes the nodes that have no twin.
            place_of = np.full(max(kept.max(), twins.max()) + 2, size)
            place_of[twins] = np.arange(size)
            places = [torch.from_numpy(place_of[nodes]) for nodes in self._passes]
            self._placement = _Placement(size, places, torch.from_numpy(np.flatnonzero(~np.isin(twins, kept))), last)
        try:
            yield
        finally:
            self._placement = None
            if last:
                self.clear()

    def keep(self, layer: object, outputs: Tensor) -> None:
        if outputs.shape[:-1] == (1, self._keeping):
            self._outputs.setdefault(layer, []).append((outputs[0], outputs._version))

    def recall(self, layer: object, inputs: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor | None:
        """The layer's outputs, without a graph; `compute` supplies the rows that were not kept."""
        if (placement := self._placement) is None:
            return None
        kept = self._outputs.pop(layer, []) if placement.last else self._outputs.get(layer, [])
        # An expert sees a choice of tokens, a shared layer runs twice in a pass, and some models edit outputs in place.
        one_row_a_node = inputs.shape[:-1] == (1, placement.size) and len(kept) == len(placement.places)
        if not one_row_a_node or any(rows._version != version for rows, version in kept):
            return None
        outputs_no = kept[0][0].new_empty(placement.size + 1, kept[0][0].shape[1])
        with torch.no_grad():
            for (rows, _), places_n in zip(kept, placement.places, strict=True):
                outputs_no.index_copy_(0, places_n, rows)
            if len(placement.missing_m):
                outputs_no.index_copy_(0, placement.missing_m, compute(inputs[0, placement.missing_m]))
        return outputs_no[None, :-1]

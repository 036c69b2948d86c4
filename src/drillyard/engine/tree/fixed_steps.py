"""Passes over lanes in a few fixed shapes, so that a GPU can replay each as a graph."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from drillyard.engine.tree.graphs import Graphs, Step
from drillyard.engine.tree.lanes import LaneLayout, Lanes

#: The tokens that every lane runs in a step. More than one are those that a grammar forced.
WIDTHS = (1, 4, 16)
#: A step reads this many keys of every lane, or a power of two times as many, or the whole lane.
LEAST_KEYS = 1024
#: A graph costs several passes. So a shape must have come before, and have this many tokens left.
LEAST_TOKENS_LEFT = 8


class FixedSteps:
    """The graphs of one batch. They hold its addresses, and so end with it."""

    def __init__(self, lanes: Lanes, graphs: Graphs) -> None:
        self._lanes = lanes
        self._graphs = graphs
        self._met: Counter[tuple[int, int]] = Counter()
        self._steps: dict[tuple[int, int], _FixedStep] = {}

    def run(self, added: Mapping[int, Sequence[int]]) -> tuple[Tensor, Sequence[int]]:
        """As `Lanes.run`."""
        lanes = self._lanes
        widest = max(map(len, added.values()))
        if not self._graphs.usable or widest > WIDTHS[-1]:
            return lanes.run(added)
        longest = max(lanes.filled[lane] + len(tokens) for lane, tokens in added.items())
        keys = min(lanes.length, max(LEAST_KEYS, 1 << (longest - 1).bit_length()))
        shape = min(width for width in WIDTHS if width >= widest), keys
        self._met[shape] += 1
        if shape not in self._steps:
            if self._met[shape] == 1 or self._tokens_left() < LEAST_TOKENS_LEFT:
                return lanes.run(added)
            self._steps[shape] = _FixedStep(lanes, self._graphs, *shape)
        return self._steps[shape].run(added), list(added)

    def _tokens_left(self) -> int:
        live = self._lanes.live().values()
        return max(sequence.request.max_new_tokens - len(sequence.tokens) for sequence in live)


class _FixedStep:
    """A pass in which every lane runs `width` tokens, read from one tensor that stays in place."""

    def __init__(self, lanes: Lanes, graphs: Graphs, width: int, keys: int) -> None:
        self._lanes = lanes
        self._graphs = graphs
        self._keys = keys
        #: The tokens, and then their positions.
        self._inputs = torch.zeros(2, lanes.count, width, dtype=torch.int64, device=lanes.device)
        self._replay: Step | None = None
        self._compared = False

    def run(self, added: Mapping[int, Sequence[int]]) -> Tensor:
        """The logits of every lane."""
        # A lane with fewer tokens repeats its last. One that has ended overwrites its first.
        inputs = np.zeros(self._inputs.shape, np.int64)
        width = inputs.shape[2]
        for lane, tokens in added.items():
            spare = width - len(tokens)
            positions = range(self._lanes.filled[lane], self._lanes.filled[lane] + len(tokens))
            inputs[0, lane] = [*tokens, *[tokens[-1]] * spare]
            inputs[1, lane] = [*positions, *[positions[-1]] * spare]
        self._inputs.copy_(torch.from_numpy(inputs))
        if self._replay is None:
            logits_lv, self._replay = self._graphs.record(self._step)
            return logits_lv
        if self._compared:
            return self._replay()
        # These are not the inputs of the recording, so a value that it has fixed would show.
        self._compared = True
        return self._graphs.compare(self._step, self._replay)

    def _step(self) -> Tensor:
        lanes = self._lanes
        tokens_lw, positions_lw = self._inputs
        width = tokens_lw.shape[1]
        places_n = torch.arange(lanes.count * width, device=lanes.device)
        positions_n = positions_lw.flatten()
        rows_n = places_n // width * lanes.length + positions_n
        lasts_l = places_n[width - 1 :: width]
        tensors = tokens_lw.flatten(), positions_n, lasts_l, rows_n, places_n, places_n
        return lanes.logits(LaneLayout(lanes, tensors, self._keys))

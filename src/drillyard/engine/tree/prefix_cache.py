"""What sampling has computed so far, kept by the nodes of a trie so that sequences share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drillyard.core.rows import Indices
from drillyard.engine.sequence_state import SequenceState
from drillyard.engine.tree.activation_cache import ActivationCache
from drillyard.engine.tree.attention import Slot, TreeLayout
from drillyard.engine.tree.graphs import Graphs
from drillyard.engine.tree.guessing import Guesser
from drillyard.engine.tree.passes import run_pass
from drillyard.engine.trie import Segment, Trie, in_passes, shared_size


@dataclass(frozen=True)
class Prediction:
    """The result of running some sequences, each with the tokens that were guessed for it."""

    logits_nv: Tensor
    #: For each sequence, the rows of the logits after its last token and after each guessed one.
    origins: list[list[int]]
    #: For each sequence, its nodes in the trie.
    paths: list[Indices]


class PrefixCache:
    """A trie of the tokens that a model has run, and each node's keys and values."""

    def __init__(
        self, network: Any, device: torch.device, activations: ActivationCache, graphs: Graphs
    ) -> None:
        self.network = network
        self.device = device
        self.activations = activations
        self.graphs = graphs
        #: It goes with the trie, since guesses shape the passes and so their rounding. A step then
        #: depends on no earlier one's answers, and a resumed run repeats bit for bit.
        self.guesser = Guesser()
        #: The most nodes that it should hold. A buffer grows no further ahead.
        self.limit = 0
        self.trie = Trie()
        #: Keys and values by layer, at the index of their node.
        self.buffers: dict[Slot, Tensor] = {}

    def clear(self) -> None:
        self.trie = Trie()
        self.guesser = Guesser()
        self.free_states()
        self.activations.clear()

    def free_states(self) -> None:
        """Frees the keys and values. Nothing may be sampled before the next `clear`."""
        self.buffers = {}

    def make_room(self, sequences: Sequence[SequenceState], answer_tokens: int) -> int:
        """Drops all but these sequences' contexts, unless they and their answers fit as it is.

        It returns how many more nodes would fit.
        """
        contexts = {sequence.request.context for sequence in sequences}
        kept, nodes = self.trie.within(contexts)
        room = self.limit - (shared_size(contexts) - len(kept) + answer_tokens)
        if len(self.trie) <= room:
            return room - len(self.trie)
        self.trie = kept
        nodes_n = torch.from_numpy(nodes).to(self.device)
        for buffer in self.buffers.values():
            buffer[:, :, : len(nodes)] = buffer.index_select(2, nodes_n)
        self.activations.clear()
        return max(0, room - len(kept))

    def predict(
        self, sequences: Sequence[SequenceState], guesses: Sequence[list[int]], token_budget: int
    ) -> Prediction:
        """Runs what the cache lacks of each sequence and its guess."""
        cached_nodes = len(self.trie)
        segments = []
        wanted = []
        repeated: dict[int, Segment] = {}
        for sequence, guess in zip(sequences, guesses, strict=True):
            tokens = (*sequence.request.context, *sequence.tokens, *guess)
            segment = self.trie.add(tokens)
            path = segment.path
            segments.append(segment)
            wanted.append(path[-len(guess) - 1 :])
            # A cached node runs again if its logits are wanted, since those were not kept.
            for end in range(len(path) - len(guess), segment.start + 1):
                if path[end - 1] < cached_nodes:
                    repeated[path[end - 1]] = Segment(tokens[end - 1 : end], path[:end])
        wanted_nodes = np.unique(np.concatenate(wanted))
        to_run = [repeated[node] for node in sorted(repeated)] + segments
        logits = []
        for part in in_passes(to_run, token_budget):
            layout = TreeLayout(part, wanted_nodes, self.device, self)
            with self.activations.keeping(layout.nodes):
                logits.append(run_pass(self.network, layout))
        return Prediction(
            logits_nv=torch.cat(logits) if len(logits) > 1 else logits[0],
            origins=[np.searchsorted(wanted_nodes, nodes).tolist() for nodes in wanted],
            paths=[segment.path for segment in segments],
        )

    def earlier(self, slot: Slot) -> Tensor | None:
        return self.buffers.get(slot)

    def extend(self, slot: Slot, nodes_n: Tensor, size: int, states_1gnd: Tensor) -> Tensor:
        """Stores the states of these nodes, and returns a buffer with those of at least `size`."""
        buffer = self.buffers.get(slot)
        if buffer is None or buffer.shape[2] < size:
            rows = max(size, min(size + size // 2, self.limit))
            grown = states_1gnd.new_empty(1, states_1gnd.shape[1], rows, states_1gnd.shape[3])
            if buffer is not None:
                grown[:, :, : buffer.shape[2]] = buffer
            buffer = self.buffers[slot] = grown
        return buffer.index_copy_(2, nodes_n, states_1gnd)

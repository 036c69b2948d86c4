"""Decoding with each answer's keys and values in a stretch of memory of its own.

Attention reads these lanes where they lie, so a pass copies nothing.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from drillyard.core.rows import Indices
from drillyard.engine.sequence_state import SequenceState, write_next_tokens
from drillyard.engine.transfer import upload
from drillyard.engine.tree.attention import Slot
from drillyard.engine.tree.passes import run_pass
from drillyard.engine.tree.prefix_cache import PrefixCache

#: The fused kernels would pad a mask of any other length, in every layer.
KEY_MULTIPLE = 16

#: `Lanes.run`, or another way to the same result.
Run = Callable[[Mapping[int, Sequence[int]]], tuple[Tensor, Sequence[int]]]


def lane_length(tokens: int) -> int:
    return -(-tokens // KEY_MULTIPLE) * KEY_MULTIPLE


class Lanes:
    """A lane for each sequence, which begins with a copy of what the cache holds on its path."""

    def __init__(
        self, cache: PrefixCache, sequences: Sequence[SequenceState], paths: Sequence[Indices]
    ) -> None:
        self._cache = cache
        self._sequences = sequences
        self.device = cache.device
        self.count = len(sequences)
        #: How many tokens each lane holds.
        self.filled = [len(path) for path in paths]
        # A CPU's products would copy a part of the lanes, so there they grow and are read whole.
        self._grows = self.device.type == "cpu" and not cache.graphs.usable
        lengths = self.filled if self._grows else [sequence.max_length for sequence in sequences]
        self.length = lane_length(max(lengths))
        # A mask hides the rest of a lane only if that holds numbers, so it gets the first node's.
        padded = [np.pad(path, (0, self.length - len(path))) for path in paths]
        [nodes] = upload(self.device, np.concatenate(padded))
        self.buffers = {
            slot: buffer[0].index_select(1, nodes) for slot, buffer in cache.buffers.items()
        }

    def live(self) -> dict[int, SequenceState]:
        """The sequences that go on, by their lane."""
        sequences = enumerate(self._sequences)
        return {lane: sequence for lane, sequence in sequences if not sequence.done}

    def write_next_tokens(self, run: Run) -> None:
        """Runs what the lanes lack of the live sequences, and writes a token to each."""
        live = self.live()
        added = {
            lane: sequence.tokens[self.filled[lane] - len(sequence.request.context) :]
            for lane, sequence in live.items()
        }
        logits_nv, origins = run(added)
        for lane, tokens in added.items():
            self.filled[lane] += len(tokens)
        write_next_tokens(list(live.values()), logits_nv, origins)

    def run(self, added: Mapping[int, Sequence[int]]) -> tuple[Tensor, Sequence[int]]:
        """Adds tokens to some lanes. It returns logits, and the row after each lane's last."""
        tokens_n = np.array([token for tokens in added.values() for token in tokens])
        counts = np.array([len(tokens) for tokens in added.values()])
        ends = counts.cumsum()
        lanes_n = np.repeat(list(added), counts)
        offsets_n = np.arange(len(tokens_n)) - np.repeat(ends - counts, counts)
        positions_n = np.array(self.filled)[lanes_n] + offsets_n
        keys = lane_length(int(positions_n.max()) + 1)
        if self._grows:
            keys = self._grow_to(keys)
        rows_n = lanes_n * self.length + positions_n
        # Every lane gets as many queries as the widest. Spare ones repeat the pass's first token.
        widest = int(counts.max())
        places_n = lanes_n * widest + offsets_n
        sources = np.zeros(self.count * widest, np.int64)
        sources[places_n] = np.arange(len(tokens_n))
        tensors = upload(self.device, tokens_n, positions_n, ends - 1, rows_n, places_n, sources)
        return self.logits(LaneLayout(self, tensors, keys)), range(len(added))

    def logits(self, layout: "LaneLayout") -> Tensor:
        return run_pass(self._cache.network, layout)

    def copy_back(self, paths: Sequence[Indices]) -> None:
        """Moves what the lanes hold into the cache, at the nodes of each one's path."""
        rows = [lane * self.length + np.arange(len(path)) for lane, path in enumerate(paths)]
        nodes, firsts = np.unique(np.concatenate(paths), return_index=True)
        nodes_n, rows_n = upload(self.device, nodes, np.concatenate(rows)[firsts])
        for slot in list(self.buffers):
            states_1gnd = self.buffers.pop(slot).index_select(1, rows_n)[None]
            self._cache.extend(slot, nodes_n, len(self._cache.trie), states_1gnd)

    def _grow_to(self, length: int) -> int:
        if length > self.length:
            for slot, buffer in self.buffers.items():
                by_lane = buffer.unflatten(1, (self.count, -1))
                self.buffers[slot] = pad(by_lane, (0, 0, 0, length - self.length)).flatten(1, 2)
            self.length = length
        return self.length


class LaneLayout:
    """A pass that adds tokens to some lanes, and wants the logits after each lane's last."""

    def __init__(self, lanes: Lanes, tensors: Sequence[Tensor], keys: int) -> None:
        """It reads that many keys of each lane.

        After a layout's own three come each token's row in the lanes and its place among the
        queries, and each query's token. Every lane has as many queries.
        """
        self._lanes = lanes
        self._keys = keys
        self.tokens_n, self.positions_n, self.wanted = tensors[:3]
        self._rows_n, self._places_n, self._sources = tensors[3:]
        self._widest = len(self._sources) // lanes.count
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def attend(
        self,
        layer: int,
        query_1hnd: Tensor,
        key_1gnd: Tensor,
        value_1gnd: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        key_glkd = self._extend((layer, 0), key_1gnd)
        value_glkd = self._extend((layer, 1), value_1gnd)
        groups, lanes = key_glkd.shape[:2]
        heads = query_1hnd.shape[1]
        sharing = heads // groups
        # Heads that share keys become further queries of one head, so the keys need no repeating.
        padded = query_1hnd[0].index_select(1, self._sources)
        by_group = padded.view(groups, sharing, lanes, self._widest, -1)
        query_glqd = by_group.transpose(1, 2).flatten(2, 3)
        bias_1lqk = self._bias(window, sharing, query_1hnd.dtype)
        attend = _attend_by_products if key_glkd.is_cpu else scaled_dot_product_attention
        outputs_glqd = attend(query_glqd, key_glkd, value_glkd, bias_1lqk, scale=scale)
        by_lane = outputs_glqd.unflatten(2, (-1, self._widest)).permute(1, 3, 0, 2, 4)
        by_query = by_lane.reshape(lanes * self._widest, heads, -1)
        return by_query.index_select(0, self._places_n)[None]

    def _extend(self, slot: Slot, states_1gnd: Tensor) -> Tensor:
        buffer = self._lanes.buffers[slot].index_copy_(1, self._rows_n, states_1gnd[0])
        return buffer.unflatten(1, (self._lanes.count, -1))[:, :, : self._keys]

    def _bias(self, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
        if (window, sharing) not in self._biases:
            positions_lq = self.positions_n[self._sources].view(self._lanes.count, -1)
            positions_k = torch.arange(self._keys, device=self._lanes.device)
            behind_lqk = positions_lq.repeat(1, sharing)[..., None] - positions_k
            seen_lqk = (behind_lqk >= 0) & (behind_lqk < (window or self._keys))
            self._biases[window, sharing] = torch.where(seen_lqk, 0.0, -torch.inf).to(dtype)[None]
        return self._biases[window, sharing]


def _attend_by_products(
    query_glqd: Tensor, key_glkd: Tensor, value_glkd: Tensor, bias_1lqk: Tensor, scale: float
) -> Tensor:
    """For so few queries, this beats a CPU's fused kernel."""
    scores_glqk = torch.add(bias_1lqk, query_glqd @ key_glkd.mT, alpha=scale)
    return scores_glqk.softmax(dim=3) @ value_glkd

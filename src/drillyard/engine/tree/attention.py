"""Attention over the segments of a tree, in which each token sees its ancestors alone."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from drillyard.core.rows import Indices
from drillyard.engine.transfer import upload
from drillyard.engine.tree.recompute import recomputed
from drillyard.engine.tree.shared_states import SharedStates
from drillyard.engine.trie import Segment

#: Each segment gathers a copy of its path's keys. One FlashAttention call takes at most this many.
MAX_GATHERED_KEYS = 2**17
MAX_FLASH_WIDTH = 256
FLASH_DTYPES = (torch.bfloat16, torch.float16)
# Without FlashAttention, queries attend in blocks under a mask, so the cost follows the tree and
# not its square. A block ends when the pairs of a query and a node that it may not see would cost
# more than starting another.
CPU_BLOCK_WASTE = {torch.float32: 2000, torch.bfloat16: 24_000, torch.float16: 24_000}
GPU_BLOCK_WASTE = 4_000_000
WASTE_PER_KEY = 16

#: A layer's number, and 0 for its keys or 1 for its values. A recurrent layer has further ones.
Slot = tuple[int, int]


class Past(Protocol):
    def extend(self, slot: Slot, nodes_n: Tensor, size: int, states_1gnd: Tensor) -> Tensor:
        """Takes the states of a pass's nodes, and returns those of all `size` nodes, by index."""

    def earlier(self, slot: Slot) -> Tensor | None:
        """The states of the nodes before this pass, by index, if there are any."""


def has_flash_attention(device: torch.device) -> bool:
    built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0)


class TreeLayout:
    """A pass over some segments. Those of their ancestors that it lacks are in the past."""

    def __init__(
        self,
        segments: Sequence[Segment],
        wanted: Indices,
        device: torch.device,
        past: Past | None = None,
    ) -> None:
        """`wanted` holds the nodes whose logits are needed. They come in the order of the pass."""
        self.segments = [segment for segment in segments if segment.tokens]
        self._device = device
        self.past = past
        self.nodes = np.concatenate([segment.nodes for segment in segments])
        places = np.flatnonzero(np.isin(self.nodes, wanted))
        self.wanted_nodes = self.nodes[places]
        self._size = int(self.nodes.max()) + 1
        self.tokens_n, self.positions_n, self._nodes_n, self.wanted = upload(
            device,
            np.concatenate([np.array(segment.tokens, np.int64) for segment in segments]),
            np.concatenate([segment.positions for segment in segments]),
            self.nodes,
            places,
        )
        self._masked: list[_MaskedBlock] = []

    def attend(
        self,
        layer: int,
        query_1hnd: Tensor,
        key_1gnd: Tensor,
        value_1gnd: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        if self.past is not None:
            key_1gnd = self.past.extend((layer, 0), self._nodes_n, self._size, key_1gnd)
            value_1gnd = self.past.extend((layer, 1), self._nodes_n, self._size, value_1gnd)
        blocks = self._blocks(query_1hnd.dtype, key_1gnd.shape[3], value_1gnd.shape[3])
        parts = query_1hnd.split([block.size for block in blocks], dim=2)
        keys = blocks[0].shared(key_1gnd)
        values = blocks[0].shared(value_1gnd)
        outputs = [
            block.attend(part, keys, values, scale, window)
            for part, block in zip(parts, blocks, strict=True)
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]

    def _blocks(
        self, dtype: torch.dtype, width: int, value_width: int
    ) -> Sequence["_FlashBlock | _MaskedBlock"]:
        suits = dtype in FLASH_DTYPES and width == value_width <= MAX_FLASH_WIDTH and width % 8 == 0
        if suits and self._flash:
            return self._flash
        if not self._masked:
            waste = CPU_BLOCK_WASTE[dtype] if self._device.type == "cpu" else GPU_BLOCK_WASTE
            self._masked = [
                _MaskedBlock(run, self._device) for run in related_runs(self.segments, waste)
            ]
        return self._masked

    @cached_property
    def _flash(self) -> list["_FlashBlock"]:
        if not has_flash_attention(self._device):
            return []
        runs: list[list[Segment]] = [[]]
        keys = 0
        for segment in self.segments:
            keys += len(segment.path)
            if runs[-1] and keys > MAX_GATHERED_KEYS:
                runs.append([])
                keys = len(segment.path)
            runs[-1].append(segment)
        return [_FlashBlock(run, self._device) for run in runs]


class _FlashBlock:
    """Segments as one variable-length call, whose causal rule aligns the last query and key."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        queries = [len(segment.tokens) for segment in segments]
        keys = [len(segment.path) for segment in segments]
        self.size = sum(queries)
        self._most_queries = max(queries)
        self._most_keys = max(keys)
        self._keys_k, self._query_bounds, self._key_bounds = upload(
            device,
            np.concatenate([segment.path for segment in segments]),
            np.cumsum([0, *queries], dtype=np.int32),
            np.cumsum([0, *keys], dtype=np.int32),
        )

    @staticmethod
    def shared(states_1gnd: Tensor) -> SharedStates:
        return SharedStates(states_1gnd.squeeze(0).transpose(0, 1), node_axis=0)

    def attend(
        self,
        query_1hqd: Tensor,
        keys: SharedStates,
        values: SharedStates,
        scale: float,
        window: int | None,
    ) -> Tensor:
        key_kgd = keys.copies(self._keys_k)
        value_kgd = values.copies(self._keys_k)
        # A window that hides nothing would only select a slower kernel.
        behind = window - 1 if window and window < self._most_keys else -1
        outputs_qhd = varlen_attn(
            query_1hqd[0].transpose(0, 1).contiguous(),
            key_kgd,
            value_kgd,
            self._query_bounds,
            self._key_bounds,
            self._most_queries,
            self._most_keys,
            scale=scale,
            window_size=(behind, 0),
            enable_gqa=True,
        )
        assert isinstance(outputs_qhd, Tensor)
        return outputs_qhd


class _MaskedBlock:
    """Segments that attend to all their ancestors together, under a mask."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        keys, self._behind_qk = visibility(segments)
        self.size = len(self._behind_qk)
        [self._keys_k] = upload(device, keys)
        self._biases: dict[int | None, Tensor] = {}

    @staticmethod
    def shared(states_1gnd: Tensor) -> SharedStates:
        return SharedStates(states_1gnd.squeeze(0), node_axis=1)

    def attend(
        self,
        query_1hqd: Tensor,
        keys: SharedStates,
        values: SharedStates,
        scale: float,
        window: int | None,
    ) -> Tensor:
        if window not in self._biases:
            seen = (self._behind_qk >= 0) & (self._behind_qk < (window or np.inf))
            [seen_qk] = upload(query_1hqd.device, seen)
            self._biases[window] = torch.where(seen_qk, 0.0, -torch.inf).to(query_1hqd.dtype)
        key_1gkd = keys.copies(self._keys_k)[None]
        value_1gkd = values.copies(self._keys_k)[None]
        outputs_1hqd = _attend_masked(query_1hqd, key_1gkd, value_1gkd, self._biases[window], scale)
        return outputs_1hqd.squeeze(0).transpose(0, 1)


def visibility(segments: Sequence[Segment]) -> tuple[Indices, Indices]:
    """The nodes that any query sees, and [query, node] how far behind the query each lies.

    The distance is negative where the query does not see the node.
    """
    keys = np.unique(np.concatenate([segment.path for segment in segments]))
    distances = []
    for segment in segments:
        positions_k = np.full(len(keys), len(segment.path))
        positions_k[np.searchsorted(keys, segment.path)] = np.arange(len(segment.path))
        distances.append(segment.positions[:, None] - positions_k)
    return keys, np.concatenate(distances)


def related_runs(segments: Sequence[Segment], max_waste: int) -> Iterator[list[Segment]]:
    """Runs of segments, or of their pieces, in which queries see most of the run's nodes."""
    longest = max(1, int((2 * max_waste) ** 0.5))
    pieces = [
        segment.cut(first, first + longest)
        for segment in segments
        for first in range(0, len(segment.tokens), longest)
    ]
    run: list[Segment] = []
    seen = np.zeros(max(int(segment.path.max()) for segment in segments) + 1, np.bool_)
    queries = keys = needed_pairs = 0
    for piece in pieces:
        new_queries = len(piece.tokens)
        new_keys = len(piece.path) - int(np.count_nonzero(seen[piece.path]))
        new_pairs = new_queries * (piece.start + len(piece.path) + 1) // 2
        waste = (queries + new_queries) * (keys + new_keys) - needed_pairs - new_pairs
        # The next run would have to gather this piece's ancestors again.
        if run and waste > max_waste + WASTE_PER_KEY * piece.start:
            yield run
            run = []
            seen[:] = False
            queries = keys = needed_pairs = 0
            new_keys = len(piece.path)
        run.append(piece)
        seen[piece.path] = True
        queries += new_queries
        keys += new_keys
        needed_pairs += new_pairs
    yield run


def _attend_masked(
    query_1hqd: Tensor, key_1gkd: Tensor, value_1gkd: Tensor, bias_qk: Tensor, scale: float
) -> Tensor:
    _, heads, queries, width = query_1hqd.shape
    groups = key_1gkd.shape[1]
    if not query_1hqd.is_cpu:
        for_each_head = partial(torch.repeat_interleave, repeats=heads // groups, dim=1)
        key_1hkd = recomputed(for_each_head, key_1gkd)
        value_1hkd = recomputed(for_each_head, value_1gkd)
        return scaled_dot_product_attention(query_1hqd, key_1hkd, value_1hkd, bias_qk, scale=scale)
    if value_1gkd.dtype == torch.float32:
        return scaled_dot_product_attention(
            query_1hqd, key_1gkd, value_1gkd, bias_qk, scale=scale, enable_gqa=True
        )
    # In 16 bits, a CPU's plain products beat its fused kernel on blocks this small.
    # Heads that share keys share one product.
    scores_gnk = torch.bmm(query_1hqd.reshape(groups, -1, width) * scale, key_1gkd.squeeze(0).mT)
    weights_gnk = (scores_gnk.view(heads, queries, -1) + bias_qk).softmax(dim=2).view_as(scores_gnk)
    outputs_gnd = torch.bmm(weights_gnk.to(value_1gkd.dtype), value_1gkd.squeeze(0))
    return outputs_gnd.view(1, heads, queries, -1)

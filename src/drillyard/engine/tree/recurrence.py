"""Short convolutions and gated recurrences over the nodes of a tree.

A recurrent state is the sum of each ancestor's key times what that ancestor wrote, faded by the
decays since. So a layer can read it as attention reads keys and values, and needs no state for each
branch: any node can be continued, and gradients reach a shared prompt as they do in attention.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drillyard.core.rows import Indices
from drillyard.engine.transfer import upload
from drillyard.engine.tree.attention import TreeLayout, related_runs, visibility
from drillyard.engine.tree.recompute import recomputed
from drillyard.engine.tree.shared_states import SharedStates
from drillyard.engine.trie import Segment

#: As for attention, in pairs of a query and a node that it may not see.
CPU_BLOCK_WASTE = 2000
GPU_BLOCK_WASTE = 100_000
#: A layer's slots in the past, after those of attention.
_INPUTS, _KEYS, _DECAYS, _WRITTEN = range(2, 6)
#: What fades further counts for nothing, and subnormal numbers are slow.
_LEAST_LOG_DECAY = -40.0


class Recurrence:
    """What the recurrent layers of one pass have in common."""

    def __init__(self, layout: TreeLayout) -> None:
        self._segments = layout.segments
        self._past = layout.past
        self._device = device = layout.tokens_n.device
        nodes = layout.nodes
        self._size = int(nodes.max()) + 1
        # A pass ends with new nodes, numbered in a row. Any before them are cached, and run again.
        self._repeated = int(
            np.count_nonzero(nodes != np.arange(self._size - len(nodes), self._size))
        )
        [self._nodes_n] = upload(device, nodes)
        self._taps: dict[int, list[Tensor]] = {}
        self._blocks = self._cut_into_blocks(int(nodes[self._repeated]))
        #: The layer of the latest convolution, which precedes that layer's recurrence.
        self._layer = 0

    def convolve(self, layer: int, inputs_ni: Tensor, weight_it: Tensor) -> Tensor:
        """Each channel's weighted sum over a node and its nearest ancestors, the farthest first."""
        self._layer = layer
        width = weight_it.shape[1]
        if width not in self._taps:
            self._taps[width] = upload(self._device, *_ancestors(self._segments, width))
        nodes_tn, absent_tn = self._taps[width]
        inputs = self._with_past(_INPUTS, inputs_ni[None, None])
        taps_tni = inputs.copies(nodes_tn.flatten()).view(width, *inputs_ni.shape)
        taps_tni = recomputed(
            partial(torch.masked_fill, mask=absent_tn[..., None], value=0), taps_tni
        )
        return (taps_tni * weight_it.T.contiguous()[:, None]).sum(dim=0)

    def scan(
        self,
        query_ngd: Tensor,
        key_ngd: Tensor,
        value_nhd: Tensor,
        log_decay_nh: Tensor,
        strength_nh: Tensor | None = None,
    ) -> Tensor:
        """What each query reads from the state [n, heads, width], in float32.

        A node writes its value. With a strength it follows the delta rule instead, and writes that
        share of what its value differs by from the state's answer to its key.
        """
        keys = self._with_past(_KEYS, key_ngd.transpose(0, 1)[None])
        decays = self._with_past(_DECAYS, log_decay_nh.float().T[None, :, :, None])
        sizes = [block.size for block in self._blocks]
        queries, values = (part.transpose(0, 1).split(sizes, 1) for part in (query_ngd, value_nhd))
        strengths = [None] * len(sizes) if strength_nh is None else strength_nh.T.split(sizes, 1)
        slot = self._layer, _WRITTEN
        earlier_1hnd = self._past.earlier(slot) if self._past else None
        outputs = []
        written: list[Tensor] = []
        for block, *own in zip(self._blocks, queries, values, strengths, strict=True):
            sources = [written[index] for index in block.sources]
            if earlier_1hnd is not None:
                sources.insert(0, recomputed(block.from_past, earlier_1hnd))
            run: Callable[..., tuple[Tensor, Tensor]] = block.run
            if torch.is_grad_enabled():  # Its matrices are too many to keep.
                run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            with torch.autocast("cpu" if key_ngd.is_cpu else "cuda", enabled=False):
                output_hqd, written_hqd = run(
                    keys.copies(block.keys_k), decays.copies(block.keys_k), *own, *sources
                )
            outputs.append(output_hqd)
            written.append(written_hqd)
        if self._past:
            new_1hnd = torch.cat(written, dim=1)[None].to(key_ngd.dtype)
            self._past.extend(slot, self._nodes_n[self._repeated :], self._size, new_1hnd)
        return torch.cat(outputs, dim=1).transpose(0, 1)

    def _with_past(self, kind: int, states_1gnd: Tensor) -> SharedStates:
        if self._past:
            slot = self._layer, kind
            states_1gnd = self._past.extend(slot, self._nodes_n, self._size, states_1gnd)
        return SharedStates(states_1gnd.squeeze(0), node_axis=1)

    def _cut_into_blocks(self, first_new: int) -> list["_Block"]:
        waste = CPU_BLOCK_WASTE if self._device.type == "cpu" else GPU_BLOCK_WASTE
        blocks = []
        #: The first node that each block writes, and the one after the last block's.
        bounds = [first_new]
        # Each node that runs again is a segment of its own.
        for segments in (self._segments[: self._repeated], self._segments[self._repeated :]):
            for run in related_runs(segments, waste) if segments else ():
                blocks.append(_Block(run, np.array(bounds), self._device))
                bounds.append(bounds[-1] + blocks[-1].writes)
        return blocks


class _Block:
    """Segments that read their ancestors together: the past's, earlier blocks' and their own."""

    def __init__(self, segments: Sequence[Segment], bounds: Indices, device: torch.device) -> None:
        keys, behind_qk = visibility(segments)
        self.size = len(behind_qk)
        past_end, self._known = np.searchsorted(keys, bounds[[0, -1]]).tolist()
        #: How many nodes it writes: all of its own, or none if they are cached.
        self.writes = len(keys) - self._known
        in_blocks = keys[past_end : self._known]
        sources = np.unique(np.searchsorted(bounds, in_blocks, side="right") - 1)
        #: The earlier blocks that hold ancestors.
        self.sources: list[int] = sources.tolist()
        held = [keys[:past_end], *(np.arange(*bounds[index : index + 2]) for index in sources)]
        places = np.searchsorted(np.concatenate(held), keys[: self._known])
        self.keys_k, self._past_k, self._places_k, self._seen_qk = upload(
            device, keys, keys[:past_end], places, (behind_qk >= 0).astype(np.float32)
        )

    def from_past(self, states_1hnd: Tensor) -> Tensor:
        return states_1hnd.squeeze(0).index_select(1, self._past_k).float()

    def run(
        self,
        key_gkd: Tensor,
        log_decay_hk1: Tensor,
        query_gqd: Tensor,
        value_hqd: Tensor,
        strength_hq: Tensor | None,
        *sources: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """What its queries read, and what its nodes write."""
        key_gkd = key_gkd.float()
        faded_hqk = self._faded(log_decay_hk1.mT)

        def weights(reader_gqd: Tensor) -> Tensor:
            by_group = faded_hqk.unflatten(0, (len(key_gkd), -1))
            return (by_group * (reader_gqd @ key_gkd.mT)[:, None]).flatten(0, 1)

        written_hqd = value_hqd[:, : self.writes].float()
        known_hkd = torch.cat([*sources, written_hqd[:, :0]], dim=1)
        if known_hkd.shape[1] > self._known:
            known_hkd = known_hkd.index_select(1, self._places_k)
        if strength_hq is not None and self.writes:
            strength_hq1 = strength_hq.float()[..., None]
            own_keys = key_gkd[:, self._known :]
            on_known, on_own = weights(own_keys).split([self._known, self.writes], dim=2)
            # What a node writes depends on what its ancestors in this block wrote.
            written_hqd = torch.linalg.solve_triangular(
                strength_hq1 * on_own,
                strength_hq1 * torch.baddbmm(written_hqd, on_known, known_hkd, alpha=-1),
                upper=False,
                unitriangular=True,
            )
        return weights(query_gqd.float()) @ torch.cat([known_hkd, written_hqd], dim=1), written_hqd

    def _faded(self, log_decay_h1k: Tensor) -> Tensor:
        """How much of what a key wrote is left at a query, or zero if it is no ancestor."""
        # Summed from the query backwards, so that a long past costs the near nodes no precision.
        terms_hqk = log_decay_h1k.flip(2) * self._seen_qk.flip(1)
        sums_hqk = (terms_hqk.cumsum(dim=2) - terms_hqk).flip(2)
        return sums_hqk.clamp(min=_LEAST_LOG_DECAY).exp() * self._seen_qk


def _ancestors(segments: Sequence[Segment], width: int) -> tuple[Indices, NDArray[np.bool_]]:
    """[width, node] each node's last ancestors and itself, and which lie before the root."""
    offsets_t1 = np.arange(1 - width, 1)[:, None]
    positions = [segment.positions + offsets_t1 for segment in segments]
    nodes = [segment.path[own.clip(0)] for segment, own in zip(segments, positions, strict=True)]
    return np.concatenate(nodes, axis=1), np.concatenate(positions, axis=1) < 0

"""The engine that runs a batch as one prefix tree, in sampling and in the update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drillyard.core.rows import Indices, TokenRow
from drillyard.engine.base import Predicted
from drillyard.engine.grammar import Grammars
from drillyard.engine.memory import cache_tokens
from drillyard.engine.plain import PlainEngine
from drillyard.engine.sampler import SamplingRequest
from drillyard.engine.sequence_state import SequenceState
from drillyard.engine.tree import cpu_decoding, gpu_decoding, hybrids
from drillyard.engine.tree.activation_cache import ActivationCache
from drillyard.engine.tree.attention import TreeLayout
from drillyard.engine.tree.blocks import has_plain_head, install_blocks
from drillyard.engine.tree.fused import FusedLayers
from drillyard.engine.tree.graphs import Graphs
from drillyard.engine.tree.lora import patch_lora
from drillyard.engine.tree.passes import Layout, enable_layouts, run_pass, run_without_head
from drillyard.engine.tree.prefix_cache import PrefixCache
from drillyard.engine.tree.recompute import mark_recomputed_layers, recomputing
from drillyard.engine.tree.shared_prefix import SharedPrefix
from drillyard.engine.trie import Trie, common_prefix, pack_shared


@dataclass(frozen=True)
class Shortcuts:
    """How the tree saves time on one kind of device."""

    #: Writes the sequences to their ends, within a token budget for each pass.
    decode: Callable[[PrefixCache, Sequence[SequenceState], int], None]
    #: Whether answers grow in the tree, where tokens can be guessed.
    speculates: bool
    #: Sampling keeps the layers' outputs for this many token budgets of the update.
    kept_budgets: int
    #: The tokens that a prefix of all an update's trees must spare them to pay for its own pass.
    prefix_saving: int


#: A CPU is short of arithmetic, and a GPU of time on its host.
ON_CPU = Shortcuts(cpu_decoding.decode, speculates=True, kept_budgets=4, prefix_saving=64)
ON_GPU = Shortcuts(gpu_decoding.decode, speculates=False, kept_budgets=0, prefix_saving=4096)
#: The allocator reuses a block up to this size. A larger one is mapped afresh, page by page.
MOST_CPU_LOGIT_BYTES = 30 * 1024**2


class TreeEngine(PlainEngine):
    """Rows that are too long for a tree take the plain path."""

    name = "tree"

    def __init__(
        self,
        model: Any,
        grammars: Grammars,
        stop_ids: Sequence[int],
        token_budget: int,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(model, grammars, stop_ids, token_budget, dtype)
        self.shortcuts = ON_CPU if self.device.type == "cpu" else ON_GPU
        config = model.config.get_text_config()
        self._is_hybrid = hybrids.is_hybrid(config)
        self._longest_row = _longest_encoded(config)
        self._activations = ActivationCache()
        # Collectives and bitsandbytes' kernels are launched outside PyTorch's operators.
        is_plain = not self.sharded and not getattr(model, "is_quantized", False)
        graphs = Graphs(usable=self.device.type == "cuda" and is_plain)
        self._cache = PrefixCache(self.network, self.device, self._activations, graphs)
        self._prefix: SharedPrefix | None = None
        enable_layouts(model)
        if self._is_hybrid:
            hybrids.enable_recurrence(model)
            self._longest_row = min(self._longest_row, hybrids.LONGEST_ROW)
        mark_recomputed_layers(model)
        patch_lora(model, self._activations)
        # FSDP2 owns the memory of a sharded model's weights.
        self._fused = None
        self._splits_logits = False
        if not self.sharded:
            self._fused = FusedLayers(self.network, self.dtype, self._activations)
            if self.device.type == "cpu":
                install_blocks(model, self._fused)
                self._splits_logits = has_plain_head(self.network)
        self.cache_tokens = cache_tokens(model, self.dtype, hybrid=self._is_hybrid)

    def reset_cache(self) -> None:
        self._cache.clear()
        self._free_sampling()

    def _free_sampling(self) -> None:
        """Frees what only sampling needs."""
        self._cache.free_states()
        if self._fused:
            self._fused.packed.clear()

    def start(self, request: SamplingRequest) -> SequenceState:
        speculate = self.shortcuts.speculates
        return SequenceState(request, self.grammars, self.stop_ids, speculate=speculate)

    def can_pause(self, sequence: SequenceState) -> bool:
        return self._grows_in_tree(sequence)

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        # Checkpointing is there to save memory, and must repeat a layer's first pass exactly.
        if not self.sharded and not self.model.is_activation_checkpointing:
            self._activations.room = self.shortcuts.kept_budgets * self.token_budget
        self.reset_cache()
        try:
            yield
        finally:
            self._activations.room = 0
            self.reset_cache()

    def batches(self, rows: Sequence[TokenRow]) -> list[list[int]]:
        short = [index for index, row in enumerate(rows) if self._fits_tree(row)]
        long = [index for index, row in enumerate(rows) if not self._fits_tree(row)]
        trees = pack_shared([rows[index].needed() for index in short], self.token_budget)
        padded = super().batches([rows[index] for index in long])
        batches = [[short[place] for place in tree] for tree in trees]
        return batches + [[long[place] for place in batch] for batch in padded]

    @contextmanager
    def updating(self, rows: Sequence[TokenRow]) -> Iterator[list[list[int]]]:
        batches = self.batches(rows)
        self._free_sampling()
        self._prefix = self._run_shared_prefix(rows, len(batches))
        try:
            yield batches
            if self._prefix:
                self._prefix.backward()
        finally:
            self._prefix = None
            self.reset_cache()

    def _run_shared_prefix(self, rows: Sequence[TokenRow], trees: int) -> SharedPrefix | None:
        """Runs the tokens that all rows begin with, if that is cheaper than a run in each tree."""
        # A sharded model's layers expect each forward pass to be followed by its backward pass.
        if self.sharded or not rows:
            return None
        trie = Trie()
        # Without the contexts' last tokens, whose logits the trees need.
        segment = trie.add(common_prefix([row.context[:-1] for row in rows]))
        if len(trie) * (trees - 1) < self.shortcuts.prefix_saving:
            return None
        with self.precision(), self._activations.recalling(trie.twins(self._cache.trie)):
            prefix = SharedPrefix(self.network, segment, self.device)
        return prefix if prefix.has_graph else None

    def _fits_tree(self, row: TokenRow) -> bool:
        return len(row.context) + len(row.sampled) <= self._longest_row

    def _predict(self, rows: Sequence[TokenRow]) -> tuple[Tensor, Indices]:
        if not all(map(self._fits_tree, rows)):
            return super()._predict(rows)
        return self._run_tree(rows, run_pass)

    def _predict_in_parts(self, rows: Sequence[TokenRow]) -> Iterator[Predicted]:
        if not self._splits_logits or not all(map(self._fits_tree, rows)):
            yield from super()._predict_in_parts(rows)
            return
        with self.precision():
            hidden_ni, origins_c = self._run_tree(rows, run_without_head)
        head = self.network.lm_head
        most = MOST_CPU_LOGIT_BYTES // (head.out_features * self.dtype.itemsize)
        for some_rows, some_origins_c in _in_parts(rows, origins_c, most):
            needed_n, places_c = np.unique(some_origins_c, return_inverse=True)
            with self.precision():
                logits_nv = head(hidden_ni.index_select(0, torch.from_numpy(needed_n)))
            yield some_rows, logits_nv, places_c

    def _run_tree(
        self, rows: Sequence[TokenRow], run: Callable[[Any, Layout], Tensor]
    ) -> tuple[Tensor, Indices]:
        # A pass without gradients may be the reference policy's, whose adapter no cache has seen.
        learning = torch.is_grad_enabled()
        prefix = self._prefix if learning else None
        trie = Trie()
        trie.add(prefix.tokens if prefix else ())
        prefix_length = len(trie)
        needed = [row.needed() for row in rows]
        # In this order a turn comes after those that continue it, and adds no segment of its own.
        order = sorted(range(len(rows)), key=needed.__getitem__)
        segments = {index: trie.add(needed[index]) for index in reversed(order)}
        predicting = [
            segments[index].path[len(row.context) + row.scored - 1]
            for index, row in enumerate(rows)
        ]
        nodes_c = np.concatenate(predicting)
        layout = TreeLayout(list(segments.values()), nodes_c, self.device, prefix)
        twins = trie.twins(self._cache.trie)[prefix_length:] if learning else None
        with recomputing(), self._activations.recalling(twins):
            outputs = run(self.network, layout)
        return outputs, np.searchsorted(layout.wanted_nodes, nodes_c)

    def _decode(self, sequences: Sequence[SequenceState]) -> None:
        long = [sequence for sequence in sequences if not self._grows_in_tree(sequence)]
        short = [sequence for sequence in sequences if self._grows_in_tree(sequence)]
        super()._decode(long)
        if not short:
            return
        self._cache.limit = self.cache_tokens
        try:
            with self._fused.sampling() if self._fused else nullcontext():
                self.shortcuts.decode(self._cache, short, self.token_budget)
        except BaseException:
            self.reset_cache()  # The trie may be ahead of the keys and values.
            raise

    def _grows_in_tree(self, sequence: SequenceState) -> bool:
        length = sequence.max_length
        # A GPU's lanes cannot hold a recurrence, and a prompt that fills the cache would run alone.
        if self._is_hybrid and (not self.shortcuts.speculates or 2 * length > self.cache_tokens):
            return False
        return length <= self._longest_row


def _in_parts(
    rows: Sequence[TokenRow], origins_c: Indices, most: int
) -> Iterator[tuple[Sequence[TokenRow], Indices]]:
    """Runs of rows with their origins, of which each has at most that many or a single row's."""
    first = start = end = 0
    needed: set[int] = set()
    for index, row in enumerate(rows):
        own = set(origins_c[end : end + len(row.scored)].tolist())
        if needed and own - needed and len(needed) + len(own - needed) > most:
            yield rows[first:index], origins_c[start:end]
            first, start, needed = index, end, set()
        needed |= own
        end += len(row.scored)
    yield rows[first:], origins_c[start:]


def _longest_encoded(config: Any) -> float:
    """The length beyond which a position encoding changes with the length of the whole batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "dynamic":
        return config.max_position_embeddings
    return float("inf")

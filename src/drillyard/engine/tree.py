"""The tuned path: a token shared by several sequences is computed once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.activation_cache import ActivationCache
from drillyard.engine.attention import KeyValueCache, enable_tree_attention, forward_nodes
from drillyard.engine.base import Choice, Engine
from drillyard.engine.grammar import Grammars
from drillyard.engine.head import narrowed_head
from drillyard.engine.linear import patch_linear
from drillyard.engine.lora import patch_lora
from drillyard.engine.recompute import mark_recomputed_layers, recomputing
from drillyard.engine.rows import Row
from drillyard.engine.sequence_state import SequenceState, choose
from drillyard.engine.shared_prefix import SharedPrefix
from drillyard.engine.trie import ROOT, Trie, common_prefix, pack_shared, shared_size

#: For the keys and values that sampling keeps between turns.
CPU_CACHE_BYTES = 256 * 1024**2
GPU_CACHE_SHARE = 0.1
#: The tokens that a shared prefix must spare the trees to pay for its own pass.
MIN_PREFIX_SAVING = 64


class TreeEngine(Engine):
    name = "tree"

    def __init__(self, model: Any, grammars: Grammars, stop_ids: Sequence[int], token_budget: int) -> None:
        super().__init__(model, grammars, stop_ids, token_budget)
        enable_tree_attention(model)
        self._activations, self._activation_room = ActivationCache(), 0
        self._prefix: SharedPrefix | None = None
        patch_linear(model)
        mark_recomputed_layers(model)
        patch_lora(model, self._activations)
        self.cache_tokens = _cache_tokens(model)
        self.reset_cache()

    def reset_cache(self) -> None:
        self._trie = Trie()
        self._cache = KeyValueCache()
        self._activations.clear(self._activation_room)

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        # Checkpointing is there to save memory, and its second pass through a layer must go as the first did.
        self._activation_room = 0 if self.model.is_activation_checkpointing else self.token_budget
        self.reset_cache()
        try:
            yield
        finally:
            self._activation_room = 0
            self.reset_cache()

    def batches(self, rows: Sequence[Row]) -> list[list[int]]:
        return pack_shared([row.needed() for row in rows], self.token_budget)

    @contextmanager
    def updating(self, rows: Sequence[Row]) -> Iterator[list[list[int]]]:
        batches, prefix = self.batches(rows), Trie()
        self._cache = KeyValueCache()  # The update needs its memory.
        # Without the contexts' last tokens, whose logits the trees need.
        prefix.add(common_prefix([row.context[:-1] for row in rows]) if rows else ())
        if len(prefix) * (len(batches) - 1) >= MIN_PREFIX_SAVING:
            with self._activations.recalling(prefix.twins(self._trie), self.model.device, last=False):
                shared = SharedPrefix(self.model, prefix)
            self._prefix = shared if shared.has_graph else None
        try:
            yield batches
            if self._prefix:
                self._prefix.backward()
        finally:
            self._prefix = None
            self.reset_cache()

    def _predict(self, rows: Sequence[Row], choices: Sequence[Choice]) -> tuple[Tensor, list[int]]:
        trie = Trie()
        paths = [trie.add(row.needed()) for row in rows]
        nodes = [paths[choice.row][len(rows[choice.row].context) + choice.position - 1] for choice in choices]
        wanted = {node: index for index, node in enumerate(sorted(set(nodes)))}
        with narrowed_head(self.model, (choice.allowed for choice in choices)):
            return self._forward(trie, list(wanted)), [wanted[node] for node in nodes]

    def _forward(self, trie: Trie, wanted: Sequence[int]) -> Tensor:
        # A pass without gradients may be that of the reference policy, whose adapter neither cache has seen.
        if not torch.is_grad_enabled():
            return forward_nodes(self.model, trie, range(len(trie)), wanted)
        first = len(self._prefix) if self._prefix else 0
        with recomputing(), self._activations.recalling(trie.twins(self._trie)[first:], self.model.device, last=True):
            return forward_nodes(self.model, trie, range(first, len(trie)), wanted, self._prefix)

    def _complete(self, drafts: Sequence[SequenceState], temperature: float) -> None:
        for wave in pack_shared([draft.prompt.context for draft in drafts], self.cache_tokens):
            try:
                self._complete_wave([drafts[index] for index in wave], temperature)
            except BaseException:
                self.reset_cache()  # The trie may be ahead of the cache.
                raise

    def _complete_wave(self, drafts: list[SequenceState], temperature: float) -> None:
        self._make_room([draft.prompt.context for draft in drafts])
        # Each draft, its last node that has been computed, and its tokens below that.
        live = [(draft, ROOT, [*draft.prompt.context, *draft.tokens]) for draft in drafts]
        while live:
            start, guesses = len(self._trie), []
            for draft, parent, tokens in live:
                guess = draft.guess()
                guesses.append((draft, self._trie.add(tokens + guess, parent)[len(tokens) - 1 :]))
            wanted = {node: index for index, node in enumerate(sorted({n for _, path in guesses for n in path}))}
            with narrowed_head(self.model, (draft.allowed for draft, _ in guesses)):
                logits_nv = self._run(start, list(wanted))
            live = []
            # A guessed token stands only if the draft draws that very token.
            while guesses:
                written = [len(draft.tokens) for draft, _ in guesses]
                choose(
                    [draft for draft, _ in guesses], logits_nv, [wanted[path[0]] for _, path in guesses], temperature
                )
                confirmed = []
                for (draft, path), count in zip(guesses, written, strict=True):
                    if draft.done:
                        continue
                    if path[1:] and draft.tokens[count] == self._trie.tokens[path[1]]:
                        confirmed.append((draft, path[1:]))
                    else:
                        live.append((draft, path[0], draft.tokens[count:]))
                guesses = confirmed
            live.sort(key=lambda entry: entry[1])  # Relatives then share attention blocks.

    def _make_room(self, contexts: Sequence[tuple[int, ...]]) -> None:
        """If the cache cannot take these contexts too, keep only what it holds of them already."""
        kept = self._trie.lineage(map(self._trie.find, set(contexts)))
        if len(self._trie) + shared_size(contexts) - len(kept) > self.cache_tokens:
            self._trie = self._trie.subset(kept)
            self._cache.keep(kept)
            self._activations.clear(self._activation_room)

    def _run(self, start: int, wanted: Sequence[int]) -> Tensor:
        """Compute the nodes from `start` on, and return the logits at the wanted ones, which are in order."""
        # An older node runs again if nobody asked for its logits then.
        nodes = [node for node in wanted if node < start] + list(range(start, len(self._trie)))
        logits, asked = [], set(wanted)
        for first in range(0, len(nodes), self.token_budget):
            part = nodes[first : first + self.token_budget]
            with self._activations.keeping(part):
                logits.append(forward_nodes(self.model, self._trie, part, [n for n in part if n in asked], self._cache))
        return torch.cat(logits) if logits[1:] else logits[0]


def _cache_tokens(model: Any) -> int:
    config, device = model.config.get_text_config(), model.device
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    on_gpu = device.type == "cuda"
    room = GPU_CACHE_SHARE * torch.cuda.get_device_properties(device).total_memory if on_gpu else CPU_CACHE_BYTES
    return int(room // (2 * config.num_hidden_layers * heads * head * model.dtype.itemsize))

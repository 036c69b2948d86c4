"""The tuned path: a token shared by several sequences is computed once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.attention import KeyValueCache, enable_tree_attention, forward_nodes
from drillyard.engine.base import Choice, Engine
from drillyard.engine.drafts import Draft, choose
from drillyard.engine.grammar import Grammars
from drillyard.engine.lora import streamline_lora
from drillyard.engine.rows import Row
from drillyard.engine.trie import ROOT, Trie, pack_shared

# Sampling keeps only keys and values, a small part of what the update keeps for a token.
CACHED_BUDGETS = 4


class TreeEngine(Engine):
    name = "tree"

    def __init__(self, model: Any, grammars: Grammars, stop_ids: Sequence[int], token_budget: int) -> None:
        super().__init__(model, grammars, stop_ids, token_budget)
        enable_tree_attention(model)
        streamline_lora(model)
        self.forget()

    def forget(self) -> None:
        self._trie = Trie()
        self._cache = KeyValueCache()

    def batches(self, rows: Sequence[Row]) -> list[list[int]]:
        return pack_shared([row.needed() for row in rows], self.token_budget)

    def _predict(self, rows: Sequence[Row], choices: Sequence[Choice]) -> tuple[Tensor, list[int]]:
        trie = Trie()
        paths = [trie.add(row.needed()) for row in rows]
        nodes = [paths[choice.row][len(rows[choice.row].context) + choice.position - 1] for choice in choices]
        wanted = {node: index for index, node in enumerate(sorted(set(nodes)))}
        self.tokens_computed += len(trie)
        return forward_nodes(self.model, trie, range(len(trie)), list(wanted)), [wanted[node] for node in nodes]

    def _complete(self, drafts: Sequence[Draft], temperature: float) -> None:
        capacity = CACHED_BUDGETS * self.token_budget
        for wave in pack_shared([draft.prompt.context for draft in drafts], capacity):
            try:
                self._complete_wave([drafts[index] for index in wave], temperature)
            except BaseException:
                self.forget()  # The trie may be ahead of the cache.
                raise

    def _complete_wave(self, drafts: list[Draft], temperature: float) -> None:
        pending = [draft.prompt.context + tuple(draft.tokens) for draft in drafts]
        self._keep_only(pending)
        live = [(draft, ROOT, tokens) for draft, tokens in zip(drafts, pending, strict=True)]
        while live:
            start = len(self._trie)
            tips = [self._trie.add(tokens, parent)[-1] for _, parent, tokens in live]
            logits_nv = self._run(start, tips)
            written = [len(draft.tokens) for draft, _, _ in live]
            choose([draft for draft, _, _ in live], logits_nv, temperature)
            live = [
                (draft, tip, tuple(draft.tokens[count:]))
                for (draft, _, _), tip, count in zip(live, tips, written, strict=True)
                if not draft.done
            ]

    def _keep_only(self, sequences: Sequence[tuple[int, ...]]) -> None:
        """Keep what earlier turns computed of these sequences, such as the system message, and free the rest."""
        kept = self._trie.lineage(self._trie.find(sequence[:-1]) for sequence in set(sequences))
        self._trie = self._trie.subset(kept)
        self._cache.keep(kept)

    def _run(self, start: int, tips: Sequence[int]) -> Tensor:
        """Compute the nodes from `start` on, and return the logits at each tip."""
        logits: dict[int, Tensor] = {}
        end = len(self._trie)
        passes = [range(first, min(first + self.token_budget, end)) for first in range(start, end, self.token_budget)]
        # One draft can end inside another's longer context, on a node whose logits nobody asked for then.
        passes += [range(tip, tip + 1) for tip in sorted(set(tips)) if tip < start]
        for nodes in passes:
            wanted = sorted({tip for tip in tips if tip in nodes})
            logits.update(zip(wanted, forward_nodes(self.model, self._trie, nodes, wanted, self._cache), strict=True))
            self.tokens_computed += len(nodes)
        return torch.stack([logits[tip] for tip in tips])

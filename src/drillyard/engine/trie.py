"""Token sequences stored so that a shared prefix exists once."""

from collections.abc import Iterable, Sequence
from itertools import pairwise, zip_longest

import numpy as np
from numpy.typing import NDArray

ROOT = -1


class Trie:
    """A prefix tree of token sequences.

    Nodes are numbered as they are added, so a parent always precedes its children.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Iterable[int], parent: int = ROOT) -> list[int]:
        """The node of each token, below `parent`."""
        path = []
        for token in tokens:
            node = self._children.setdefault((parent, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.parents.append(parent)
                self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
            path.append(node)
            parent = node
        return path

    def find(self, tokens: Iterable[int]) -> int:
        """The deepest node that already exists on the way to these tokens."""
        node = ROOT
        for token in tokens:
            if (node, token) not in self._children:
                break
            node = self._children[node, token]
        return node

    def twins(self, other: "Trie") -> list[int | None]:
        """For each node, the other trie's node with the same past, if it has one."""
        twins: dict[int, int | None] = {ROOT: ROOT}
        for node, (parent, token) in enumerate(zip(self.parents, self.tokens, strict=True)):
            above = twins[parent]
            twins[node] = None if above is None else other._children.get((above, token))
        return list(twins.values())[1:]

    def lineage(self, nodes: Iterable[int]) -> list[int]:
        """These nodes and all their ancestors, in order."""
        found = {ROOT}
        for node in nodes:
            while node not in found:
                found.add(node)
                node = self.parents[node]
        return sorted(found)[1:]

    def subset(self, lineage: Sequence[int]) -> "Trie":
        """A trie of a lineage's nodes, renumbered in the same order."""
        kept, renumbered = Trie(), {ROOT: ROOT}
        for node in lineage:
            [renumbered[node]] = kept.add([self.tokens[node]], renumbered[self.parents[node]])
        return kept

    def blocks(self, queries: Sequence[int], max_waste: int, per_key: int = 0) -> list[list[int]]:
        """Runs of queries to attend together, each with few pairs of a query and an unrelated node.

        A run ends at `max_waste` such pairs, and `per_key` more for each key that the next run would gather again.
        """
        blocks: list[list[int]] = []
        keys: set[int] = set()
        waste = 0
        for query in queries:
            node, added = query, []
            while node != ROOT and node not in keys:
                added.append(node)
                node = self.parents[node]
            waste += (
                len(keys) + len(added) - self.positions[query] - 1 + (len(blocks[-1]) if blocks else 0) * len(added)
            )
            if not blocks or waste > max_waste + per_key * self.positions[query]:
                blocks.append([])
                keys, waste = set(self.lineage([query])), 0
            else:
                keys.update(added)
            blocks[-1].append(query)
        return blocks

    def visibility(self, queries: Sequence[int]) -> tuple[list[int], NDArray[np.bool_]]:
        """The nodes that any query attends to, and a mask [query, node] of which one sees which."""
        keys = self.lineage(queries)
        sizes = dict.fromkeys([ROOT, *keys], 1)
        for node in reversed(keys):
            sizes[self.parents[node]] += sizes[node]
        # In depth-first order a subtree is an interval, so ancestry takes two comparisons.
        entries, next_free = {}, {ROOT: 0}
        for node in keys:
            entries[node] = next_free[self.parents[node]]
            next_free[self.parents[node]] += sizes[node]
            next_free[node] = entries[node] + 1
        first = np.array([entries[node] for node in keys])
        last = first + np.array([sizes[node] for node in keys])
        at = np.array([entries[node] for node in queries])[:, None]
        return keys, (first <= at) & (at < last)


def common_prefix(sequences: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    first, last = min(sequences), max(sequences)
    return first[: _common_length(first, last)]


def shared_size(sequences: Iterable[tuple[int, ...]]) -> int:
    """The nodes that a trie of these sequences would have."""
    ordered = [(), *sorted(set(sequences))]
    return sum(len(sequence) - _common_length(previous, sequence) for previous, sequence in pairwise(ordered))


def pack_shared(sequences: Sequence[tuple[int, ...]], token_budget: int) -> list[list[int]]:
    """Indices of sequences, grouped so that each group's trie fits the budget.

    A sequence that another one continues, as a later turn does an earlier, goes with that one at no cost.
    A sequence longer than the budget must go whole, and may take half a budget more along.
    """
    groups: list[list[int]] = []
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    previous: tuple[int, ...] = ()
    waiting, size = [], 0
    for index, following in zip_longest(order, order[1:]):
        sequence = sequences[index]
        waiting.append(index)
        if following is not None and sequences[following][: len(sequence)] == sequence:
            continue
        # In sorted order no earlier sequence shares more with this one than its predecessor.
        added = len(sequence) - _common_length(previous, sequence)
        limit = token_budget if len(sequence) <= token_budget else len(sequence) + token_budget // 2
        if not groups or size + added > limit:
            groups.append([])
            size, added = 0, len(sequence)
        groups[-1] += waiting
        waiting, size, previous = [], size + added, sequence
    return groups


def pack_padded(sequences: Sequence[Sequence[int]], token_budget: int) -> list[list[int]]:
    """Indices of sequences, grouped so that each padded batch fits the budget."""
    groups: list[list[int]] = []
    for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
        if not groups or (len(groups[-1]) + 1) * len(sequences[index]) > token_budget:
            groups.append([])
        groups[-1].append(index)
    return groups


def _common_length(left: Sequence[int], right: Sequence[int]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((position for position, (a, b) in pairs if a != b), min(len(left), len(right)))

"""Token sequences stored so that a shared prefix exists once."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from drillyard.core.rows import Indices

Tokens = tuple[int, ...]

#: A pass may leave this many tokens of its budget unused, to spare the next pass one token.
_ROOM_WORTH_A_TOKEN = 8


@dataclass(frozen=True)
class Segment:
    """A run of nodes, each the child of the one before."""

    tokens: Tokens
    #: The nodes from the root to its last one.
    path: Indices

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)

    @property
    def nodes(self) -> Indices:
        return self.path[self.start :]

    @property
    def positions(self) -> Indices:
        return np.arange(self.start, len(self.path))

    def cut(self, first: int, stop: int) -> "Segment":
        return Segment(self.tokens[first:stop], self.path[: self.start + stop])


class Trie:
    """A prefix tree that works on whole sequences, so that Python does nothing for each token.

    Nodes are numbered as they are added, so a parent always precedes its children.
    """

    def __init__(self) -> None:
        #: The sequences that end at a leaf, in order, and the nodes of each.
        self._leaves: list[Tokens] = []
        self._paths: list[Indices] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, sequence: Tokens) -> Segment:
        """Adds a sequence. The segment has its whole path, and those of its tokens that are new."""
        known = self.find(sequence)
        new = sequence[len(known) :]
        path = np.concatenate([known, np.arange(self._size, self._size + len(new))])
        if new:
            self._size += len(new)
            self._insert(sequence, path)
        return Segment(new, path)

    def find(self, sequence: Tokens) -> Indices:
        """The nodes that already exist on the way to these tokens."""
        # In sorted order, no leaf shares more with a sequence than one of its two neighbours.
        place = bisect_left(self._leaves, sequence)
        best = np.arange(0)
        for index in range(max(0, place - 1), min(place + 1, len(self._leaves))):
            length = _common_length(self._leaves[index], sequence)
            if length > len(best):
                best = self._paths[index][:length]
        return best

    def twins(self, other: "Trie") -> Indices:
        """For each node, the other trie's node with the same past, or -1."""
        twins = np.full(self._size, -1)
        for leaf, path in zip(self._leaves, self._paths, strict=True):
            found = other.find(leaf)
            twins[path[: len(found)]] = found
        return twins

    def within(self, sequences: Iterable[Tokens]) -> tuple["Trie", Indices]:
        """A trie of only the nodes on the way to these sequences, and each one's old number."""
        kept = Trie()
        for sequence in sequences:
            kept.add(sequence[: len(self.find(sequence))])
        return kept, kept.twins(self)

    def _insert(self, leaf: Tokens, path: Indices) -> None:
        place = bisect_left(self._leaves, leaf)
        continues = place > 0 and leaf[: len(self._leaves[place - 1])] == self._leaves[place - 1]
        if continues:
            self._leaves[place - 1] = leaf
            self._paths[place - 1] = path
        else:
            self._leaves.insert(place, leaf)
            self._paths.insert(place, path)


def in_passes(segments: Iterable[Segment], token_budget: int) -> Iterator[list[Segment]]:
    """Segments in order, cut so that each pass holds at most that many tokens."""
    held = []
    room = token_budget
    for segment in segments:
        first = 0
        while first < len(segment.tokens):
            held.append(segment.cut(first, first + room))
            first += room
            room -= len(held[-1].tokens)
            if not room:
                yield held
                held = []
                room = token_budget
    if held:
        yield held


def common_prefix(sequences: Sequence[Tokens]) -> Tokens:
    first, last = min(sequences), max(sequences)
    return first[: _common_length(first, last)]


def shared_size(sequences: Iterable[Tokens]) -> int:
    """The nodes that a trie of these sequences would have."""
    ordered = [(), *sorted(set(sequences))]
    return sum(
        len(sequence) - _common_length(previous, sequence)
        for previous, sequence in pairwise(ordered)
    )


def pack_for_sampling(
    contexts: Sequence[Tokens], answers: Sequence[int], room: int
) -> list[list[int]]:
    """Indices of contexts, grouped so that each group's trie has room for answers this long."""
    groups: list[list[int]] = []
    previous: Tokens = ()
    size = 0
    for index in sorted(range(len(contexts)), key=contexts.__getitem__):
        whole = len(contexts[index]) + answers[index]
        size += whole - _common_length(previous, contexts[index])
        previous = contexts[index]
        if not groups or size > room:
            groups.append([])
            size = whole
        groups[-1].append(index)
    return groups


def pack_shared(sequences: Sequence[Tokens], token_budget: int) -> list[list[int]]:
    """Indices of sequences, grouped so that each group's trie fits the budget.

    A sequence that another continues, as a later turn does an earlier, goes with that one for free.
    A sequence longer than the budget must go whole, and may take half a budget more along.
    A group ends where the next repeats little of it, so a prompt's answers mostly stay together.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    leaves: list[Tokens] = []
    members: list[list[int]] = []
    for index in order:
        if not leaves or sequences[index][: len(leaves[-1])] != leaves[-1]:
            leaves.append(())
            members.append([])
        leaves[-1] = sequences[index]
        members[-1].append(index)
    bounds = [0]
    while bounds[-1] < len(leaves):
        bounds.append(_end_of_group(leaves, bounds[-1], token_budget))
    return [list(chain(*members[first:end])) for first, end in pairwise(bounds)]


def _end_of_group(leaves: Sequence[Tokens], first: int, token_budget: int) -> int:
    size = len(leaves[first])
    #: For each possible end, what the next group would repeat, less the worth of the room used.
    costs = {}
    for end in range(first + 1, len(leaves)):
        length = len(leaves[end])
        # In sorted order no earlier sequence shares more with this one than its predecessor.
        shared = _common_length(leaves[end - 1], leaves[end])
        costs[end] = shared - size / _ROOM_WORTH_A_TOKEN
        size += length - shared
        if size > (token_budget if length <= token_budget else length + token_budget // 2):
            return min(costs, key=costs.__getitem__)
    return len(leaves)


def pack_padded(lengths: Sequence[int], token_budget: int) -> list[list[int]]:
    """Indices of sequences this long, grouped so that each padded batch fits the budget."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not groups or (len(groups[-1]) + 1) * lengths[index] > token_budget:
            groups.append([])
        groups[-1].append(index)
    return groups


def _common_length(left: Tokens, right: Tokens) -> int:
    most = min(len(left), len(right))
    if left[:most] == right[:most]:
        return most
    return bisect_right(range(most), False, key=lambda end: left[: end + 1] != right[: end + 1])

"""Decoding on a CPU, which is short of arithmetic.

Answers that go alike share their nodes in the tree, guessed tokens ride along with the real ones,
and what the layers put out is kept for the update.
"""

from collections.abc import Sequence

import numpy as np

from drillyard.core.rows import Indices
from drillyard.engine.sequence_state import SequenceState, unfinished, write_next_tokens
from drillyard.engine.tree.lanes import Lanes, lane_length
from drillyard.engine.tree.prefix_cache import Prediction, PrefixCache
from drillyard.engine.trie import pack_for_sampling, shared_size

#: After this many passes in which answers shared and guessed little, they move to lanes.
UNSHARED_PASSES = 16
#: Lanes each read their own copy of a prompt. They pay up to this many keys for each of the tree's.
MOST_COPIES = 3
#: A guess must be right with this chance, and a higher one among many answers: a pass is saved
#: only if all of them get ahead, and its own cost is that of a few dozen tokens.
LEAST_CHANCE = 0.3
ANSWERS_AT_EVEN_ODDS = 8


def decode(cache: PrefixCache, sequences: Sequence[SequenceState], token_budget: int) -> None:
    contexts = [sequence.request.context for sequence in sequences]
    answer_lengths = [sequence.request.max_new_tokens for sequence in sequences]
    for indices in pack_for_sampling(contexts, answer_lengths, cache.limit):
        batch = [sequences[index] for index in indices]
        spare_nodes = cache.make_room(batch, sum(answer_lengths[index] for index in indices))
        paths = _decode_in_tree(cache, batch, token_budget, spare_nodes)
        if paths:
            _decode_in_lanes(cache, unfinished(batch), paths)
        cache.guesser.remember(batch)


def _decode_in_tree(
    cache: PrefixCache, sequences: list[SequenceState], token_budget: int, spare_nodes: int
) -> list[Indices]:
    """Writes until the tree saves nothing more, and returns the paths of the answers that go on."""
    unshared_passes = 0
    different = len({sequence.request.context for sequence in sequences})
    while True:
        continuations = [cache.guesser.continuation(sequence) for sequence in sequences]
        least_chance = max(LEAST_CHANCE, different / (different + ANSWERS_AT_EVEN_ODDS))
        guesses = []
        for sequence, continuation in zip(sequences, continuations, strict=True):
            likely = cache.guesser.likely(continuation, least_chance)[:spare_nodes]
            spare_nodes -= len(likely)
            guesses.append(sequence.guess(likely))
        lengths = [len(sequence.tokens) for sequence in sequences]
        prediction = cache.predict(sequences, guesses, token_budget)
        draws = _write_while_guessed(sequences, guesses, prediction)
        for sequence, continuation, length in zip(sequences, continuations, lengths, strict=True):
            cache.guesser.learn(continuation, sequence.tokens[length:])
        different = len({origins[0] for origins in prediction.origins})
        unshared_passes = 0 if draws >= 1.25 * different else unshared_passes + 1
        going_on = unfinished(sequences)
        if not going_on or (unshared_passes >= UNSHARED_PASSES and _suit_lanes(going_on, cache)):
            return [_cached_path(cache, sequence) for sequence in going_on]
        sequences = going_on


def _write_while_guessed(
    sequences: Sequence[SequenceState], guesses: Sequence[list[int]], prediction: Prediction
) -> int:
    """Draws a token for each sequence, and more while it keeps to its guess. Returns how many."""
    lengths = [len(sequence.tokens) for sequence in sequences]
    #: For each sequence that draws next, how many of its guessed tokens it has written.
    waiting = dict.fromkeys(range(len(sequences)), 0)
    draws = 0
    while waiting:
        origins = [prediction.origins[index][ahead] for index, ahead in waiting.items()]
        write_next_tokens([sequences[index] for index in waiting], prediction.logits_nv, origins)
        draws += len(waiting)
        # A grammar may have forced further tokens.
        written = {index: sequences[index].tokens[lengths[index] :] for index in waiting}
        waiting = {
            index: len(tokens)
            for index, tokens in written.items()
            if not sequences[index].done and tokens == guesses[index][: len(tokens)]
        }
    return draws


def _cached_path(cache: PrefixCache, sequence: SequenceState) -> Indices:
    """The nodes of what it has written, without the last token, whose logits are needed."""
    return cache.trie.find((*sequence.request.context, *sequence.tokens[:-1]))


def _suit_lanes(sequences: Sequence[SequenceState], cache: PrefixCache) -> bool:
    if any(kind > 1 for _, kind in cache.buffers):  # Lanes hold only keys and values.
        return False
    longest = max(sequence.max_length for sequence in sequences)
    if len(sequences) * lane_length(longest) > cache.limit:
        return False
    so_far = [(*sequence.request.context, *sequence.tokens) for sequence in sequences]
    return len(so_far) * max(map(len, so_far)) <= MOST_COPIES * shared_size(so_far)


def _decode_in_lanes(
    cache: PrefixCache, sequences: list[SequenceState], paths: list[Indices]
) -> None:
    """Finishes the answers in lanes. They enter the tree too, for the update and later turns."""
    lanes = Lanes(cache, sequences, paths)
    while lanes.live():
        new_nodes = []
        for lane, sequence in lanes.live().items():
            paths[lane] = cache.trie.add((*sequence.request.context, *sequence.tokens)).path
            new_nodes.append(paths[lane][lanes.filled[lane] :])
        with cache.activations.keeping(np.concatenate(new_nodes)):
            lanes.write_next_tokens(lanes.run)
    lanes.copy_back(paths)

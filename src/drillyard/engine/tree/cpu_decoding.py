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
from drillyard.engine.trie import pack_for_sampling

#: After this many passes in which answers shared and guessed nothing, they move to lanes.
UNSHARED_PASSES = 16


def decode(cache: PrefixCache, sequences: Sequence[SequenceState], token_budget: int) -> None:
    contexts = [sequence.request.context for sequence in sequences]
    answer_lengths = [sequence.request.max_new_tokens for sequence in sequences]
    for indices in pack_for_sampling(contexts, answer_lengths, cache.limit):
        batch = [sequences[index] for index in indices]
        cache.make_room(batch, sum(answer_lengths[index] for index in indices))
        paths = _decode_in_tree(cache, batch, token_budget)
        if paths:
            _decode_in_lanes(cache, unfinished(batch), paths)


def _decode_in_tree(
    cache: PrefixCache, sequences: list[SequenceState], token_budget: int
) -> list[Indices]:
    """Writes until the tree saves nothing more, and returns the paths of the answers that go on."""
    unshared_passes = 0
    while True:
        guesses = [sequence.guess() for sequence in sequences]
        prediction = cache.predict(sequences, guesses, token_budget)
        _write_while_guessed(sequences, guesses, prediction)
        shared = len(prediction.logits_nv) < len(sequences)
        unshared_passes = 0 if shared or any(guesses) else unshared_passes + 1
        going_on = unfinished(sequences)
        if not going_on or (unshared_passes >= UNSHARED_PASSES and _fit_lanes(going_on, cache)):
            paths = zip(sequences, prediction.paths, strict=True)
            return [path for sequence, path in paths if not sequence.done]
        sequences = going_on


def _write_while_guessed(
    sequences: Sequence[SequenceState], guesses: Sequence[list[int]], prediction: Prediction
) -> None:
    """Writes a token to each sequence, and a further one each time that it draws its guess."""
    waiting = list(range(len(sequences)))
    ahead = 0
    while waiting:
        origins = [prediction.origins[index][ahead] for index in waiting]
        write_next_tokens([sequences[index] for index in waiting], prediction.logits_nv, origins)
        waiting = [
            index
            for index in waiting
            if not sequences[index].done
            and sequences[index].tokens[-1:] == guesses[index][ahead : ahead + 1]
        ]
        ahead += 1


def _fit_lanes(sequences: Sequence[SequenceState], cache: PrefixCache) -> bool:
    if any(kind > 1 for _, kind in cache.buffers):  # Lanes hold only keys and values.
        return False
    longest = max(sequence.max_length for sequence in sequences)
    return len(sequences) * lane_length(longest) <= cache.limit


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
            lanes.write_next_tokens()
    lanes.copy_back(paths)

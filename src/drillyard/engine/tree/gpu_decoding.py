"""Decoding on a GPU: the prompts run in the tree, and each answer in a lane of its own.

The host must launch every operation, so a pass costs it the same at any length, and a pass of a
shape that recurs is replayed as a graph.
"""

from collections.abc import Sequence

from drillyard.core.rows import Indices
from drillyard.engine.sequence_state import SequenceState, unfinished, write_next_tokens
from drillyard.engine.tree.fixed_steps import FixedSteps
from drillyard.engine.tree.lanes import Lanes, lane_length
from drillyard.engine.tree.prefix_cache import PrefixCache
from drillyard.engine.trie import pack_padded


def decode(cache: PrefixCache, sequences: Sequence[SequenceState], token_budget: int) -> None:
    lengths = [lane_length(sequence.max_length) for sequence in sequences]
    for indices in pack_padded(lengths, cache.limit):
        _decode_batch(cache, [sequences[index] for index in indices], token_budget)


def _decode_batch(cache: PrefixCache, sequences: list[SequenceState], token_budget: int) -> None:
    paths = _prefill(cache, sequences, token_budget)
    if not paths:
        return
    lanes = Lanes(cache, unfinished(sequences), paths)
    steps = FixedSteps(lanes, cache.graphs)
    while lanes.live():
        lanes.write_next_tokens(steps.run)


def _prefill(
    cache: PrefixCache, sequences: list[SequenceState], token_budget: int
) -> list[Indices]:
    """Runs the prompts and writes a token to each. It returns the paths of those that go on."""
    cache.make_room(sequences, sum(len(sequence.tokens) for sequence in sequences))
    prediction = cache.predict(sequences, [[] for _ in sequences], token_budget)
    origins = [origin for [origin] in prediction.origins]
    write_next_tokens(sequences, prediction.logits_nv, origins)
    paths = zip(sequences, prediction.paths, strict=True)
    return [path for sequence, path in paths if not sequence.done]

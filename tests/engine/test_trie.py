import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard.engine.tree.attention import WASTE_PER_KEY, related_runs, visibility
from drillyard.engine.trie import Trie, in_passes, pack_for_sampling, pack_padded, pack_shared, shared_size

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple), min_size=1, max_size=10)


def prefixes(group):
    return {sequence[:end] for sequence in group for end in range(1, len(sequence) + 1)}


def spelling(trie, group):
    """The segments of these sequences, and the prefix that each node stands for."""
    segments = list(map(trie.add, group))
    return segments, {
        node: seq[: i + 1] for seq, segment in zip(group, segments, strict=True) for i, node in enumerate(segment.path)
    }


@given(sequences, st.integers(1, 9), st.integers(0, 30))
def test_a_node_sees_exactly_its_prefixes_however_the_segments_are_cut(group, budget, max_waste):
    segments, spelled = spelling(trie := Trie(), group)
    assert len(trie) == len(spelled) == shared_size(group) == len(prefixes(group))
    passes = list(in_passes(segments, budget))
    assert all(sum(len(segment.tokens) for segment in part) <= budget for part in passes)
    runs = [run for part in passes for run in related_runs(part, max_waste)]
    assert [node for run in runs for segment in run for node in segment.nodes] == list(range(len(trie)))
    for run in runs:
        keys, behind = visibility(run)
        queries = [(node, token) for segment in run for node, token in zip(segment.nodes, segment.tokens, strict=True)]
        for (query, token), row in zip(queries, behind, strict=True):
            seen = {spelled[key]: distance for key, distance in zip(keys, row, strict=True) if distance >= 0}
            assert seen == {prefix: len(spelled[query]) - len(prefix) for prefix in prefixes([spelled[query]])}
            assert spelled[query][-1] == token
        assert (behind < 0).sum() <= max_waste + WASTE_PER_KEY * run[-1].start


@given(sequences, sequences)
def test_twins_and_subsets_spell_the_same_prefixes(ours, theirs):
    first, second = Trie(), Trie()
    own, other = spelling(first, ours)[1], {key: node for node, key in spelling(second, theirs)[1].items()}
    assert dict(enumerate(first.twins(second))) == {node: other.get(key, -1) for node, key in own.items()}
    kept, old = first.within(theirs)
    assert sorted(own[node] for node in old) == sorted(prefixes(ours) & prefixes(theirs))
    assert all(own[old[kept.find(prefix)[-1]]] == prefix for prefix in prefixes(ours) & prefixes(theirs))


@given(sequences, st.integers(1, 40))
def test_a_wave_of_sampling_has_room_for_its_answers(group, room):
    waves = pack_for_sampling(group, [3] * len(group), room)
    assert sorted(index for wave in waves for index in wave) == list(range(len(group)))
    assert all(len(prefixes([group[i] for i in wave])) + 3 * len(wave) <= room for wave in waves if wave[1:])


@given(sequences, st.integers(1, 20))
def test_packing_places_each_sequence_once_and_within_the_budget(group, budget):
    for pack, cost in (
        (pack_shared, lambda part: len(prefixes(part))),
        (
            lambda group, budget: pack_padded(list(map(len, group)), budget),
            lambda part: len(part) * max(map(len, part)),
        ),
    ):
        packed = pack(group, budget)
        assert sorted(index for indices in packed for index in indices) == list(range(len(group)))
        for indices in packed:
            part = [group[index] for index in indices]
            longest = max(map(len, part))
            assert cost(part) <= (budget if longest <= budget else longest + budget // 2)


@pytest.mark.slow
def test_the_turns_of_an_episode_share_one_tree():
    turns = [(episode,) * length for episode in (1, 2) for length in (2, 6, 8)]
    for budget in (3, 10):
        assert pack_shared(turns, budget) == [[0, 1, 2], [3, 4, 5]]


def test_a_prompts_answers_stay_in_one_pass_where_that_costs_little_room():
    prompts = [(*range(200), *[number] * 130) for number in range(12)]
    sequences = [(*prompt, answer, 1, 2, 3, 4) for prompt in prompts for answer in range(8)]
    groups = pack_shared(sequences, 1024)  # Four prompts, and four answers to a fifth, would fit.
    assert [sorted(group) for group in groups] == [list(range(first, first + 32)) for first in (0, 32, 64)]

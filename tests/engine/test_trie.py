from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from drillyard.engine.trie import Trie, pack_padded, pack_shared, shared_size

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple), min_size=1, max_size=10)


def prefixes(group):
    return {sequence[:end] for sequence in group for end in range(1, len(sequence) + 1)}


@given(sequences, st.data())
def test_a_node_sees_exactly_its_prefixes(group, data):
    trie = Trie()
    spelled = {node: sequence[: i + 1] for sequence in group for i, node in enumerate(trie.add(sequence))}
    assert len(trie) == shared_size(group) == len(prefixes(group))
    queries = data.draw(st.lists(st.sampled_from(sorted(spelled)), min_size=1))
    keys, mask = trie.visibility(queries)
    for query, row in zip(queries, mask, strict=True):
        assert {spelled[key] for key, seen in zip(keys, row, strict=True) if seen} == prefixes([spelled[query]])
        assert trie.positions[query] == len(spelled[query]) - 1


@given(sequences, sequences)
def test_twins_spell_the_same_prefix(ours, theirs):
    tries, spelled = (Trie(), Trie()), []
    for trie, group in zip(tries, (ours, theirs), strict=True):
        spelled.append({sequence[: i + 1]: node for sequence in group for i, node in enumerate(trie.add(sequence))})
    assert dict(enumerate(tries[0].twins(tries[1]))) == {node: spelled[1].get(key) for key, node in spelled[0].items()}


@given(sequences, st.integers(1, 20))
def test_packing_places_each_sequence_once_and_within_the_budget(group, budget):
    for pack, cost in (
        (pack_shared, lambda part: len(prefixes(part))),
        (pack_padded, lambda part: len(part) * max(map(len, part))),
    ):
        packed = pack(group, budget)
        assert sorted(index for indices in packed for index in indices) == list(range(len(group)))
        for indices in packed:
            part = [group[index] for index in indices]
            longest = max(map(len, part))
            assert cost(part) <= (budget if longest <= budget else longest + budget // 2)


def test_the_turns_of_an_episode_share_one_tree():
    turns = [(episode,) * length for episode in (1, 2) for length in (2, 6, 8)]
    for budget in (3, 10):
        assert pack_shared(turns, budget) == [[0, 1, 2], [3, 4, 5]]


@given(sequences, st.integers(0, 30))
def test_a_block_wastes_no_more_pairs_than_allowed(group, max_waste):
    trie = Trie()
    for sequence in group:
        trie.add(sequence)
    blocks = trie.blocks(range(len(trie)), max_waste)
    assert [node for block in blocks for node in block] == list(range(len(trie)))
    assert all((~trie.visibility(block)[1]).sum() <= max_waste for block in blocks)
    for block, following in pairwise(blocks):
        assert (~trie.visibility([*block, following[0]])[1]).sum() > max_waste

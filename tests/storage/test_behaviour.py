import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard.storage.behaviour import Behaviour
from drillyard.storage.records.transcripts import Exchange
from tests.release.report.invented import episode


def call(name, **arguments):
    return json.dumps([{"name": name, "arguments": arguments}])


def playing(answers, count=40, tools=()):
    """`answers(n)` are those to ticket n, which earn 1 if n is odd."""
    offered = dict.fromkeys(tools, "()")

    def turns(n):
        return tuple(Exchange("agent", f"Order {700 + n}", text, True, tools=offered) for text in answers(n))

    return Behaviour(episode(f"s{n}", "", float(n % 2), turns=turns(n)) for n in range(count))


def test_ids_are_left_open_and_each_sequence_has_its_share_and_return():
    played = playing(lambda n: [call("read", id=700 + n)] * 2 + [call("do", how="pay" if n % 4 else "refuse")])
    assert [(habit.text, habit.share, habit.mean_return) for habit in played.sequences] == [
        ('read(id=…) 2 times → do(how="pay")', 0.75, pytest.approx(2 / 3)),
        ('read(id=…) 2 times → do(how="refuse")', 0.25, 0),
    ]
    assert played.fixed_sequence is None and not played.fixed_choices


@pytest.mark.parametrize(
    ("answers", "tools", "fixed"),
    [
        (lambda n: [call("do", id=700 + n, how="escalate")], (), 'do(id=…, how="escalate")'),
        (lambda n: [call("escalate", id=700 + n)], ("read", "escalate"), "escalate(id=…)"),
        (lambda n: [" yes\n" if n else "no"], (), '"yes"'),
        (lambda n: [f"I count {n}. <answer>7</answer>"], (), '… "7"'),
        (lambda n: [call("read", id=700 + n), call("submit", sum=n * 31), "Done."], ("read", "submit"), None),
        (lambda n: [str(n)], (), None),
    ],
)
def test_play_is_fixed_only_if_nothing_but_copied_ids_changes(answers, tools, fixed):
    habit = playing(answers, tools=tools).fixed_sequence
    assert (habit and habit.text) == fixed


def test_a_constant_field_is_named_beside_free_text_but_not_on_a_few_scenarios():
    def answers(n):
        return [json.dumps({"why": f"reason {n}", "label": "spam"})]

    assert {place: habit.text for place, habit in playing(answers).fixed_choices.items()} == {"label": '"spam"'}
    assert not playing(answers, count=5).fixed_choices


VALUES = st.recursive(
    st.none() | st.floats() | st.text(st.characters(codec=None), max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "arguments", ""]), inner),
)


@given(st.lists(st.lists(st.text() | VALUES.map(json.dumps), min_size=1, max_size=3), min_size=1, max_size=12))
def test_any_answers_give_printable_sequences_whose_shares_add_up(answers):
    played = playing(answers.__getitem__, count=len(answers))
    assert sum(habit.share for habit in played.sequences) == pytest.approx(1)
    assert all(habit.text.isprintable() for habit in played.sequences)
    assert played.fixed_sequence in (None, played.sequences[0])

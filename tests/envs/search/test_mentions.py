"""Which lines of a prompt a turn's answers choose among."""

import json
from random import Random

import pytest

from drillyard.envs.search.mentions import valued_lines


def assign(order, courier=0):
    return json.dumps([{"name": "assign", "arguments": {"courier": courier, "order": order}}])


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("layout", ["Order {0}: value {1}", "value {1}, late order {0}"])
def test_an_id_is_not_taken_for_an_amount(seed, layout):
    rng = Random(seed)
    orders = rng.sample(range(12), 5)
    lines = ["Tick 3, courier 0", *(layout.format(order, rng.choice(orders[:4])) for order in orders)]
    values = {assign(order): rng.random() for order in orders}
    expected = {place: (str(order), values[assign(order)]) for place, order in enumerate(orders, 1)}
    assert valued_lines(lines, values) == expected


def test_a_line_has_the_value_of_its_best_answer_and_one_without_an_answer_the_least():
    lines = ["order 1", "order 2", "order 3"]
    values = {assign(1, 0): 0.1, assign(1, 1): 0.9, assign(3, 0): 0.4}
    assert valued_lines(lines, values) == {0: ("1", 0.9), 1: ("2", 0.4), 2: ("3", 0.4)}


def test_a_word_names_the_first_line_that_has_it():
    lines = ["Bids:", "120: Acme", "flagged, Bolt asks 90", "Advice: Acme"]
    values = {'{"pick": "Acme"}': 1.0, '{"pick": "Bolt"}': 0.0}
    assert valued_lines(lines, values) == {1: ("acme", 1.0), 2: ("bolt", 0.0)}


@pytest.mark.parametrize(
    ("lines", "values"),
    [
        (["order 1, order 2"], {assign(1): 1.0, assign(2): 0.0}),
        (["order 1", "order 2"], {assign(1): 1.0, assign(3): 0.0}),
        (["order 1", "order 2"], {assign(1): 0.5, assign(2): 0.0, '[{"name": "hold", "arguments": {}}]': 1.0}),
        (["up", "down"], {'"up"': 1.0, '"down"': 0.0}),
        ([], {assign(1): 1.0, assign(2): 0.0}),
    ],
    ids=["one-line", "unnamed-answer", "another-tool-is-best", "no-fields", "no-lines"],
)
def test_answers_that_choose_no_line(lines, values):
    assert valued_lines(lines, values) == {}

"""The questions at the ends of a list's lines."""

import json

import pytest

from drillyard.core.recipe.decoding import DecodingSettings
from drillyard.engine.chat import Chat
from drillyard.engine.trie import shared_size
from drillyard.envs import Turn
from drillyard.train.line_marks import WEIGHT, LineMarks

pytestmark = pytest.mark.slow

LIST = "Open:\norder 1: late\n\norder 12: early\norder 5: due"
VALUES = {json.dumps({"order": order}): value for order, value in [(1, 0.0), (12, 5.0), (5, 1.0)]}


def marks_of(base, messages):
    chat, turn = Chat(base, DecodingSettings()), Turn(messages=messages)
    context = chat.prompt(turn)
    return chat, context, list(LineMarks(chat, len(chat.tokenizer))(turn, context, VALUES))


def test_each_line_is_ranked_against_the_average_and_those_before_it(tiny):
    chat, context, marks = marks_of(tiny(), [{"role": "user", "content": LIST}])
    shown = [chat.tokenizer.decode(mark.rows[0].context, skip_special_tokens=True) for mark in marks]
    assert [text.split()[-1] for text in shown] == ["late", "early", "early", "due"]
    assert [[credit / WEIGHT for credit in mark.credit] for mark in marks] == [[0, 2], [5, 2], [0, 5], [1, 2]]
    one, twelve = (row.sampled for row in marks[2].rows)
    assert twelve[: len(one)] != one
    needed = [row.needed() for mark in marks for row in mark.rows]
    assert shared_size([context, *needed]) <= len(context) + 1


def test_only_the_latest_list_is_asked_about(tiny):
    earlier = [{"role": "user", "content": LIST}, {"role": "assistant", "content": '{"order": 1}'}]
    chat, _, marks = marks_of(tiny(), [*earlier, {"role": "user", "content": LIST}])
    assert len(marks) == 4
    assert all(chat.tokenizer.decode(mark.rows[0].context).count("Open:") == 2 for mark in marks)

"""A tiny model learns whole episodes from the reward alone."""

import json

import pytest
import torch

from drillyard.train.line_marks import LineMarks
from tests.support.toy_worlds import Parcel, Shelf, Toy
from tests.train.rig import fresh_learner, greedy_play, task_of, trainable, trainer_for

pytestmark = pytest.mark.slow


class ShortParcel(Parcel):
    def begin(self, rng):
        super().begin(rng)
        return f"Parcel {rng.randrange(100)}"


def train(base, scratch, steps):
    learner, parcels = fresh_learner(base, lora=None), task_of(Toy(ShortParcel), count=200)
    settings = {"steps": steps, "scenarios_per_step": 3, "lora": None, "learning_rate": 0.003}
    trainer_for(learner, scratch, [parcels], method="ranking", **settings).run()
    return learner, parcels


def test_it_learns_to_look_before_it_decides(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("drillyard.envs.search.guidance.MOST_STEPS", 6000)
    played = greedy_play(*train(tiny(), tmp_path, steps=160))
    assert {episode.actions[0] for episode in played} == {'"read"'}
    assert {episode.total for episode in played} == {0.95}


def test_the_same_seed_gives_the_same_weights(tiny, tmp_path):
    first, second = (trainable(train(tiny(), tmp_path / name, steps=3)[0]) for name in "ab")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_it_learns_to_rate_each_line_of_a_list_as_well_as_to_choose_one(tiny, tmp_path):
    learner, shelves = fresh_learner(tiny(), lora=None), task_of(Toy(Shelf), count=200)
    settings = {"steps": 150, "scenarios_per_step": 3, "lora": None, "learning_rate": 0.003}
    trainer_for(learner, tmp_path, [shelves], method="ranking", **settings).run()
    assert {episode.total for episode in greedy_play(learner, shelves)} == {2}

    marks = LineMarks(learner.chat, learner.engine.grammars.vocabulary_size)
    for seed in range(6):
        shelf = Shelf(seed)
        values = {json.dumps(word): float(word == shelf.full[0]) for word in shelf.words}
        for mark in marks(shelf.turn(), learner.chat.prompt(shelf.turn()), values):
            logprobs = list(map(sum, learner.engine.token_logprobs(mark.rows)))
            assert mark.credit[logprobs.index(max(logprobs))] == max(mark.credit)

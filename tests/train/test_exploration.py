"""GRPO finds its way out of a collapse, or stops and says why."""

from statistics import fmean

import pytest
import torch

from drillyard.envs import Scripts
from drillyard.train.sft import Sft
from drillyard.train.warm_start import imitate, scripted_batches
from tests.support.toy_worlds import Toy, World
from tests.train.rig import fresh_learner, greedy_play, task_of, trainable, trainer_for

pytestmark = pytest.mark.slow


class Doors(World):
    """The red door pays now and then, and the green one always."""

    words = ("red", "green")

    def begin(self, rng):
        self.is_lucky = rng.random() < 0.35
        return "Door?"

    def respond(self, word):
        self.earned = float(word == "green" or self.is_lucky)


class Unpaid(Doors):
    def respond(self, word):
        self.earned = 0.0


class SureOfRed(Toy):
    def scripts(self):
        return Scripts(legal=lambda turn, rng: '"red"')


def collapsed(base, world):
    learner, doors = fresh_learner(base, lora=None), task_of(SureOfRed(world))
    batches = scripted_batches(Sft(learner.chat, 0), [doors], lambda task: task.scripts().legal, 1)
    imitate(learner, batches, 80, 0.02)
    return learner, doors


SETTINGS = {"steps": 60, "scenarios_per_step": 4, "lora": None, "learning_rate": 0.003, "max_flat_steps": 14}


@pytest.mark.parametrize("plain", [False, True])
def test_a_model_that_is_sure_of_a_poor_answer_recovers_unless_grpo_is_plain(tiny, tmp_path, plain):
    learner, doors = collapsed(tiny(), Doors)
    history = trainer_for(learner, tmp_path, [doors], plain=plain, **SETTINGS).run()
    skill = fmean(episode.total for episode in greedy_play(learner, doors))
    assert (skill == 1) != plain
    if not plain:
        heats = [step["heat"] for step in history.steps]
        assert heats[0] == heats[-1] == 1 < max(heats)


def test_where_no_answer_pays_it_tries_others_and_then_stops_with_the_reason(tiny, tmp_path):
    learner, doors = collapsed(tiny(), Unpaid)
    before = trainable(learner)
    history = trainer_for(learner, tmp_path, [doors], form_weight=0, **SETTINGS).run()
    assert len(history.steps) == 14
    assert "scored alike, even at 10.0 times the temperature" in history.stopped
    torch.testing.assert_close(trainable(learner), before, rtol=0, atol=0)

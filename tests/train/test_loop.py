"""The loop in one process: several tasks, its saved state, and when it saves."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
from transformers.integrations import INTEGRATION_TO_CALLBACK

from drillyard.core.errors import InputError, ServiceError
from drillyard.core.recipe.training import TRACKERS
from drillyard.envs import Outcome, Turn
from drillyard.envs.rollout.environment_task import EnvironmentTask
from drillyard.storage.records.transcripts import LEARNER
from drillyard.train.batch_sampler import TrainingTask
from drillyard.train.history import Journal
from drillyard.train.optimiser import Optimiser
from tests.support.signal_env import SCHEMA, Round, Signal, answer
from tests.train.rig import fresh_learner, greedy_play, task_of, trainable, trainer_for, untimed

pytestmark = pytest.mark.slow
SMALL = {"scenarios_per_step": 2, "group_size": 4, "learning_rate": 0.01}


class LetterRound(Round):
    """The digit is shown as a letter, and the reward is a hundred times as large."""

    def turn(self):
        if self.text is None:
            return Turn(messages=[{"role": "user", "content": " abc"[self.digit] * 8}], schema=SCHEMA, view=self.digit)
        return None

    def outcome(self):
        return Outcome({"agent": {"answer": 100.0 * (self.text == answer(self.digit))}})


class Letters(Signal):
    def start(self, scenario):
        return LetterRound(scenario.payload["digit"], "skill")


class Noisy(Signal):
    """Its reward draws from Python's own generator."""

    def score(self, episodes):
        outcomes = super().score(episodes)
        for outcome in outcomes:
            outcome.rewards["agent"]["noise"] = random.random()
        return outcomes


def keeping_checkpoints(folder):
    return Journal(save_checkpoint=lambda step, saved: shutil.copytree(saved, folder / f"step-{step}"))


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


@pytest.mark.parametrize("method", ["grpo", "ranking"])
def test_two_tasks_are_learnt_at_once_in_their_shares_whatever_their_rewards_scales(tiny, tmp_path, method):
    tasks = [
        task_of(name="digits", weight=3, validation=4),
        task_of(Letters(), name="letters", weight=2, validation=4),
        task_of(name="guarded", weight=0),
    ]
    made, played = fresh_learner(tiny(), lora=None), Counter()

    def count(step, set_name, episodes):
        if set_name == "train":
            played.update(
                episode["turns"][0]["prompt"].isdigit() for episode in episodes if episode["policy"] == LEARNER
            )

    train = {"lora": None, "steps": 40, "scenarios_per_step": 10, "learning_rate": 0.003, "form_weight": 0.01}
    trainer = trainer_for(made, tmp_path, tasks, Journal(add_episodes=count), method=method, **train)
    trainer.run()
    assert played[True] / played.total() == pytest.approx(3 / 5)
    assert [{episode.total for episode in greedy_play(made, task)} for task in tasks[:2]] == [{1}, {100}]
    log = trainer.validation.log
    assert (log.baselines["digits/expert"], log.baselines["letters/expert"]) == (1, 100)
    assert [len(log.of_task(name).rounds[-1].returns) for name in ("digits", "letters")] == [4, 4]
    last = trainer.history.steps[-1]
    assert (last["tasks/digits/validation/reward"], last["tasks/letters/validation/reward"]) == (1, 100)
    assert not {"reward", "validation/reward"} & last.keys()


@pytest.mark.parametrize(
    ("method", "train"),
    [("grpo", {"trl": {"beta": 0.1}}), ("grpo", {"lora": None, "trl": {"beta": 0.1}}), ("ranking", {})],
    ids=["adapter", "all-weights", "muon"],
)
def test_a_paused_and_resumed_training_equals_an_unbroken_one(tiny, tmp_path, method, train):
    def trainer(name):
        made = fresh_learner(tiny(), **train)
        tasks, journal = [task_of(Noisy())], keeping_checkpoints(tmp_path / name)
        return made, trainer_for(made, tmp_path / name, tasks, journal, method=method, steps=4, **SMALL, **train)

    unbroken, whole = trainer("whole")
    expected = whole.run()
    assert len(trainer("paused")[1].run(pause_at=2).steps) == 2
    resumed, second = trainer("resumed")
    second.resume(tmp_path / "paused/step-2")
    history = second.run()
    assert (untimed(history.steps), history.rollouts) == (untimed(expected.steps), expected.rollouts)
    torch.testing.assert_close(trainable(resumed), trainable(unbroken), atol=0, rtol=0)


def test_a_checkpoint_of_a_later_format_is_refused(tiny, tmp_path):
    trainer = trainer_for(fresh_learner(tiny()), tmp_path, None, keeping_checkpoints(tmp_path), steps=2, **SMALL)
    trainer.run(pause_at=1)
    record = tmp_path / "step-1/checkpoint.json"
    assert json.loads(record.read_bytes()) == {"format": 2, "step": 1}
    record.write_text('{"format": 3}')
    with pytest.raises(InputError, match="Upgrade Drillyard"):
        trainer.resume(record.parent)


def test_epochs_and_iterations_set_the_steps_and_a_checkpoint_waits_for_a_batchs_last(tiny, tmp_path):
    train = {"checkpoint_every": 2, "learning_rate": 0.01, "trl": {"num_train_epochs": 1.5, "num_iterations": 3}}
    train["trl"] |= {"epsilon": 0.01, "warmup_steps": 0}
    journal = keeping_checkpoints(tmp_path)
    steps = trainer_for(fresh_learner(tiny()), tmp_path, [task_of(count=16)], journal, **train).run().steps
    assert [step["sample_seconds"] > 0 for step in steps] == [True, False, False] * 3
    assert [step["clipped_rate"] > 0 for step in steps[:3]] == [False, True, True]
    assert saved_steps(tmp_path) == [3, 6]


def test_checkpoints_go_by_time_as_well_as_by_steps(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("drillyard.train.trainer.CHECKPOINT_SECONDS", 0)
    trainer_for(fresh_learner(tiny()), tmp_path, None, keeping_checkpoints(tmp_path), steps=3, **SMALL).run()
    assert saved_steps(tmp_path) == [1, 2]


def test_a_rare_validation_round_has_a_checkpoint_before_it(tiny, tmp_path):
    train = {"steps": 12, "validate_every": 10, "checkpoint_every": 99, **SMALL}
    trainer_for(fresh_learner(tiny()), tmp_path, [task_of(validation=2)], keeping_checkpoints(tmp_path), **train).run()
    assert saved_steps(tmp_path) == [9, 11]


def test_rewards_see_the_trainers_state_and_an_outage_saves_the_last_whole_step(tiny, tmp_path):
    seen = []

    class Failing(EnvironmentTask):
        def scoring_for(self, stage, trainer_state=None):
            seen.append((stage, trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch))
            if trainer_state.global_step == 3:
                raise ServiceError("The judge is down.")
            return super().scoring_for(stage, trainer_state)

    tasks = [TrainingTask(Failing(Signal()), task_of().scenarios)]
    with pytest.raises(ServiceError, match="judge is down"):
        trainer_for(fresh_learner(tiny()), tmp_path, tasks, keeping_checkpoints(tmp_path), steps=4, **SMALL).run()
    assert seen == [("training", step, 4, step / 4) for step in range(4)]
    assert saved_steps(tmp_path) == [3]


def test_a_step_that_overflows_float16_is_skipped_with_its_schedule_and_the_scale_is_saved(tiny, tmp_path):
    made = fresh_learner(tiny())
    weight = made.trained_parameters()[0]

    def scaling_optimiser():
        sgd = torch.optim.SGD(made.trained_parameters(), 1.0)
        return Optimiser(made, sgd, torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5), 0, scales=True)

    def step(optimiser):
        """Each gradient is 1, which float16 cannot hold at the first scale of 65,536."""
        before = weight.detach().clone()
        optimiser.zero_gradients()
        optimiser.backward(weight.half().float().sum())
        rate = optimiser.step()["learning_rate"]
        return rate, (before - weight).mean().item()

    optimiser = scaling_optimiser()
    assert [step(optimiser), step(optimiser)] == [(1, 0), (1, pytest.approx(1))]
    optimiser.save(tmp_path)
    resumed = scaling_optimiser()
    resumed.load(tmp_path)
    assert step(resumed) == (0.5, pytest.approx(0.5))


@pytest.mark.parametrize("name", sorted(set(TRACKERS) - {"none", "mlflow", "tensorboard"}))
def test_each_tracker_is_one_of_transformers_and_a_missing_one_is_named(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setattr("drillyard.train.trackers.get_available_reporting_integrations", list)
    assert name in INTEGRATION_TO_CALLBACK
    with pytest.raises(InputError, match=f"pip install {name}"):
        trainer_for(fresh_learner(tiny()), tmp_path, trl={"report_to": name}).run()

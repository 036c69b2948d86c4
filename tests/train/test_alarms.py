"""Simulated trainings. `tests/release/explanation` has played ones."""

from random import Random

import pytest

from drillyard.core.recipe import Recipe
from drillyard.storage.transcripts import judged
from drillyard.train.alarms import Watch
from drillyard.train.remedies import Remedies


def row(set_name, step, scenario, answer, total):
    turns = [{"seat": "agent", "prompt": "?", "answer": str(answer), "valid": True}]
    place = {"set": set_name, "step": step, "scenario": str(scenario), "policy": "model"}
    return place | {"return": total, "parts": {}, "metrics": {}, "turns": turns}


def watched(skill, *, seed=0, steps=40, validation=None, constant_from=None, metrics=None, **train):
    """The alarms of a model that names one of three labels, and is right with the chance `skill(step)`."""
    rng = Random(seed)
    watch = Watch(Remedies(Recipe(name="a", env="logiflow", train=train), "", "grpo", has_expert=False))
    for step in range(1, steps + 1):
        rows, flat = [], 0
        for scenario in rng.sample(range(500), 8):
            answers = [scenario % 3 if rng.random() < skill(step) else (scenario + 1) % 3 for _ in range(4)]
            if constant_from and step >= constant_from:
                answers = [0] * 4
            rows += [row("train", step, scenario, said, float(said == scenario % 3)) for said in answers]
            flat += len(set(answers)) == 1
        if validation and step % 10 == 0:
            rows += [row("validation", step, n, n, float(rng.random() < validation(step))) for n in range(64)]
        watch.see({"step": step, "flat_share": flat / 8} | (metrics(step) if metrics else {}), judged(rows))
    return watch.alarms


def learning(step):
    return min(1.0, 0.3 + step / 30)


@pytest.mark.parametrize("skill", [learning, lambda step: 0.5], ids=["solves", "noise"])
def test_neither_a_solved_task_nor_noise_raises_an_alarm(skill):
    assert [watched(skill, seed=seed, validation=skill) for seed in range(8)] == [[]] * 8


def test_a_collapse_is_named_by_its_answer_within_three_steps():
    [alarm] = watched(lambda step: 0.35, constant_from=5)
    assert (alarm.kind, alarm.step) == ("collapse", 7)
    assert "collapsed to 0 in 100%" in str(alarm) and "--set train.entropy_bonus=0.05" in str(alarm)


def test_a_falling_reward_names_the_rate():
    [alarm] = watched(lambda step: learning(step) if step < 25 else 0.4, learning_rate=0.003)
    assert alarm.kind == "fall" and 25 <= alarm.step <= 28
    assert alarm.remedy.assignments == ["train.learning_rate=0.0003"]


def test_a_reward_that_is_lower_only_while_the_temperature_is_raised_is_no_fall():
    heated = range(25, 31)
    assert not watched(
        lambda step: 0.4 if step in heated else learning(step), metrics=lambda step: {"heat": 1 + (step in heated)}
    )


def test_a_reward_that_rises_while_validation_falls_is_named_at_that_round():
    [alarm] = watched(learning, validation=lambda step: 0.8 if step < 20 else 0.35)
    assert (alarm.kind, alarm.step) == ("overfit", 20) and "has risen" in alarm.finding


def test_cut_off_answers_are_named_unless_the_model_learns_to_be_brief():
    [alarm] = watched(learning, metrics=lambda step: {"truncated_rate": 0.6})
    assert (alarm.step, alarm.remedy.assignments) == (2, ["train.max_new_tokens=128"])
    assert not watched(learning, metrics=lambda step: {"truncated_rate": 0.6 * 0.8**step})

import shlex

import pytest

from drillyard.core.recipe import load_recipe
from drillyard.core.recipe.methods import settings_without_effect
from tests.release.explanation import seeded

costly = pytest.mark.exhaustive


def fault(run, cause, setting=None, alarm=None, marks=()):
    return pytest.param(run, cause, setting, alarm, id=run.__name__, marks=marks)


@pytest.mark.parametrize(
    ("run", "cause", "setting", "alarm"),
    [
        fault(seeded.constant_answer, 'it always answers "green".', "train.steps", marks=costly),
        fault(seeded.skipping_the_tools, "it skips the tool look, and always plays do(fate=", marks=costly),
        fault(seeded.cut_off_answers, "its answers are cut off at 3 tokens", "train.max_new_tokens", "cut off"),
        fault(seeded.flat_groups, "of the groups in training were flat", "train.group_size", "flat"),
        fault(seeded.rate_too_high, "the learning rate of 0.5 is too high.", "train.learning_rate", "rate", costly),
        fault(seeded.too_few_rows, "held-out scenarios are too few to judge by.", marks=costly),
        fault(seeded.lost_task, "it has lost the task digits: ", marks=costly),
        fault(seeded.worse_than_the_champion, "it is worse than version 1, by 0.", "train.steps", marks=costly),
        fault(seeded.skipping_agent, "it skips the tool look", "train.entropy_bonus", marks=costly),
        fault(seeded.cut_off_imitation, "its answers are cut off at 4 tokens", "train.max_new_tokens", marks=costly),
        fault(seeded.undone_warm_start, "the learning rate of 0.1 is too high.", "train.learning_rate", "", costly),
    ],
)
def test_a_seeded_fault_is_the_verdicts_first_sentence(project, run, cause, setting, alarm):
    reply = run(project)
    verdict = reply.json["verdict"]
    assert verdict["headline"].startswith("Not promoted: ") and cause in verdict["headline"]
    assert verdict["headline"] in reply.stderr and verdict["command"] in reply.stderr
    assert len(reply.stderr.splitlines()) < 60

    _, verb, recipe, *options = shlex.split(verdict["command"])
    changed = load_recipe(recipe, options[1::2])
    assert verb == "run" and (setting is None or options[-1].startswith(f"{setting}="))
    if changed.train.method != "auto":
        assert not settings_without_effect(changed, changed.train.method)
    if alarm is not None:
        during_training = reply.stderr.partition("train: done")[0]
        assert f"Warning: {verdict['alarms'][0]}" in during_training
        assert alarm in verdict["alarms"][0] and f"--set {setting}=" in verdict["alarms"][0]


@costly
@pytest.mark.parametrize(
    "run", [seeded.healthy_ranking, seeded.healthy_grpo, seeded.healthy_dagger, seeded.healthy_imitation]
)
def test_a_healthy_run_gets_no_alarm(project, run):
    reply = run(project)
    verdict = reply.json["verdict"]
    assert verdict["headline"].startswith("Promoted: version 1 beats the base model by ")
    assert verdict["alarms"] == verdict["failed"] == [] and "Warning" not in reply.stderr


@costly
@pytest.mark.parametrize("run", [seeded.cut_off_ranking, seeded.too_small_a_sample])
def test_the_next_step_is_a_command_that_mends_the_fault(project, run):
    _, *words = shlex.split(run(project).json["verdict"]["command"])
    assert project.ok(*words)["promoted"]

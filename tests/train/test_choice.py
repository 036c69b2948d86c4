"""Which method and optimiser train, and that neither changes without the recipe."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import yaml

from drillyard.core.errors import InputError
from drillyard.core.recipe import load_recipe
from drillyard.core.recipe.methods import settings_without_effect
from drillyard.envs import Scripts, Span
from drillyard.envs.catalogue import make_environment
from drillyard.envs.splits import draw_scenarios
from drillyard.storage import formats
from drillyard.storage.records.plan import Plan
from drillyard.train.checkpoints import Checkpoints
from drillyard.train.choice import choose_method
from tests.support.project import BRIEF
from tests.support.signal_env import Round, Signal, answer
from tests.train.rig import summary_of


class Hesitation(Round):
    """A wrong digit costs nothing at first, and the question is asked again."""

    asked_again = False

    def act(self, text):
        verdict = super().act(text)
        if text != answer(self.digit) and not self.asked_again:
            self.text, self.asked_again = None, True
        return verdict


class SecondChance(Signal):
    def start(self, scenario):
        return Hesitation(scenario.payload["digit"], "skill")


class WithoutExpert(SecondChance):
    def scripts(self):
        return Scripts(legal=super().scripts().expert)


def chosen(recipe, env=None):
    env = env or make_environment(recipe.env)
    span = Span(recipe.scenarios.start == "middle", recipe.scenarios.horizon)
    difficulties = recipe.env.difficulty or env.difficulties
    return choose_method(recipe, env, lambda: draw_scenarios(env, "train", 2, difficulties, span, 0))


def plan_of(recipe, **fields):
    return Plan(run_id="run", recipe=recipe, base=None, user_code=None, **fields)


@pytest.mark.parametrize(
    ("env", "expected"), [(Signal(), "ranking"), (SecondChance(), "dagger"), (WithoutExpert(), "ranking")]
)
def test_a_turn_is_no_single_decision_if_an_answer_can_put_it_off_though_the_script_never_does(env, expected):
    choice = chosen(load_recipe("logiflow-quick"), env)
    assert choice.method == expected
    assert ("several turns" in choice.reason) == (type(env) is not Signal)


@pytest.mark.parametrize(
    ("name", "setting", "expected", "reason"),
    [
        ("logiflow-quick", "compute.shard=true", "ranking", "one decision"),
        ("logiflow-quick", "compute.sampler=vllm", "ranking", "one decision"),
        ("logiflow-quick", "train.vllm={}", "ranking", "one decision"),
        ("logiflow-quick", "train.trl.beta=0", "ranking", "one decision"),
        ("logiflow-quick", "train.method=grpo", "grpo", "train.method"),
        ("logiflow-quick", "train.vllm.url=http://vllm:8000", "grpo", "train.vllm.url"),
        ("logiflow-quick", "train.trl.beta=0.1", "grpo", "train.trl.beta"),
        ("logiflow-quick", "train.trl.loss_type=dapo", "grpo", "train.trl.loss_type"),
        ("logiflow-quick", "train.trl.epsilon=0.2", "grpo", "train.trl.epsilon"),
        ("logiflow-quick", "env.options.reasoning=true", "grpo", "legal answers"),
        ("dispatch-quick", "train.method=auto", "dagger", "the expert"),
        ("dispatch-cpu", "train.method=auto", "ranking", "a search"),
        ("shipment-cpu", "train.method=auto", "ranking", "a search"),
        ("shipment-cpu", "env.options.reasons=true", "grpo", "legal answers"),
    ],
)
def test_the_method_honours_the_recipe_whatever_the_hardware_and_gives_its_reason(name, setting, expected, reason):
    choice = chosen(load_recipe(name, [setting]))
    assert choice.method == expected
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("seed=1", ("ranking", "muon")),
        ("train.lora=null", ("ranking", "adamw_torch_fused")),
        ("train.trl.optim=adamw_torch_fused", ("ranking", "adamw_torch_fused")),
        ("train.trl.adam_beta1=0.9", ("ranking", "adamw_torch_fused")),
        ("train.trl.importance_sampling_level=token", ("grpo", "adamw_torch_fused")),
    ],
)
def test_what_is_written_out_and_what_is_left_open_both_survive_a_plan_and_a_printed_recipe(
    tmp_path, setting, expected
):
    recipe = load_recipe("logiflow-quick", [setting])
    printed = tmp_path / "printed.yaml"
    printed.write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    stored = formats.read(Plan, plan_of(recipe).encode(), "the plan").recipe
    for copy in (recipe, stored, load_recipe(str(printed))):
        choice = chosen(copy, Signal())
        assert (choice.method, choice.optimiser) == expected


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("train.trl.beta=0.1", r"`train\.trl\.beta` needs grpo"),
        ("train.trl={optim: muon, adam_beta2: 0.95}", r"`train\.trl\.adam_beta2` needs AdamW"),
        ("train.trl={optim: adafactor, adam_epsilon: 0.001}", r"`train\.trl\.adam_epsilon` needs AdamW"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(setting, error):
    with pytest.raises(InputError, match=error):
        load_recipe("trading-quick", [setting])


def test_defaults_that_were_copied_from_a_run_are_accepted_and_named_as_unused():
    recipe = load_recipe("trading-quick", ["train.trl={optim: muon, adam_beta1: 0.9, loss_type: dapo}"])
    assert settings_without_effect(recipe, "dagger") == ["train.trl.loss_type", "train.trl.adam_beta1"]


def test_the_optimiser_that_is_written_out_takes_the_steps(project):
    with mock.patch.object(torch.optim.AdamW, "step", autospec=True, side_effect=torch.optim.AdamW.step) as step:
        project.run(*BRIEF, "promote.grammar_only=true", "train.trl.optim=adamw_torch_fused", until="train")
    assert step.call_args.args[0].defaults["fused"]


def test_a_training_that_auto_began_otherwise_goes_on_so_under_a_key_of_its_own(project):
    settings, save, suitable = (*BRIEF, "promote.grammar_only=true", "train.steps=3"), Checkpoints.save, choose_method

    def interrupted(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    def earlier_rule(*arguments):
        return replace(suitable(*arguments), method="dagger")

    earlier_release = mock.patch("drillyard.pipeline.resolve.choose_method", earlier_rule)
    with earlier_release, mock.patch.object(Checkpoints, "save", interrupted):
        assert project.cli(*project.run_arguments(*settings, until="train")).code != 0
    # Another recipe, with the same training, makes a new run with a plan of its own.
    reply = project.cli(*project.run_arguments(*settings, "evaluate.temperature=1", until="train"))
    assert "Resuming from step 2" in reply.stderr
    assert "The method is dagger, since an interrupted training began with it" in reply.stderr
    assert summary_of(project, reply.json).method == "dagger"
    assert project.manifest(reply.json, "train").inputs["choice"]["method"] == "dagger"


def test_where_the_settings_decide_no_scenario_is_drawn():
    assert choose_method(load_recipe("logiflow-quick", ["train.trl.beta=0.1"]), Signal(), pytest.fail).method == "grpo"

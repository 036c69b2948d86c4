import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from drillyard.core.recipe import builtin_recipes, load_recipe
from drillyard.storage.records.kinds import Kind
from drillyard.storage.records.scenarios import HELDOUT, TRAIN, VALIDATION
from drillyard.storage.records.training import START, WEIGHTS
from drillyard.storage.results import read_scenarios
from tests.support.project import BRIEF, GRPO, Project
from tests.train.rig import steps_of, summary_of


def test_training_stops_with_a_reason_when_every_group_stays_flat(project):
    settings = (
        *BRIEF,
        "train.scenarios_per_step=8",
        "decoding.grammar=false",
        "train.steps=50",
        "train.max_flat_steps=3",
        "train.max_new_tokens=5",
    )
    reply = project.cli(*project.run_arguments(*settings, "train.trl.mask_truncated_completions=true", until="train"))
    assert "Training stopped at step 3 of 50" in reply.stderr
    steps = steps_of(project, reply.json)
    assert [(step["flat_share"], step["invalid_rate"]) for step in steps] == [(1, 1)] * 3
    # A truncated answer is masked from the loss, but its length is still reported.
    assert steps[0]["truncated_rate"] > 0.9
    assert steps[0]["completion_tokens"] > 4.5


def test_a_warm_start_is_stored_apart_from_the_steps_after_it(project):
    settings = (*BRIEF, *GRPO, "train.warm_start_steps=2")
    runs = [project.run(*settings, *later, until="train") for later in ([], ["train.trl.beta=0.1", "train.steps=2"])]
    assert len({project.manifest(run, "train").digest_under(START) for run in runs}) == 1
    assert len([key for key in project.workspace.store.backend.keys(Kind.WARM_START) if "manifest" in key]) == 1


def test_validation_has_its_own_scenarios_and_does_not_change_training(project):
    settings = (*BRIEF, *GRPO, "train.steps=4", "scenarios.validation=8")
    plain = project.run(*settings, until="train")
    result = project.run(
        *settings, "train.validate_every=2", "train.trl.report_to=[mlflow, tensorboard]", until="train"
    )
    assert len({project.manifest(run, "train").digest_under(WEIGHTS) for run in (plain, result)}) == 1
    store, scenarios = project.workspace.store, project.manifest(result, "scenarios")
    episodes = [s.episode for name in (TRAIN, VALIDATION, HELDOUT) for s in read_scenarios(store, scenarios, name)]
    assert len(episodes) == len(set(episodes)) == 16 + 8 + 4

    validated = {s["step"]: s["validation/reward"] for s in steps_of(project, result) if "validation/reward" in s}
    assert list(validated) == [2, 4]
    history = project.mlflow.get_metric_history(result["run_id"], "validation/reward")
    assert {metric.step: metric.value for metric in history} == validated
    events = EventAccumulator(str(project.home / "tensorboard" / "signal" / result["run_id"])).Reload()
    assert {event.step: event.value for event in events.Scalars("validation/reward")} == pytest.approx(validated)
    assert len(events.Scalars("train/reward")) == 4


def test_asking_for_a_gpu_where_there_is_none_is_an_error(project, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "compute.device is cuda" in project.run(*BRIEF, "compute.device=cuda", expect=2)["error"]


def test_a_misspelt_lora_target_is_named(project):
    assert "Did you mean v_proj?" in project.run(*BRIEF, "train.lora.targets=[q_proj, vproj]", expect=2)["error"]


@pytest.mark.parametrize("name", [name for name in builtin_recipes() if "-" not in name])
def test_a_gpu_recipe_trains_two_steps_with_a_tiny_model(tmp_path, tiny, monkeypatch, name):
    monkeypatch.setattr("drillyard.train.form.MOST_STEPS", 1)
    monkeypatch.setattr("drillyard.envs.search.scenario_search.MAP_STEPS", 50)
    architecture = "qwen3" if "Qwen3" in load_recipe(name).model.base else "qwen2"
    base = tiny(architecture, max_position_embeddings=32768)
    project = Project(tmp_path, base)
    project.recipe = name
    fewer = ["train.steps=2", "train.scenarios_per_step=1", "scenarios.train=4", "scenarios.heldout=4"]
    fewer.append("train.validate_every=0")
    if load_recipe(name).scenarios.horizon is None:
        # A random model makes all the calls that it may, in the longest episodes that there are.
        fewer += ["env.difficulty=easy", "env.options.max_calls=2"]
    result = project.run(f"model.base={base}", "compute.device=cpu", "compute.precision=float32", *fewer, until="train")
    assert [step["step"] for step in steps_of(project, result)] == [1, 2]
    assert summary_of(project, result).method == ("dagger" if name == "trading" else "ranking")

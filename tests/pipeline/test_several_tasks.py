"""Runs that train two tasks and guard a third."""

import json
from pathlib import Path

import pytest
import yaml

import drillyard
from drillyard.cluster.recipe_bundle import pack
from drillyard.core.errors import InputError
from drillyard.core.recipe import load_recipe
from drillyard.pipeline.resolve import resolve
from drillyard.storage.workspace import Workspace
from tests.pipeline.test_recovery import stop_at
from tests.support.project import BRIEF, Project
from tests.support.versions import Released, made_once

pytestmark = pytest.mark.xdist_group("several-tasks")

#: Another schema than the digits', a system prompt, and a reward that is a hundred times as large.
LETTERS = """
import json

from drillyard.envs import Environment, Episode, Outcome, Scripts, Turn, Verdict

CHOICE = {"l": {"enum": list("abc")}}
SCHEMA = {"type": "object", "properties": CHOICE, "required": ["l"], "additionalProperties": False}


def answer(letter):
    return json.dumps({"l": letter})


class Round(Episode):
    def __init__(self, letter):
        self.letter, self.text = letter, None

    def turn(self):
        messages = [{"role": "system", "content": "Spell."}, {"role": "user", "content": self.letter * 8}]
        return Turn(messages=messages, schema=SCHEMA, view=self.letter) if self.text is None else None

    def act(self, text):
        self.text = text
        return Verdict(text in map(answer, "abc"))

    def outcome(self):
        right, valid = self.text == answer(self.letter), self.text in map(answer, "abc")
        return Outcome({"agent": {"answer": 100.0 * right, "invalid": 100.0 * (valid - 1)}})


class Letters(Environment):
    def scenario(self, episode, difficulty, span, rng):
        return {"letter": rng.choice("abc")}

    def start(self, scenario):
        return Round(scenario.payload["letter"])

    def action_schema(self):
        return SCHEMA

    def scripts(self):
        return Scripts(expert=lambda turn, rng: answer(turn.view), legal=lambda turn, rng: answer(rng.choice("abc")))
"""
QUIZ = {"id": "dataset", "options": {"path": "quiz/rows.csv", "reward": "quiz/rewards.py:answers"}}
TASKS = {
    "digits": {"env": "task.py:Signal", "weight": 3},
    "letters": {"env": "letters/task.py:Letters", "weight": 2, "train": {"max_new_tokens": 20}},
    "quiz": {"env": QUIZ, "weight": 0, "keep": 0, "train": {"max_new_tokens": 3}},
}
CHAMPION = "models:/signal/1"


def with_tasks(project):
    files = {
        "letters/task.py": LETTERS,
        "quiz/rows.csv": "prompt\n" + "".join(f"Question {n}?\n" for n in range(7)),
        "quiz/rewards.py": "def answers(completions, **_):\n    return [float(len(text)) for text in completions]\n",
    }
    for name, text in files.items():
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).write_text(text)
    settings = yaml.safe_load(project.recipe.read_text())
    del settings["env"]
    settings["train"] |= {"steps": 12, "checkpoint_every": 100}
    settings["evaluate"]["episodes"] = 0
    project.recipe.write_text(yaml.safe_dump(settings | {"tasks": TASKS}))
    return project


@made_once(kind=Released)
def both(project):
    """Its version has learnt both tasks, and is the champion."""
    reply = with_tasks(project).cli(*project.run_arguments())
    assert reply.code == 0, reply.stderr
    assert reply.json["promoted"], reply.json["reasons"]
    return reply.json


def test_each_task_has_its_own_scores_wherever_they_are_shown(both):
    result = both.result
    means = {name: task["scores"]["merged"]["mean"] for name, task in result["tasks"].items()}
    assert (list(means), means["digits"], means["letters"]) == (list(TASKS), 1, 100)
    assert result["scores"] is None
    assert result["tasks"]["letters"]["differences"]["base"]["low"] > 1
    assert result["tasks"]["quiz"]["scores"]["merged"]["n"] == 7

    metrics = both.mlflow.get_run(result["run_id"]).data.metrics
    assert {name: metrics[f"tasks/{name}/heldout/merged/mean"] for name in TASKS} == means
    assert {"tasks/digits/train/reward", "tasks/letters/train/reward"} <= metrics.keys()
    assert not {"train/reward", "heldout/merged/mean"} & metrics.keys()
    page = (both.home / result["report"]).read_text()
    assert all(f"Held-out scenarios: {name}" in page for name in TASKS)
    assert "Training: letters" in page and "Reward check: digits" in page
    assert both.ok("runs")["runs"][0]["tasks"] == means
    assert "### quiz, not trained on" in both.cli("card", CHAMPION).stdout
    for name, reward in (("digits", 1), ("letters", 100)):
        shown = both.ok("show", "--task", name)["episodes"]
        assert {(episode["task"], episode["reward"]) for episode in shown} == {(name, reward)}
        trained = both.ok("show", "--task", name, "--step", "last")["episodes"]
        assert {episode["task"] for episode in trained} == {name}
    assert both.ok("show", "--task", "quiz")["total"] == 7

    printed = both.cli("run", both.recipe).stdout
    assert "digits: merged" in printed and "letters: merged" in printed and printed.count("95% intervals") == 1


def test_each_task_is_judged_at_its_share_of_the_error(both):
    for name in ("digits", "letters"):
        trials = [reason for reason in both.result["reasons"] if reason.startswith(f"{name}: Against")]
        assert trials and all("the 99.5% interval" in reason for reason in trials)
    assert any(reason.startswith("Guardrail held: on quiz") for reason in both.result["reasons"])


def test_the_audit_covers_every_tasks_files(both):
    assert both.ok("audit", CHAMPION)["passed"]
    store = both.home / "store"
    files = [
        next(path for path in store.glob("user-code/**/task.py") if "Spell." in path.read_text()),
        next(store.glob("user-code/**/rows.csv")),
        next(store.glob("*/**/tasks/letters/confirmation.parquet")),
        *store.glob("publish/**/scores.json"),
        *store.glob("scenarios/**/heldout.parquet"),
    ]
    assert len(files) == 3 + 2 * len(TASKS)
    for file in (*files[:3], files[4], files[-1]):
        intact = file.read_bytes()
        file.chmod(0o644)
        file.write_bytes(intact + b" ")
        assert file.name in both.faults(CHAMPION)
        file.write_bytes(intact)


def test_a_request_is_answered_as_its_task_was_judged(both, monkeypatch):
    monkeypatch.setenv("DRILLYARD_HOME", str(both.home))
    model = drillyard.load(CHAMPION)
    assert json.loads(model("22222222")) == {"n": 2}
    assert json.loads(model("bbbbbbbb", model="signal/letters")) == {"l": "b"}
    spelling = [{"role": "system", "content": "Spell."}, {"role": "user", "content": "cccccccc"}]
    assert json.loads(model(spelling)) == {"l": "c"}


def test_a_recipe_that_leaves_a_task_out_still_guards_it(both):
    result = both.run("tasks.letters=null", "tasks.quiz=null", "train.steps=4")
    assert not result["promoted"]
    assert result["tasks"]["letters"]["scores"]["merged"]["mean"] < 85
    assert any(reason.startswith("Guardrail broken: on letters") for reason in result["reasons"])
    assert both.ok("audit", result["model_uri"])["passed"]


@pytest.mark.exhaustive
def test_it_reproduces_and_its_versions_can_be_compared(both):
    assert {step["status"] for step in both.ok("reproduce", CHAMPION)["steps"].values()} == {"identical"}
    both.ok("clean", "--older-than=0")
    assert both.ok("audit", CHAMPION)["passed"]
    idle = both.run("train.steps=1", "train.learning_rate=1e-4")
    assert not idle["promoted"]
    gains = both.ok("compare", idle["model_uri"], CHAMPION)["paired_gains"]
    assert 0 < gains["digits"]["mean"] <= 2 < gains["letters"]["mean"]
    scored = both.ok("evaluate", both.recipe, "--policy", CHAMPION, "expert")["tasks"]
    assert scored["letters"]["differences"]["expert"]["mean"] == 0
    assert list(scored["quiz"]["scores"]) == [CHAMPION]


@pytest.mark.exhaustive
def test_a_champion_of_one_task_gives_way_to_a_model_that_adds_another(project):
    assert project.run()["promoted"]
    result = with_tasks(project).run()
    assert result["promoted"], result["reasons"]
    assert list(result["tasks"]) == list(TASKS)
    assert any(reason.startswith("digits: It has not won this task") for reason in result["reasons"])
    assert project.ok("audit", result["model_uri"])["passed"]


def test_a_task_whose_reward_can_be_cheated_stops_the_run(project):
    cheated = with_tasks(project).run(*BRIEF, "tasks.digits.env.options.reward=valid", expect=3)
    assert cheated["error"].startswith("tasks.digits: ")
    assert "tasks.letters" not in cheated["error"]
    assert not list(project.home.glob("store/train/*"))


@pytest.mark.exhaustive
def test_an_interrupted_training_resumes_to_the_same_weights(project, tmp_path, tiny, monkeypatch):
    settings = (*BRIEF, "train.steps=4", "train.checkpoint_every=1")
    with monkeypatch.context() as patched:
        stop_at(patched, 3)
        with_tasks(project).run(*settings, until="train", expect=130)
    resumed = project.cli(*project.run_arguments(*settings, until="train"))
    assert "Resuming from step 2." in resumed.stderr
    plain = with_tasks(Project(tmp_path / "plain", tiny()))
    unbroken = plain.manifest(plain.run(*settings, until="train"), "train")
    assert project.manifest(resumed.json, "train").digest_under("weights") == unbroken.digest_under("weights")


@pytest.mark.exhaustive
def test_a_sweep_scores_each_task_and_may_vary_a_weight(project):
    with_tasks(project).run_arguments()
    varied = ("--vary=train.learning_rate=1e-6,0.01", "--vary=tasks.letters.weight=2,3")
    result = project.ok("sweep", project.recipe, *varied)
    assert result["winner"]["settings"]["train.learning_rate"] == 0.01
    assert {tuple(trial["rounds"][0]["tasks"]) for trial in result["trials"]} == {("digits", "letters")}
    assert result["promoted"], result["reasons"]


def test_each_task_travels_to_a_cluster_with_its_own_files(project, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("pod")
    workspace = Workspace(elsewhere / "home")
    bundle = pack(load_recipe(str(with_tasks(project).recipe)), lambda: workspace.store)
    assert str(project.folder) not in bundle.recipe
    context = resolve(load_recipe(bundle.unpack(elsewhere / "files", workspace.store)), workspace, needs_model=False)
    assert [type(task.env).__name__ for task in context.trained] == ["Signal", "Letters"]
    assert [task.env.row_count for task in context.guarded] == [7]


def test_a_dry_run_prints_a_recipe_of_the_same_tasks(project):
    printed = with_tasks(project).cli("run", project.recipe, "--dry-run")
    saved = project.folder / "saved.yaml"
    saved.write_text(printed.stdout)
    recipe = load_recipe(str(saved))
    assert {name: task.weight for name, task in recipe.tasks.items()} == {"digits": 3, "letters": 2, "quiz": 0}
    assert Path(recipe.tasks["quiz"].env.options["path"]) == project.folder / "quiz/rows.csv"


def test_a_command_for_one_task_asks_which(project):
    with pytest.raises(InputError, match="Name one with --task: digits, letters, quiz"):
        with_tasks(project).context().choose_task(None)
    assert '> {"l": ' in project.cli("play", project.recipe, "--task", "letters", "--policy", "expert").stdout

import json
import os

import pytest
from typer.testing import CliRunner

from drillyard.train.trainer import Trainer
from drillyard.ui.cli.main import app
from tests.support.project import BRIEF, HELDOUT, Project

pytestmark = pytest.mark.xdist_group("browsing")
#: Too little training to match the champion, by sampling.
WEAK = (
    "train.steps=3",
    "train.method=grpo",
    "train.validate_every=3",
    "scenarios.validation=5",
    "train.learning_rate=1e-5",
)


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny):
    project = Project(tmp_path_factory.mktemp("browsing"), tiny())
    project.results = [project.run(), project.run(*WEAK)]
    return project


def shown(project, *arguments):
    reply = project.cli("show", *arguments, "--json", "--limit=1000")
    assert reply.code == 0, reply.stderr
    return reply.json["episodes"]


def is_right(episode):
    return episode["answer"] == json.dumps({"n": int(episode["prompt"][0])})


def test_runs_are_listed_by_name_with_what_changed(project):
    second, first = project.cli("runs", "--json").json["runs"]
    assert [(run["name"], run["state"]) for run in (first, second)] == [
        ("signal-1", "promoted"),
        ("signal-2", "not promoted"),
    ]
    assert second["score"] == project.results[1]["scores"]["merged"]["mean"]
    assert second["changed"] == {
        "train.steps": 3,
        "train.method": "grpo",
        "train.validate_every": 3,
        "scenarios.validation": 5,
        "train.learning_rate": 1e-5,
        # These follow from the method.
        "train.lora.rank": 16,
        "train.lora.alpha": 32,
        "train.trl.lr_scheduler_type": "linear",
    }
    listed = " ".join(project.cli("runs", "signal", "--limit=1").stdout.split())
    assert "train.learning_rate=1e-05" in listed and "4 more" in listed
    assert project.cli("runs", "other", "--json").json["runs"] == []


def test_a_run_is_found_by_any_of_its_names(project):
    first, second = (result["run_id"] for result in project.results)
    names = {"signal-1": first, first[:8]: first, "models:/signal@champion": first, "signal": second, "last": second}
    assert {name: project.cli("show", name, "--json").json["run_id"] for name in names} == names


def test_every_evaluated_answer_is_there_and_the_filters_choose_among_them(project):
    answers, champion = shown(project, "signal-2"), shown(project, "signal-2", "--policy=champion")
    assert len(answers) == len(champion) == HELDOUT
    wrong = {episode["scenario"] for episode in answers if not is_right(episode)}
    regressed = wrong & {episode["scenario"] for episode in champion if is_right(episode)}
    assert regressed and len(wrong) < HELDOUT
    for flags, expected in (("--failed", wrong), ("--max-reward=0.5", wrong), ("--regressed", regressed)):
        assert {episode["scenario"] for episode in shown(project, "signal-2", "--in=heldout", flags)} == expected
    assert [episode["reward"] for episode in shown(project, "--sort=best")] == sorted(
        (episode["reward"] for episode in answers), reverse=True
    )
    assert {episode["prompt"] for episode in shown(project, "--text=2222")} == {"2" * 8}
    assert {"merged", "champion", "expert"} <= {
        episode["policy"] for episode in shown(project, f"--scenario={min(wrong)}")
    }
    assert project.cli("show", "--page=3", "--limit=15", "--json").json["episodes"] == answers[30:]
    assert "champion  earned 1.000 with: " in project.cli("show", "--regressed").stdout


def test_every_rollout_is_there_and_agrees_with_its_steps_metric(project):
    logged = project.mlflow.get_metric_history(project.results[1]["run_id"], "train/reward")
    for metric in logged:
        rewards = [episode["reward"] for episode in shown(project, f"--step={metric.step}")]
        assert len(rewards) == 64 and sum(rewards) / 64 == pytest.approx(metric.value)
    assert len(logged) == 3 and len(shown(project, "--step=2-9")) == 128
    for key in ("flat_share", "entropy"):
        assert len(project.mlflow.get_metric_history(project.results[1]["run_id"], f"train/{key}")) == 3
    assert [episode["step"] for episode in shown(project, "--in=validation")] == [0] * 5 + [3] * 5


def test_runs_compare_as_their_versions_do(project):
    runs = project.cli("compare", "signal-1", "signal-2", "--json").json
    versions = project.cli("compare", "models:/signal/1", "models:/signal/2", "--json").json
    assert runs == versions | {"before": "signal-1", "after": "signal-2"}
    assert runs["paired_gain"]["high"] < 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["signal-9"], "no run 'signal-9'"),
        (["--step=x"], "is no step"),
        (["--in=held"], "Did you mean heldout"),
        (["--policy=champ"], "Did you mean champion"),
        (["--page=99"], "past the last, which is 4"),
        (["--step=1", "--regressed"], "no rival"),
        (["--step=1", "--in=heldout"], "has no steps"),
    ],
)
def test_a_bad_filter_is_named(project, arguments, message):
    reply = project.cli("show", *arguments)
    assert reply.code == 2 and message in reply.stderr


def test_clean_up_keeps_the_rollouts_of_a_version(project):
    assert project.cli("clean", "--older-than=0").code == 0
    assert len(shown(project, "--step=1")) == 64 and len(shown(project, "--regressed")) > 0


def test_the_shell_completes_commands_recipes_settings_and_runs(project):
    def offered(words):
        asked = {"_DRILLYARD_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return (
            CliRunner().invoke(app, env=os.environ | project.environment | asked, prog_name="drillyard").stdout.split()
        )

    assert offered("drillyard swe") == ["sweep"]
    assert offered("drillyard run trading-") == ["trading-quick"]
    assert offered("drillyard run x --set train.lora.r") == ["train.lora.rank"]
    assert offered("drillyard show sig") == ["signal-1", "signal-2"]


def test_a_training_can_be_read_while_it_runs(tmp_path, tiny, monkeypatch):
    project, seen = Project(tmp_path, tiny()), {}
    assert "no runs yet" in project.cli("runs").stdout and not project.home.exists()
    collect = Trainer._collect

    def watched(trainer, number):
        if number == 3:
            trainer._journal.add_episodes.__self__._writing.result()
            seen.update(episodes=shown(project), state=project.cli("runs", "--json").json["runs"][0]["state"])
        return collect(trainer, number)

    monkeypatch.setattr(Trainer, "_collect", watched)
    project.run(*BRIEF, "train.steps=3", "train.method=grpo", until="train")
    assert seen["state"] == "running train, step 2"
    assert [episode["step"] for episode in seen["episodes"]] == [2] * 16
    assert "no paired difference" in project.cli("compare", "last", "signal-1").stdout
    project.cli("clean", "--older-than=0")
    assert project.workspace.store.backend.keys("rollouts") == [] == shown(project)
    assert "Clean-up has removed" in project.cli("compare", "last", "last").stderr

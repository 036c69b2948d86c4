"""What the places that show a verdict say of one that was played."""

import json
import re
import shlex

import pytest

import drillyard
from drillyard.core.recipe import load_recipe
from drillyard.release.explanation.causes import shortfall_of
from drillyard.release.explanation.records import RunRecords
from drillyard.release.explanation.sample import Sample
from drillyard.release.explanation.verdict import verdict_of
from drillyard.release.gate.comparisons import (
    Gains,
    forbid_clear_loss,
    require_gain,
    require_gain_beyond_tail,
    require_no_drop,
)
from drillyard.release.gate.rare_failures import require_gain_beyond_unseen
from tests.release.explanation import seeded
from tests.support.stand_in import serving
from tests.support.versions import IDLES, SHARED, WEAK, released  # noqa: F401

pytestmark = SHARED


def test_every_place_has_the_same_verdict(released):  # noqa: F811
    verdict = released.ok("show", WEAK, "--summary")["verdict"]
    headline = verdict["headline"]
    assert headline.startswith("Not promoted: it always answers {") and verdict["failed"] and verdict["passed"]
    assert headline in released.cli("show", WEAK, "--summary").stdout
    assert headline in released.ok("card", WEAK)["card"]
    [version] = released.mlflow.search_model_versions("version_number = 1")
    assert headline in version.description.replace("\\", "")
    report = released.home / "store/runs" / version.run_id / "report.html"
    assert headline.replace('"', "&#34;") in report.read_text()


def test_the_summary_has_each_policys_answers_and_what_the_failures_share(released):  # noqa: F811
    [task] = released.ok("show", WEAK, "--summary")["tasks"].values()
    played = released.ok("show", WEAK, "--limit=99")["episodes"]
    own, _, expert = task["policies"]
    assert [(habit["text"], habit["share"]) for habit in own["sequences"]] == [(played[0]["answer"], 1)]
    assert len(expert["sequences"]) == 3
    missed = {episode["prompt"][0] for episode in played if not episode["reward"]}
    groups = {group["text"]: group["failures"] for group in task["failures"]}
    for digit in missed:
        assert groups[f"digit is {digit}"] == sum(episode["prompt"][0] == digit for episode in played)


def test_the_webhook_and_the_notebook_get_the_verdict(released, monkeypatch):  # noqa: F811
    heard = []
    released.force(WEAK)
    with serving(lambda request, body: heard.append(json.loads(body)) or (204, {}, b"")) as url:
        for name, value in (released.environment | {"DRILLYARD_WEBHOOK_URL": url}).items():
            monkeypatch.setenv(name, value)
        result = drillyard.promote("models:/signal/2")
    [event] = heard
    assert event["verdict"] == result.verdict and event["text"].startswith("Promoted: version 2 beats version 1 by ")
    assert f"<b>{result.verdict['headline']}</b>" in result._repr_html_()


def gains(*values, rival="the champion (version 7)"):
    return Gains.of(rival, list(values), [0.0] * len(values))


#: Failed tests as the gate's own rules make them, each with the verdict's reason and its command's end.
FAILURES = [
    (lambda s: require_gain("trial", gains(*[1, -1, 0.3] * 20), s, 40), "gain of 0.10 over version 7 could be", "=240"),
    (lambda s: require_gain("confirmation", gains(1, 1), s, 40), "2 further held-out scenarios are too few", ""),
    (lambda s: require_no_drop(gains(*[-1, 0] * 20), s), "regression set, by 0.50", "--regressed"),
    (lambda s: require_no_drop(gains(-1), s), "regression set are too few", ""),
    (lambda s: forbid_clear_loss("episodes", gains(-2, -2.1, -1.9)), "worse than version 7, by 2.00", "worst"),
    (lambda s: require_gain_beyond_tail(gains(*[1] * 50, -20), s), "rare failures could", "=130"),
    (lambda s: require_gain_beyond_unseen(gains(*[1, 0] * 20), 50, s), "rare failures could", ""),
]


def test_any_failed_test_has_a_reason_and_a_next_step_that_is_no_way_round_it(released):  # noqa: F811
    store = released.workspace.store
    run = RunRecords(store, released.result["run_id"])
    for make, reason, ending in FAILURES:
        test = make(run.evidence.settings)
        declined = {"promoted": False, "champion_uri": "models:/signal/7", "comparisons": [test], "explanation": None}
        verdict = verdict_of(RunRecords(store, run.run_id, run.decision.model_copy(update=declined)), ["my task.yaml"])
        assert reason in verdict.headline and verdict.failed == [test.reason] and verdict.command.endswith(ending)
        assert not re.search("force|waive|min_gain|min_scenarios|max_drop|confidence|grammar_only", verdict.next_step)
        words = shlex.split(verdict.command)
        if words[1] == "run":
            assert words[2] == "my task.yaml" and load_recipe(str(released.recipe), words[4::2])


@pytest.mark.parametrize(
    ("rewards", "losses", "cause"),
    [
        ([0.3, 0.32] * 6, [], "within the noise"),
        ([0.1 * step for step in range(12)], [], "does not show on held-out scenarios"),
        ([0.02 * step for step in range(12)], [], "was still rising"),
        ([], [2.0, 0.2], "in 2 steps its loss went from 2 to 0.2"),
    ],
)
def test_a_training_without_a_plain_fault_is_read_by_its_curve(released, rewards, losses, cause):  # noqa: F811
    run = RunRecords(released.workspace.store, released.workspace.registry.resolve(WEAK).run_id)
    run.history = [{"step": step, "reward": reward} for step, reward in enumerate(rewards, 1)]
    run.training = run.training.model_copy(update={"warm_start_losses": losses})
    run.sample = Sample()
    assert cause in shortfall_of(run.trained[0]).clause


@pytest.mark.exhaustive
def test_a_credential_in_an_override_stays_out_of_the_next_command(project):
    secret = "c4fe19a07be3d2f1"
    source = (project.folder / "task.py").read_text()
    (project.folder / "task.py").write_text(source.replace('"skill"\n', '"skill"\n        api_key: str = ""\n'))
    reply = seeded.run(project, *IDLES, "promote.grammar_only=true", f"env.options.api_key={secret}")
    assert "env.options.api_key=" in reply.json["verdict"]["command"]
    stored = [path.read_bytes() for path in project.home.rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for content in [*stored, reply.stdout.encode(), reply.stderr.encode()])

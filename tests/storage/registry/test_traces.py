import json
import math
from dataclasses import replace

import mlflow
import pytest

from drillyard.storage.registry import traces
from drillyard.storage.registry.traces import chosen_for_traces, log_traces
from drillyard.storage.registry.tracking import Tracker
from tests.support.project import BRIEF


@pytest.fixture
def run_id(connection):
    return Tracker.begin(connection, "signal", "attempt").run_id


def traces_of(client, run_id):
    return client.search_traces(locations=[client.get_run(run_id).info.experiment_id], run_id=run_id)


def assessments(trace):
    return {assessment.name: assessment.value for assessment in trace.info.assessments}


@pytest.mark.usefixtures("every_trace")
def test_a_run_that_ends_at_evaluate_has_its_episodes_as_traces_and_leaves_the_process_alone(project, monkeypatch):
    (elsewhere := project.folder / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    before = mlflow.get_tracking_uri(), mlflow.get_registry_uri(), mlflow.get_last_active_trace_id()
    result = project.run(*BRIEF, "scenarios.heldout=12", until="evaluate")
    assert (mlflow.get_tracking_uri(), mlflow.get_registry_uri(), mlflow.get_last_active_trace_id()) == before
    assert not list(elsewhere.iterdir()) and mlflow.active_run() is None
    found = traces_of(project.mlflow, result["run_id"])
    assert sorted(trace.info.tags["set"] for trace in found) == ["heldout"] * 12
    for trace in found:
        [span] = trace.data.spans
        [question], [choice] = span.inputs["messages"], span.outputs["choices"]
        right = json.loads(choice["message"]["content"])["n"] == int(question["content"][0])
        assert assessments(trace) == {"passed": right, "return": right, "reward_answer": right, "reward_invalid": 0}
    passed = [assessments(trace)["passed"] for trace in found]
    assert passed == sorted(passed) and not passed[0]
    metrics = project.mlflow.get_run(result["run_id"]).data.metrics
    assert metrics["metric/correct"] == metrics["train/reward"]


@pytest.mark.usefixtures("every_trace")
def test_a_run_has_at_most_100_traces_and_the_failed_come_first(episode, monkeypatch):
    episodes = [episode(str(n), "{}", total=float(n < 250)) for n in range(300)]
    assert [chosen.failed for chosen in chosen_for_traces(episodes)] == [True] * 50 + [False] * 50
    for share, count in (("0.1", 10), ("0", 0)):
        monkeypatch.setenv("MLFLOW_TRACE_SAMPLING_RATIO", share)
        assert len(chosen_for_traces(episodes)) == count


def test_a_long_episode_keeps_its_ends_and_its_invalid_turns(connection, run_id, episode):
    log_traces(connection, run_id, [episode("long", *["{}"] * 60, "no", *["{}"] * 60)], None)
    [trace] = traces_of(connection.client, run_id)
    root, *turns = sorted(trace.data.spans, key=lambda span: span.start_time_ns)
    assert len(turns) == 50 and {span.parent_id for span in turns} == {root.span_id}
    assert (turns[0].name, turns[-1].name, trace.info.state) == ("turn 1", "turn 121", "ERROR")
    assert [span.name for span in turns if span.status.status_code == "ERROR"] == ["turn 61"]
    assert len(root.inputs["messages"]) == 99


def test_a_trace_holds_no_secret_and_takes_any_episode(connection, run_id, episode, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret := "planted-0123456789")
    odd = [
        episode(secret, f"{secret} \0 \ud800 é", prompt=secret + "x" * 100_000),
        replace(episode("silent"), total=None, ran_out_of="context", parts={"odd": math.nan}),
    ]
    log_traces(connection, run_id, odd, None)
    first, second = traces_of(connection.client, run_id)
    assert secret not in first.to_json() and len(first.to_json()) < 20_000
    assert (assessments(first)["reward_a_b"], assessments(second)) == (0, {"passed": False})


def test_an_interrupted_attempt_is_completed_without_duplicates(connection, run_id, episode, monkeypatch):
    episodes = [episode(str(n), "{}") for n in range(3)]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(connection.client._tracking_client.store), "log_spans", lambda *_: 1 / 0)
        log_traces(connection, run_id, episodes[:2], None)
    log_traces(connection, run_id, episodes, None)
    found = traces_of(connection.client, run_id)
    assert [(len(trace.data.spans), len(trace.info.assessments)) for trace in found] == [(1, 3)] * 3


def test_a_slow_server_gets_fewer_traces(connection, run_id, episode, monkeypatch):
    monkeypatch.setattr(traces, "MAX_SECONDS", 0)
    with pytest.raises(TimeoutError, match="0 of 1"):
        log_traces(connection, run_id, [episode("one", "{}")], None)


def test_a_run_with_the_same_episodes_is_linked_to_the_earlier_traces_while_they_are_whole(connection, episode):
    client = connection.client

    def trace_ids(attempt, answer="{}"):
        run_id = Tracker.begin(connection, "signal", attempt).run_id
        log_traces(connection, run_id, [episode(str(n), answer) for n in range(2)], None)
        return {trace.info.trace_id for trace in traces_of(client, run_id)}

    first = trace_ids("first")
    assert len(first) == 2 and trace_ids("second") == first and trace_ids("third") == first
    client.delete_traces(client.get_experiment_by_name("signal").experiment_id, trace_ids=[min(first)])
    for anew in (trace_ids("after a deletion"), trace_ids("other answers", "no")):
        assert len(anew) == 2 and not anew & first

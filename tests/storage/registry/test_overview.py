import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from drillyard.core.errors import InputError
from drillyard.storage.registry.attempts import working_on
from drillyard.storage.registry.relocation import stale_locations
from drillyard.storage.registry.runs import TRIAL_TAG, tracked_runs
from drillyard.storage.registry.tracking import Tracker
from drillyard.storage.workspace import Workspace


def test_the_embedded_database_reads_as_it_does_through_mlflows_client(project, connection):
    client = connection.client
    runs = [Tracker.begin(connection, name, str(n)) for n, name in enumerate(["a", "b's", "a", "a", "a", "gone"])]
    for run, status in zip(runs, ["FINISHED", "FAILED", "KILLED"], strict=False):
        run.end(status)
    for step, value in ((2, 0.5), (1, 0.25)):
        client.log_metric(runs[0].run_id, "heldout/merged/mean", value, step=step)
    runs[2].set_tags({TRIAL_TAG: "lost", "mlflow.runName": "renamed"})
    client.delete_run(runs[3].run_id)
    client.create_run(client.get_experiment_by_name("a").experiment_id, run_name="not Drillyard's")
    client.delete_experiment(client.get_experiment_by_name("gone").experiment_id)
    for name in ("b", "a", "B"):
        client.create_registered_model(name, {"note": name})
    client.create_registered_model("prompt")
    client.set_registered_model_tag("prompt", "mlflow.prompt.is_prompt", "true")
    for alias in ("previous", "champion", "candidate"):
        client.set_registered_model_alias("a", alias, client.create_model_version("a", "s3://bucket/a").version)

    workspace, registry = project.workspace, project.workspace.registry
    overview = workspace.overview
    for experiment, count in ((None, 4), ("", 4), ("a", 3), ("b's", 1), ("gone", 0), ("unknown", 0)):
        expected = list(tracked_runs(connection, experiment))
        assert list(overview.runs(experiment)) == expected and len(expected) == count
        assert list(overview.runs(experiment, 2)) == expected[:2]
    assert overview.names() == registry.names() == ["B", "a", "b"]
    for name in registry.names():
        assert list(overview.aliases(name).items()) == list(registry.aliases(name).items())
        assert overview.created_at(name) == registry.created_at(name)
        assert (overview.model_tag(name, "note"), overview.model_tag(name, "other")) == (name, None)
    assert "registry" not in vars(workspace)
    with pytest.raises(InputError, match="No model named c is registered"):
        overview.created_at("c")


def test_a_run_is_shown_as_running_only_while_a_process_works_on_it(project, connection):
    with working_on(connection, "attempt"):
        Tracker.begin(connection, "signal", "attempt")
        assert [run.status for run in project.workspace.overview.runs(None)] == ["RUNNING"]
    assert [run.status for run in project.workspace.overview.runs(None)] == ["KILLED"]


def test_a_home_that_has_moved_is_followed(project, connection, tmp_path):
    Tracker.begin(connection, "signal", "attempt").end("FINISHED")
    moved = shutil.copytree(project.home, tmp_path / "moved")
    assert stale_locations(moved)
    assert len(list(Workspace(moved).overview.runs(None))) == 1
    assert not stale_locations(moved)


def test_tables_of_another_shape_are_left_to_the_client(project, connection, monkeypatch):
    Tracker.begin(connection, "signal", "attempt").end("FINISHED")
    monkeypatch.setattr("drillyard.storage.registry.embedded._RUNS", "SELECT renamed FROM runs")
    assert [run.experiment for run in project.workspace.overview.runs(None)] == ["signal"]


def test_a_metric_that_is_no_number_stays_so(project, connection):
    run = Tracker.begin(connection, "signal", "attempt")
    connection.client.log_metric(run.run_id, "odd", float("nan"))
    with closing(sqlite3.connect(project.home / "mlflow.db")) as database:
        assert database.execute("SELECT value FROM latest_metrics").fetchall() == [(0,)]
    [found] = project.workspace.overview.runs(None)
    assert str(found.metrics["odd"]) == "nan"


@pytest.mark.slow
def test_the_commands_that_only_show_wait_for_no_heavy_library(promoted):
    program = """
import sys
from drillyard.ui.cli.main import app
for command in (["runs"], ["show"], ["history", "signal"], ["list"]):
    assert not app(command, standalone_mode=False)
print("Imported:", *{"mlflow", "torch", "transformers", "scipy", "pandas", "sqlalchemy"} & set(sys.modules))
"""
    home = {"DRILLYARD_HOME": str(promoted.home)}
    ended = subprocess.run([sys.executable, "-c", program], env=home, capture_output=True, text=True, check=True)
    assert ended.stdout.splitlines()[-1] == "Imported:" and "models:/signal/1" in ended.stdout

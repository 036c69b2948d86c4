import threading
import time

import pytest

from drillyard.envs.rollout.records import read_lines
from drillyard.storage.records.training import METRICS_FILE
from drillyard.train.trainer import Trainer
from tests.support.project import BRIEF, GRPO, Project

OUTAGE_SECONDS = 20


@pytest.mark.xdist_group("mlflow")
def test_s3_and_mlflow_can_stop_in_mid_training(tmp_path, tiny, on_servers, minio, mlflow_server, monkeypatch):
    project = Project(tmp_path, tiny(), **on_servers)
    collect, restarts, checkpoints = Trainer._collect, [], []

    def restart(server):
        time.sleep(OUTAGE_SECONDS)
        server.start()

    def collect_with_outages(run, step):
        # MLflow goes first, so that steps pass without it; the checkpoint of step 4 then waits for S3.
        server = {2: mlflow_server, 4: minio}.get(step)
        if server:
            server.stop()
            restarts.append(threading.Thread(target=restart, args=[server]))
            restarts[-1].start()
        if step == 5:
            checkpoints.extend(project.workspace.store.backend.keys("checkpoints"))
        return collect(run, step)

    monkeypatch.setattr(Trainer, "_collect", collect_with_outages)
    try:
        result = project.run(*BRIEF, *GRPO, "name=outages", "train.steps=6", until="train")
    finally:
        for thread in restarts:
            thread.join()

    assert [key.split("/")[2] for key in checkpoints if key.endswith("manifest.json")] == ["00000002", "00000004"]
    steps = read_lines(project.workspace.store.open(project.manifest(result, "train"), METRICS_FILE))
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5, 6]
    for key in ("reward", "loss", "step_seconds"):
        history = project.mlflow.get_metric_history(result["run_id"], f"train/{key}")
        assert sorted((metric.step, metric.value) for metric in history) == [(s["step"], s[key]) for s in steps]

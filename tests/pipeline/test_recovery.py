"""Runs that meet damage, an outage or each other."""

import pytest

from drillyard.pipeline.train import Training
from drillyard.train.trainer import Trainer
from tests.support.project import BRIEF, Project

pytestmark = pytest.mark.slow


def stop_at(monkeypatch, last_step):
    collect = Trainer._collect

    def interrupted(run, step):
        if step == last_step:
            raise KeyboardInterrupt
        return collect(run, step)

    monkeypatch.setattr(Trainer, "_collect", interrupted)


def flip_a_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


def test_a_finished_training_survives_an_outage_of_s3(tmp_path, tiny, on_s3, minio, monkeypatch):
    project, train = Project(tmp_path, tiny(), **on_s3), Training.run
    monkeypatch.setattr("drillyard.core.outages.PATIENCE_SECONDS", 0)
    monkeypatch.setattr(Training, "run", lambda *arguments: (train(*arguments), minio.stop()))
    try:
        assert "S3 at" in project.run(*BRIEF, until="train", expect=1)["error"]
    finally:
        minio.stop()
        minio.start()
    project.cli("clean", "--older-than=0")
    monkeypatch.setattr(Training, "run", pytest.fail)
    assert project.manifest(project.run(*BRIEF, until="train"), "train").under("weights")
    assert not project.workspace.store.pending()


@pytest.mark.parametrize("damage", [flip_a_byte, pytest.param(cut_short, marks=pytest.mark.exhaustive)])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, monkeypatch, damage):
    settings = (*BRIEF, "train.steps=4", "train.checkpoint_every=1")
    with monkeypatch.context() as patched:
        stop_at(patched, 4)
        project.run(*settings, until="train", expect=130)
    older, newer = sorted(project.home.glob("store/checkpoints/*/*/*/optimizer.pt"))
    damage(newer)
    reply = project.cli(*project.run_arguments(*settings, until="train"))
    assert (reply.code, older.parents[1].name, "Resuming from step 2." in reply.stderr) == (0, "00000002", True)


def test_damaged_weights_and_plays_are_made_again_and_a_restored_file_mends_its_version(project):
    first = project.run(*BRIEF, until="publish")
    (weights,) = project.home.glob("store/train/*/*/weights/adapter_model.safetensors")
    backup = weights.read_bytes()
    flip_a_byte(weights)
    for plays in project.home.glob("store/plays/*/*/plays.json"):
        flip_a_byte(plays)
    again = project.run(*BRIEF, "evaluate.episodes=1", until="evaluate")
    assert not again["steps"]["train"]["reused"]
    assert again["scores"]["trained"] == first["scores"]["trained"]
    assert project.cli("audit", first["model_uri"]).code == 3
    weights.write_bytes(backup)
    assert project.cli("audit", first["model_uri"]).code == 0


def test_a_full_disk_ends_a_run_with_one_line_and_the_run_resumes(project, monkeypatch):
    import torch

    save = torch.save
    with monkeypatch.context() as full:
        full.setattr(torch, "save", lambda value, path, **options: save(value, "/dev/full", **options))
        reply = project.cli(*project.run_arguments(*BRIEF, "train.steps=3", until="train"))
    assert (reply.code, reply.stderr.splitlines()[-1]) == (1, reply.json["error"])
    assert reply.json["error"].startswith("The disk is full")
    project.run(*BRIEF, "train.steps=3", until="train")


def test_two_homes_that_share_a_store_and_mlflow_keep_their_runs_apart(project, tmp_path, monkeypatch):
    project.run_arguments()
    shared = {"DRILLYARD_STORE": str(tmp_path / "store"), "MLFLOW_TRACKING_URI": f"sqlite:///{project.home}/mlflow.db"}
    stop_at(monkeypatch, 1)
    for home in ("one", "two", "one"):
        project.environment = shared | {"DRILLYARD_HOME": str(tmp_path / home)}
        project.run(*BRIEF, until="train", expect=130)
    assert len(project.mlflow.search_runs([project.mlflow.get_experiment_by_name("signal").experiment_id])) == 2

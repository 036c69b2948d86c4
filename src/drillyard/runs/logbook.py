"""What each step found, as MLflow metrics and files. A reused step is logged like a fresh one."""

from typing import TYPE_CHECKING

import pyarrow.parquet as pq

from drillyard.lineage.chain import copied_to_mlflow
from drillyard.progress import say
from drillyard.rollout.records import read_lines
from drillyard.runs.order import Step
from drillyard.steps.check import read_report
from drillyard.steps.fidelity import Fidelity
from drillyard.steps.promote import DECISION, Decision
from drillyard.steps.publish import FIDELITY
from drillyard.steps.scenarios import EPISODES, HELDOUT, TRAIN, VALIDATION
from drillyard.steps.scoreboard import Scoreboard, is_headline, read_scoreboard
from drillyard.steps.train import SUMMARY, TrainingSummary
from drillyard.store import Manifest, Store
from drillyard.training.journal import METRICS_FILE

if TYPE_CHECKING:
    from drillyard.registry.tracking import Tracker

_PURPOSES = {TRAIN: "training", VALIDATION: "validation", HELDOUT: "evaluation", EPISODES: "evaluation"}


def log_step(tracker: "Tracker", store: Store, step: Step, manifest: Manifest) -> None:
    if step is Step.TRAIN:
        tracker.log_training(read_lines(store.open(manifest, METRICS_FILE)))
    if step is Step.CHECK:
        for finding in read_report(store, manifest).findings:
            if finding.severity == "warning":
                say(f"  Warning ({finding.check}): {finding.message}")
    tracker.log_results(step_metrics(store, step, manifest))
    tracker.set_tags({f"drillyard.{step}.digest": manifest.digest})
    for name in copied_to_mlflow(manifest):
        tracker.log_file(store.open(manifest, name), step)
    if step is Step.SCENARIOS:
        _log_datasets(tracker, store, manifest)


def _log_datasets(tracker: "Tracker", store: Store, scenarios: Manifest) -> None:
    for name, purpose in _PURPOSES.items():
        if rows := pq.read_metadata(store.open(scenarios, name)).num_rows:
            uri = store.backend.locate(f"{scenarios.folder}/{name}")
            tracker.log_dataset(name.removesuffix(".parquet"), scenarios.files[name].sha256, uri, rows, purpose)


def step_metrics(store: Store, step: Step, manifest: Manifest) -> dict[str, float | None]:
    match step:
        case Step.CHECK:
            report = read_report(store, manifest)
            return {"check/passed": report.passed} | {f"check/{name}": s.mean for name, s in report.scores.items()}
        case Step.TRAIN:
            return {"train/steps_done": store.load(TrainingSummary, manifest, SUMMARY).steps}
        case Step.EVALUATE:
            return _score_metrics(read_scoreboard(store, manifest))
        case Step.PUBLISH:
            fidelity = store.load(Fidelity, manifest, FIDELITY).model_dump(include={"drift", "shift", "rounding_share"})
            return _score_metrics(read_scoreboard(store, manifest)) | {f"merge/{k}": v for k, v in fidelity.items()}
        case Step.PROMOTE:
            return {"promote/promoted": store.load(Decision, manifest, DECISION).promoted}
        case _:
            return {}


def _score_metrics(board: Scoreboard) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {}
    for name, score in board.heldout.items():
        if not is_headline(name):
            continue
        metrics |= {f"heldout/{name}/{key}": getattr(score, key) for key in ("mean", "low", "high", "invalid_rate")}
        metrics[f"heldout/{name}/unconstrained_invalid_rate"] = board.unconstrained_invalid_rate.get(name)
        if lead := board.differences.get(name):
            metrics |= {f"lead/{board.subject}_over_{name}/{k}": getattr(lead, k) for k in ("mean", "low", "high")}
        if whole := board.episodes.get(name):
            metrics[f"episodes/{name}/return"] = whole.mean
            metrics |= {f"episodes/{name}/{key}": metric.mean for key, metric in whole.metrics.items()}
    return metrics

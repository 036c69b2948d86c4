"""One tracked run: it executes steps, and records each in the store and in MLflow."""

import time
from collections.abc import Callable
from typing import Self

from drillyard import __version__
from drillyard.errors import InputError
from drillyard.progress import say
from drillyard.registry.tracking import Tracker
from drillyard.runs.findings import log_step
from drillyard.runs.order import Step
from drillyard.runs.resolve import code_identity
from drillyard.steps.check import check, read_report
from drillyard.steps.context import Context, Plan, Workspace
from drillyard.steps.evaluate import evaluate
from drillyard.steps.promote import promote
from drillyard.steps.publish import publish, register
from drillyard.steps.scenarios import scenarios
from drillyard.steps.train import train
from drillyard.store import Manifest
from drillyard.store.manifest import Record

_STEPS: dict[Step, tuple[Callable[..., Manifest], tuple[Step, ...]]] = {
    Step.SCENARIOS: (scenarios, ()),
    Step.CHECK: (check, (Step.SCENARIOS,)),
    Step.TRAIN: (train, (Step.SCENARIOS,)),
    Step.EVALUATE: (evaluate, (Step.SCENARIOS, Step.CHECK, Step.TRAIN)),
    Step.PUBLISH: (publish, (Step.SCENARIOS, Step.CHECK, Step.TRAIN)),
    Step.PROMOTE: (promote, (Step.SCENARIOS, Step.PUBLISH)),
}


class StepRecord(Record):
    manifest: Manifest
    seconds: float
    reused: bool
    model_uri: str | None = None


class Run:
    def __init__(self, context: Context, tracker: Tracker) -> None:
        self.context = context
        self.tracker = tracker
        context.report_training = tracker.stream_training

    @classmethod
    def begin(cls, context: Context, attempt: str, *, reopen_finished: bool = False) -> Self:
        """Start a run, or continue the one that this attempt began earlier, with the plan that it had then."""
        connection = context.workspace.registry.connection
        tracker = Tracker.begin(connection, context.recipe.name, attempt, reopen_finished=reopen_finished)
        plan = context.plan.model_copy(update={"run_id": tracker.run_id})
        context.store.backend.create(_key(tracker.run_id, "plan"), plan.encode())
        run = cls.open(context.workspace, tracker.run_id)
        plan = run.context.plan
        pinned = {"base_revision": plan.base.revision} if plan.base else {}
        tracker.log_settings(plan.recipe.model_dump(mode="json") | pinned)
        tracker.set_tags({"drillyard.version": __version__, "drillyard.code": run.context.code})
        return run

    @classmethod
    def open(cls, workspace: Workspace, run_id: str) -> Self:
        plan = workspace.store.read(Plan, _key(run_id, "plan")) if run_id.isalnum() else None
        if plan is None:
            raise InputError(
                f"The store at {workspace.store.backend.locate('')} has no record of the run {run_id!r}. "
                "Set DRILLYARD_STORE to the store that the run used."
            )
        return cls(Context(plan, workspace, code_identity()), Tracker(workspace.registry.connection, run_id))

    @property
    def id(self) -> str:
        return self.tracker.run_id

    def record(self, step: Step) -> StepRecord | None:
        return self.context.store.read(StepRecord, _key(self.id, step))

    def manifest(self, step: Step) -> Manifest:
        if (record := self.record(step)) is None:
            raise InputError(f"Run {self.id} has not finished its {step} step. Run the recipe again.")
        return record.manifest

    def execute(self, step: Step) -> StepRecord:
        """A refusal is raised only after its evidence is in the store and in MLflow."""
        context, store = self.context, self.context.store
        say(f"{step} ...")
        started, computed = time.perf_counter(), store.computed
        function, needs = _STEPS[step]
        if step is Step.TRAIN:
            read_report(store, self.manifest(Step.CHECK)).require_passed()
        manifest = function(context, *map(self.manifest, needs))
        log_step(self.tracker, store, step, manifest)
        model_uri = register(context, manifest) if step is Step.PUBLISH else None
        record = StepRecord(
            manifest=manifest,
            seconds=round(time.perf_counter() - started, 2),
            reused=store.computed == computed,
            model_uri=model_uri,
        )
        store.backend.write(_key(self.id, step), record.encode())
        say(f"{step}: {'reused' if record.reused else 'done'} in {record.seconds:.1f} s")
        if step is Step.CHECK:
            read_report(store, manifest).require_passed()
        return record


def _key(run_id: str, name: str) -> str:
    return f"runs/{run_id}/{name}.json"

"""One tracked run: it executes steps, and records each in the store and in MLflow."""

import time
from contextlib import suppress
from typing import Self

from drillyard.core.errors import DrillyardError
from drillyard.core.progress import say
from drillyard.core.recipe.tasks import ENV_TASK, TaskKey
from drillyard.core.version import __version__
from drillyard.engine.vllm.server import close_idle_servers
from drillyard.envs.user_code import naming_user_code
from drillyard.pipeline import check, evaluate, promote, publish, scenarios, train
from drillyard.pipeline.order import steps_before
from drillyard.pipeline.resolve import dated_recipe
from drillyard.pipeline.step import Earlier, StepFunction, StepResult
from drillyard.release.context.run import Context
from drillyard.release.lineage.attestor import Attestor
from drillyard.release.lineage.chain import copied_to_mlflow, mlflow_folder
from drillyard.release.lineage.signing import configured_trust
from drillyard.serving.hub_push import require_hub_token
from drillyard.storage.keys import code_identity
from drillyard.storage.records.base import Record
from drillyard.storage.records.footprint import Dependencies
from drillyard.storage.records.manifest import Manifest
from drillyard.storage.records.plan import RUN_NAMES, Plan, StepRecord, run_key
from drillyard.storage.records.provenance import now
from drillyard.storage.records.steps import Step
from drillyard.storage.registry.parent_run import nest_under_pipeline_run
from drillyard.storage.registry.system_metrics import system_metrics
from drillyard.storage.registry.tracking import Tracker
from drillyard.storage.results import finished_step, read_plan
from drillyard.storage.store import Store
from drillyard.storage.workspace import Workspace

STEP_FUNCTIONS: dict[Step, StepFunction] = {
    Step.SCENARIOS: scenarios.step,
    Step.CHECK: check.step,
    Step.TRAIN: train.step,
    Step.EVALUATE: evaluate.step,
    Step.PUBLISH: publish.step,
    Step.PROMOTE: promote.step,
}


def earlier_records(context: Context, step: Step) -> Earlier:
    """The records of the run's steps before this one, which must all have finished."""
    run_id = context.plan.run_id
    return {name: finished_step(context.store, run_id, name) for name in steps_before(step)}


class Run:
    """A run whose plan is in the store and whose metrics go to one MLflow run."""

    def __init__(self, context: Context, tracker: Tracker) -> None:
        self.context = context
        self.tracker = tracker
        #: The step that this process began last.
        self.current_step = Step.SCENARIOS
        context.report_training = tracker.stream_training

    @classmethod
    def begin(cls, context: Context, attempt: str, *, reopen_finished: bool = False) -> Self:
        """Starts a run, or continues the one that this attempt began, with the plan of then."""
        # What would stop a later step stops the run before it trains.
        configured_trust()
        if context.recipe.publish.hub_repo:
            require_hub_token()

        name = context.recipe.name
        connection = context.workspace.registry.connection
        tracker = Tracker.begin(connection, name, attempt, reopen_finished=reopen_finished)
        plan = context.plan.model_copy(
            update={"run_id": tracker.run_id, "recipe": dated_recipe(context)}
        )
        is_new = context.store.backend.create(run_key(tracker.run_id, "plan"), plan.encode())
        if is_new:
            tracker.set_tags({"mlflow.runName": _claim_name(context.store, name)})
            # The context keeps its task, which may have read a large dataset already.
            context.plan = read_plan(context.store, tracker.run_id)
            run = cls(context, tracker)
        else:
            run = cls.open(context.workspace, tracker.run_id)
            run.context.invocation = context.invocation

        _log_plan(tracker, run.context.plan)
        nest_under_pipeline_run(connection, run.id)
        obstacle = context.workspace.registry.obstacle(run.id)
        if obstacle:
            say(f"Warning: {obstacle}")
        return run

    @classmethod
    def open(cls, workspace: Workspace, run_id: str) -> Self:
        context = Context(read_plan(workspace.store, run_id), workspace)
        return cls(context, Tracker(workspace.registry.connection, run_id))

    @property
    def id(self) -> str:
        return self.tracker.run_id

    def record(self, step: Step) -> StepRecord | None:
        return self.context.store.read(StepRecord, run_key(self.id, step))

    def records(self, last: Step = Step.PROMOTE) -> dict[Step, StepRecord]:
        """The records of the steps up to `last` that have one."""
        found = {step: self.record(step) for step in last.and_earlier()}
        return {step: record for step, record in found.items() if record}

    def manifest(self, step: Step) -> Manifest:
        return finished_step(self.context.store, self.id, step).manifest

    def results(self, step: Step) -> dict[TaskKey, Manifest]:
        """A step's result for each task."""
        return finished_step(self.context.store, self.id, step).results

    def execute(self, step: Step) -> StepRecord:
        """Computes a step or reuses its result, and then logs, attests and records it."""
        context = self.context
        store = context.store
        self.current_step = step
        say(f"{step} ...")
        if not context.on_request:
            store.leases.begin(self.id)
        started_at = now()
        stopwatch = time.perf_counter()
        computed_before = store.computed

        earlier = earlier_records(context, step)
        self._lease_inputs(earlier)
        result = self._compute(step, earlier)
        dependencies = _note_footprints(context)
        reused = store.computed == computed_before and not result.acted
        manifest = result.manifest

        self.tracker.log_results(result.metrics)
        for key, own in (result.tasks or {ENV_TASK: manifest}).items():
            for name in copied_to_mlflow(own):
                self.tracker.log_file(store.open(own, name), mlflow_folder(step, key))
        results = [*(result.tasks.values() or [manifest]), *result.further_results]
        statement = Attestor(context, earlier).attest(
            step.value,
            result.links,
            results=results,
            tasks={key: place for place, key in enumerate(result.tasks)},
            started=started_at,
            reused=reused,
            dependencies=dependencies,
            **result.facts,
        )
        self.tracker.set_tags(
            {f"drillyard.{step}.digest": manifest.digest, f"drillyard.{step}.statement": statement}
        )
        model_uri = result.on_attested(statement)

        record = StepRecord(
            manifest=manifest,
            seconds=round(time.perf_counter() - stopwatch, 2),
            reused=reused,
            statement=statement,
            model_uri=model_uri,
            metrics=dict(result.metrics),
            tasks=dict(result.tasks),
        )
        store.backend.write(run_key(self.id, step), record.encode())
        say(f"{step}: {'reused' if reused else 'done'} in {record.seconds:.1f} s")
        result.on_recorded(self.tracker, record)
        return record

    def _lease_inputs(self, earlier: Earlier) -> None:
        """Keeps clean-up from removing what the step reads."""
        plan = self.context.plan
        inputs = list(plan.own_files)
        if plan.base:
            inputs += plan.base.archives
        for record in earlier.values():
            inputs += record.results.values()
        for manifest in inputs:
            self.context.store.leases.mark(manifest.kind, manifest.key)

    def _compute(self, step: Step, earlier: Earlier) -> StepResult:
        context = self.context
        for task in context.tasks:
            task.footprint.retire_if_changed()
        try:
            with naming_user_code(), system_metrics(context.workspace.registry.connection, self.id):
                return STEP_FUNCTIONS[step](context, earlier)
        except DrillyardError:
            # A checkpoint holds only for the files that were read up to it.
            with suppress(DrillyardError):
                _note_footprints(context)
            raise
        finally:
            close_idle_servers()


def _note_footprints(context: Context) -> Dependencies | None:
    """Records what the tasks' code has read by now, and returns all of that."""
    noted = list(filter(None, (task.footprint.note() for task in context.tasks)))
    if not noted:
        return None
    return Dependencies(
        files={name: digest for own in noted for name, digest in own.files.items()},
        packages={name: version for own in noted for name, version in own.packages.items()},
    )


def _log_plan(tracker: Tracker, plan: Plan) -> None:
    settings = plan.recipe.model_dump(mode="json")
    if plan.base:
        settings["base_revision"] = plan.base.revision
    tracker.log_settings(settings)
    tracker.set_tags({"drillyard.version": __version__, "drillyard.code": code_identity()})


def _claim_name(store: Store, recipe: str) -> str:
    """The recipe's name with the next free number. Runs that begin together get different ones."""
    folder = f"{RUN_NAMES}/{recipe}"
    number = len(store.backend.keys(folder)) + 1
    while not store.backend.create(f"{folder}/{number}.json", Record().encode()):
        number += 1
    return f"{recipe}-{number}"

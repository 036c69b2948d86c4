"""One tracked run: it executes steps, and records each in the store and in MLflow."""

import time
from collections.abc import Callable
from functools import partial
from typing import Self

from drillyard import __version__
from drillyard.envs.user_code import naming_user_code
from drillyard.errors import InputError
from drillyard.lineage.signing import configured_trust
from drillyard.lineage.statements import now, run_key
from drillyard.progress import say
from drillyard.registry.tracking import Tracker
from drillyard.registry.versions import DECISION_TAG
from drillyard.runs.attesting import RunNotary, StepRecord
from drillyard.runs.holds import hold_for
from drillyard.runs.logbook import log_step
from drillyard.runs.order import Step
from drillyard.runs.resolve import code_identity, dated_recipe
from drillyard.runs.sharing import push_version, require_hub_token
from drillyard.steps.check import check, read_report
from drillyard.steps.context import Context, Plan, Workspace
from drillyard.steps.evaluate import evaluate
from drillyard.steps.promote import DECISION, Decision, promote
from drillyard.steps.publish import publish, register
from drillyard.steps.scenarios import scenarios
from drillyard.steps.train import train
from drillyard.store import Manifest

STEPS: dict[Step, tuple[Callable[..., Manifest], tuple[Step, ...]]] = {
    Step.SCENARIOS: (scenarios, ()),
    Step.CHECK: (check, (Step.SCENARIOS,)),
    Step.TRAIN: (train, (Step.SCENARIOS,)),
    Step.EVALUATE: (evaluate, (Step.SCENARIOS, Step.CHECK, Step.TRAIN)),
    Step.PUBLISH: (publish, (Step.SCENARIOS, Step.CHECK, Step.TRAIN)),
    Step.PROMOTE: (promote, (Step.SCENARIOS, Step.CHECK, Step.PUBLISH)),
}


class Run:
    def __init__(self, context: Context, tracker: Tracker) -> None:
        self.context = context
        self.tracker = tracker
        context.report_training = tracker.stream_training

    @classmethod
    def begin(cls, context: Context, attempt: str, *, reopen_finished: bool = False) -> Self:
        """Start a run, or continue the one that this attempt began earlier, with the plan that it had then."""
        # What would stop a later step stops the run before it trains.
        configured_trust()
        if context.recipe.publish.hub_repo:
            require_hub_token()
        connection = context.workspace.registry.connection
        tracker = Tracker.begin(connection, context.recipe.name, attempt, reopen_finished=reopen_finished)
        plan = context.plan.model_copy(update={"run_id": tracker.run_id, "recipe": dated_recipe(context)})
        context.store.backend.create(run_key(tracker.run_id, "plan"), plan.encode())
        run = cls.open(context.workspace, tracker.run_id)
        plan = run.context.plan
        pinned = {"base_revision": plan.base.revision} if plan.base else {}
        tracker.log_settings(plan.recipe.model_dump(mode="json") | pinned)
        tracker.set_tags({"drillyard.version": __version__, "drillyard.code": run.context.code})
        return run

    @classmethod
    def open(cls, workspace: Workspace, run_id: str) -> Self:
        plan = workspace.store.read(Plan, run_key(run_id, "plan")) if run_id.isalnum() else None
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
        return self.context.store.read(StepRecord, run_key(self.id, step))

    def manifest(self, step: Step) -> Manifest:
        if (record := self.record(step)) is None:
            raise InputError(f"Run {self.id} has not finished its {step} step. Run the recipe again.")
        return record.manifest

    def execute(self, step: Step, *, asked: bool = False) -> StepRecord:
        """A refusal is raised only after its evidence is in the store and in MLflow.

        `asked` tells the promote step that a person wants the version judged.
        """
        context, store = self.context, self.context.store
        say(f"{step} ...")
        if not asked:
            hold_for(store, self.id)
        started_at, started, computed = now(), time.perf_counter(), store.computed
        function, needs = STEPS[step]
        if step is Step.TRAIN:
            read_report(store, self.manifest(Step.CHECK)).require_passed()
        notary = RunNotary(context, {name: done for name in step.and_earlier()[:-1] if (done := self.record(name))})
        for earlier in notary.earlier.values():
            store.on_use(earlier.manifest.kind, earlier.manifest.key)
        if step is Step.PROMOTE:
            function = partial(function, notary=notary, asked=asked, train=self.manifest(Step.TRAIN))
        with naming_user_code():
            manifest = function(context, *map(self.manifest, needs))
        decision = store.load(Decision, manifest, DECISION) if step is Step.PROMOTE else None
        reused = store.computed == computed and not (decision and decision.promoted)
        log_step(self.tracker, store, step, manifest)
        statement = notary.attest_step(step, manifest, started=started_at, reused=reused)
        self.tracker.set_tags({f"drillyard.{step}.statement": statement})
        if decision and decision.evidence:
            registry = context.workspace.registry
            registry.tag_version(registry.resolve(decision.model_uri), DECISION_TAG, statement)
        version = (
            register(context, manifest, partial(notary.attest_version, statement)) if step is Step.PUBLISH else None
        )
        record = StepRecord(
            manifest=manifest,
            seconds=round(time.perf_counter() - started, 2),
            reused=reused,
            statement=statement,
            model_uri=version.uri if version else None,
        )
        store.backend.write(run_key(self.id, step), record.encode())
        if version and (settings := context.recipe.publish).hub_repo:
            url = push_version(context.workspace, version, settings.hub_repo, private=settings.hub_private)
            self.tracker.set_tags({"drillyard.hub_commit": url})
        say(f"{step}: {'reused' if record.reused else 'done'} in {record.seconds:.1f} s")
        if step is Step.CHECK:
            read_report(store, manifest).require_passed()
        return record

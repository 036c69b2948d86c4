"""A run in one process, and how any run ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from drillyard.core.credentials import redact
from drillyard.core.errors import DrillyardError, RefusalError
from drillyard.pipeline.mlflow_views import trace_episodes
from drillyard.pipeline.order import run_steps
from drillyard.pipeline.report import write_report
from drillyard.pipeline.run import Run
from drillyard.release.context.run import Context
from drillyard.release.evaluation.task_scores import TaskScores
from drillyard.release.explanation.records import RunRecords
from drillyard.release.explanation.verdict import verdict_of
from drillyard.storage.keys import code_identity
from drillyard.storage.records.explanation import Explanation
from drillyard.storage.records.manifest import digest_of
from drillyard.storage.records.plan import StepRecord
from drillyard.storage.records.promotion import DECISION, Decision
from drillyard.storage.records.steps import Step
from drillyard.storage.registry.attempts import end_killed_runs, working_on
from drillyard.storage.results import read_scoreboards


@dataclass(frozen=True)
class RunOutcome:
    """What a run that finished or was refused has left."""

    run: Run
    steps: dict[Step, StepRecord]
    #: Where its HTML report is.
    report: str | None
    refusal: RefusalError | None = None

    @property
    def model_uri(self) -> str | None:
        record = self.steps.get(Step.PUBLISH)
        return record.model_uri if record else None

    @property
    def scores(self) -> TaskScores:
        record = self.steps.get(Step.PUBLISH) or self.steps.get(Step.EVALUATE)
        boards = read_scoreboards(self.run.context.store, record) if record else {}
        return TaskScores(self.run.context.recipe, boards)

    @property
    def decision(self) -> Decision | None:
        record = self.steps.get(Step.PROMOTE)
        return self.run.context.store.load(Decision, record.manifest, DECISION) if record else None

    @cached_property
    def records(self) -> RunRecords:
        return RunRecords(self.run.context.store, self.run.id)

    @cached_property
    def verdict(self) -> Explanation:
        failure = str(self.refusal) if self.refusal else None
        return verdict_of(self.records, self.run.context.invocation, failure)

    def as_json(self) -> dict[str, Any]:
        decision = self.decision
        steps = {
            step: {
                "digest": record.manifest.digest,
                "seconds": record.seconds,
                "reused": record.reused,
            }
            for step, record in self.steps.items()
        }
        return {
            "run_id": self.run.id,
            "model_uri": self.model_uri,
            "promoted": decision.promoted if decision else None,
            "awaits_approval": decision.awaits_approval if decision else None,
            "reasons": decision.reasons if decision else None,
            "verdict": self.verdict.model_dump(),
            "report": self.report,
            "steps": steps,
            **self.scores.as_json(),
        }


def run_pipeline(context: Context, until: Step = Step.PROMOTE) -> RunOutcome:
    """Takes a resolved recipe through the steps.

    The same call continues an interrupted run. After a finished one it starts a new run, which
    reuses the steps.
    """
    with begin_or_resume(context) as run:
        try:
            records = run_steps(run.execute, last=until)
        except RefusalError as refusal:
            report = fail_with(run, refusal)
            trace_episodes(context.workspace, run.id)
            return RunOutcome(run, run.records(run.current_step), report, refusal)
        except BaseException as error:
            fail_with(run, error)
            raise
        return RunOutcome(run, records, finish(run))


@contextmanager
def begin_or_resume(context: Context) -> Iterator[Run]:
    """The unfinished run of this plan, or else a new one.

    No other process in this home works on it meanwhile.
    """
    attempt = _attempt_id(context)
    connection = context.workspace.registry.connection
    end_killed_runs(connection, context.recipe.name)
    with working_on(connection, attempt):
        yield Run.begin(context, attempt)


def _attempt_id(context: Context) -> str:
    """What the same command finds its unfinished run by."""
    plan = context.plan
    recipe = plan.recipe.model_dump(mode="json")
    base = plan.base.start_identity if plan.base else None
    parent = plan.parent.digest if plan.parent else None
    user_code = [
        *(files.digest for files in plan.own_files),
        plan.footprint,
        *(task.footprint for task in plan.tasks.values()),
    ]
    # Another home that runs the same recipe at once must not write into the same MLflow run.
    home = context.workspace.identity
    return digest_of([recipe, base, user_code, parent, home, code_identity()])


def finish(run: Run) -> str:
    """Ends a run that succeeded, and returns the place of its report."""
    report = write_report(run)
    trace_episodes(run.context.workspace, run.id)
    run.tracker.end("FINISHED")
    run.context.store.leases.end(run.id)
    return report


def fail(run: Run, reason: str, *, killed: bool = False) -> str | None:
    """Ends a run that did not succeed, and returns the place of its report if one was written.

    The store or MLflow may be what failed, so their errors must not hide the first one.
    """
    with suppress(DrillyardError, OSError):
        run.tracker.set_tags({"drillyard.failure": redact(reason)})
        run.tracker.end("KILLED" if killed else "FAILED")
    with suppress(DrillyardError, OSError):
        run.context.store.leases.end(run.id)
        return write_report(run, reason)
    return None


def fail_with(run: Run, error: BaseException) -> str | None:
    """`fail`, with an exception as the reason."""
    reason = str(error) or type(error).__name__
    return fail(run, reason, killed=isinstance(error, KeyboardInterrupt))

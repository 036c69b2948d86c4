"""A run's last pod tells the webhook and ends the MLflow run, each even if the other fails."""

import html
from typing import Any

from drillyard.cluster.job import PipelineJob
from drillyard.cluster.stops import Stop
from drillyard.cluster.usage import gpu_hours
from drillyard.cluster.webhook import Event, EventKind, notify
from drillyard.core.errors import DrillyardError
from drillyard.core.progress import say
from drillyard.pipeline.local import fail, finish
from drillyard.pipeline.mlflow_views import trace_episodes
from drillyard.pipeline.report import render_report
from drillyard.pipeline.run import Run
from drillyard.release.explanation.records import RunRecords
from drillyard.release.explanation.verdict import verdict_of
from drillyard.storage.records.promotion import DECISION, Decision

_NO_MESSAGE = (
    "The pod left no message: it did not start, passed its deadline, ran out of memory or was "
    "pre-empted. See its events in Kubernetes."
)


def end(job: PipelineJob, stop: Stop | None = None) -> bytes:
    """Ends the run, and returns its report as HTML. `stop` is what Kubernetes says of it."""
    try:
        job.load()
        event = _outcome(job, stop)
    except DrillyardError as error:
        notify(_event(job, "failed", step="finish", reasons=[job.pod.scrub(str(error))]))
        raise
    say(event.summary)
    # A retry that got no pod still finds the note of the run before it.
    was_told = job.state.notified and job.state.ended_by in (None, job.runner_id)
    notified = was_told or notify(event)
    hours = gpu_hours(job.workspace.store, job.id)
    job.update(
        notified=notified,
        outcome=event.event,
        error=event.reasons[0] if job.next_step else None,
        model_uri=event.model_uri,
        gpu_hours=hours,
        ended_by=job.runner_id,
    )
    if not job.state.run_id:
        return _as_page(event)

    run = Run.open(job.workspace, job.state.run_id)
    run.tracker.log_results({"gpu_hours": hours})
    if job.state.nothing_new:
        run.tracker.set_tags({"drillyard.nothing_new": job.state.nothing_new})
        finish(run)
        return _as_page(event)
    if event.model_uri:
        finish(run)
        return render_report(run)
    reason = event.reasons[0]
    killed = event.event == "canceled"
    fail(run, reason, killed=killed)
    # `fail` bears an outage in silence. Here it must raise, so that the pod is retried.
    run.tracker.end("KILLED" if killed else "FAILED")
    if event.event == "refused":
        trace_episodes(job.workspace, run.id)
    return render_report(run, reason)


def _as_page(event: Event) -> bytes:
    return f"<meta charset=utf-8><pre>{html.escape(event.summary)}</pre>".encode()


def _outcome(job: PipelineJob, stop: Stop | None) -> Event:
    """How the run ended. It is read from the store, since older servers tell no exit task."""
    state = job.state
    if state.nothing_new:
        return _event(job, "nothing_new", step=state.step, reasons=[state.nothing_new])
    if job.next_step:
        kind: EventKind = "refused" if state.refused else "failed"
        # A step knows best why it failed, but not why it was told to stop.
        if stop and not state.refused and (stop.event != "failed" or not state.error):
            return _event(job, stop.event, step=job.next_step, reasons=[job.pod.scrub(stop.reason)])
        reason = state.error or _NO_MESSAGE
        verdict = None
        if state.refused and state.run_id:
            verdict = verdict_of(RunRecords(job.workspace.store, state.run_id), failure=reason)
        return _event(job, kind, step=job.next_step, reasons=[reason], verdict=verdict)

    assert state.result is not None
    decision = job.workspace.store.load(Decision, state.result, DECISION)
    if decision.promoted:
        kind = "promoted"
    elif decision.awaits_approval:
        kind = "awaiting_approval"
    else:
        kind = "refused"
    return _event(
        job,
        kind,
        step=state.step,
        reasons=decision.reasons,
        model_uri=decision.model_uri,
        verdict=decision.explanation,
    )


def _event(job: PipelineJob, kind: EventKind, **fields: Any) -> Event:
    state = job.state
    return Event(
        event=kind, name=state.name, run_id=state.run_id, kubeflow_run_id=job.runner_id, **fields
    )

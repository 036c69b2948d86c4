"""The report of a run, however far it got."""

import yaml

from drillyard.core.version import __version__
from drillyard.pipeline.run import Run
from drillyard.release.explanation.failures import failure_groups
from drillyard.release.explanation.portraits import portraits
from drillyard.release.explanation.records import RunRecords, TaskRecords
from drillyard.release.explanation.standings import standings
from drillyard.release.explanation.verdict import verdict_of
from drillyard.release.report.page import Page, TaskPart
from drillyard.storage.keys import code_identity
from drillyard.storage.records.drift import DRIFT, Drift
from drillyard.storage.records.manifest import Manifest
from drillyard.storage.records.merge import FIDELITY, Fidelity
from drillyard.storage.records.plan import Plan, run_folder
from drillyard.storage.records.steps import Step
from drillyard.storage.records.training import (
    TrainingSummary,
)

REPORT = "report.html"


def write_report(run: Run, failure: str | None = None) -> str:
    """Puts the page into the store and into MLflow. Returns its place in the store."""
    store = run.context.store
    key = f"{run_folder(run.id)}/{REPORT}"
    html = render_report(run, failure)
    store.backend.write(key, html)
    with store.scratch() as folder:
        (folder / REPORT).write_bytes(html)
        run.tracker.log_file(folder / REPORT, "report")
    return store.backend.locate(key)


def render_report(run: Run, failure: str | None = None) -> bytes:
    """The page as HTML. A step that has no record leaves its part empty."""
    records = RunRecords(run.context.store, run.id)
    recipe = records.recipe
    page = Page(
        name=recipe.name,
        run_id=run.id,
        verdict=verdict_of(records, run.context.invocation, failure),
        tasks=list(map(_task_part, records.tasks.values())),
        sample=records.sample,
        drift=records.load(Drift, records.result(Step.EVALUATE), DRIFT),
        facts=_facts(records),
        records={str(step): record for step, record in records.steps.items()},
        recipe=yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True),
    )
    return page.html()


def _task_part(task: TaskRecords) -> TaskPart:
    validation = task.run.validation if task.is_trained else None
    if validation and len(task.run.trained) > 1:
        validation = validation.of_task(task.key)
    return TaskPart(
        name=task.key,
        check=task.check,
        steps=task.steps,
        board=task.board,
        validation=validation,
        standings=standings(task),
        portraits=portraits(task),
        failures=sum(episode.failed for episode in task.behaviour.episodes),
        failure_groups=failure_groups(task),
    )


def _facts(records: RunRecords) -> dict[str, str]:
    facts = _plan_facts(records.plan)
    if records.training:
        facts |= _training_facts(records.training)
    facts["Drillyard"] = f"{__version__} (code {code_identity()[:12]})"
    published = records.steps.get(Step.PUBLISH)
    if published:
        fidelity = records.load(Fidelity, published.manifest, FIDELITY)
        if fidelity and fidelity.dtype:
            facts["Published in"] = fidelity.dtype
        facts["Version"] = str(published.model_uri)
        facts["Verify with"] = f"drillyard audit {published.model_uri}"
    return facts


def _plan_facts(plan: Plan) -> dict[str, str]:
    facts = {"MLflow run": plan.run_id}
    if plan.recipe.has_env:
        facts["Environment"] = plan.recipe.env.id
    facts["Seed"] = str(plan.recipe.seed)
    if plan.user_code:
        facts["Its files"] = _listed(plan.user_code)
    for name, task in plan.recipe.tasks.items():
        facts[f"Task {name}"] = f"{task.env.id}, weight {task.weight:g}"
        files = plan.task(name).user_code
        if files:
            facts[f"Files of {name}"] = _listed(files)
    if plan.base:
        facts["Base model"] = f"{plan.base.source} at {plan.base.revision}"
        if plan.base.adapter:
            facts["Its adapter"] = f"{plan.base.adapter.source} at {plan.base.adapter.revision}"
    if plan.parent:
        facts["Continues from"] = f"models:/{plan.parent.name}/{plan.parent.version}"
    return facts


def _listed(files: Manifest) -> str:
    return f"{', '.join(files.files)} ({files.digest[:12]})"


def _training_facts(training: TrainingSummary) -> dict[str, str]:
    facts: dict[str, str] = {
        "Trained on": f"{training.device}, {training.precision}, {training.engine} engine",
        "Method": training.method,
    }
    if training.best_step:
        facts["Weights"] = f"those of step {training.best_step}, which did best in validation"
    return facts

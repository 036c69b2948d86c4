"""Finding a run by its name, and saying in a line what each run was."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from drillyard.core.errors import InputError
from drillyard.core.metric_names import steps_of_task
from drillyard.core.recipe.task_files import relocated
from drillyard.core.recipe.tasks import ENV_TASK
from drillyard.release.lineage.differences import changes
from drillyard.storage.records.plan import Plan, StepRecord, run_key
from drillyard.storage.records.promotion import DECISION, Decision
from drillyard.storage.records.scores import MERGED, TRAINED
from drillyard.storage.records.steps import Step
from drillyard.storage.registry.runs import TrackedRun
from drillyard.storage.results import is_removed
from drillyard.storage.store import Store
from drillyard.storage.transcripts import training_steps
from drillyard.storage.workspace import Workspace

_SHORTEST_ID = 6
#: So many further runs are searched for the one before a listed run.
_LOOKED_BACK = 200


class RunSummary(BaseModel):
    name: str
    run_id: str
    recipe: str
    started: str
    state: str
    #: The model's mean on the held-out scenarios.
    score: float | None
    #: The same for each of the recipe's `tasks`.
    tasks: dict[str, float] = Field({}, exclude_if=lambda tasks: not tasks)
    model_uri: str | None
    #: The settings in which it differs from the recipe's run before it, and its edited `files`.
    changed: dict[str, Any]


def list_runs(workspace: Workspace, recipe: str | None, limit: int) -> list[RunSummary]:
    """The latest runs, the newest first."""
    runs = list(_runs(workspace, recipe, limit + _LOOKED_BACK))
    summaries = []
    for index, run in enumerate(runs[:limit]):
        earlier = (other for other in runs[index + 1 :] if other.experiment == run.experiment)
        summaries.append(_summary(workspace.store, run, previous=next(earlier, None)))
    return summaries


def find_run(workspace: Workspace, wanted: str) -> tuple[str, str]:
    """A run's id and name, by either, the id's start, a model's URI, a recipe's name or `last`."""
    if wanted.startswith("models:"):
        wanted = workspace.registry.resolve(wanted).run_id
    latest_of_recipe = None
    for run in _runs(workspace, None):
        begins_id = len(wanted) >= _SHORTEST_ID and run.id.startswith(wanted)
        if wanted == run.name or begins_id:
            return run.id, run.name
        lost_its_sweep = run.status == "KILLED" and run.trial.startswith("lost")
        if lost_its_sweep:
            continue
        if wanted == "last":
            return run.id, run.name
        if latest_of_recipe is None and run.experiment == wanted:
            latest_of_recipe = run
    if latest_of_recipe is None:
        raise InputError(f"There is no run {wanted!r}. `drillyard runs` lists them.")
    return latest_of_recipe.id, latest_of_recipe.name


def finished_steps(store: Store, run_id: str) -> dict[Step, StepRecord]:
    records = {step: store.read(StepRecord, run_key(run_id, step)) for step in Step}
    return {step: record for step, record in records.items() if record}


def _runs(
    workspace: Workspace, recipe: str | None, limit: int | None = None
) -> Iterable[TrackedRun]:
    return workspace.overview.runs(recipe, limit) if workspace.has_mlflow else ()


def _summary(store: Store, run: TrackedRun, previous: TrackedRun | None) -> RunSummary:
    records = finished_steps(store, run.id)
    scored = records.get(Step.EVALUATE)
    scores = {}
    for key in (ENV_TASK, *(scored.tasks if scored else ())):
        [own] = steps_of_task([run.metrics], key)
        scores[key] = own.get(f"heldout/{MERGED}/mean", own.get(f"heldout/{TRAINED}/mean"))
    return RunSummary(
        name=run.name,
        run_id=run.id,
        recipe=run.experiment,
        started=run.started.isoformat(),
        state=_state(store, run, records),
        score=scores[ENV_TASK],
        tasks={key: score for key, score in scores.items() if key and score is not None},
        model_uri=records[Step.PUBLISH].model_uri if Step.PUBLISH in records else None,
        changed=_changed(store, previous.id, run.id) if previous else {},
    )


def _state(store: Store, run: TrackedRun, records: dict[Step, StepRecord]) -> str:
    if run.status == "FINISHED":
        return _finished_state(store, run, records)
    if run.status == "KILLED" and run.trial:
        return run.trial
    # An inconclusive check has not passed either, but the run went on.
    is_refused = run.metrics.get("check/passed") == 0 and run.metrics.get("check/refused") != 0
    if run.status == "FAILED" and is_refused:
        return "refused by the check"
    current = next((step for step in Step if step not in records), Step.PROMOTE)
    verb = {"FAILED": "failed in", "KILLED": "interrupted in"}.get(run.status, "running")
    steps_taken = training_steps(store, run.id) if current is Step.TRAIN else []
    if steps_taken:
        return f"{verb} {current}, step {steps_taken[-1]}"
    return f"{verb} {current}"


def _finished_state(store: Store, run: TrackedRun, records: dict[Step, StepRecord]) -> str:
    if Step.PROMOTE not in records:
        return f"ended after {list(records)[-1]}" if records else "ended"
    manifest = records[Step.PROMOTE].manifest
    if is_removed(store, manifest):
        return "promoted" if run.metrics.get("promote/promoted") else "not promoted"
    decision = store.load(Decision, manifest, DECISION)
    if decision.champion_uri == decision.model_uri:
        return "promoted" if decision.promoted else "champion already"
    return "awaits approval" if decision.awaits_approval else "not promoted"


def _changed(store: Store, previous_id: str, run_id: str) -> dict[str, Any]:
    before = store.read(Plan, run_key(previous_id, "plan"))
    after = store.read(Plan, run_key(run_id, "plan"))
    if before is None or after is None:
        return {}
    changed = {change.key: change.after for change in changes(_settings(before), _settings(after))}
    edited = []
    for key in dict.fromkeys([ENV_TASK, *after.recipe.tasks]):
        old, new = before.task(key).user_code, after.task(key).user_code
        old_files = old.files if old else {}
        new_files = new.files if new else {}
        edited += [Path(name).name for name in new_files if old_files.get(name) != new_files[name]]
    if edited:
        changed["files"] = list(dict.fromkeys(edited))
    return changed


def _settings(plan: Plan) -> dict[str, Any]:
    """The plan's recipe, without the places of the tasks' folders."""
    recipe = plan.recipe
    for key in recipe.task_keys:
        recipe = recipe.with_env(key, relocated(recipe.for_task(key).env, Path()))
    return recipe.model_dump(mode="json")

"""Step 2: scripted policies try the reward before any weights load."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from drillyard.core.errors import InputError, RefusalError, suggest
from drillyard.core.metric_names import of_task
from drillyard.core.progress import labelled, say
from drillyard.core.recipe import task_files
from drillyard.core.recipe.tasks import TaskKey
from drillyard.envs import Environment
from drillyard.envs.check.supply import Demand
from drillyard.pipeline.checking import (
    CheckInputs,
    UnsettledCheckError,
    write_check,
)
from drillyard.pipeline.step import Earlier, StepResult
from drillyard.release.context.announcing import about_task
from drillyard.release.context.run import Context
from drillyard.storage.keys import Identified, code_digest, keyed_inputs
from drillyard.storage.records.check import REPORT, CheckReport
from drillyard.storage.records.kinds import Kind
from drillyard.storage.records.manifest import Manifest, digest_of
from drillyard.storage.records.scenarios import CHECK, HELDOUT, TRAIN
from drillyard.storage.records.steps import Step
from drillyard.storage.results import read_report, stored_scenarios


def step(context: Context, earlier: Earlier) -> StepResult:
    results = check_all(context, earlier[Step.SCENARIOS].results)
    reports = {key: read_report(context.store, manifest) for key, manifest in results.items()}
    metrics: dict[str, float | None] = {}
    for key, report in reports.items():
        with labelled(key):
            _warn(report)
        scores = {f"check/{name}": score.mean for name, score in report.scores.items()}
        metrics |= of_task(key, {"check/passed": report.passed, **scores})
    metrics["check/passed"] = all(report.passed for report in reports.values())
    metrics["check/refused"] = any(report.refused for report in reports.values())
    return StepResult.of_tasks(results, metrics, on_recorded=lambda *_: require_passed(reports))


def _warn(report: CheckReport) -> None:
    """Says the warnings that are new to the user, and that can spoil this run."""
    warnings = [finding for finding in report.by_gravity if finding.severity == "warning"]
    urgent = [found for found in warnings if not found.waived and found.check != "untested"]
    if not report.tested:
        say(f"  {report.verdict}")
    for finding in urgent:
        say(f"  Warning ({finding.check}): {finding.message}")
    if len(urgent) < len(warnings):
        say("  The report and `drillyard check` list what was waived or could not be tested.")


def check_all(context: Context, scenarios: Mapping[TaskKey, Manifest]) -> dict[TaskKey, Manifest]:
    """The check of each task that trains."""
    results = {}
    for task in context.trained:
        with about_task(task):
            results[task.task_key] = check(task, scenarios[task.task_key])
    return results


def require_passed(reports: Mapping[TaskKey, CheckReport]) -> None:
    """Refuses the run if any task's check does, and says what each of those has found."""
    refusals = []
    for key, report in reports.items():
        try:
            report.require_passed()
        except RefusalError as refusal:
            refusals.append(f"tasks.{key}: {refusal}" if key else str(refusal))
    if refusals:
        raise RefusalError("\n".join(refusals))


def check(context: Context, scenarios: Manifest) -> Manifest:
    """The result that holds the check's report."""
    _require_known_roles(context.recipe.check.waive, set(context.task.seats.values()))
    inputs = _inputs(context, scenarios)
    try:
        return context.store.compute(Kind.CHECK, write_check, inputs)
    except UnsettledCheckError as error:
        report = error.report
    # No later run looks under this key.
    key = keyed_inputs(write_check, inputs) | {"raised": digest_of(report.model_dump(mode="json"))}
    return context.store.produce(
        Kind.CHECK, key, lambda folder: (folder / REPORT).write_bytes(report.encode())
    )


def _inputs(context: Context, scenarios: Manifest) -> CheckInputs:
    recipe = context.recipe
    prompts = context.prompts

    def fresh_env() -> Environment:
        return replace(context).env

    return CheckInputs(
        task=Identified(context.env_identity, lambda: context.task),
        played=stored_scenarios(context.store, scenarios, CHECK),
        train=stored_scenarios(context.store, scenarios, TRAIN),
        heldout=stored_scenarios(context.store, scenarios, HELDOUT),
        settings=recipe.check,
        seed=recipe.seed,
        demand=Demand.of(recipe),
        supply=Identified(context.draw_identity, context.heldout_supply),
        prompts=Identified(prompts.identity, lambda: prompts),
        decoding=recipe.decoding,
        warm_start_file=context.own_file("train.warm_start_file"),
        fresh_env=Identified(code_digest(task_files.__name__), lambda: fresh_env),
        on_played=context.footprint.note,
    )


def _require_known_roles(waivers: Iterable[str], roles: Collection[str]) -> None:
    for waiver in waivers:
        _, slash, role = waiver.partition("/")
        if slash and role not in roles:
            raise InputError(
                f"check.waive names {waiver}, but {role!r} is no role here. {suggest(role, roles)}"
            )

"""Schedules as Kubeflow's recurring runs. Those cannot be edited, so a changed one is replaced."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from drillyard.cluster.cron import kubeflow_cron
from drillyard.cluster.kubeflow import Kubeflow
from drillyard.cluster.launch import Launch
from drillyard.cluster.settings import ClusterFile, Pods, Schedule
from drillyard.errors import InputError, blaming, suggest
from drillyard.recipe import builtin_recipes, load_recipe
from drillyard.recipe.validation import validate
from drillyard.records.base import Record
from drillyard.records.manifest import digest_of

#: The owner of schedules made one by one. No cluster file can take this name.
BY_HAND = "(command line)"

Change = Literal["created", "replaced", "unchanged", "removed"]


class Stamp(Record):
    """A recurring run's description, by which Drillyard knows its own."""

    drillyard_owner: str
    cron: str
    digest: str


@dataclass(frozen=True)
class _Wanted:
    name: str
    cron: str
    launch: Launch


@dataclass(frozen=True)
class Existing:
    id: str
    name: str
    enabled: bool
    stamp: Stamp


def existing(kubeflow: Kubeflow, owner: str | None = None) -> list[Existing]:
    found = []
    for run in kubeflow.recurring_runs():
        try:
            stamp = Stamp.model_validate_json(run.description or "")
        except ValidationError:
            continue
        if owner in (None, stamp.drillyard_owner):
            found.append(Existing(run.recurring_run_id, run.display_name, run.status != "DISABLED", stamp))
    return found


def add(
    kubeflow: Kubeflow, pods: Pods, source: str, overrides: Sequence[str], cron: str, name: str | None
) -> dict[str, Change]:
    recipe = load_recipe(source, overrides)
    schedule = validate(Schedule, {"name": name or recipe.name, "recipe": source, "cron": cron})
    with blaming(source):
        wanted = _Wanted(schedule.name, cron, Launch.of(recipe, pods, kubeflow.version, draw_seed=True))
    return {wanted.name: _put(kubeflow, BY_HAND, wanted, existing(kubeflow, BY_HAND))}


def remove(kubeflow: Kubeflow, name: str) -> None:
    present = existing(kubeflow)
    namesakes = [schedule for schedule in present if schedule.name == name]
    if not namesakes:
        hint = suggest(name, {schedule.name for schedule in present}) if present else "There are none."
        raise InputError(f"No schedule is named {name}. {hint}")
    ours = [schedule for schedule in namesakes if schedule.stamp.drillyard_owner == BY_HAND]
    if not ours:
        owner = namesakes[0].stamp.drillyard_owner
        raise InputError(f"{name} belongs to {owner}. Remove it from that owner's cluster file or chart values.")
    for schedule in ours:
        kubeflow.delete_recurring_run(schedule.id)


def sync(kubeflow: Kubeflow, settings: ClusterFile, path: Path) -> dict[str, Change]:
    """Make the owner's schedules those of the file. A mistake in any of them changes nothing."""
    if not settings.owner:
        raise InputError(f"{path}: owner is missing. Name one; only its schedules are changed or removed.")
    wanted = []
    for schedule in settings.schedules:
        file = path.parent / schedule.recipe
        source = schedule.recipe if schedule.recipe in builtin_recipes() and not file.is_file() else str(file)
        with blaming(f"{path}: schedule {schedule.name}"):
            recipe = load_recipe(source, schedule.overrides)
            launch = Launch.of(recipe, settings.overridden_by(schedule), kubeflow.version, draw_seed=True)
        wanted.append(_Wanted(schedule.name, schedule.cron, launch))
    present = existing(kubeflow, settings.owner)
    changes = {schedule.name: _put(kubeflow, settings.owner, schedule, present) for schedule in wanted}
    for leftover in [schedule for schedule in present if schedule.name not in changes]:
        kubeflow.delete_recurring_run(leftover.id)
        changes[leftover.name] = "removed"
    return changes


def _put(kubeflow: Kubeflow, owner: str, wanted: _Wanted, present: Sequence[Existing]) -> Change:
    """Creates or replaces one schedule.

    The new one is made before the old one goes, so a failure leaves a schedule, and a repeat leaves just one.
    """
    cron = kubeflow_cron(wanted.cron)
    digest = digest_of([cron, asdict(wanted.launch)])[:24]
    namesakes = [schedule for schedule in present if schedule.name == wanted.name]
    kept = next((schedule for schedule in namesakes if schedule.stamp.digest == digest), None)
    if kept is None:
        stamp = Stamp(drillyard_owner=owner, cron=wanted.cron, digest=digest)
        kubeflow.create_recurring_run(wanted.launch, wanted.name, cron, stamp.model_dump_json())
    for schedule in namesakes:
        if schedule is not kept:
            kubeflow.delete_recurring_run(schedule.id)
    return "unchanged" if kept else "replaced" if namesakes else "created"

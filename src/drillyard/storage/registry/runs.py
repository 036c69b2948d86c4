"""Finding runs in MLflow."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from drillyard.storage.registry.relocation import ATTEMPT_TAG

if TYPE_CHECKING:
    from drillyard.storage.registry.connection import Connection

#: What a sweep says about a trial.
TRIAL_TAG = "drillyard.trial"
_PAGE_SIZE = 100


@dataclass(frozen=True)
class TrackedRun:
    """What MLflow says about one of Drillyard's runs."""

    id: str
    name: str
    #: The recipe's name.
    experiment: str
    status: str
    started: datetime
    metrics: Mapping[str, float]
    #: What a sweep says about it, if anything.
    trial: str


def tracked_runs(connection: "Connection", experiment: str | None = None) -> Iterator[TrackedRun]:
    """Drillyard's runs, the newest first. Pages are fetched as they are needed."""
    client = connection.patient()
    with connection.errors():
        names = experiment_names(connection, experiment)
        token = None
        while names:
            page = client.search_runs(
                list(names), f"tags.`{ATTEMPT_TAG}` != ''", max_results=_PAGE_SIZE, page_token=token
            )
            yield from (_tracked(run, names[run.info.experiment_id]) for run in page)
            token = page.token
            if not token:
                return


def experiment_names(connection: "Connection", name: str | None) -> dict[str, str]:
    """The experiment of that name, or else all, by their ids."""
    client = connection.patient()
    listed = [client.get_experiment_by_name(name)] if name else client.search_experiments()
    return {experiment.experiment_id: experiment.name for experiment in listed if experiment}


def start_time(milliseconds: int | None) -> datetime:
    return datetime.fromtimestamp((milliseconds or 0) // 1000, UTC)


def _tracked(run: Any, experiment: str) -> TrackedRun:
    info, data = run.info, run.data
    return TrackedRun(
        id=info.run_id,
        name=info.run_name,
        experiment=experiment,
        status=info.status,
        started=start_time(info.start_time),
        metrics=data.metrics,
        trial=data.tags.get(TRIAL_TAG, ""),
    )

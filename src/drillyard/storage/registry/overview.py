"""MLflow's runs and models, for the commands that only show them."""

import os
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from drillyard.storage.registry import embedded
from drillyard.storage.registry.attempts import end_killed_runs, is_abandoned
from drillyard.storage.registry.relocation import stale_locations
from drillyard.storage.registry.runs import TrackedRun, tracked_runs

if TYPE_CHECKING:
    from drillyard.storage.registry.versions import Registry, Version


class Overview:
    """Reads the embedded database itself, and leaves all else to MLflow's client.

    That is a server, a database that cannot be read as it is, anything that must first be written,
    and a name that is unknown. So every error has one source.
    """

    def __init__(self, home: Path, is_embedded: bool, registry: Callable[[], "Registry"]) -> None:
        self._home = home
        self._is_embedded = is_embedded
        self._registry = registry

    def runs(self, experiment: str | None, limit: int | None = None) -> Iterable[TrackedRun]:
        """Drillyard's runs, the newest first. Those whose process has died are marked as killed."""
        with suppress(sqlite3.Error):
            if self._is_plain and not self._has_killed_runs(experiment):
                return embedded.read_runs(self._home, experiment, limit)
        connection = self._registry().connection
        end_killed_runs(connection, experiment)
        return islice(tracked_runs(connection, experiment), limit)

    def names(self) -> list[str]:
        return self._registry().names() if self._models is None else list(self._models)

    def aliases(self, name: str) -> dict[str, int]:
        model = self._model(name)
        return model.aliases if model else self._registry().aliases(name)

    def created_at(self, name: str) -> int:
        model = self._model(name)
        return model.created if model else self._registry().created_at(name)

    def model_tag(self, name: str, key: str) -> str | None:
        model = self._model(name)
        return model.tags.get(key) if model else self._registry().model_tag(name, key)

    def version(self, name: str, number: int) -> "Version | None":
        return self._registry().version(name, number)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the database is the home's own, with no workspaces and no paths to rewrite."""
        has_workspaces = any(key.startswith("MLFLOW_") and "WORKSPACE" in key for key in os.environ)
        return self._is_embedded and not has_workspaces and not stale_locations(self._home)

    def _has_killed_runs(self, experiment: str | None) -> bool:
        running = embedded.read_running_attempts(self._home, experiment)
        return any(is_abandoned(self._home, attempt) for attempt in running)

    @cached_property
    def _models(self) -> dict[str, embedded.RegisteredModel] | None:
        with suppress(sqlite3.Error):
            if self._is_plain:
                return embedded.read_models(self._home)
        return None

    def _model(self, name: str) -> embedded.RegisteredModel | None:
        return self._models.get(name) if self._models else None

"""Where a run's things are kept: the home folder, the store and MLflow."""

import os
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from drillyard.core.outages import Patience
from drillyard.core.startup import importing
from drillyard.storage.local import LocalBackend
from drillyard.storage.records.manifest import digest_of
from drillyard.storage.registry.overview import Overview
from drillyard.storage.registry.relocation import DATABASE
from drillyard.storage.store import Store, open_store
from drillyard.storage.syntax import SYNTAX

if TYPE_CHECKING:
    from drillyard.storage.registry.versions import Registry


@dataclass(frozen=True)
class Workspace:
    """A home folder with its store and MLflow, which lie in the home unless they are named."""

    home: Path
    store_location: str | None = None
    tracking_uri: str | None = field(default=None, repr=False)
    #: Whether to wait for a service that is down.
    patient: bool = True
    #: Where model versions are registered, if not beside the runs.
    registry_uri: str | None = field(default=None, repr=False)

    def as_environment(self) -> dict[str, str]:
        """The variables that give another process this workspace."""
        return {
            "DRILLYARD_HOME": str(self.home),
            "DRILLYARD_STORE": self.store_location or "",
            "MLFLOW_TRACKING_URI": self.tracking_uri or "",
            "MLFLOW_REGISTRY_URI": self.registry_uri or "",
        }

    @property
    def has_mlflow(self) -> bool:
        """Whether there is an MLflow to read. Opening `registry` would create one in the home."""
        return bool(self.tracking_uri or self.registry_uri) or (self.home / DATABASE).exists()

    @cached_property
    def identity(self) -> str:
        """A digest that tells this home from all others, its copies included."""
        LocalBackend(self.home).create("id", uuid.uuid4().hex.encode())
        return digest_of([(self.home / "id").read_text(), str(self.home)])

    @cached_property
    def _patience(self) -> Patience:
        return Patience(None if self.patient else 0)

    @cached_property
    def store(self) -> Store:
        SYNTAX.keep_in(self.home)
        return open_store(self.store_location, self.home, self._patience)

    @cached_property
    def registry(self) -> "Registry":
        self.import_mlflow()
        from drillyard.storage.registry.connection import Connection
        from drillyard.storage.registry.versions import Registry

        return Registry(Connection(self.tracking_uri, self.home, self._patience, self.registry_uri))

    def import_mlflow(self) -> None:
        """Imports what `registry` needs, and opens nothing."""
        with importing():
            import_module("drillyard.storage.registry.versions")
            if (self.tracking_uri or "sqlite:").startswith("sqlite:"):
                import_module("drillyard.storage.registry.database")

    @property
    def overview(self) -> Overview:
        """The runs and models as they are now. It is quicker to open than `registry`."""
        is_embedded = not (self.tracking_uri or self.registry_uri)
        return Overview(self.home, is_embedded, lambda: self.registry)


def workspace_from_environment() -> Workspace:
    return Workspace(
        home=Path(os.environ.get("DRILLYARD_HOME") or ".drillyard").expanduser().resolve(),
        store_location=os.environ.get("DRILLYARD_STORE") or None,
        tracking_uri=os.environ.get("MLFLOW_TRACKING_URI") or None,
        registry_uri=os.environ.get("MLFLOW_REGISTRY_URI") or None,
    )

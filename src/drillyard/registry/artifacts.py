"""The files that MLflow holds for a run or a version."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drillyard.registry.connection import Connection
from drillyard.store.backend import CHUNK_BYTES

# isort: split
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository


class Artifacts:
    def __init__(self, connection: Connection, uri: str) -> None:
        self._connection = connection
        self.uri = uri
        self._listed = cache(self.names)

    @cached_property
    def _repository(self) -> Any:
        return get_artifact_repository(self.uri, tracking_uri=self._connection.uri)

    def names(self, folder: str = "") -> dict[str, int]:
        """Every file below the folder, with its size."""
        with self._connection.errors():
            entries = self._repository.list_artifacts(folder or None)
        sizes: dict[str, int] = {}
        for entry in entries:
            sizes |= self.names(entry.path) if entry.is_dir else {entry.path: entry.file_size or 0}
        return sizes

    def stream(self, name: str) -> Iterator[bytes]:
        """A remote file passes through the disk, since MLflow offers no other way. Raises FileNotFoundError."""
        if name not in self._listed(name.rpartition("/")[0]):
            raise FileNotFoundError(name)
        with ExitStack() as cleanup:
            with self._connection.errors():
                local = self._repository.get_local_path(name)
            path = Path(local) if local else self.download(name, Path(cleanup.enter_context(self.scratch())))
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk

    def download(self, name: str, target: Path) -> Path:
        with self._connection.errors():
            return Path(self._repository.download_artifacts(name, str(target)))

    def delete(self, name: str) -> None:
        with self._connection.errors():
            self._repository.delete_artifacts(name)

    def scratch(self) -> TemporaryDirectory[str]:
        """On the home's disk if it may be written to, since the system's is often too small for weights."""
        home = self._connection.home
        return TemporaryDirectory(dir=home if os.access(home, os.W_OK) else None, prefix="download-")

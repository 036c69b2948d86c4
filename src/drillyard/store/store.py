"""Computations stored under a key made from their inputs."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from drillyard.errors import InputError, ServiceError
from drillyard.records.base import Record
from drillyard.records.manifest import FileEntry, Manifest, describe_folder, digest_of, manifest_key
from drillyard.store.backend import Backend
from drillyard.store.leases import Leases
from drillyard.store.local import LocalBackend

Stored = TypeVar("Stored", bound=Record)


def key_for(inputs: Mapping[str, Any]) -> str:
    return digest_of(inputs)[:24]


class Store:
    def __init__(self, backend: Backend, scratch: Path) -> None:
        self.backend = backend
        self._scratch = scratch
        #: How many computations this process has had to run.
        self.computed = 0
        self.leases = Leases(backend)

    def produce(self, kind: str, inputs: Mapping[str, Any], build: Callable[[Path], object]) -> Manifest:
        """The stored result for these inputs, or else the files that `build` writes into an empty folder."""
        key = key_for(inputs)
        if existing := self.find(kind, key):
            return existing
        started = time.perf_counter()
        with self.scratch() as folder:
            build(folder)
            self.computed += 1
            return self.save(kind, key, inputs, folder, time.perf_counter() - started)

    def save(self, kind: str, key: str, inputs: Mapping[str, Any], folder: Path, seconds: float = 0.0) -> Manifest:
        """Takes the folder's files. The manifest goes last, so a result is either whole or absent."""
        self.leases.mark(kind, key)
        manifest = Manifest(
            kind=kind,
            key=key,
            inputs=json.loads(json.dumps(inputs)),
            files=describe_folder(folder),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=round(seconds, 3),
        )
        for name in manifest.files:
            self.backend.take(f"{manifest.folder}/{name}", folder / name)
        if not self.backend.create(manifest_key(kind, key), manifest.encode()):
            if first := self.find(kind, key):
                return first
            self.backend.write(manifest_key(kind, key), manifest.encode())
        return manifest

    def find(self, kind: str, key: str) -> Manifest | None:
        """A result whose files have been deleted counts as absent."""
        self.leases.mark(kind, key)
        manifest = self.read(Manifest, manifest_key(kind, key))
        if manifest is None:
            return None
        present = set(self.backend.keys(manifest.folder))
        return manifest if all(f"{manifest.folder}/{name}" in present for name in manifest.files) else None

    def read(self, record: type[Stored], key: str) -> Stored | None:
        data = self.backend.read(key)
        return None if data is None else record.decode(data, self.backend.locate(key))

    def load(self, record: type[Stored], manifest: Manifest, name: str) -> Stored:
        path = self.open(manifest, name)
        return record.decode(path.read_bytes(), path)

    def open(self, manifest: Manifest, part: str = "") -> Path:
        """The local path of one file or subfolder of a result, with every digest checked."""
        for name, expected in manifest.under(part).items():
            key = f"{manifest.folder}/{name}"
            if _matches(self.backend.mirror(key), expected):
                continue
            self.backend.download(key)
            if not _matches(self.backend.mirror(key), expected):
                result = self.backend.locate(f"{manifest.kind}/{manifest.key}")
                raise ServiceError(
                    f"{self.backend.locate(key)} is missing or does not match its SHA-256. "
                    f"Restore it, or delete {result} to compute it anew."
                )
        return self.backend.mirror(f"{manifest.folder}/{part}")

    def measure(self, key: str) -> FileEntry | None:
        """The digest and size of what the store itself holds, read without a local copy."""
        try:
            return FileEntry.of_chunks(self.backend.stream(key))
        except FileNotFoundError:
            return None

    def remove(self, kind: str, key: str) -> None:
        self.backend.delete(manifest_key(kind, key))
        for leftover in self.backend.keys(f"{kind}/{key}"):
            self.backend.delete(leftover)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the home's disk, since the system's temporary folder is often too small for weights."""
        self._scratch.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)


def _matches(path: Path, expected: FileEntry) -> bool:
    return path.is_file() and FileEntry.of(path) == expected


def open_store(location: str | None, home: Path, *, patient: bool = True) -> Store:
    if location and location.startswith("s3://"):
        from drillyard.store.s3 import PATIENCE_SECONDS, S3Backend

        return Store(S3Backend(location, home / "copies", PATIENCE_SECONDS if patient else 0), home / "scratch")
    if location and "://" in location:
        scheme = location.partition("://")[0]
        raise InputError(f"DRILLYARD_STORE starts with {scheme}://. Use a folder, or s3://bucket/prefix.")
    root = Path(location).expanduser().resolve() if location else home / "store"
    return Store(LocalBackend(root), home / "scratch")

"""A training run's checkpoints in the store."""

from pathlib import Path

from drillyard.progress import say
from drillyard.records.kinds import Kind
from drillyard.store import Store


class Checkpoints:
    def __init__(self, store: Store, training_key: str) -> None:
        self._store = store
        self._kind = f"{Kind.CHECKPOINTS}/{training_key}"

    def save(self, step: int, folder: Path) -> None:
        """The older checkpoint goes only once the newer is whole."""
        key = f"{step:08}"
        self._store.save(self._kind, key, {"step": step}, folder)
        for other in self._keys():
            if other < key:
                self._store.remove(self._kind, other)

    def latest(self) -> Path | None:
        for key in reversed(self._keys()):
            if manifest := self._store.find(self._kind, key):
                folder = self._store.open(manifest)
                say(f"  Resuming from step {int(key)}.")
                return folder
        return None

    def clear(self) -> None:
        for key in self._keys():
            self._store.remove(self._kind, key)

    def _keys(self) -> list[str]:
        return sorted({key.split("/")[2] for key in self._store.backend.keys(self._kind)})

"""A training run's checkpoints in the store."""

from collections.abc import Callable, Iterable
from pathlib import Path

from drillyard.errors import DamagedError
from drillyard.progress import say
from drillyard.records.kinds import Kind
from drillyard.store import Store


class Checkpoints:
    """The last two checkpoints of one training, so that damage to the newer loses little."""

    def __init__(self, store: Store, training_key: str, other_keys: Callable[[], Iterable[str]] = tuple) -> None:
        """`other_keys` names the same training as other versions of the code began it."""
        self._store = store
        self._training_key = training_key
        self._other_keys = other_keys

    def save(self, step: int, folder: Path) -> None:
        """Stores a checkpoint. An older checkpoint goes only once this one is whole."""
        kind, key = _kind(self._training_key), f"{step:08}"
        self._store.save(kind, key, {"step": step}, folder)
        for older in [other for other in self._keys(kind) if other < key][:-1]:
            self._store.remove(kind, older)

    def latest(self) -> Path | None:
        """The folder of the newest checkpoint that is whole."""
        if folder := self._latest(self._training_key, ""):
            return folder
        note = ", which another version of Drillyard or of its libraries trained"
        return next(filter(None, (self._latest(key, note) for key in self._other_keys())), None)

    def clear(self) -> None:
        for key in self._keys(kind := _kind(self._training_key)):
            self._store.remove(kind, key)

    def _latest(self, training_key: str, note: str) -> Path | None:
        self._store.leases.mark(Kind.TRAIN, training_key)
        for key in reversed(self._keys(kind := _kind(training_key))):
            if manifest := self._store.find(kind, key):
                try:
                    folder = self._store.open(manifest)
                except DamagedError:
                    say(f"  The checkpoint of step {int(key)} is damaged, and has been set aside.")
                else:
                    say(f"  Resuming from step {int(key)}{note}.")
                    return folder
        return None

    def _keys(self, kind: str) -> list[str]:
        return sorted({key.split("/")[2] for key in self._store.backend.keys(kind)})


def _kind(training_key: str) -> str:
    return f"{Kind.CHECKPOINTS}/{training_key}"

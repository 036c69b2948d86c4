"""Keeping every episode of a training in the store, where it can be read at once."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from drillyard.core.errors import DrillyardError
from drillyard.core.progress import say
from drillyard.envs.rollout.records import explained_transcript
from drillyard.envs.task import Trajectory
from drillyard.storage.records.transcripts import pack, rollouts_key
from drillyard.storage.store import Store
from drillyard.train.batch_sampler import task_of

Rows = Sequence[Mapping[str, Any]]
#: It gets a step's number, the name of a set and its rows, and may add to each row.
Measure = Callable[[int, str, Rows], Rows]


def rollout_row(
    policy: str, episode: Trajectory, credit: Sequence[float | None] = ()
) -> dict[str, Any]:
    """An episode as the log keeps it. `credit` has a value for each of its transitions, or none."""
    row = {"policy": policy, **explained_transcript(episode, credit)}
    task = task_of(episode.scenario)
    return row | {"task": task} if task else row


class RolloutLog:
    """Writes in the background. A store that is down neither slows the training nor ends it."""

    def __init__(self, store: Store, training_key: str, measure: Measure) -> None:
        self._measure = measure
        self._backend = store.backend
        self._training_key = training_key
        self._waiting: deque[tuple[str, bytes]] = deque()
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[bool] | None = None

    def add(self, step: int, set_name: str, rows: Rows) -> None:
        rows = self._measure(step, set_name, rows)
        self._waiting.append((rollouts_key(self._training_key, step, set_name), pack(rows)))
        if self._writing is None or self._writing.done():
            self._writing = self._writer.submit(self._write)

    def close(self) -> None:
        self._writer.shutdown()
        if self._writing and not (self._writing.result() and self._write()):
            say(
                f"  Warning: the store did not take {len(self._waiting)} steps' rollouts, so "
                "`show` will lack them."
            )

    def _write(self) -> bool:
        """Returns whether the store took all that was waiting."""
        try:
            while self._waiting:
                self._backend.write(*self._waiting[0])
                self._waiting.popleft()
        except (DrillyardError, OSError):
            return False
        return True

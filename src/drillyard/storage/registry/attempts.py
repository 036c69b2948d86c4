"""Locks that tell which runs this home's processes are working on.

A process that is killed loses its lock, but ends no run.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from drillyard.core.progress import say
from drillyard.storage.records.manifest import digest_of
from drillyard.storage.registry.relocation import ATTEMPT_TAG
from drillyard.storage.registry.runs import TRIAL_TAG, experiment_names

if TYPE_CHECKING:
    from drillyard.storage.registry.connection import Connection

_LOCKS = "locks"


@contextmanager
def working_on(connection: "Connection", attempt: str) -> Iterator[None]:
    """No other process in this home works on the attempt meanwhile."""
    lock = FileLock(_lock_file(connection, attempt))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(
            "Another process is running the same recipe in this home; waiting to reuse its results."
        )
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def end_killed_runs(connection: "Connection", experiment: str | None = None) -> None:
    """Marks as killed this home's runs that MLflow takes for running, though no process is."""
    if not os.access(connection.home / _LOCKS, os.W_OK):
        return
    client = connection.patient()
    running = f"attributes.status = 'RUNNING' and tags.`{ATTEMPT_TAG}` != ''"
    with connection.errors():
        experiments = list(experiment_names(connection, experiment))
        if not experiments:
            return
        for run in client.search_runs(experiments, running):
            run_id = run.info.run_id
            path = _lock_file(connection, run.data.tags[ATTEMPT_TAG])
            if not path.exists():  # It runs in another home, or on a cluster.
                continue
            with suppress(Timeout), FileLock(path, blocking=False):
                # It may have ended since the search.
                if client.get_run(run_id).info.status == "RUNNING":
                    client.set_tag(run_id, TRIAL_TAG, "")
                    client.set_terminated(run_id, "KILLED")


def is_abandoned(home: Path, attempt: str) -> bool:
    """Whether a process began this attempt in the home's own MLflow, and none works on it now."""
    path = _lock_in(home, attempt)
    if os.access(path.parent, os.W_OK) and path.exists():
        with suppress(Timeout), FileLock(path, blocking=False):
            return True
    return False


def _lock_file(connection: "Connection", attempt: str) -> Path:
    if connection.is_server:
        # A copy of the home sees the same runs, and must not take its locks for the real ones.
        attempt = digest_of([attempt, str(connection.home)])
    return _lock_in(connection.home, attempt)


def _lock_in(home: Path, attempt: str) -> Path:
    return home / _LOCKS / attempt[:24]

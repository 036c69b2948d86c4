"""Marks on what a job has looked up or stored, which keep clean-up away while the job runs."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from drillyard.store import Store
from drillyard.store.manifest import Record

#: `holds/KIND/KEY/JOB` marks a use, and `running/JOB` exists until the job ends.
HOLDS, RUNNING = "holds", "running"


def hold_for(store: Store, job: str) -> None:
    """From now on, each result is marked before it is read."""
    store.backend.write(f"{RUNNING}/{job}", Record().encode())
    store.on_use = cache(lambda kind, key: store.backend.write(f"{HOLDS}/{kind}/{key}/{job}", Record().encode()))


def release(store: Store, job: str) -> None:
    store.on_use = lambda kind, key: None
    store.backend.delete(f"{RUNNING}/{job}")


@contextmanager
def holding(store: Store) -> Iterator[None]:
    """For a command that is not a run."""
    job = uuid.uuid4().hex
    hold_for(store, job)
    try:
        yield
    finally:
        release(store, job)

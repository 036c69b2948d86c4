"""SIGTERM, as Kubernetes sends it: give up the step in progress, so that the last whole one can be saved in time."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from drillyard.errors import ServiceError
from drillyard.training.distributed import gather

Result = TypeVar("Result")


class PreemptedError(ServiceError):
    pass


class _Abandon(BaseException):
    """Unwinds a step on SIGTERM. It is no Exception, so that no library and no environment swallows it."""


class Preemption:
    def __init__(self, *, may_abandon: bool = True) -> None:
        """Work that the processes do in step cannot be abandoned by one of them, and runs to its end."""
        self._interruptible = may_abandon
        self._asked = False
        self._may_abandon = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Python delivers signals to the main thread alone.
            return
        previous = signal.signal(signal.SIGTERM, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Run work that changes no weights. If one process is stopped, all are."""
        results = []
        try:
            self._may_abandon = self._interruptible
            if not (self._asked and self._interruptible):
                results.append(work())
            self._may_abandon = False
        except _Abandon:
            pass
        finally:
            self._may_abandon = False
        if any(gather([self._asked])):
            raise PreemptedError("Training was stopped by SIGTERM. The same command resumes it.")
        return results[0]

    def _on_signal(self, *_: object) -> None:
        self._asked = True
        if self._may_abandon:
            self._may_abandon = False
            raise _Abandon

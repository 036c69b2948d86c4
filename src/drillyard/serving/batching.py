"""Continuous batching, which lets the threads of a server share one built-in engine."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from threading import Thread

from drillyard.core.errors import InputError
from drillyard.core.rows import TokenRow
from drillyard.engine.base import Engine
from drillyard.engine.sampler import Sampler, SamplingRequest
from drillyard.engine.sequence_state import SequenceState

#: Answers that the engine writes at once. Further requests wait.
MOST_ACTIVE = 64


@dataclass(eq=False)
class _Job:
    request: SamplingRequest
    row: Future[TokenRow] = field(default_factory=Future)


class BatchingSampler(Sampler):
    """An engine in a thread of its own. A new request pauses its batch at a token, and joins it."""

    name = "builtin"
    concurrent = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.grammars, engine.stop_ids)
        self._engine = engine
        self._arrivals: SimpleQueue[_Job | None] = SimpleQueue()
        self._active: dict[_Job, SequenceState] = {}
        #: The job that got the batch's latest token.
        self._latest: _Job | None = None
        self._thread = Thread(target=self._work, daemon=True)
        self._thread.start()

    def sample(self, requests: Sequence[SamplingRequest]) -> list[TokenRow]:
        jobs = [_Job(request) for request in requests]
        for job in jobs:
            self._arrivals.put(job)
        return [job.row.result() for job in jobs]

    def close(self) -> None:
        """Ends the thread. Nobody may be waiting for an answer."""
        self._arrivals.put(None)
        self._thread.join()
        del self._engine

    def _work(self) -> None:
        while True:
            while not self._active or self._can_admit():
                job = self._arrivals.get()
                if job is None:
                    return
                self._admit(job)
            self._advance()

    def _can_admit(self) -> bool:
        return len(self._active) < MOST_ACTIVE and not self._arrivals.empty()

    def _admit(self, job: _Job) -> None:
        request = replace(job.request, listener=partial(self._hear, job))
        try:
            self._active[job] = self._engine.start(request)
        except Exception as error:
            job.row.set_exception(error)

    def _advance(self) -> None:
        """Writes until the batch is paused or done, and hands over the answers that have ended."""
        self._latest = None
        try:
            for sequence in self._active.values():
                sequence.resume()
            self._engine.advance(list(self._active.values()))
        except Exception as error:
            self._fail(error)
        for job, sequence in list(self._active.items()):
            sequence.paused = False
            if sequence.done:
                del self._active[job]
                job.row.set_result(sequence.row())

    def _fail(self, error: Exception) -> None:
        failed = list(self._active)
        # A grammar that fails does so at its own token, and the other answers can go on.
        if isinstance(error, InputError) and self._latest:
            failed = [self._latest]
        for job in failed:
            del self._active[job]
            job.row.set_exception(error)

    def _hear(self, job: _Job, tokens: tuple[int, ...]) -> bool:
        self._latest = job
        if self._can_admit() and all(map(self._engine.can_pause, self._active.values())):
            for sequence in self._active.values():
                sequence.paused = True
        return job.request.listener is None or job.request.listener(tokens)

"""The loop that takes every optimiser step: of the warm start, the method and the form."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from drillyard.train.drift import DriftTerm
from drillyard.train.learner import Learner
from drillyard.train.method import Batch, Method
from drillyard.train.optimiser import Optimiser
from drillyard.train.preemption import Preemption
from drillyard.train.update import Update


@dataclass(frozen=True)
class Step:
    """An optimiser step that has been taken."""

    number: int
    update: Update
    #: Whether it was the first on its batch.
    is_fresh: bool
    metrics: dict[str, float]


class Loop:
    """Optimiser steps on the batches of one method. Every process runs it."""

    def __init__(
        self,
        learner: Learner,
        method: Method[Any],
        optimiser: Optimiser,
        drift: DriftTerm | None = None,
        iterations: int = 1,
    ) -> None:
        """Each batch gets `iterations` steps."""
        self.preemption = Preemption(may_abandon=not learner.shards)
        self._learner = learner
        self._method = method
        self._optimiser = optimiser
        self._drift = drift
        self._iterations = iterations

    def run(self, batches: Iterator[Batch], steps: int, done: int = 0) -> Iterator[Step]:
        """Takes the steps after those that are `done`, for as long as there are batches."""
        engine = self._learner.engine
        update = None
        for number in range(done + 1, steps + 1):
            started = time.perf_counter()
            metrics = {"sample_seconds": 0.0}
            is_fresh = update is None or (number - 1) % self._iterations == 0
            with engine.fixed_weights():
                if is_fresh:
                    batch = next(batches, None)
                    if batch is None:
                        return
                    metrics["sample_seconds"] = time.perf_counter() - started
                    update = Update(self._learner, self._method, batch)
                assert update is not None
                metrics |= self._backward(update, number)
            metrics |= self._optimiser.step(update.batch.learning_rate)
            metrics["step_seconds"] = time.perf_counter() - started
            yield Step(number, update, is_fresh, metrics)

    def _backward(self, update: Update, number: int) -> dict[str, float]:
        """Leaves this process's gradient on the weights, and returns the batch's metrics."""
        engine, optimiser = self._learner.engine, self._optimiser

        def from_the_start() -> dict[str, float]:
            optimiser.zero_gradients()
            update.backward(optimiser.backward)
            if self._drift is None:
                return {}
            return {"drift": self._drift.backward(engine, number, optimiser.backward)}

        with self._learner.training_mode():
            drift = self.preemption.attempt(lambda: engine.within_memory(from_the_start))
        return update.finish_iteration() | drift

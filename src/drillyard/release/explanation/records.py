"""What a run has stored, read for its explanation.

A step that did not run, and a result that is removed or damaged, leaves its part empty.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from drillyard.core.errors import DamagedError
from drillyard.core.metric_names import steps_of_task
from drillyard.core.recipe import Recipe
from drillyard.core.recipe.tasks import TaskKey
from drillyard.release.explanation.sample import Sample, read_sample
from drillyard.storage.behaviour import Behaviour
from drillyard.storage.records.check import REPORT, CheckReport
from drillyard.storage.records.manifest import Manifest
from drillyard.storage.records.plan import Plan, StepRecord, run_key
from drillyard.storage.records.promotion import DECISION, EVIDENCE, Decision, Evidence
from drillyard.storage.records.scenarios import HELDOUT
from drillyard.storage.records.scores import SCORES, Scoreboard
from drillyard.storage.records.steps import Step
from drillyard.storage.records.training import (
    METRICS_FILE,
    SUMMARY,
    VALIDATION_LOG,
    TrainingSummary,
    ValidationLog,
)
from drillyard.storage.records.transcripts import HELDOUT_SET, Transcript, guarded_set
from drillyard.storage.results import is_removed, read_plan, read_scenarios
from drillyard.storage.store import Store, Stored
from drillyard.train.alarms import Alarm, Watch
from drillyard.train.remedies import Remedies

Read = TypeVar("Read")


class RunRecords:
    def __init__(self, store: Store, run_id: str, decision: Decision | None = None) -> None:
        """A `decision` is one that has no record yet."""
        self.store = store
        self.run_id = run_id
        self.plan: Plan = read_plan(store, run_id)
        found = {step: store.read(StepRecord, run_key(run_id, step)) for step in Step}
        self.steps = {step: record for step, record in found.items() if record}
        self.decision = decision or self.load(Decision, self.result(Step.PROMOTE), DECISION)

    @property
    def recipe(self) -> Recipe:
        return self.plan.recipe

    @cached_property
    def tasks(self) -> dict[TaskKey, "TaskRecords"]:
        return {key: TaskRecords(self, key) for key in self.recipe.task_keys}

    @property
    def trained(self) -> list["TaskRecords"]:
        return [self.tasks[key] for key in self.recipe.trained_keys]

    @cached_property
    def evidence(self) -> Evidence | None:
        return self.load(Evidence, self.decision.evidence if self.decision else None, EVIDENCE)

    @cached_property
    def training(self) -> TrainingSummary | None:
        return self.load(TrainingSummary, self.result(Step.TRAIN), SUMMARY)

    @cached_property
    def validation(self) -> ValidationLog | None:
        return self.load(ValidationLog, self.result(Step.TRAIN), VALIDATION_LOG)

    @cached_property
    def history(self) -> list[dict[str, float]]:
        """Each training step's metrics."""
        train = self.result(Step.TRAIN)
        text = self.read(train, lambda own: self.store.open(own, METRICS_FILE).read_bytes())
        return [json.loads(line) for line in (text or b"").splitlines()]

    @cached_property
    def sample(self) -> Sample:
        logged = (int(step["step"]) for step in self.history)
        return read_sample(self.store, self.run_id, logged, self.decision)

    def result(self, step: Step, key: TaskKey | None = None) -> Manifest | None:
        record = self.steps.get(step)
        if record is None:
            return None
        return record.manifest if key is None else record.results.get(key)

    def load(self, record: type[Stored], result: Manifest | None, name: str) -> Stored | None:
        if result is None or name not in result.files:
            return None
        return self.read(result, lambda own: self.store.load(record, own, name))

    def read(self, result: Manifest | None, reader: Callable[[Manifest], Read]) -> Read | None:
        if result is None or is_removed(self.store, result):
            return None
        try:
            return reader(result)
        except DamagedError:
            return None


@dataclass(frozen=True)
class TaskRecords:
    """The part of a run's records that is about one task."""

    run: RunRecords
    key: TaskKey

    @cached_property
    def check(self) -> CheckReport | None:
        return self.run.load(CheckReport, self.run.result(Step.CHECK, self.key), REPORT)

    @cached_property
    def board(self) -> Scoreboard | None:
        run = self.run
        scored = run.result(Step.PUBLISH, self.key) or run.result(Step.EVALUATE, self.key)
        return run.load(Scoreboard, scored, SCORES)

    @property
    def is_trained(self) -> bool:
        return self.key in self.run.recipe.trained_keys

    @property
    def evidence(self) -> Evidence | None:
        evidence = self.run.evidence
        return evidence and evidence.tasks.get(self.key, evidence)

    @cached_property
    def steps(self) -> list[dict[str, float]]:
        """Its metrics. Of a training that has not ended, there are only the rollouts' returns."""
        if not self.is_trained:
            return []
        run = self.run
        return steps_of_task(run.history, self.key) or run.sample.returns_by_step(self.key or None)

    @cached_property
    def remedies(self) -> Remedies:
        run = self.run
        chosen = run.training or run.plan.choice
        # The check's expert may be one that it has found itself, which training does not have.
        has_expert = bool(self.board and "expert" in self.board.heldout)
        return Remedies(run.recipe, self.key, chosen.method if chosen else "grpo", has_expert)

    @cached_property
    def alarms(self) -> list[Alarm]:
        by_step = defaultdict(list)
        for episode in self._episodes:
            if episode.step is not None:
                by_step[max(1, episode.step)].append(episode)
        watch = Watch(self.remedies)
        for step in self.steps:
            watch.see(step, by_step[int(step["step"])])
        return watch.alarms

    @cached_property
    def behaviours(self) -> dict[str, Behaviour]:
        """What each policy does on the held-out scenarios."""
        set_name = HELDOUT_SET if self.is_trained else guarded_set(self.key)
        by_policy = defaultdict(list)
        for episode in self._episodes:
            if episode.set == set_name:
                by_policy[episode.policy].append(episode)
        return {policy: Behaviour(episodes) for policy, episodes in by_policy.items()}

    @property
    def behaviour(self) -> Behaviour:
        """That of the run's own model."""
        subject = self.board.subject if self.board else ""
        return self.behaviours.get(subject) or Behaviour(())

    @cached_property
    def columns(self) -> dict[str, dict[str, Any]]:
        """By held-out scenario, its difficulty, its seat and its row's columns."""
        run = self.run
        drawn = run.read(
            run.result(Step.SCENARIOS, self.key),
            lambda own: read_scenarios(run.store, own, HELDOUT),
        )
        return {
            scenario.id: {"difficulty": scenario.difficulty, "seat": scenario.seat}
            | dict(scenario.payload)
            for scenario in drawn or ()
        }

    def labelled(self, text: str) -> str:
        """A sentence about the task, which names it if the run has others."""
        return f"{self.key}: {text}" if self.key and len(self.run.tasks) > 1 else text

    @cached_property
    def _episodes(self) -> list[Transcript]:
        return [episode for episode in self.run.sample.episodes if (episode.task or "") == self.key]

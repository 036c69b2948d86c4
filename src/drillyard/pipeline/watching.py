"""Reading a training's episodes as they come, to measure them and to warn of trouble."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from drillyard.core.errors import DrillyardError
from drillyard.core.metric_names import steps_of_task
from drillyard.core.progress import labelled, say
from drillyard.envs.rollout.policy import scripted_policies
from drillyard.envs.task import jobs_for
from drillyard.envs.user_code import naming_user_code
from drillyard.release.context.run import Context
from drillyard.storage.records.transcripts import EXPERT_RETURN, Transcript
from drillyard.storage.transcripts import judged
from drillyard.train.alarms import Watch
from drillyard.train.inputs import TaskInputs
from drillyard.train.remedies import Remedies

Row = Mapping[str, Any]


class Watcher:
    """It hears each step's episodes, and then its metrics."""

    def __init__(self, context: Context, tasks: Sequence[TaskInputs]) -> None:
        self._tasks = {
            own.task_key: _WatchedTask(own, inputs)
            for own, inputs in zip(context.trained, tasks, strict=True)
        }
        self._steps_seen = 0

    def measure(self, step: int, set_name: str, rows: Sequence[Row]) -> list[Row]:
        """The rows, with the expert's return on their scenarios where that can be had."""
        measured = []
        for key, task in self._tasks.items():
            # The episodes of a task that trains alone do not name it.
            own = task.beside_expert([row for row in rows if row.get("task", key) == key])
            task.unseen += judged([{**row, "set": set_name, "step": step} for row in own])
            measured += own
        return measured

    def report(self, steps: Sequence[Mapping[str, float]]) -> None:
        """Says what the latest step shows. After a resumption, the earlier ones are new too."""
        for key, task in self._tasks.items():
            *earlier, latest = steps_of_task(steps[self._steps_seen :], key)
            for step in earlier:
                task.watch.see(step)
            with labelled(key):
                for alarm in task.watch.see(latest, task.unseen):
                    say(f"  Warning: {alarm}")
            task.unseen = []
        self._steps_seen = len(steps)


class _WatchedTask:
    def __init__(self, context: Context, inputs: TaskInputs) -> None:
        task = context.task
        plan = context.plan
        assert plan.choice is not None
        expert = scripted_policies(task.scripts()).get("expert")
        self.watch = Watch(
            Remedies(plan.recipe, context.task_key, plan.choice.method, bool(expert))
        )
        #: The episodes that the watch gets with the next step.
        self.unseen: list[Transcript] = []
        self._context = context
        # The expert must meet the same world and reward, and cost neither money nor waiting.
        is_comparable = task.replayable and not (task.self_play or task.scores_only_samples)
        self._expert = expert if is_comparable and not (task.is_costly or task.blocking) else None
        drawn = [*inputs.scenarios.value, *inputs.validation.value] if self._expert else []
        self._unplayed = {scenario.id: scenario for scenario in drawn}
        self._returns: dict[str, float | None] = {}

    def beside_expert(self, rows: Sequence[Row]) -> list[Row]:
        new = list(filter(None, (self._unplayed.pop(row["scenario"], None) for row in rows)))
        if new and self._expert:
            # The training does not depend on it, and must not end for it.
            with suppress(DrillyardError), naming_user_code():
                jobs = jobs_for(new, self._context.recipe.seed)
                for episode in self._context.task.play(jobs, self._expert):
                    self._returns[episode.scenario.id] = episode.total
        return [
            {**row, EXPERT_RETURN: self._returns[row["scenario"]]}
            if row["scenario"] in self._returns
            else row
            for row in rows
        ]

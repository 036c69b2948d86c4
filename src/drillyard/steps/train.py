"""Step 3: an optional warm start, then GRPO."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drillyard.errors import InputError
from drillyard.progress import say
from drillyard.steps.context import Context
from drillyard.steps.scenarios import TRAIN, VALIDATION, read_scenarios
from drillyard.store import Manifest
from drillyard.store.manifest import Record
from drillyard.store.store import key_for
from drillyard.training.checkpoints import Checkpoints
from drillyard.training.journal import Journal
from drillyard.training.launch import run_team

if TYPE_CHECKING:
    from drillyard.training.learner import Learner

WEIGHTS, START, SUMMARY = "weights", "start", "training.json"


class TrainingSummary(Record):
    steps: int
    device: str
    precision: str
    engine: str
    #: Why training ended early, if it did.
    stopped: str | None = None


def train(context: Context, scenarios: Manifest) -> Manifest:
    training = Training(context, scenarios)
    manifest = context.store.produce("train", training.inputs, training.run_on_this_machine)
    training.checkpoints.clear()
    if stopped := context.store.load(TrainingSummary, manifest, SUMMARY).stopped:
        say(f"  {stopped}")
    return manifest


class Training:
    """Heavy modules are imported late, since a reused step should not wait for torch."""

    def __init__(self, context: Context, scenarios: Manifest) -> None:
        self._context = context
        self._scenarios = scenarios
        recipe, parent = context.recipe, context.plan.parent
        self.inputs: dict[str, Any] = {
            "env": context.env_identity,
            "base": context.base_identity,
            "parent": parent and parent.train.digest_under(WEIGHTS),
            "four_bit": recipe.model.load_in_4bit,
            "scenarios": scenarios.digest_under(TRAIN),
            "validation": scenarios.digest_under(VALIDATION),
            "seed": recipe.seed,
            "decoding": recipe.decoding.model_dump(),
            "seats": recipe.env.model_dump(mode="json", include={"roles", "others"}),
            # A lower budget after running out of memory must find the same checkpoints.
            "compute": recipe.compute.arithmetic(),
            "train": recipe.train.model_dump(mode="json", exclude={"checkpoint_every", "tensorboard", "continue_from"}),
        }
        self.checkpoints = Checkpoints(context.store, key_for(self.inputs))

    def run_on_this_machine(self, folder: Path) -> None:
        from drillyard.models.hardware import count_processes

        context = self._context
        processes = count_processes(context.recipe.compute)
        if processes == 1:
            self.run(folder)
            return
        self._start()  # Once, before the workers look for it.
        arguments = ["-m", "drillyard.runs.worker", context.plan.run_id, str(folder)]
        run_team(arguments, processes, context.workspace.as_environment())

    def run(self, folder: Path) -> None:
        """This process's part. Only the leader of a team writes to the folder."""
        from drillyard.training.grpo import GrpoRun
        from drillyard.training.learner import Learner
        from drillyard.training.team import is_leader
        from drillyard.training.tensorboard import EventWriter

        context, store, start = self._context, self._context.store, self._start()
        drawn, validation = (read_scenarios(store, self._scenarios, name) for name in (TRAIN, VALIDATION))
        listeners = [context.report_training]

        def report(steps: Sequence[dict[str, float]]) -> None:
            for listener in listeners:
                listener(steps)

        with ExitStack() as stack:
            if context.recipe.train.tensorboard:
                events = EventWriter(context.workspace.home / "tensorboard" / context.recipe.name / context.plan.run_id)
                listeners.append(stack.enter_context(closing(events)).report)
            learner = stack.enter_context(Learner(context.recipe, context.base_folder, start))
            grpo = GrpoRun(learner, context.env, drawn, self.checkpoints, report, validation)
            journal = grpo.train(stack.enter_context(store.scratch()))
            del grpo  # It holds the model, which the learner is about to free.
            if is_leader():
                _write_result(learner, journal, start, folder)

    def _start(self) -> Path | None:
        """The weights at GRPO's step 0, unless they are the base's."""
        context, recipe, settings = self._context, self._context.recipe, self._context.recipe.train
        if context.plan.parent:
            return context.store.open(context.plan.parent.train, WEIGHTS)
        if not settings.warm_start_steps:
            return None
        teacher = getattr(context.env.scripts(), settings.warm_start_from)
        if teacher is None:
            raise InputError(
                f"train.warm_start_from is {settings.warm_start_from}, but the environment has no such script. "
                "Add it to scripts(), or set train.warm_start_steps: 0."
            )

        def build(folder: Path) -> None:
            from drillyard.training.learner import Learner
            from drillyard.training.warm_start import warm_start

            drawn = read_scenarios(context.store, self._scenarios, TRAIN)
            with Learner(recipe, context.base_folder) as learner:
                warm_start(learner.engine, learner.chat, context.env, teacher, drawn, settings, recipe.seed)
                learner.save(folder)

        read = {"warm_start_steps", "warm_start_from", "warm_start_learning_rate", "scenarios_per_step", "lora"}
        # Stored apart, so that a retry or a change of GRPO's settings does not repeat it.
        inputs = self.inputs | {"validation": None, "train": settings.model_dump(mode="json", include=read)}
        return context.store.open(context.store.produce("warm-start", inputs, build))


def _write_result(learner: "Learner", journal: Journal, start: Path | None, folder: Path) -> None:
    from drillyard.report.plots import plot_rewards

    settings = learner.recipe.train
    learner.save(folder / WEIGHTS)
    if start:
        shutil.copytree(start, folder / START)
    journal.write(folder)
    plot_rewards(journal.steps, folder / "reward_curve.png")
    stopped = None
    if len(journal.steps) < settings.steps:
        stopped = (
            f"Training stopped at step {len(journal.steps)} of {settings.steps}: for {settings.max_flat_steps} steps "
            "every group's rollouts scored alike, so there was nothing to learn from. Unless the task is solved, "
            "raise train.entropy_bonus or train.trl.temperature, or add train.warm_start_steps."
        )
    summary = TrainingSummary(
        steps=len(journal.steps),
        device=learner.hardware.device,
        precision=learner.hardware.precision,
        engine=learner.engine.name,
        stopped=stopped,
    )
    (folder / SUMMARY).write_bytes(summary.encode())

"""Step 3: an optional warm start, then GRPO."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drillyard.errors import InputError
from drillyard.progress import say
from drillyard.steps.context import Context
from drillyard.steps.scenarios import TRAIN, read_scenarios
from drillyard.store import Manifest
from drillyard.store.manifest import Record
from drillyard.store.store import key_for
from drillyard.training.checkpoints import Checkpoints

WEIGHTS, START, SUMMARY = "weights", "start", "training.json"


class TrainingSummary(Record):
    steps: int
    device: str
    precision: str
    engine: str
    #: Why training ended early, if it did.
    stopped: str | None = None


def train(context: Context, scenarios: Manifest) -> Manifest:
    recipe = context.recipe
    inputs = {
        "env": context.env_identity,
        "base": context.base_identity,
        "four_bit": recipe.model.load_in_4bit,
        "scenarios": scenarios.digest_under(TRAIN),
        "seed": recipe.seed,
        "decoding": recipe.decoding.model_dump(),
        "seats": recipe.env.model_dump(mode="json", include={"roles", "others"}),
        # A lower budget after running out of memory must find the same checkpoints.
        "compute": recipe.compute.model_dump(exclude={"token_budget"}),
        "train": recipe.train.model_dump(mode="json", exclude={"checkpoint_every"}),
    }
    checkpoints = Checkpoints(context.store, key_for(inputs))

    def build(folder: Path) -> None:
        start = _warm_start(context, scenarios, inputs) if recipe.train.warm_start_steps else None
        _grpo(context, scenarios, start, checkpoints, folder)
        if start:
            shutil.copytree(start, folder / START)

    manifest = context.store.produce("train", inputs, build)
    checkpoints.clear()
    if stopped := context.store.load(TrainingSummary, manifest, SUMMARY).stopped:
        say(f"  {stopped}")
    return manifest


def _warm_start(context: Context, scenarios: Manifest, inputs: Mapping[str, Any]) -> Path:
    """Stored apart, so that a retry or a change of GRPO's settings does not repeat it."""
    recipe, settings = context.recipe, context.recipe.train
    teacher = getattr(context.env.scripts(), settings.warm_start_from)
    if teacher is None:
        raise InputError(
            f"train.warm_start_from is {settings.warm_start_from}, but the environment has no such script. "
            "Add it to scripts(), or set train.warm_start_steps: 0."
        )

    def build(folder: Path) -> None:
        from drillyard.training.learner import Learner
        from drillyard.training.warm_start import warm_start

        drawn = read_scenarios(context.store, scenarios, TRAIN)
        with Learner(recipe, context.base_folder) as learner:
            warm_start(learner.engine, learner.chat, context.env, teacher, drawn, settings, recipe.seed)
            learner.save(folder)

    read = {"warm_start_steps", "warm_start_from", "warm_start_learning_rate", "scenarios_per_step", "lora"}
    warm_inputs = {**inputs, "train": settings.model_dump(mode="json", include=read)}
    return context.store.open(context.store.produce("warm-start", warm_inputs, build))


def _grpo(context: Context, scenarios: Manifest, start: Path | None, checkpoints: Checkpoints, folder: Path) -> None:
    # Imported late, since a reused step should not wait for torch.
    from drillyard.report.plots import plot_rewards
    from drillyard.training.grpo import GrpoRun
    from drillyard.training.learner import Learner

    settings = context.recipe.train
    drawn = read_scenarios(context.store, scenarios, TRAIN)
    with Learner(context.recipe, context.base_folder, start) as learner, context.store.scratch() as scratch:
        journal = GrpoRun(learner, context.env, drawn, checkpoints, context.report_training).train(scratch)
        learner.save(folder / WEIGHTS)
        engine = learner.engine.name
    journal.write(folder)
    plot_rewards(journal.steps, folder / "reward_curve.png")
    stopped = None
    if len(journal.steps) < settings.steps:
        stopped = (
            f"Training stopped at step {len(journal.steps)} of {settings.steps}: for {settings.max_flat_steps} steps "
            "every group's rollouts scored alike, so there was nothing to learn from. Unless the task is solved, "
            "raise train.entropy_bonus or train.trl.temperature, or add train.warm_start_steps."
        )
    precision = str(learner.hardware.dtype).removeprefix("torch.")
    summary = TrainingSummary(
        steps=len(journal.steps), device=learner.hardware.device, precision=precision, engine=engine, stopped=stopped
    )
    (folder / SUMMARY).write_bytes(summary.encode())

"""A whole training: the warm start, the method's steps and the form steps."""

import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from drillyard.core.progress import say
from drillyard.core.seeds import derive_seed
from drillyard.envs.adapters.rewarded_env import load_reward_models
from drillyard.storage.keys import Identified, keyed_inputs
from drillyard.storage.records.kinds import Kind
from drillyard.storage.records.manifest import Manifest
from drillyard.storage.records.training import START, SUMMARY, WEIGHTS, TrainingSummary
from drillyard.train import distributed, sharding
from drillyard.train.batch_sampler import TrainingTask
from drillyard.train.drift import (
    ANSWERS_FILE,
    AnswerInputs,
    DriftTerm,
    read_answers,
    record_answers,
)
from drillyard.train.form import teach_form
from drillyard.train.history import TrainingHistory
from drillyard.train.inputs import TrainingInputs
from drillyard.train.learner import Learner
from drillyard.train.trainer import Trainer
from drillyard.train.warm_start import LOSSES_FILE, TaughtTask, WarmStartInputs, warm_start


@dataclass(frozen=True)
class _Start:
    #: The weights before the method's first step, unless they are the starting model's.
    weights: Path | None
    warm_start_losses: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class _Trained:
    history: TrainingHistory
    planned_steps: int = 0
    #: The step that did best in validation, if that is not the last, and where its weights are.
    best_step: int | None = None
    best_weights: Path | None = None


def train(inputs: TrainingInputs, folder: Path) -> None:
    """Writes the trained weights and their history.

    Every process must call it, and only the first writes to its folder.
    """
    tasks = [
        TrainingTask(
            entry.task.value, entry.scenarios.value, entry.validation.value, entry.max_new_tokens
        )
        for entry in inputs.tasks
    ]
    drift = drift_term(inputs)
    start = _start(inputs, drift)
    checkpoint = inputs.attempt.checkpoint
    pauses = inputs.attempt.pause_at is not None
    # A checkpoint that one GPU wrote goes on as it began.
    shard = inputs.learner.compute.shard and (checkpoint is None or sharding.is_sharded(checkpoint))
    if inputs.train.steps:
        for entry in tasks:
            load_reward_models(entry.task.env, training=True)
    learner = Learner(inputs.learner, inputs.base.value, start.weights, shard=shard)
    with learner, inputs.store.scratch() as scratch:
        trained = _Trained(TrainingHistory())
        form_steps = 0
        if inputs.train.total_steps(sum(len(entry.scenarios) for entry in tasks)):
            trained = _take_steps(inputs, learner, tasks, drift, scratch, folder)
            if trained.best_step:
                learner.restore(trained.best_weights)
            if inputs.form_steps and not pauses:
                form_steps = teach_form(learner, tasks, inputs.train, drift)
        learner.save(distributed.on_rank_zero(folder / WEIGHTS))
        if pauses or not distributed.is_rank_zero():
            return
        if start.weights:
            shutil.copytree(start.weights, folder / START)
        trained.history.write(folder)
        summary = _summary(inputs, learner, start, trained, form_steps)
        (folder / SUMMARY).write_bytes(summary.encode())


def drift_term(inputs: TrainingInputs) -> DriftTerm | None:
    """The drift term, if there is one. Its answers are stored, so the model gives them once."""
    if not inputs.train.drift_weight:
        return None
    settings = inputs.learner
    asked = AnswerInputs(inputs.base, settings.decoding, settings.compute, inputs.system_prompt)
    stored = inputs.store.compute(Kind.EVERYDAY, record_answers, asked)
    answers = read_answers(inputs.store.open(stored, ANSWERS_FILE))
    return DriftTerm(answers, inputs.train.drift_weight, derive_seed(settings.seed, "drift"))


def _start(inputs: TrainingInputs, drift: DriftTerm | None) -> _Start:
    settings = inputs.train
    # A parent has had its warm start, so it gets another only in a supervised run.
    if inputs.parent and settings.steps:
        return _Start(inputs.parent.value)
    if not (settings.warm_start_steps or any(entry.examples for entry in inputs.tasks)):
        return _Start(inputs.parent.value if inputs.parent else None)

    optimiser = settings.trl.optim
    if optimiser and not optimiser.startswith("adamw_torch") and distributed.is_rank_zero():
        say(f"  The warm start takes AdamW. train.trl.optim: {optimiser} holds for train.steps.")
    taught = [
        TaughtTask(entry.task, entry.scenarios, entry.warm_start_from, entry.examples)
        for entry in inputs.tasks
    ]
    warm_inputs = WarmStartInputs(
        learner=replace(inputs.learner, has_reference=False),
        base=inputs.base,
        parent=inputs.parent,
        tasks=taught,
        steps=settings.warm_start_steps,
        batch_size=settings.scenarios_per_step,
        learning_rate=settings.warm_start_learning_rate,
        drift=Identified((settings.drift_weight, inputs.system_prompt), lambda: drift),
    )
    stored = _stored_warm_start(inputs, warm_inputs)
    losses = json.loads(inputs.store.open(stored, LOSSES_FILE).read_bytes())
    return _Start(inputs.store.open(stored, WEIGHTS), losses)


def _stored_warm_start(inputs: TrainingInputs, warm_inputs: WarmStartInputs) -> Manifest:
    """It is stored apart, so that neither a retry nor other later steps repeat it.

    The first process sends the others the result, and before that None if it needs their help.
    """

    def send(message: Manifest | None) -> Manifest | None:
        return distributed.from_leader(message, distributed.size())

    def build(folder: Path) -> None:
        send(None)
        warm_start(warm_inputs, folder)

    if distributed.is_rank_zero():
        key = keyed_inputs(warm_start, warm_inputs)
        stored = send(inputs.store.produce(Kind.WARM_START, key, build))
    else:
        stored = send(None)
        if stored is None:
            with inputs.store.scratch() as unused:
                warm_start(warm_inputs, unused)
            stored = send(None)
    assert stored is not None
    return stored


def _take_steps(
    inputs: TrainingInputs,
    learner: Learner,
    tasks: list[TrainingTask],
    drift: DriftTerm | None,
    scratch: Path,
    folder: Path,
) -> _Trained:
    """Takes the method's steps, and writes their validation log into the folder."""
    attempt, choice = inputs.attempt, inputs.choice.value
    trainer = Trainer(learner, tasks, inputs.train, choice, scratch, attempt.journal, drift)
    if attempt.checkpoint:
        # Returns under two rewards cannot be compared, so validation then begins again.
        trainer.resume(attempt.checkpoint, keeps_validation=attempt.code_change is None)
    if attempt.code_change:
        trainer.history.code_changes.append(attempt.code_change)
    history = trainer.run(attempt.pause_at)
    validation = trainer.validation
    if distributed.is_rank_zero():
        validation.write(folder, with_weights=False)
    best_step = validation.log.best_step
    if best_step == len(history.steps):
        best_step = None  # The last weights are the best, so there is nothing to restore.
    best_weights = distributed.on_rank_zero(validation.best_weights)
    return _Trained(history, trainer.steps, best_step, best_weights)


def _summary(
    inputs: TrainingInputs, learner: Learner, start: _Start, trained: _Trained, form_steps: int
) -> TrainingSummary:
    history, choice = trained.history, inputs.choice.value
    done = len(history.steps)
    stopped = None
    if done < trained.planned_steps:
        stopped = f"Training stopped at step {done} of {trained.planned_steps}: {history.stopped}"
    return TrainingSummary(
        steps=done,
        device=learner.hardware.device,
        precision=learner.hardware.precision,
        engine=learner.engine.name,
        sampler=history.sampler,
        stopped=stopped,
        warm_start_losses=start.warm_start_losses,
        method=history.method,
        automatic=choice.automatic,
        optimiser=choice.optimiser if trained.planned_steps else None,
        best_step=trained.best_step,
        form_steps=form_steps,
        code_changes=history.code_changes,
    )

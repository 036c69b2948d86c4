"""Feeding the loop a method's batches, and logging, validating and saving between its steps."""

import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainerState

from drillyard.core.errors import ServiceError
from drillyard.core.metric_names import VALIDATION_PREFIX, steps_of_task
from drillyard.core.progress import progress, say
from drillyard.core.recipe.training import TrainSettings
from drillyard.engine.models.hardware import HeapTrimmer
from drillyard.engine.sampler import Sampler
from drillyard.envs.rollout.records import transcript
from drillyard.envs.task import Trajectory
from drillyard.storage.records.transcripts import LEARNER, TRAINING, VALIDATION
from drillyard.train import distributed, saved_state
from drillyard.train.batch_sampler import Share, TrainingTask, shares_of, task_of, told_apart
from drillyard.train.dagger import Dagger
from drillyard.train.drift import DriftTerm
from drillyard.train.grpo import Grpo
from drillyard.train.history import Journal, TrainingHistory
from drillyard.train.learner import Learner
from drillyard.train.loop import Loop, Step
from drillyard.train.method import Batch, Method
from drillyard.train.metrics import play_metrics
from drillyard.train.optimiser import Optimiser
from drillyard.train.ranking import Ranking
from drillyard.train.rollout_log import rollout_row
from drillyard.train.search import PLAYS_EVERY, Search, survey
from drillyard.train.trackers import reporting_to_trackers
from drillyard.train.validation import Validation
from drillyard.train.weight_sync import start_sampler
from drillyard.train.whitening import whiten

if TYPE_CHECKING:
    from drillyard.storage.records.plan import Choice

#: A checkpoint is also saved after the first step that ends this long after the last checkpoint.
CHECKPOINT_SECONDS = 15 * 60
#: Validation rounds that lie this many steps apart each have a checkpoint before them.
SAVED_BEFORE_FROM = 10
#: How many of each step's episodes the history holds. The journal gets all.
LOGGED_ROLLOUTS = 2
#: Below this form loss, in nats a token, a model is taken to need no grammar.
FORM_LEARNT = 0.1


class Trainer:
    """The steps of `train.method` on some tasks, with validation and checkpoints.

    Its saved state is the weights, the optimiser, the history and the validation log.
    """

    def __init__(
        self,
        learner: Learner,
        tasks: Sequence[TrainingTask],
        train: TrainSettings,
        choice: "Choice",
        scratch: Path,
        journal: Journal | None = None,
        drift: DriftTerm | None = None,
    ) -> None:
        tasks = told_apart(tasks)
        self._learner = learner
        self._tasks = tasks
        self._train = train
        self._scratch = scratch
        self._journal = journal or Journal()
        scenarios = sum(len(entry.scenarios) for entry in tasks)
        self.steps = train.total_steps(scenarios)
        validates = any(entry.validation for entry in tasks)
        self._validate_every = train.validation_interval(scenarios) if validates else 0

        self.history = TrainingHistory(method=choice.method)
        self.validation = Validation(tasks, learner.settings.seed, scratch, learner.save)
        self._method = self._build_method(choice)
        self._optimiser = Optimiser.for_training(learner, train, choice.optimiser, self.steps)
        self._loop = Loop(learner, self._method, self._optimiser, drift, train.trl.num_iterations)
        self._saved_step = 0
        self._saved_at = time.monotonic()
        #: What the latest batch's episodes came to.
        self._play_metrics: dict[str, float] = {}
        # A training pass needs no cache. The config of a full set of weights then says so too.
        learner.engine.model.config.use_cache = False
        learner.fix_reference()
        saved_state.seed_generators(learner.settings.seed)

    def run(self, pause_at: int | None = None) -> TrainingHistory:
        """Trains to the end, or else up to the first checkpoint from step `pause_at` on."""
        done = len(self.history.steps)
        heap = HeapTrimmer()
        with ExitStack() as cleanup:
            report = cleanup.enter_context(
                reporting_to_trackers(
                    self._learner, self._train, self._journal.name, self._state, self._scratch
                )
            )
            self._sync = start_sampler(self._learner, self._train, self.history.method, cleanup)
            self.history.sampler = self._sync.sampler.name
            if self._validate_every and not done:
                self.validation.play_baselines()
                self._validate(0, {})
            advance = cleanup.enter_context(progress("train", self.steps, done))
            cleanup.enter_context(self._loop.preemption.listening())
            cleanup.push(self._save_if_stopped)

            batches = map(self._collect, count(done // self._train.trl.num_iterations + 1))
            for step in self._loop.run(batches, self.steps, done):
                metrics = self._record(step)
                heap.after_step()
                if distributed.is_rank_zero():
                    self._journal.report(self.history.steps)
                    report(metrics)
                    advance(note=_progress_note(self.history.steps, self._tasks))
                # The result is stored next. Resuming from its step would train one step more.
                if self.history.stopped or step.number == self.steps:
                    break
                pauses = pause_at is not None and step.number >= pause_at
                if self._checkpoint_is_due(step.number, pauses=pauses):
                    self.save()
                    if pauses:
                        break
        return self.history

    def save(self) -> None:
        """Stores a checkpoint of the last whole step. Every process must call it."""
        step = len(self.history.steps)
        folder = self._scratch / f"checkpoint-{step}"
        saved_state.save(folder, step, self._learner, self._optimiser)
        if distributed.is_rank_zero():
            self.history.write(folder)
            self.validation.write(folder, with_weights=True)
            try:
                self._journal.save_checkpoint(step, folder)
            except ServiceError as error:
                say(f"  Warning: the checkpoint of step {step} was not stored. {error}")
        shutil.rmtree(folder)
        self._saved_step = step
        self._saved_at = time.monotonic()

    def resume(self, checkpoint: Path, *, keeps_validation: bool = True) -> None:
        """Takes up the saved state. Every process must call it."""
        saved_state.load(checkpoint, self._learner, self._optimiser)
        self.history.read(checkpoint)
        if keeps_validation:
            self.validation.read(checkpoint)
        self._saved_step = len(self.history.steps)

    def _build_method(self, choice: "Choice") -> Method[Any]:
        chat = self._learner.chat
        if choice.method == "grpo":
            return Grpo(self._train, self.steps, self.history, plain=not choice.credits_turns)
        if choice.method == "dagger":
            return Dagger(chat)
        grammars = self._learner.engine.grammars
        ranks_episodes = choice.ranks_episodes
        if not choice.may_search:
            return Ranking(self._train, chat, grammars, ranks_episodes=ranks_episodes)
        seed, trained_on = self._learner.settings.seed, self.steps * self._train.scenarios_per_step
        guidance = {
            entry.task.name: survey(entry, seed, trained_on, reward_alone=not choice.automatic)
            for entry in self._tasks
        }
        searched = [entry for entry in self._tasks if guidance[entry.task.name]]
        if searched:
            whiten(self._learner, searched)
        return Search(
            self._train, chat, grammars, self.steps, guidance, ranks_episodes=ranks_episodes
        )

    def _collect(self, number: int) -> Batch:
        """The batch of that number, from each task's share of scenarios."""
        size, seed = self._train.scenarios_per_step, self._learner.settings.seed
        self._method.begin_batch()
        with self._sync.with_current_weights() as sampler:
            experiences = [
                self._loop.preemption.attempt(partial(self._play, share, sampler))
                for share in shares_of(self._tasks, size, seed, number)
            ]
        return sum(map(self._method.credit, experiences), Batch())

    def _play(self, share: Share, sampler: Sampler) -> object:
        method = self._method
        max_new_tokens = share.max_new_tokens or self._train.max_new_tokens
        policy = self._learner.policy(sampler, max_new_tokens, method.temperature, method.cutoff)
        with share.task.scoring_for("training", self._state()), self._learner.in_step(sampler):
            return method.collect(share, policy)

    def _record(self, step: Step) -> dict[str, float]:
        """Adds the step to the history, after any validation. It may stop the training."""
        batch = step.update.batch
        samples = []
        if step.is_fresh:
            episodes = self._method.episodes(batch, step.update.scores(), step.number)
            played = [episode for policy, episode in episodes if policy == LEARNER]
            self._play_metrics = play_metrics(played)
            own_samples = [
                _with_task(transcript(episode), episode) for episode in played[:LOGGED_ROLLOUTS]
            ]
            samples = distributed.gather(own_samples)[:LOGGED_ROLLOUTS]
            self._keep_episodes(step.number, TRAINING, episodes, batch.turn_credit)
        groups = {"flat_share": batch.totals.flat_share, "unscored": batch.totals.unscored}
        metrics = groups | dict(batch.metrics) | self._play_metrics | step.metrics

        flat_steps = self.history.flat_streak() + 1 if batch.totals.flat_share == 1 else 0
        if flat_steps >= self._train.max_flat_steps:
            self.history.stopped = self._flat_reason()
        interval = self._validate_every
        if interval and (self._is_last(step.number) or step.number % interval == 0):
            metrics |= self._validate(step.number, metrics)
        self.history.add(step.number, metrics, samples)
        return metrics

    def _validate(self, step: int, metrics: dict[str, float]) -> dict[str, float]:
        """Plays a round after the step with these metrics, and returns the round's own."""
        learner = self._learner
        with self._sync.with_current_weights() as sampler, learner.in_step(sampler):
            policy = learner.policy(sampler, self._train.max_new_tokens)
            episodes = self.validation.play(policy)
        played = list(episodes.values())
        self.validation.add_round(
            step,
            episodes,
            seconds=sum(past.get("step_seconds", 0.0) for past in [*self.history.steps, metrics]),
            publishable=self._has_form(played, metrics),
            is_last=self._is_last(step),
        )
        fall = self.validation.collapse()
        if fall:
            self.history.stopped = f"it has collapsed, as {fall}. Lower train.learning_rate."
        self._keep_episodes(step, VALIDATION, [(LEARNER, episode) for episode in played], {})
        return play_metrics(played, VALIDATION_PREFIX)

    def _has_form(self, played: Sequence[Trajectory], metrics: dict[str, float]) -> bool:
        """Whether the model can do without the grammar, as far as training is to teach it that."""
        rows = [transition.answer.row for episode in played for transition in episode.transitions]
        constrained = any(distributed.gather(row.constrained for row in rows if row))
        if self.history.method == "grpo" and constrained and self._train.form_weight:
            return metrics.get("form_loss", FORM_LEARNT) < FORM_LEARNT
        return True

    def _keep_episodes(
        self,
        step: int,
        set_name: str,
        episodes: Sequence[tuple[str, Trajectory]],
        turn_credit: Mapping[int, Sequence[float | None]],
    ) -> None:
        rows = distributed.gather(
            rollout_row(policy, episode, turn_credit.get(id(episode), ()))
            for policy, episode in episodes
        )
        if distributed.is_rank_zero():
            self._journal.add_episodes(step, set_name, rows)

    def _checkpoint_is_due(self, step: int, *, pauses: bool) -> bool:
        # A checkpoint holds no rollouts, so it waits for the last iteration on a batch.
        iterations = self._train.trl.num_iterations
        if step % iterations:
            return False
        every = self._train.checkpoint_every
        every += -every % iterations
        is_overdue = any(
            distributed.gather([time.monotonic() - self._saved_at > CHECKPOINT_SECONDS])
        )
        # A failure in a validation round can save nothing, since its step is half done.
        interval = self._validate_every
        precedes_round = interval >= SAVED_BEFORE_FROM and any(
            coming % interval == 0 or coming == self.steps
            for coming in range(step + 1, step + iterations + 1)
        )
        return pauses or step % every == 0 or is_overdue or precedes_round

    def _save_if_stopped(self, *_: object) -> None:
        """Saves the last whole step, if all processes have given up the one after it."""
        if self._loop.preemption.stopped and len(self.history.steps) > self._saved_step:
            self._learner.engine.model.zero_grad()
            self.save()

    def _is_last(self, step: int) -> bool:
        return step == self.steps or self.history.stopped is not None

    def _state(self) -> TrainerState:
        """The progress so far, in the form that TRL's rewards and transformers' trackers read."""
        done = len(self.history.steps)
        return TrainerState(
            global_step=done,
            max_steps=self.steps,
            epoch=done / self.steps,
            num_train_epochs=1,
            log_history=list(self.history.steps),
            is_local_process_zero=distributed.rank() % distributed.local_size() == 0,
            is_world_process_zero=distributed.is_rank_zero(),
        )

    def _flat_reason(self) -> str:
        limit = self._train.max_flat_steps
        advice = "make the reward depend on the answer"
        if self.history.method == "grpo":
            advice = "add train.warm_start_steps, or pay for progress towards the goal"
        hottest = max(step.get("heat", 1.0) for step in [{}, *self.history.steps[-limit:]])
        effort = f", even at {hottest:.1f} times the temperature" if hottest > 1 else ""
        return (
            f"for {limit} steps every group's rollouts scored alike{effort}, so there "
            f"was nothing to learn from. Unless the task is solved, {advice}."
        )


def _with_task(row: dict[str, Any], episode: Trajectory) -> dict[str, Any]:
    task = task_of(episode.scenario)
    return row | {"task": task} if task else row


def _progress_note(steps: Sequence[dict[str, float]], tasks: Sequence[TrainingTask]) -> str:
    """Each task's latest reward. Under a search, the model does not play in every step."""
    notes = []
    for entry in tasks:
        own = steps_of_task(steps[-PLAYS_EVERY:], entry.task.name)
        rewards = [float("nan"), *(step["reward"] for step in own if "reward" in step)]
        label = entry.task.name if len(tasks) > 1 else "reward"
        notes.append(f"{label} {rewards[-1]:+.3f}")
    return f"{', '.join(notes)}, flat {steps[-1]['flat_share']:.0%}"

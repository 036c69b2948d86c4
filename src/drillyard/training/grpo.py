"""The GRPO run: rollouts for each step, its metrics, validation, and when to stop."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from drillyard.engine.sampler import Sampler
from drillyard.envs import Environment, Scenario
from drillyard.errors import ServiceError
from drillyard.metric_names import VALIDATION_PREFIX
from drillyard.models.policy import model_policy
from drillyard.progress import Advance, progress, say
from drillyard.rollout.loop import play_jobs
from drillyard.rollout.records import transcript
from drillyard.rollout.trajectory import Trajectory
from drillyard.seeds import derive_seed
from drillyard.training import distributed
from drillyard.training.advantages import Example, build_batch, episodes_of
from drillyard.training.batch_sampler import step_scenarios
from drillyard.training.checkpoints import Checkpoints
from drillyard.training.history import TrainingHistory
from drillyard.training.learner import Learner
from drillyard.training.metrics import play_metrics
from drillyard.training.rollout_sampler import start_sampler
from drillyard.training.trl_trainer import TreeGRPOTrainer, grpo_config
from drillyard.training.update import cutoff_of

_OF_UPDATE = (
    *("loss", "grad_norm", "learning_rate", "entropy", "kl", "clipped_rate", "form_loss", "drift"),
    *("sampler_gap", "sampler_weight", "sampler_bounded_rate"),
)


class GrpoRun(TrainerCallback):
    def __init__(
        self,
        learner: Learner,
        env: Environment,
        scenarios: Sequence[Scenario],
        checkpoints: Checkpoints,
        report: Callable[[Sequence[dict[str, float]]], None],
        validation: Sequence[Scenario] = (),
    ) -> None:
        self._learner = learner
        self._recipe = learner.recipe
        self._env = env
        self._scenarios = scenarios
        self._validation = validation
        self._checkpoints = checkpoints
        self._report = report
        self._history = TrainingHistory()
        self._metrics: dict[str, float] = {}
        self._samples: list[dict[str, Any]] = []
        self._started = 0.0
        self._advance: Advance = lambda **_: None

    def train(self, scratch: Path, checkpoint: Path | None = None) -> TrainingHistory:
        learner, steps = self._learner, self._recipe.train.total_steps(len(self._scenarios))
        if checkpoint:
            self._history = TrainingHistory.read(checkpoint)
        trainer = TreeGRPOTrainer(
            learner, grpo_config(self._recipe, learner.hardware, steps, scratch), self._collect, [self]
        )
        self._attempt = trainer.preemption.attempt
        with ExitStack() as cleanup:
            self._sampler = start_sampler(learner, trainer.accelerator, cleanup)
            self._history.sampler = self._sampler.name
            self._advance = cleanup.enter_context(progress("train", steps, len(self._history.steps)))
            with trainer.preemption.listening():
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return self._history

    def _collect(self, number: int) -> list[Example]:
        recipe, train, started = self._recipe, self._recipe.train, time.perf_counter()
        chosen = step_scenarios(self._scenarios, train.scenarios_per_step, recipe.seed, number)
        jobs = distributed.own_share([(scenario, sample) for scenario in chosen for sample in range(train.group_size)])
        seed, every_seat = derive_seed(recipe.seed, number), recipe.env.others == "model"

        def roll_out(sampler: Sampler) -> list[Trajectory]:
            policy = model_policy(sampler, self._learner.chat, recipe, temperature=train.trl.temperature)
            with self._learner.in_step(sampler):
                return play_jobs(
                    self._env, replace(policy, cutoff=cutoff_of(train.trl)), jobs, seed=seed, every_seat=every_seat
                )

        with self._sampler.current() as sampler:
            played = self._attempt(lambda: roll_out(sampler))
        seats = {seat for seat, role in self._env.seats.items() if not recipe.env.roles or role in recipe.env.roles}
        episodes = distributed.gather(episodes_of(played, seats))
        batch = build_batch(episodes, train.trl.scale_rewards, form=self._form_is_due())
        self._metrics = play_metrics(played) | {"flat_share": batch.flat_share, "unscored": batch.unscored}
        self._metrics["sample_seconds"] = time.perf_counter() - started
        self._samples = distributed.gather(map(transcript, played[: train.logged_rollouts]))[: train.logged_rollouts]
        return batch.examples

    def _form_is_due(self) -> bool:
        """Whether this step has the form term.

        Learning the form from scratch makes a model surer of all its choices, which ends its exploring. So without a
        warm start the term waits for the second half of the training, or until the training is about to stop.
        """
        train, history = self._recipe.train, self._history
        late = 2 * len(history.steps) >= train.total_steps(len(self._scenarios))
        stopping = 2 * history.flat_streak() >= train.max_flat_steps
        return bool(train.form_weight and (train.warm_start_steps or train.warm_start_file or late or stopping))

    def _validate(self) -> dict[str, float]:
        self._learner.engine.model.eval()
        with self._sampler.current() as sampler, self._learner.in_step(sampler):
            policy = model_policy(sampler, self._learner.chat, self._recipe)
            played = policy.play(self._env, distributed.own_share(self._validation), seed=self._recipe.seed)
        return {VALIDATION_PREFIX + name: value for name, value in play_metrics(played).items()}

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        # A later iteration on the same rollouts samples nothing.
        self._started, self._samples, self._metrics["sample_seconds"] = time.perf_counter(), [], 0.0

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        metrics = self._metrics | {
            name: value for name, value in logs.items() if name in _OF_UPDATE and value is not None
        }
        metrics["step_seconds"] = time.perf_counter() - self._started
        if self._validation and state.global_step % self._recipe.train.validate_every == 0:
            metrics |= self._validate()
        logs.update(metrics)
        self._history.add(state.global_step, metrics, self._samples)
        if distributed.is_rank_zero():
            self._report(self._history.steps)
            self._advance(note=f"reward {metrics.get('reward', float('nan')):+.3f}, flat {metrics['flat_share']:.0%}")
        if self._history.flat_streak() >= self._recipe.train.max_flat_steps:
            control.should_training_stop = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_save = False  # The result itself is stored next.

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Resuming from the step that ended the run would train one step more.
        if control.should_training_stop or not distributed.is_rank_zero():
            return
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        self._history.write(folder)
        try:
            self._checkpoints.save(state.global_step, folder)
        except ServiceError as error:
            say(f"  Warning: the checkpoint of step {state.global_step} was not stored. {error}")
        shutil.rmtree(folder)

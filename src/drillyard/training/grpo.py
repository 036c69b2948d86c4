"""The GRPO run: rollouts for each step, its metrics, validation, and when to stop."""

import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from drillyard.engine.base import Engine
from drillyard.envs import Environment, Scenario
from drillyard.errors import ServiceError
from drillyard.metric_names import VALIDATION_PREFIX
from drillyard.models.policy import model_policy
from drillyard.progress import Advance, progress, say
from drillyard.rollout.loop import play
from drillyard.rollout.records import transcript
from drillyard.seeds import derive_seed
from drillyard.training import distributed
from drillyard.training.advantages import Example, build_batch
from drillyard.training.batch_sampler import step_scenarios
from drillyard.training.checkpoints import Checkpoints
from drillyard.training.history import TrainingHistory
from drillyard.training.learner import Learner
from drillyard.training.metrics import play_metrics
from drillyard.training.trl_trainer import TreeGRPOTrainer, grpo_config
from drillyard.training.vllm_sampler import VllmSampler

_FROM_TRL = ("loss", "grad_norm", "learning_rate", "entropy", "kl")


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
        self._sampler: Engine = learner.engine
        self._history = TrainingHistory()
        self._metrics: dict[str, float] = {}
        self._samples: list[dict[str, Any]] = []
        self._started = 0.0
        self._advance: Advance = lambda **_: None

    def train(self, scratch: Path) -> TrainingHistory:
        train, learner = self._recipe.train, self._learner
        if checkpoint := self._checkpoints.latest():
            self._history = TrainingHistory.read(checkpoint)
        config = grpo_config(train, learner.hardware, self._recipe.seed, scratch)
        trainer = TreeGRPOTrainer(
            learner.engine, learner.chat.tokenizer, config, self._collect, train.entropy_bonus, [self]
        )
        self._attempt = trainer.preemption.attempt
        if train.vllm:
            self._sampler = VllmSampler.start(learner.engine, learner.chat.tokenizer, trainer.accelerator, train.vllm)
        with trainer.preemption.listening(), progress("train", train.steps, len(self._history.steps)) as self._advance:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return self._history

    def _collect(self, step: int) -> list[Example]:
        recipe, train = self._recipe, self._recipe.train
        self._started = time.perf_counter()
        self._sampler.reset_cache()
        chosen = distributed.own_share(step_scenarios(self._scenarios, train.scenarios_per_step, recipe.seed, step))
        policy = model_policy(self._sampler, self._learner.chat, recipe, temperature=train.trl.temperature)
        seed, every_seat = derive_seed(recipe.seed, step), recipe.env.others == "model"
        played = self._attempt(
            lambda: play(self._env, policy, chosen, seed=seed, samples=train.group_size, every_seat=every_seat)
        )
        seats = {seat for seat, role in self._env.seats.items() if not recipe.env.roles or role in recipe.env.roles}
        batch = build_batch(played, train.trl.scale_rewards, seats, distributed.gather)
        self._metrics = play_metrics(played) | {"flat_share": batch.flat_share, "unscored": batch.unscored}
        self._metrics["sample_seconds"] = time.perf_counter() - self._started
        self._samples = distributed.gather(map(transcript, played[: train.logged_rollouts]))[: train.logged_rollouts]
        return batch.examples

    def _validate(self) -> dict[str, float]:
        self._learner.engine.model.eval()
        self._sampler.reset_cache()
        policy = model_policy(self._sampler, self._learner.chat, self._recipe)
        played = policy.play(self._env, distributed.own_share(self._validation), seed=self._recipe.seed)
        return {VALIDATION_PREFIX + name: value for name, value in play_metrics(played).items()}

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        metrics = self._metrics | {name: logs[name] for name in _FROM_TRL if logs.get(name) is not None}
        metrics["step_seconds"] = time.perf_counter() - self._started
        if self._validation and state.global_step % self._recipe.train.validate_every == 0:
            metrics |= self._validate()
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

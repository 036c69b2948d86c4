"""The GRPO run: rollouts for each step, its metrics, and when to stop."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from drillyard.envs import Environment, Scenario
from drillyard.models.policy import model_policy
from drillyard.progress import Advance, progress
from drillyard.rollout.loop import play
from drillyard.rollout.records import transcript
from drillyard.rollout.trajectory import Trajectory
from drillyard.seeds import derive_seed
from drillyard.training.advantages import Batch, Example, build_batch
from drillyard.training.checkpoints import Checkpoints
from drillyard.training.curriculum import step_scenarios
from drillyard.training.journal import Journal
from drillyard.training.learner import Learner
from drillyard.training.trl_trainer import TreeGRPOTrainer, grpo_config

_FROM_TRL = ("loss", "grad_norm", "learning_rate", "entropy", "kl")


class GrpoRun(TrainerCallback):
    def __init__(
        self,
        learner: Learner,
        env: Environment,
        scenarios: Sequence[Scenario],
        checkpoints: Checkpoints,
        report: Callable[[Sequence[dict[str, float]]], None],
    ) -> None:
        self._learner = learner
        self._recipe = learner.recipe
        self._env = env
        self._scenarios = scenarios
        self._checkpoints = checkpoints
        self._report = report
        self._journal = Journal()
        self._metrics: dict[str, float] = {}
        self._samples: list[dict[str, Any]] = []
        self._started = 0.0
        self._advance: Advance = lambda **_: None

    def train(self, scratch: Path) -> Journal:
        train, learner = self._recipe.train, self._learner
        if checkpoint := self._checkpoints.latest():
            self._journal = Journal.read(checkpoint)
        config = grpo_config(train, learner.hardware, self._recipe.seed, scratch)
        trainer = TreeGRPOTrainer(
            learner.engine, learner.chat.tokenizer, config, self._collect, train.entropy_bonus, [self]
        )
        with progress("train", train.steps, len(self._journal.steps)) as self._advance:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return self._journal

    def _collect(self, step: int) -> list[Example]:
        train, seed = self._recipe.train, self._recipe.seed
        self._started = time.perf_counter()
        chosen = step_scenarios(self._scenarios, train.scenarios_per_step, seed, step)
        policy = model_policy(self._learner.engine, self._learner.chat, self._recipe, temperature=train.trl.temperature)
        every_seat = self._recipe.env.others == "model"
        played = play(
            self._env, policy, chosen, seed=derive_seed(seed, step), samples=train.group_size, every_seat=every_seat
        )
        roles = self._recipe.env.roles
        seats = {seat for seat, role in self._env.seats.items() if roles is None or role in roles}
        batch = build_batch(played, train.trl.scale_rewards, seats)
        self._metrics = rollout_metrics(played, batch) | {"sample_seconds": time.perf_counter() - self._started}
        self._samples = [transcript(trajectory) for trajectory in played[:2]]
        return batch.examples

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        metrics = self._metrics | {name: logs[name] for name in _FROM_TRL if name in logs}
        metrics["step_seconds"] = time.perf_counter() - self._started
        self._journal.add(state.global_step, metrics, self._samples)
        self._report(self._journal.steps)
        self._advance(note=f"reward {metrics.get('reward', float('nan')):+.3f}, flat {metrics['flat_share']:.0%}")
        if self._journal.flat_streak() >= self._recipe.train.max_flat_steps:
            control.should_training_stop = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_save = False  # The result itself is stored next.

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Resuming from the step that ended the run would train one step more.
        if not control.should_training_stop:
            folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
            self._journal.write(folder)
            self._checkpoints.save(state.global_step, folder)


def rollout_metrics(played: Sequence[Trajectory], batch: Batch) -> dict[str, float]:
    rows = [example.row for example in batch.examples]
    turns = sum(len(trajectory.exchanges) for trajectory in played)
    series: dict[str, list[float]] = {
        "reward": [trajectory.total for trajectory in played if trajectory.total is not None],
        "completion_tokens": [len(row.sampled) for row in rows],
        "truncated_rate": [not row.finished for row in rows],
        "out_of_turns_rate": [trajectory.ran_out_of == "turns" for trajectory in played],
        "out_of_context_rate": [trajectory.ran_out_of == "context" for trajectory in played],
    }
    for trajectory in played:
        for name, value in trajectory.parts.items():
            series.setdefault(f"reward_part/{name}", []).append(value)
    return {name: fmean(values) for name, values in series.items() if values} | {
        "flat_share": batch.flat_share,
        "unscored": batch.unscored,
        "invalid_rate": sum(trajectory.invalid_turns for trajectory in played) / max(1, turns),
    }

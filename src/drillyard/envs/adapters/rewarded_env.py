"""The rewards that a task's options name: loading them, and scoring answers with them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace
from typing import Any, ClassVar

from drillyard.core.errors import InputError
from drillyard.envs.adapters.columns import (
    TEXT_SUFFIX,
    cell_text,
    cell_values,
)
from drillyard.envs.adapters.judge import Judge
from drillyard.envs.adapters.reward_settings import RewardSettings
from drillyard.envs.adapters.rewards import Reward
from drillyard.envs.adapters.scoring import Batch, score_batch
from drillyard.envs.boundary import Boundary
from drillyard.envs.protocol import Environment, Outcome
from drillyard.envs.task import Stage
from drillyard.envs.tracing import TRACE


class RewardedEnv(Environment):
    """An environment whose rewards are functions, judges and reward models."""

    #: The arguments that rewards get as they are, since they may not bear copying.
    live_arguments: ClassVar[tuple[str, ...]] = ()
    #: Set by the run: the base model's token ids for a text.
    encode: Callable[[str], list[int]]
    #: Set by the run: answers begin with a thought.
    reasons = False
    #: Set by the run: a function that scores a prompt and a completion with a reward model.
    reward_model: Callable[[RewardSettings], Callable[[Any, Any], float]]
    #: Set by the run: the size of a group in training, and the number of its steps.
    group_size = 8
    steps = 1

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.rewards: list[Reward] = []
        for settings in options.reward:
            reward = Reward.load(settings) if settings.function else self._built_in(settings)
            if any(other.name == reward.name for other in self.rewards):
                reward = replace(reward, name=f"{reward.name}_{len(self.rewards) + 1}")
            self.rewards.append(reward)
        self.version = "".join(reward.installed for reward in self.rewards)
        self.stage: Stage = "judging"
        #: What rewards get as `trainer_state` during training.
        self.trainer_state: Any = None
        #: The names of the rewards whose value for an answer depends on the others in its batch.
        self.relative = {
            reward.name for reward in self.rewards if reward.training_only and not reward.built_in
        }

    def _built_in(self, settings: RewardSettings) -> Reward:
        """A judge or a reward model."""

        def by_model(prompts: list[Any], completions: list[Any]) -> list[float]:
            return list(map(self.reward_model(settings), prompts, completions))

        if settings.judge:
            columns = settings.judge.columns
            if columns is None:
                columns = (self._answer_column,) if self._answer_column else ()
            judge = Judge(settings.judge, columns, lambda: Boundary.of(self))
            reward = Reward("judge", judge, dict.fromkeys(columns, True))
        else:
            reward = Reward.of("reward_model", by_model)
        return replace(
            reward,
            weight=settings.weight,
            reads_thought=bool(settings.thought),
            training_only=settings.training_only,
            built_in=True,
        )

    @property
    def _answer_column(self) -> str | None:
        """Only a dataset has one."""
        return getattr(self.options, "answer_column", None)

    @property
    def gate_rewards(self) -> list[Reward]:
        """The rewards that evaluation and the gate go by."""
        return [reward for reward in self.rewards if not reward.training_only]

    def require_a_reward_for_the_gate(self) -> None:
        if not self.gate_rewards:
            raise InputError(
                "Every reward is training_only, which leaves the gate nothing to judge by. "
                "Add another."
            )

    @property
    def is_costly(self) -> bool:
        """Whether a judge, a reward model or a server that a function calls scores the answers."""
        return TRACE.connected or any(reward.built_in for reward in self.rewards)

    def asks_for(self, argument: str) -> bool:
        return any(argument in (*reward.asks, *reward.constants) for reward in self.rewards)

    def call_rewards(
        self,
        rewards: Sequence[Reward],
        rows: Sequence[Mapping[str, Any]],
        texts: Sequence[str],
        thoughts: Sequence[str],
        **given: list[Any],
    ) -> list[Outcome]:
        """Scores a batch of answers, each with its row. Rewards are also `given` these lists."""
        values = list(map(cell_values, rows))
        names = list(values[0])
        columns = {name: [row.get(name) for row in values] for name in names if name != "prompt"}
        if self.options.prompt_column != "prompt":
            columns[self.options.prompt_column] = [row["prompt"] for row in rows]
        typed = {name + TEXT_SUFFIX: [cell_text(row, name) for row in rows] for name in names}
        by_row = groupby(range(len(rows)), lambda position: id(rows[position]))
        batch = Batch(
            arguments=columns | given,
            extras=typed | {"thoughts": thoughts},
            texts=texts,
            thoughts=thoughts if self.reasons else None,
            groups=[list(positions) for _, positions in by_row],
            encode=lambda text: self.encode(text),
            trainer_state=self.trainer_state or self._state_after_training(),
            live=self.live_arguments,
        )
        return score_batch(rewards, batch, Boundary.of(self), self.relative)

    def _state_after_training(self) -> SimpleNamespace:
        """What rewards get outside training, so that scores before and after are on one scale."""
        return SimpleNamespace(
            global_step=self.steps, max_steps=self.steps, epoch=1.0, num_train_epochs=1
        )

    def enter(self, stage: Stage, trainer_state: Any) -> None:
        self.stage = stage
        self.trainer_state = trainer_state


def is_costly(env: Environment) -> bool:
    """Whether a judge, a reward model or another paid service scores the episodes."""
    return isinstance(env, RewardedEnv) and env.is_costly


def load_reward_models(env: Environment, *, training: bool) -> None:
    """Loads them before their first use, by when another model may have taken the GPU's memory."""
    if not isinstance(env, RewardedEnv):
        return
    for settings in env.options.reward:
        if settings.model and (training or not settings.training_only):
            env.reward_model(settings)


@contextmanager
def scoring_for(env: Environment, stage: Stage, trainer_state: Any = None) -> Iterator[None]:
    """Scores the episodes within it for that stage. Only a RewardedEnv tells the stages apart."""
    if not isinstance(env, RewardedEnv):
        yield
        return
    outer = env.stage, env.trainer_state
    env.enter(stage, trainer_state)
    try:
        yield
    finally:
        env.enter(*outer)

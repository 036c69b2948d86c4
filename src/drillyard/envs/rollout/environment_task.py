"""The task that an `Environment` makes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from random import Random
from typing import Any

from drillyard.core.scenario import Scenario
from drillyard.core.seeds import derive_rng
from drillyard.envs.adapters.rewarded_env import is_costly, scoring_for
from drillyard.envs.adapters.rewards import Reward
from drillyard.envs.adapters.row_env import RowEnv
from drillyard.envs.protocol import Environment, Script, Scripts, Span, Split, Turn
from drillyard.envs.rollout.blind import BlindPolicy
from drillyard.envs.rollout.loop import run_jobs
from drillyard.envs.rollout.runner import EpisodeRunner
from drillyard.envs.secrecy import SecretGuard
from drillyard.envs.splits import count_episodes, draw_scenarios
from drillyard.envs.task import (
    Answer,
    Job,
    Policy,
    Stage,
    Trajectory,
    TurnRequest,
    Watcher,
    jobs_for,
)
from drillyard.envs.user_code import naming_user_code


@dataclass
class EnvironmentTask:
    """A `Task` whose episodes an environment starts and the episode loop plays."""

    env: Environment
    name: str = "task"
    weight: float = 1.0
    span: Span = field(default_factory=Span)
    #: What scenarios are drawn from. Either is all that the environment has, if it is left empty.
    difficulties: Sequence[str] = ()
    roles: Sequence[str] = ()
    self_play: bool = False
    #: Runs before scenarios are drawn or counted. A run leaves out the rows that are too long here.
    before_drawing: Callable[[], None] = lambda: None
    #: It holds until an episode declines.
    _may_fork: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        self.difficulties = tuple(dict.fromkeys(self.difficulties or self.env.difficulties))
        self.roles = self.roles or tuple(dict.fromkeys(self.env.seats.values()))

    def draw(self, split: Split, count: int, seed: int, span: Span | None = None) -> list[Scenario]:
        """A `span` takes the place of the task's own."""
        with naming_user_code():
            self.before_drawing()
            drawn = draw_scenarios(
                self.env, split, count, self.difficulties, span or self.span, seed, self.roles
            )
        SecretGuard.of(self.env).check_scenarios(drawn)
        return drawn

    def draw_one(self, split: Split, seed: int) -> list[Scenario]:
        """One scenario or none. Consecutive seeds go through the difficulties and the roles."""
        rounds, position = divmod(seed, len(self.difficulties))
        difficulty = self.difficulties[position]
        role = self.roles[rounds % len(self.roles)]
        return draw_scenarios(self.env, split, 1, [difficulty], self.span, seed, [role])

    def count(self, split: Split, most: int, seed: int) -> int:
        """How many episodes a split has, counted no further than `most`."""
        with naming_user_code():
            self.before_drawing()
            return count_episodes(self.env, split, most, self.difficulties, seed)

    def play(
        self,
        jobs: Sequence[Job],
        policy: Policy,
        *,
        batch_size: int = 256,
        watch: Watcher | None = None,
        scored: bool = True,
    ) -> list[Trajectory]:
        return run_jobs(self.env, policy, jobs, batch_size=batch_size, watch=watch, scored=scored)

    def branch(
        self, scenario: Scenario, before: Sequence[str], answers: Sequence[Answer]
    ) -> list[Trajectory]:
        """Forks the episode after the actions `before`, or else replays them for each answer."""
        jobs = jobs_for([scenario], seed=0, samples=len(answers))
        policy = _BranchPolicy(scenario.id, before, answers, best_script(self.env))
        if self._may_fork:
            with closing(EpisodeRunner(self.env, scenario)) as trunk:
                self._may_fork = trunk.can_fork
                if trunk.can_fork:
                    trunk.replay(before)
                    return run_jobs(self.env, policy, jobs, trunk=trunk)
        return run_jobs(self.env, policy, jobs)

    def first_turn(self, scenario: Scenario) -> Turn | None:
        with closing(EpisodeRunner(self.env, scenario)) as runner:
            return runner.turn

    def scripts(self) -> Scripts:
        return self.env.scripts()

    def scoring_for(self, stage: Stage, trainer_state: Any = None) -> AbstractContextManager[None]:
        return scoring_for(self.env, stage, trainer_state)

    @property
    def seats(self) -> Mapping[str, str]:
        return self.env.seats

    @property
    def trained_seats(self) -> Collection[str]:
        return {seat for seat, role in self.seats.items() if role in self.roles}

    @property
    def replayable(self) -> bool:
        return self.env.replayable

    @property
    def blocking(self) -> bool:
        return self.env.blocking

    @property
    def rewards(self) -> Sequence[Reward]:
        """The reward functions of a dataset or a tool class. Other environments have none."""
        return self.env.rewards if isinstance(self.env, RowEnv) else ()

    @property
    def scores_only_samples(self) -> bool:
        return any(reward.training_only or reward.built_in for reward in self.rewards)

    @property
    def is_costly(self) -> bool:
        return is_costly(self.env)


def best_script(env: Environment) -> Script:
    """The expert, or else a script that plays legal answers."""
    return env.scripts().expert or legal_script(env)


def legal_script(env: Environment) -> Script:
    return env.scripts().legal or _by_chance


def _by_chance(turn: Turn, rng: Random) -> str:
    return BlindPolicy(position="any").answer(turn, rng)


@dataclass(frozen=True)
class _BranchPolicy:
    """Repeats the actions `before`, gives each sample its own answer, and plays on by script."""

    scenario_id: str
    before: Sequence[str]
    answers: Sequence[Answer]
    script: Script

    def answer(self, requests: Sequence[TurnRequest]) -> list[Answer]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: TurnRequest) -> Answer:
        taken = len(request.history)
        if taken < len(self.before):
            return Answer(self.before[taken])
        if taken == len(self.before):
            return self.answers[request.sample]
        # All branches throw the same dice, so that they differ only by what their answers lead to.
        return Answer(self.script(request.turn, derive_rng(self.scenario_id, taken)))

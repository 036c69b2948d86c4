"""The episode loop that check, train, evaluate and play share."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from drillyard.envs import Environment, Outcome, Scenario
from drillyard.errors import InputError
from drillyard.rollout.policy import Policy, Request
from drillyard.rollout.runner import EpisodeRunner
from drillyard.rollout.trajectory import Trajectory
from drillyard.seeds import derive_seed

#: Called after each round of turns with the episodes that moved, and how many of them ended.
Watcher = Callable[[Sequence[EpisodeRunner], int], None]


class RewardError(InputError):
    pass


def play(
    env: Environment,
    policy: Policy,
    scenarios: Sequence[Scenario],
    *,
    seed: int,
    samples: int = 1,
    batch_size: int = 256,
    every_seat: bool = False,
    watch: Watcher | None = None,
) -> list[Trajectory]:
    """Play each scenario `samples` times, in that order, batching the turns of all live episodes."""
    jobs = [(scenario, sample) for scenario in scenarios for sample in range(samples)]
    size = min(batch_size, env.capacity)
    return [
        trajectory
        for start in range(0, len(jobs), size)
        for trajectory in _play_batch(env, policy, jobs[start : start + size], seed, every_seat, watch)
    ]


def _play_batch(
    env: Environment,
    policy: Policy,
    jobs: Sequence[tuple[Scenario, int]],
    seed: int,
    every_seat: bool,
    watch: Watcher | None,
) -> list[Trajectory]:
    with ExitStack() as cleanup:

        def open_table(job: tuple[Scenario, int]) -> EpisodeRunner:
            episode = env.start(job[0])
            cleanup.callback(episode.close)
            return EpisodeRunner(env, *job, episode, every_seat)

        with ThreadPoolExecutor(len(jobs)) as threads:
            each = threads.map if env.blocking else map
            runners = list(each(open_table, jobs))
            while live := [runner for runner in runners if runner.turn is not None]:
                answers = policy.answer([_request(runner, seed) for runner in live])
                list(each(EpisodeRunner.advance, live, answers))
                if watch:
                    watch(live, sum(runner.turn is None for runner in live))
        outcomes = env.score([runner.episode for runner in runners])
    for runner, outcome in zip(runners, outcomes, strict=True):
        require_finite(runner.scenario, outcome)
    return [
        Trajectory(runner.scenario, runner.sample, tuple(runner.transitions), outcome, runner.ran_out_of)
        for runner, outcome in zip(runners, outcomes, strict=True)
    ]


def require_finite(scenario: Scenario, outcome: Outcome) -> None:
    for parts in outcome.rewards.values():
        for name, value in parts.items():
            if value is not None and not math.isfinite(value):
                raise RewardError(
                    f"The reward part {name} is {value} in scenario {scenario.id}. "
                    "Return a finite number, or None where the part does not apply."
                )


def _request(runner: EpisodeRunner, seed: int) -> Request:
    assert runner.turn is not None
    return Request(
        runner.turn, derive_seed(seed, runner.scenario.id, runner.sample, len(runner.transitions)), runner.transitions
    )

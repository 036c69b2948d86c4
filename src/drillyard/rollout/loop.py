"""The episode loop that check, train, evaluate and play share."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from drillyard.envs import Environment, Outcome, Scenario
from drillyard.errors import InputError
from drillyard.rollout.policy import Policy, Request
from drillyard.rollout.table import Table
from drillyard.rollout.trajectory import Trajectory
from drillyard.seeds import derive_seed

#: Called after each round of turns with the episodes that moved, and how many of them ended.
Watcher = Callable[[Sequence[Table], int], None]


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

        def open_table(job: tuple[Scenario, int]) -> Table:
            episode = env.start(job[0])
            cleanup.callback(episode.close)
            return Table(env, *job, episode, every_seat)

        with ThreadPoolExecutor(len(jobs)) as threads:
            each = threads.map if env.blocking else map
            tables = list(each(open_table, jobs))
            while live := [table for table in tables if table.turn is not None]:
                answers = policy.answer([_request(table, seed) for table in live])
                list(each(Table.advance, live, answers))
                if watch:
                    watch(live, sum(table.turn is None for table in live))
        outcomes = env.score([table.episode for table in tables])
    for table, outcome in zip(tables, outcomes, strict=True):
        require_finite(table.scenario, outcome)
    return [
        Trajectory(table.scenario, table.sample, tuple(table.exchanges), outcome, table.ran_out_of)
        for table, outcome in zip(tables, outcomes, strict=True)
    ]


def require_finite(scenario: Scenario, outcome: Outcome) -> None:
    for parts in outcome.rewards.values():
        for name, value in parts.items():
            if value is not None and not math.isfinite(value):
                raise RewardError(
                    f"The reward part {name} is {value} in scenario {scenario.id}. "
                    "Return a finite number, or None where the part does not apply."
                )


def _request(table: Table, seed: int) -> Request:
    assert table.turn is not None
    return Request(
        table.turn, derive_seed(seed, table.scenario.id, table.sample, len(table.exchanges)), table.exchanges
    )

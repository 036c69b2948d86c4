"""The episode loop that check, train, evaluate and play share."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

from drillyard.envs import Environment, Episode, Outcome, Scenario, Turn
from drillyard.errors import InputError
from drillyard.rollout.policy import Policy, Request
from drillyard.rollout.trajectory import Answer, Exchange, Trajectory
from drillyard.seeds import derive_seed

MAX_TURNS = 10_000

#: Called after each round of turns with the episodes that moved, and how many of them ended.
Watcher = Callable[[Sequence["Seat"], int], None]


class RewardError(InputError):
    pass


@dataclass
class Seat:
    """A live episode."""

    scenario: Scenario
    sample: int
    episode: Episode
    turn: Turn | None = None
    exchanges: list[Exchange] = field(default_factory=list)

    def advance(self, answer: Answer) -> None:
        assert self.turn is not None
        if len(self.exchanges) == MAX_TURNS:
            raise InputError(f"Scenario {self.scenario.id} has run for {MAX_TURNS} turns. Make the episode end.")
        self.exchanges.append(Exchange(self.turn, answer, self.episode.act(answer.text)))
        self.turn = self.episode.turn()


def play(
    env: Environment,
    policy: Policy,
    scenarios: Sequence[Scenario],
    *,
    seed: int,
    samples: int = 1,
    batch_size: int = 256,
    watch: Watcher | None = None,
) -> list[Trajectory]:
    """Play each scenario `samples` times, in that order, batching the turns of all live episodes."""
    jobs = [(scenario, sample) for scenario in scenarios for sample in range(samples)]
    size = min(batch_size, env.capacity)
    return [
        trajectory
        for start in range(0, len(jobs), size)
        for trajectory in _play_batch(env, policy, jobs[start : start + size], seed, watch)
    ]


def _play_batch(
    env: Environment, policy: Policy, jobs: Sequence[tuple[Scenario, int]], seed: int, watch: Watcher | None
) -> list[Trajectory]:
    with ExitStack() as cleanup:

        def open_seat(job: tuple[Scenario, int]) -> Seat:
            episode = env.start(job[0])
            cleanup.callback(episode.close)
            return Seat(*job, episode, episode.turn())

        with ThreadPoolExecutor(len(jobs)) as threads:
            each = threads.map if env.blocking else map
            seats = list(each(open_seat, jobs))
            while live := [seat for seat in seats if seat.turn is not None]:
                answers = policy.answer([_request(seat, seed) for seat in live])
                list(each(Seat.advance, live, answers))
                if watch:
                    watch(live, sum(seat.turn is None for seat in live))
        outcomes = env.score([seat.episode for seat in seats])
    for seat, outcome in zip(seats, outcomes, strict=True):
        _require_finite(seat.scenario, outcome)
    return [
        Trajectory(seat.scenario, seat.sample, tuple(seat.exchanges), outcome)
        for seat, outcome in zip(seats, outcomes, strict=True)
    ]


def _require_finite(scenario: Scenario, outcome: Outcome) -> None:
    for parts in outcome.rewards.values():
        for name, value in parts.items():
            if value is not None and not math.isfinite(value):
                raise RewardError(
                    f"The reward part {name} is {value} in scenario {scenario.id}. "
                    "Return a finite number, or None where the part does not apply."
                )


def _request(seat: Seat, seed: int) -> Request:
    assert seat.turn is not None
    return Request(seat.turn, derive_seed(seed, seat.scenario.id, seat.sample, len(seat.exchanges)), seat.exchanges)

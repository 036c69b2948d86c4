"""What each seat wrote in GRPO's episodes, and the credit that it gets for that."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite

import numpy as np

from drillyard.core.rows import TokenRow
from drillyard.core.seeds import derive_seed
from drillyard.envs.rollout.loop import RewardError
from drillyard.envs.rollout.records import news
from drillyard.envs.task import Trajectory, Transition
from drillyard.train.returns import Scaling, group_advantages, group_scales, is_flat
from drillyard.train.turn_credit import Course, Visit, turn_credits


@dataclass(frozen=True)
class Completion:
    """What one seat wrote and earned in an episode."""

    scenario: str
    seat: str
    sample: int
    earned: float | None
    rows: tuple[TokenRow, ...]
    #: One for each row.
    visits: tuple[Visit, ...]


#: The completions of one scenario and seat.
Group = Sequence[Completion]
#: A completion's scenario, seat and sample.
_Key = tuple[str, str, int]


def completions_of(played: Sequence[Trajectory], seats: Container[str]) -> list[Completion]:
    """What each of these seats wrote and earned in each episode."""
    completions = []
    for episode in played:
        by_seat: dict[str, list[Transition]] = defaultdict(list)
        for transition in episode.transitions:
            by_seat[transition.turn.seat].append(transition)
        for seat, transitions in by_seat.items():
            if seat in seats:
                completions.append(_completion(episode, seat, transitions))
    return completions


def _completion(episode: Trajectory, seat: str, transitions: Sequence[Transition]) -> Completion:
    rows, visits = [], []
    for transition in transitions:
        row = transition.answer.row
        if row:
            # The last step's reward is part of the return, and may be costly to work out.
            is_last = transition is transitions[-1]
            reward = 0.0 if is_last else sum(transition.rewards.values())
            if not isfinite(reward):
                raise RewardError(
                    f"A step's rewards add up to {reward} in scenario {episode.scenario.id}. "
                    "Give Verdict finite numbers."
                )
            rows.append(row)
            visits.append(Visit(derive_seed(news(transition.turn)), hash(row.context), reward))
    earned = episode.seat_return(seat)
    return Completion(episode.scenario.id, seat, episode.sample, earned, tuple(rows), tuple(visits))


def returns_of(group: Group) -> list[float | None]:
    return [completion.earned for completion in group]


def credits_of(
    groups: Sequence[Group], scaling: Scaling, *, by_turn: bool
) -> list[list[tuple[float, ...]]]:
    """The credit of each completion's rows. A flat group has none, and so costs no update."""
    if by_turn and any(len(done.rows) > 1 for group in groups for done in group):
        return _credits_by_turn(groups, scaling)
    advantages = group_advantages(list(map(returns_of, groups)), scaling)
    return [
        [(advantage,) * len(done.rows) for done, advantage in zip(group, own, strict=True)]
        for group, own in zip(groups, advantages, strict=True)
    ]


def _credits_by_turn(groups: Sequence[Group], scaling: Scaling) -> list[list[tuple[float, ...]]]:
    courses = [
        Course(done.scenario, done.seat, done.visits, done.earned)
        for group in groups
        for done in group
        if done.earned is not None
    ]
    found = iter(turn_credits(courses))
    returns = list(map(returns_of, groups))
    credits = []
    for group, own, scale in zip(groups, returns, group_scales(returns, scaling), strict=True):
        factor = 0.0 if is_flat(own) else 1 / scale
        unscaled = [
            np.zeros(len(done.rows)) if done.earned is None else next(found) for done in group
        ]
        credits.append([tuple((factor * credit_t).tolist()) for credit_t in unscaled])
    return credits


def credit_by_turn(
    episode: Trajectory, credits: Mapping[_Key, Sequence[float]]
) -> list[float | None]:
    """The credit of each of the episode's turns that is learnt from."""
    seats = {transition.turn.seat for transition in episode.transitions}
    keys = {seat: (episode.scenario.id, seat, episode.sample) for seat in seats}
    left = {seat: iter(credits.get(key, ())) for seat, key in keys.items()}
    return [
        next(left[transition.turn.seat], None) if transition.answer.row else None
        for transition in episode.transitions
    ]

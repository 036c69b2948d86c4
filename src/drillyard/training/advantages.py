"""From returns to the advantage of each sampled turn."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Literal

from drillyard.engine.rows import Row
from drillyard.rollout.trajectory import Trajectory

Scaling = Literal["group", "batch", "none"]
#: Adds to a list what the other training processes have of the same.
Gather = Callable[[list[Any]], list[Any]]

SPREAD_FLOOR = 1e-4  # As in TRL.
# Sums of the same parts in another order differ by rounding; that is no signal.
FLAT_RELATIVE_SPREAD = 1e-9


@dataclass(frozen=True)
class Example:
    row: Row
    advantage: float


@dataclass(frozen=True)
class Batch:
    examples: list[Example]
    flat_share: float
    unscored: int


def is_flat(returns: Sequence[float | None]) -> bool:
    scored = [value for value in returns if value is not None]
    return not scored or max(scored) - min(scored) <= FLAT_RELATIVE_SPREAD * max(map(abs, scored))


def group_advantages(
    groups: Sequence[Sequence[float | None]], scaling: Scaling, gather: Gather = list
) -> list[list[float]]:
    """The advantages of one group's returns.

    An unscored return takes no part in its group's baseline, and gets no advantage.
    """
    everything = gather([value for group in groups for value in group if value is not None])
    batch_spread = stdev(everything) if scaling == "batch" and len(everything) > 1 else 0.0
    advantages = []
    for group in groups:
        if is_flat(group):
            advantages.append([0.0] * len(group))
            continue
        scored = [value for value in group if value is not None]
        mean = fmean(scored)
        spread = stdev(scored) if scaling == "group" else batch_spread
        scale = 1.0 if scaling == "none" else spread + SPREAD_FLOOR
        advantages.append([0.0 if value is None else (value - mean) / scale for value in group])
    return advantages


def build_batch(
    trajectories: Sequence[Trajectory], scaling: Scaling, seats: Container[str], gather: Gather = list
) -> Batch:
    """Compare episodes within a scenario and seat, and so within a role. Each turn carries its episode's advantage."""
    groups: dict[tuple[str, str], list[Trajectory]] = defaultdict(list)
    for trajectory in trajectories:
        for seat in dict.fromkeys(transition.turn.seat for transition in trajectory.transitions):
            if seat in seats:
                groups[trajectory.scenario.id, seat].append(trajectory)
    returns = [[trajectory.seat_return(seat) for trajectory in group] for (_, seat), group in groups.items()]
    examples = [
        Example(transition.answer.row, advantage)
        for ((_, seat), group), advantages in zip(
            groups.items(), group_advantages(returns, scaling, gather), strict=True
        )
        for trajectory, advantage in zip(group, advantages, strict=True)
        for transition in trajectory.transitions
        if transition.turn.seat == seat and transition.answer.row
    ]
    returns = gather(returns)
    flat_share = fmean(map(is_flat, returns)) if returns else 1.0
    return Batch(examples, flat_share, sum(value is None for group in returns for value in group))

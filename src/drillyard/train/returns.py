"""Comparing the returns within a group."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal

#: It is added to a standard deviation before dividing by that, as in TRL.
SPREAD_FLOOR = 1e-4
#: Sums of the same parts in another order differ by rounding, which is no signal.
FLAT_RELATIVE_SPREAD = 1e-9

Scaling = Literal["group", "batch", "none"]


def is_flat(returns: Sequence[float | None]) -> bool:
    scored = [value for value in returns if value is not None]
    if not scored:
        return True
    return max(scored) - min(scored) <= FLAT_RELATIVE_SPREAD * max(map(abs, scored))


def group_advantages(
    groups: Sequence[Sequence[float | None]], scaling: Scaling
) -> list[list[float]]:
    """How far each return is above its group's mean.

    An unscored return takes no part in that mean, and gets no advantage.
    """
    advantages = []
    for group, scale in zip(groups, group_scales(groups, scaling), strict=True):
        if is_flat(group):
            advantages.append([0.0] * len(group))
            continue
        mean = fmean(value for value in group if value is not None)
        advantages.append([0.0 if value is None else (value - mean) / scale for value in group])
    return advantages


def group_scales(groups: Sequence[Sequence[float | None]], scaling: Scaling) -> list[float]:
    """What each group's advantages are divided by."""
    if scaling == "group":
        return list(map(_spread, groups))
    everything = [value for group in groups for value in group]
    return [_spread(everything) if scaling == "batch" else 1.0] * len(groups)


def _spread(returns: Sequence[float | None]) -> float:
    scored = [value for value in returns if value is not None]
    return stdev(scored) + SPREAD_FLOOR if len(scored) > 1 else 1.0

"""The gate's three kinds of test: better than a rival, not worse than one, and within a limit."""

from dataclasses import dataclass

import numpy as np

from drillyard.records.promotion import Comparison, Stage
from drillyard.stats.intervals import Interval, Returns, paired_difference, paired_values, skew_aware_interval

#: The least gain where a recipe names none, as a share of the returns' standard deviation, so that it suits any scale.
GAIN_SHARE_OF_SPREAD = 0.02
_OPENINGS = {"trial": "Against", "confirmation": "Confirmation against"}


@dataclass(frozen=True)
class Standard:
    confidence: float
    min_gain: float | None
    min_scenarios: int


def require_gain(stage: Stage, candidate: Returns, rival: str, returns: Returns, standard: Standard) -> Comparison:
    gain = skew_aware_interval(paired_values(candidate, returns), standard.confidence)
    least = standard.min_gain
    if least is None:
        least = GAIN_SHARE_OF_SPREAD * max(_spread(candidate), _spread(returns))
    passed = gain.n >= standard.min_scenarios and gain.above(least)
    kind = "held-out" if stage == "trial" else "fresh"
    if gain.n >= standard.min_scenarios:
        finding = (
            f"a gain of {gain} on {gain.n} {kind} scenarios; the {standard.confidence * 100:g}% interval "
            f"{'lies' if passed else 'does not lie'} above {least:.3g}."
        )
    elif stage == "trial":
        finding = (
            f"{gain.n} scored held-out scenarios are too few to judge by. "
            f"Raise scenarios.heldout to at least {standard.min_scenarios} (promote.min_scenarios)."
        )
    else:
        finding = (
            f"{gain.n} scored fresh scenarios are too few to judge by; it takes {standard.min_scenarios}. "
            "Offer more episodes, leave some over by lowering scenarios.heldout, or set promote.confirm_scenarios: 0."
        )
    reason = f"{_OPENINGS[stage]} {rival}: {finding}"
    return Comparison(stage=stage, rival=rival, gain=gain, passed=passed, reason=reason)


def forbid_regression(candidate: Returns, rival: str, returns: Returns, max_drop: float) -> Comparison:
    gain = paired_difference(candidate, returns)
    passed = not gain.below(-max_drop)
    reason = (
        f"Regression set, against {rival}: a change of {gain} on {gain.n} frozen scenarios; "
        f"the 95% interval shows {'no' if passed else 'a'} drop of more than {max_drop:g}."
    )
    return Comparison(stage="regression", rival=rival, gain=gain, passed=passed, reason=reason)


def require_within(
    what: str, rival: str, value: Interval, floor: float | None, ceiling: float | None, *, whole_interval: bool
) -> Comparison:
    """What was never measured is not within its limits."""
    low, high = (value.low, value.high) if whole_interval else (value.mean, value.mean)
    passed = low is not None and high is not None
    passed = passed and (floor is None or (low or 0.0) >= floor) and (ceiling is None or (high or 0.0) <= ceiling)
    limits = [f"{words} {limit:g}" for words, limit in (("at least", floor), ("at most", ceiling)) if limit is not None]
    reason = (
        f"Guardrail {'held' if passed else 'broken'}: {what} is {value} on {value.n} episodes; "
        f"its {'whole interval' if whole_interval else 'mean'} must be {' and '.join(limits)}."
    )
    return Comparison(stage="guardrail", rival=rival, gain=value, passed=passed, reason=reason)


def _spread(returns: Returns) -> float:
    return float(np.std([value for value in returns.values() if value is not None] or [0.0]))

"""Whether a candidate has shown itself better than every rival."""

from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict

from drillyard.stats.intervals import Interval, Returns, paired_difference


class Comparison(BaseModel):
    model_config = ConfigDict(frozen=True)

    rival: str
    gain: Interval
    passed: bool
    reason: str


def compare_with_rivals(
    candidate: Returns, rivals: Mapping[str, Returns], *, confidence: float, min_gain: float, min_scenarios: int
) -> list[Comparison]:
    comparisons = []
    for rival, returns in rivals.items():
        gain = paired_difference(candidate, returns, confidence)
        passed = gain.n >= min_scenarios and gain.above(min_gain)
        if gain.n < min_scenarios:
            reason = (
                f"Against {rival}: {gain.n} scored held-out scenarios are too few to judge by. "
                f"Raise scenarios.heldout to at least {min_scenarios} (promote.min_scenarios)."
            )
        else:
            reason = (
                f"Against {rival}: a gain of {gain} on {gain.n} scenarios; the {confidence * 100:g}% interval "
                f"{'lies' if passed else 'does not lie'} above {min_gain:g}."
            )
        comparisons.append(Comparison(rival=rival, gain=gain, passed=passed, reason=reason))
    return comparisons

"""Intervals for a mean over independent scenarios."""

from collections.abc import Iterable, Mapping, Sequence
from math import cbrt, hypot, sqrt
from statistics import fmean

from pydantic import BaseModel, ConfigDict

CONFIDENCE = 0.95

#: Return by scenario id; None where the episode could not be scored.
Returns = Mapping[str, float | None]


class Interval(BaseModel):
    """A mean with its confidence interval. The bounds need two values, and the mean one."""

    model_config = ConfigDict(frozen=True)

    mean: float | None
    low: float | None
    high: float | None
    n: int

    def above(self, threshold: float) -> bool:
        return self.low is not None and self.low > threshold

    def below(self, threshold: float) -> bool:
        return self.high is not None and self.high < threshold

    def __str__(self) -> str:
        if self.mean is None:
            return "unscored"
        if self.low is None:
            return f"{self.mean:+.3f}"
        return f"{self.mean:+.3f} [{self.low:+.3f}, {self.high:+.3f}]"


def mean_interval(values: Iterable[float | None], confidence: float = CONFIDENCE) -> Interval:
    """Student's interval for the mean of the scored values."""
    scored = [value for value in values if value is not None]
    if len(scored) < 2:
        return Interval(mean=scored[0] if scored else None, low=None, high=None, n=len(scored))
    mean = fmean(scored)
    from scipy.special import stdtrit  # Commands that only read intervals do not wait for it.

    quantile = stdtrit(len(scored) - 1, (1 + confidence) / 2)
    reach = quantile * _deviation(scored, mean) / sqrt(len(scored))
    return Interval(mean=mean, low=mean - reach, high=mean + reach, n=len(scored))


def skew_aware_interval(values: Sequence[float], confidence: float) -> Interval:
    """Student's interval, widened on the side where the values have a long tail.

    A sample with fewer disasters than usual has both a higher mean and a smaller spread, so
    Student's interval is surest just when it is wrong. Hall's cubic transformation of the t
    statistic corrects for that.
    """
    plain = mean_interval(values, confidence)
    if plain.mean is None or plain.low is None or plain.high is None or plain.low == plain.high:
        return plain
    count = len(values)
    mean = plain.mean
    spread = _deviation(values, mean)
    skew = fmean(((value - mean) / spread) ** 3 for value in values)

    def bound(quantile: float) -> float:
        shifted = quantile - skew / (6 * count)
        root = cbrt(1 + skew * shifted)
        # This is 3 (root - 1) / skew, in a form that holds as the skew goes to zero.
        return mean - spread * 3 * shifted / (root**2 + root + 1)

    reach = (plain.high - mean) / spread
    low = min(plain.low, bound(reach))
    high = max(plain.high, bound(-reach))
    return Interval(mean=mean, low=low, high=high, n=count)


def paired_values(left: Returns, right: Returns) -> list[float]:
    """Left minus right, over the scenarios on which both were scored."""
    if left.keys() != right.keys():
        raise ValueError("a paired difference needs the same scenarios on both sides")
    differences = []
    for scenario, value in left.items():
        other = right[scenario]
        if value is not None and other is not None:
            differences.append(value - other)
    return differences


def paired_difference(left: Returns, right: Returns, confidence: float = CONFIDENCE) -> Interval:
    return mean_interval(paired_values(left, right), confidence)


def extremes(values: Iterable[float | None]) -> tuple[float, ...]:
    """The lowest and the highest of the scored values, or nothing if there are none."""
    scored = [value for value in values if value is not None]
    return (min(scored), max(scored)) if scored else ()


def _deviation(values: Sequence[float], mean: float) -> float:
    if min(values) == max(values):
        return 0.0  # Equal floats can leave a residue after subtracting their mean.
    return hypot(*(value - mean for value in values)) / sqrt(len(values) - 1)


def figure(value: float | None) -> str:
    """A number as tables show it."""
    if value is None:
        return ""
    return f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}"

"""Student's t intervals over independent scenarios."""

from collections.abc import Iterable, Mapping
from math import sqrt
from statistics import fmean, stdev

from pydantic import BaseModel, ConfigDict
from scipy.special import stdtrit

CONFIDENCE = 0.95

#: Return by scenario id; None where the episode could not be scored.
Returns = Mapping[str, float | None]


class Interval(BaseModel):
    """Bounds are None below two values, and the mean below one."""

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
        return f"{self.mean:+.3f}" + ("" if self.low is None else f" [{self.low:+.3f}, {self.high:+.3f}]")


def mean_interval(values: Iterable[float | None], confidence: float = CONFIDENCE) -> Interval:
    scored = [value for value in values if value is not None]
    if len(scored) < 2:
        return Interval(mean=scored[0] if scored else None, low=None, high=None, n=len(scored))
    mean = fmean(scored)
    reach = stdtrit(len(scored) - 1, (1 + confidence) / 2) * stdev(scored) / sqrt(len(scored))
    return Interval(mean=mean, low=mean - reach, high=mean + reach, n=len(scored))


def paired_difference(left: Returns, right: Returns, confidence: float = CONFIDENCE) -> Interval:
    """Left minus right, over the scenarios on which both were scored."""
    if left.keys() != right.keys():
        raise ValueError("a paired difference needs the same scenarios on both sides")
    pairs = ((value, right[scenario]) for scenario, value in left.items())
    return mean_interval((a - b for a, b in pairs if a is not None and b is not None), confidence)

"""The geometry of the report's inline charts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, isfinite, log10, nan
from statistics import fmean
from typing import NamedTuple

from drillyard.core.intervals import Interval, mean_interval
from drillyard.core.metric_names import METRIC_PREFIX, PART_PREFIX
from drillyard.release.explanation.sample import spread
from drillyard.storage.records.training import ValidationLog

MAX_POINTS = 300
#: Of the reward's parts, and again of the metrics that rewards log.
MAX_CURVES = 16
_TITLES = {"reward": "return"}
#: Their axes go from 0 to 1, so that a small share looks small. One that stays 0 has no curve.
_SHARES = {
    "flat_share": "flat groups",
    "invalid_rate": "invalid answers",
    "truncated_rate": "cut-off answers",
}
_HEALTH = {"entropy": "entropy", "kl": "KL"}
#: An axis has about so many gaps between its ticks.
_GAPS = 3


@dataclass(frozen=True)
class Scale:
    """A chart's axis, which places values between 0 and 100."""

    low: float
    high: float
    ticks: Sequence[float] = ()

    @classmethod
    def over(cls, values: Iterable[float | None]) -> "Scale":
        known = [value for value in values if value is not None]
        return cls(min(known, default=0.0), max(known, default=0.0))

    @classmethod
    def rounded(cls, values: Iterable[float]) -> "Scale":
        """An axis that begins and ends at round ticks."""
        plain = cls.over(values)
        gap = plain.gap()
        if gap is None:
            return cls(plain.low, plain.low, [plain.low])
        first, last = floor(plain.low / gap), ceil(plain.high / gap)
        return cls(first * gap, last * gap, [count * gap for count in range(first, last + 1)])

    @classmethod
    def of_steps(cls, steps: Iterable[float]) -> "Scale":
        plain = cls.over(steps)
        gap = max(1, round(plain.gap() or 1))
        counts = range(ceil(plain.low / gap), floor(plain.high / gap) + 1)
        return cls(plain.low, plain.high, [count * gap for count in counts])

    def gap(self) -> float | None:
        """A round distance between ticks, unless the values differ only by rounding."""
        span = self.high - self.low
        if not 1e-5 * max(abs(self.low), abs(self.high), 1e-6) < span < 1e300:
            return None
        unit = 10.0 ** floor(log10(span / _GAPS))
        return next(size * unit for size in (1, 2, 5, 10) if size * unit * (_GAPS + 1) >= span)

    def place(self, value: float) -> float:
        if self.high <= self.low:
            return 50.0
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def place_down(self, value: float) -> float:
        """A value's place from the top, as SVG counts it."""
        return round(100 - self.place(value), 2)


class Point(NamedTuple):
    step: float
    value: float


@dataclass(frozen=True)
class Curve:
    """One figure over the training's steps."""

    title: str
    steps: Scale
    values: Scale
    points: Sequence[Point]
    #: The line that is stressed.
    trend: Sequence[Point]

    def line(self, points: Sequence[Point]) -> str:
        """The points of an SVG polyline."""
        placed = [
            f"{self.steps.place(step)},{self.values.place_down(value)}" for step, value in points
        ]
        if len(placed) == 1:
            placed *= 2  # A line of one point is not drawn.
        return " ".join(placed)


@dataclass(frozen=True)
class SkillChart:
    """The validation return, beside the scripts'."""

    curve: Curve
    #: Spent on training steps.
    seconds: float
    #: Each script's mean, the highest first.
    baselines: Mapping[str, float]
    best_step: int | None


def interval_scale(scores: Iterable[Interval]) -> Scale:
    return Scale.over(bound for score in scores for bound in (score.low, score.mean, score.high))


def trailing_means(values: Sequence[float]) -> list[float]:
    window = max(1, len(values) // 8)
    return [fmean(values[max(0, end - window) : end]) for end in range(1, len(values) + 1)]


def training_curves(steps: Sequence[Mapping[str, float]]) -> tuple[list[Curve], int]:
    """The curves, and how many more reward parts and logged metrics there are."""
    keys = sorted({key for step in steps for key in step})
    titles = dict(_TITLES)
    left_out = 0
    for prefix, kind in ((PART_PREFIX, "part"), (METRIC_PREFIX, "metric")):
        named = [key for key in keys if key.startswith(prefix)]
        titles |= {key: f"{kind}: {key.removeprefix(prefix)}" for key in named[:MAX_CURVES]}
        left_out += len(named[MAX_CURVES:])

    curves = []
    across = Scale.of_steps(step["step"] for step in steps)
    for key, title in (titles | _SHARES | _HEALTH).items():
        known = [Point(step["step"], step[key]) for step in steps if isfinite(step.get(key, nan))]
        if not known or (key in _SHARES and not any(point.value for point in known)):
            continue
        points = spread(known, MAX_POINTS)
        numbers, values = zip(*points, strict=True)
        trend = list(map(Point, numbers, trailing_means(values)))
        up = Scale.rounded((0.0, 1.0) if key in _SHARES else values)
        curves.append(Curve(title, across, up, points, trend))
    return curves, left_out


def skill_chart(log: ValidationLog | None) -> SkillChart | None:
    if log is None:
        return None
    scored = []
    for validation in log.rounds:
        mean = mean_interval(validation.returns.values()).mean
        if mean is not None and isfinite(mean):
            scored.append(Point(validation.step, mean))
    if not scored:
        return None

    shown = {point.step for point in spread(scored, MAX_POINTS)} | {log.best_step}
    points = [point for point in scored if point.step in shown]
    across = Scale.of_steps(point.step for point in points)
    up = Scale.rounded([*(point.value for point in points), *log.baselines.values()])
    baselines = dict(sorted(log.baselines.items(), key=lambda baseline: -baseline[1]))
    curve = Curve("validation return", across, up, points, points)
    return SkillChart(curve, log.rounds[-1].seconds, baselines, log.best_step)

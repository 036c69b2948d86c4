"""The reward curve and the before/after chart."""

from collections.abc import Mapping, Sequence
from math import nan
from pathlib import Path
from statistics import fmean

from matplotlib import rc_context
from matplotlib.figure import Figure

from drillyard.stats.intervals import Interval

_ACCENT, _MUTED = "#1f6fb2", "#9aa5b1"
# Names come from users; a dollar sign in one must not start a formula.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_PART = "reward_part/"


@rc_context(_STYLE)
def plot_rewards(steps: Sequence[Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    total, parts = figure.subplots(2, sharex=True)
    numbers = [step["step"] for step in steps]
    window = max(1, len(steps) // 8)

    def smoothed(key: str) -> list[float]:
        spans = (steps[max(0, end - window) : end] for end in range(1, len(steps) + 1))
        return [fmean([step[key] for step in span if key in step] or [nan]) for span in spans]

    total.plot(numbers, [step.get("reward", nan) for step in steps], ".", color=_MUTED, label="each step")
    total.plot(numbers, smoothed("reward"), color=_ACCENT, label=f"mean of {window}")
    total.set(ylabel="return", title="Training reward")
    total.legend(frameon=False)
    keys = sorted({key for step in steps for key in step if key.startswith(_PART)})
    for key in keys:
        parts.plot(numbers, smoothed(key), label=key.removeprefix(_PART))
    parts.set(xlabel="step", ylabel="reward parts")
    if keys:
        parts.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=110)


@rc_context(_STYLE)
def plot_scores(scores: Mapping[str, Interval], path: Path) -> None:
    """The first score is the one under test."""
    figure = Figure(figsize=(8, 1.2 + 0.45 * len(scores)), layout="constrained")
    axes = figure.subplots()
    for row, score in enumerate(scores.values()):
        colour = _MUTED if row else _ACCENT
        if score.low is not None and score.high is not None:
            axes.plot([score.low, score.high], [row, row], color=colour, linewidth=3)
        if score.mean is not None:
            axes.plot(score.mean, row, "o", color=colour, markersize=9)
    axes.set_yticks(range(len(scores)), list(scores))
    axes.set(ylim=(len(scores) - 0.5, -0.5), xlabel="mean return, 95% interval", title="Held-out scenarios")
    figure.savefig(path, dpi=110)

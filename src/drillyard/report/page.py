"""One run as a self-contained HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from drillyard.records.training import ValidationLog
from drillyard.report.charts import interval_scale, skill_chart, training_curves
from drillyard.stats.intervals import figure

MAX_TEXT_CHARACTERS = 1500


@dataclass(frozen=True)
class Headline:
    tone: Literal["good", "neutral", "bad"]
    sentence: str
    reasons: Sequence[str] = ()


@dataclass(frozen=True)
class Page:
    """A step that did not run leaves its part empty. The template reads the steps' own records."""

    name: str
    verdict: Headline
    check: Any
    steps: Sequence[Mapping[str, float]]
    board: Any
    policies: Sequence[str]
    #: The same scenarios' transcripts, by policy.
    episodes: Sequence[Mapping[str, Mapping[str, Any]]]
    facts: Mapping[str, str]
    records: Mapping[str, Any]
    recipe: str
    drift: Any = None
    validation: ValidationLog | None = None

    def html(self) -> str:
        templates = Environment(
            loader=PackageLoader("drillyard.report"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters |= {"figure": figure, "clip": _clip}
        template = templates.get_template("run.html")
        curves, skill = training_curves(self.steps), skill_chart(self.validation)
        return template.render(vars(self), curves=curves, skill=skill, interval_scale=interval_scale)


def _clip(text: str) -> str:
    left_out = len(text) - MAX_TEXT_CHARACTERS
    return text if left_out <= 0 else f"{text[:MAX_TEXT_CHARACTERS]} [{left_out} more characters]"

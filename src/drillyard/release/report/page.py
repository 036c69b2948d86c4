"""One run as a self-contained HTML page."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from drillyard.core.intervals import figure
from drillyard.release.explanation.failures import FailureGroup
from drillyard.release.explanation.portraits import Portrait
from drillyard.release.explanation.sample import Sample
from drillyard.release.explanation.standings import MEANINGS, Standing
from drillyard.release.report.charts import interval_scale, skill_chart, training_curves
from drillyard.release.report.comparison import Comparison
from drillyard.release.report.excerpts import blocks, clip, faults, figures, opening
from drillyard.release.report.packing import Packed, pack_episodes
from drillyard.storage.behaviour import finite_return
from drillyard.storage.records.check import CheckReport
from drillyard.storage.records.drift import Drift
from drillyard.storage.records.explanation import Explanation
from drillyard.storage.records.scores import Scoreboard, is_headline
from drillyard.storage.records.training import ValidationLog
from drillyard.storage.records.transcripts import with_task_in_name

MAX_BYTES = 5_000_000
#: So many of the worst episodes are plain HTML, for viewers that run no script.
STATIC_EPISODES = 3
#: For the sentences that say what was left out, which are known only after the packing.
_RESERVED_BYTES = 2000
_PACKAGE = "drillyard.release.report"
_SET_MEANINGS = {
    "heldout": "scenarios that training never saw, which the scores above are taken on",
    "episodes": "whole held-out episodes, from their first turn to their last",
    "no-grammar": "held-out scenarios, answered without the grammar that keeps answers valid",
    "confirmation": "further held-out scenarios, on which the gate confirms a gain",
    "regression": "the frozen scenarios that every version plays",
    "evaluation": "the scenarios of a task that is guarded and not trained on",
    "train": "the rollouts of each training step",
    "validation": "scenarios that are played during training, and not learnt from",
}


@dataclass(frozen=True)
class TaskPart:
    """What a report shows of one task. The task of `env` has no name."""

    name: str = ""
    check: CheckReport | None = None
    steps: Sequence[Mapping[str, float]] = ()
    board: Scoreboard | None = None
    validation: ValidationLog | None = None
    standings: Sequence[Standing] = ()
    portraits: Sequence[Portrait] = ()
    #: How many of the model's held-out episodes failed, and what those have in common.
    failures: int = 0
    failure_groups: Sequence[FailureGroup] = ()

    @property
    def whole_episodes(self) -> list[Standing]:
        board = self.board
        if board is None:
            return []
        return [
            Standing(name, score, board.episode_differences.get(name))
            for name, score in board.episodes.items()
            if is_headline(name)
        ]


@dataclass(frozen=True)
class Page:
    """A run's report, from its steps' records. A step that did not run leaves its part empty."""

    name: str
    run_id: str
    verdict: Explanation
    tasks: Sequence[TaskPart] = ()
    sample: Sample = field(default_factory=Sample)
    facts: Mapping[str, str] = field(default_factory=dict)
    records: Mapping[str, Any] = field(default_factory=dict)
    recipe: str = ""
    drift: Drift | None = None

    def html(self) -> bytes:
        """The page in UTF-8. The episodes get the space that the rest leaves below `MAX_BYTES`."""
        template = _templates().get_template("run.html")
        comparison = Comparison(list(map(with_task_in_name, self.sample.episodes)))
        script = (files(_PACKAGE) / "templates/episodes.js").read_text(encoding="utf-8")
        values = vars(self) | {
            "curves_of": {task.name: training_curves(task.steps) for task in self.tasks},
            "skill_of": {task.name: skill_chart(task.validation) for task in self.tasks},
            "interval_scale": interval_scale,
            "meanings": MEANINGS,
            "set_meanings": _SET_MEANINGS,
            "comparison": comparison,
            "worst": comparison.worst(STATIC_EPISODES),
            "script": script,
            "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        }

        def render(packed: Packed) -> bytes:
            return template.render(values, packed=packed).encode(errors="replace")

        free_bytes = MAX_BYTES - _RESERVED_BYTES - len(render(Packed(data="=")))
        return render(pack_episodes(comparison, free_bytes))


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for function in (figure, clip, faults, figures, finite_return, opening, blocks):
        templates.filters[function.__name__] = function
    return templates

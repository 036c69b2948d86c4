"""What the API's functions return. Attributes have the names and values of the commands' JSON."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drillyard.core.credentials import without_secrets

if TYPE_CHECKING:
    from pandas import DataFrame

    from drillyard.pipeline.local import RunOutcome
    from drillyard.release.context.run import Context
    from drillyard.release.evaluation.task_scores import TaskScores
    from drillyard.release.lineage.audit import Audit
    from drillyard.storage.records.check import CheckReport
    from drillyard.storage.records.explanation import Explanation
    from drillyard.storage.records.manifest import Manifest
    from drillyard.storage.records.promotion import Decision
    from drillyard.storage.records.transcripts import Transcript

#: By policy: `mean`, the interval's `low` and `high`, `n`, and further figures.
Scores = dict[str, dict[str, Any]]


class _Result(ABC):
    """A result that shows itself as text and in a notebook."""

    _json: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return dict(self._json)

    @abstractmethod
    def _sentences(self) -> list[str]:
        """The headline, and then the details."""

    def _table(self) -> list[list[str]]:
        return []

    def __repr__(self) -> str:
        from drillyard.core.progress import printable

        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return printable(without_secrets("\n".join([*self._sentences(), *lines])))

    def _repr_html_(self) -> str:
        headline, *details = self._sentences()
        rows = ""
        for index, row in enumerate(self._table()):
            cell_tag = "th" if index == 0 else "td"
            rows += f"<tr>{_elements(cell_tag, row)}</tr>"
        # The classes keep MathJax from reading what lies between two dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{_elements("b", [headline])}'
            f"<ul>{_elements('li', details)}</ul><table>{rows}</table></div>"
        )


class RunResult(_Result):
    """What `drillyard.run` returns. A step that did not run leaves None, False or nothing."""

    def __init__(self, outcome: "RunOutcome", recipe_file: Path | None) -> None:
        self._outcome = outcome
        self._json = outcome.as_json()
        #: The id in MLflow, which `drillyard show` and `drillyard compare` take too.
        self.run_id: str = self._json["run_id"]
        self.model_uri: str | None = self._json["model_uri"]
        #: Whether this very call made the version champion.
        self.promoted: bool = bool(self._json["promoted"])
        self.awaits_approval: bool = bool(self._json["awaits_approval"])
        self.reasons: list[str] = self._json["reasons"] or []
        #: Its `headline`, `details`, `advice` and `command`, the tests that `failed` and `passed`,
        #: their `limits`, and the training's `alarms`.
        self.verdict: dict[str, Any] = self._json["verdict"]
        self.scores: Scores = self._json["scores"] or {}
        #: The model's paired gain over each other policy.
        self.differences: Scores = self._json.get("differences", {})
        #: By name, the `scores` and `differences` of each task of a recipe that has `tasks`.
        self.tasks: dict[str, dict[str, Any]] = self._json.get("tasks", {})
        #: The place of the HTML report.
        self.report: str | None = self._json["report"]
        #: If anything came from memory, a file that `drillyard run`, `sweep` and `submit` take.
        self.recipe_file: Path | None = recipe_file

    def episodes(self) -> "DataFrame":
        """A row for each held-out episode of any policy, in evaluation or before the gate."""
        from drillyard.storage.transcripts import evaluated_episodes

        return _frame(evaluated_episodes(self._outcome.run.context.store, self.run_id))

    def rollouts(self) -> "DataFrame":
        """A row for each episode of the training, and of its validation rounds."""
        from drillyard.storage.transcripts import training_episodes

        return _frame(training_episodes(self._outcome.run.context.store, self.run_id))

    def _sentences(self) -> list[str]:
        place = f"Run {self.run_id}, with its report in {self.report}"
        return [*_verdict_lines(self._outcome.verdict), place]

    def _table(self) -> list[list[str]]:
        from drillyard.release.explanation.standings import standing_rows

        rows = standing_rows(self._outcome.records)
        return rows if len(rows) > 1 else []


class CheckResult(_Result):
    """What `drillyard.check` returns."""

    def __init__(self, reports: Mapping[str, "CheckReport"], recipe_file: Path | None) -> None:
        self._reports = reports
        #: False also where nothing could be tested, which does not stop a run.
        self.passed: bool = all(report.passed for report in reports.values())
        self.refused: bool = any(report.refused for report in reports.values())
        by_task = {
            task: {"passed": report.passed, **report.model_dump(mode="json", exclude={"format"})}
            for task, report in reports.items()
        }
        self._json = by_task.get("") or {
            "passed": self.passed,
            "findings": [
                {**finding, "task": task}
                for task, own in by_task.items()
                for finding in own["findings"]
            ],
            "tasks": by_task,
        }
        #: Each has `check`, `severity` and `message`.
        self.findings: list[dict[str, Any]] = self._json["findings"]
        #: Of the scripted policies, on training scenarios.
        self.scores: Scores = self._json.get("scores", {})
        #: By name, the check of each task that trains, if the recipe has them under `tasks`.
        self.tasks: dict[str, dict[str, Any]] = self._json.get("tasks", {})
        #: If anything came from memory, a file that `drillyard run`, `sweep` and `submit` take.
        self.recipe_file: Path | None = recipe_file

    def _sentences(self) -> list[str]:
        verdicts = [_about(task, report.verdict) for task, report in self._reports.items()]
        return [*verdicts, *_finding_lines(self.findings)]

    def _table(self) -> list[list[str]]:
        rows = [
            [_about(task, name), str(score)]
            for task, report in self._reports.items()
            for name, score in report.scores.items()
        ]
        return [["policy", "return"], *rows]


class EvaluationResult(_Result):
    """What `drillyard.evaluate` returns."""

    def __init__(
        self, context: "Context", results: Mapping[str, "Manifest"], policies: Sequence[str]
    ) -> None:
        from drillyard.release.evaluation.task_scores import TaskScores
        from drillyard.storage.results import read_scoreboard

        store = context.store
        self._store = store
        self._results = results
        self._policies = policies
        boards = {task: read_scoreboard(store, result) for task, result in results.items()}
        self._scores = TaskScores(context.recipe, boards)
        self._folders = {task: store.backend.locate(results[task].folder) for task in results}
        #: The folder with the scores as CSV and JSON. Each of several tasks has its own.
        self.files: str = next(iter(self._folders.values()))
        self._json = self._scores.as_json() | {"files": self.files}
        self.scores: Scores = self._json["scores"] or {}
        #: The first policy's paired gain over each of the others.
        self.differences: Scores = self._json.get("differences", {})
        #: By name, the `scores`, `differences` and `files` of each task of a recipe with `tasks`.
        self.tasks: dict[str, dict[str, Any]] = self._json.get("tasks", {})
        for own, folder in zip(self.tasks.values(), self._folders.values(), strict=False):
            own["files"] = folder

    def episodes(self) -> "DataFrame":
        """A row for each episode of each policy. The first policy's rival is the second."""
        from drillyard.storage.transcripts import episodes_in

        subject, *rivals = self._policies
        return _frame(episodes_in(self._store, self._results, subject, rivals))

    def _sentences(self) -> list[str]:
        return [
            _about(
                task, f"{board.heldout[board.subject].n} held-out scenarios, with 95% intervals."
            )
            for task, board in self._scores.boards.items()
        ]

    def _table(self) -> list[list[str]]:
        return _score_rows(self._scores)


class AuditResult(_Result):
    """What `drillyard.audit` returns."""

    def __init__(self, audit: "Audit") -> None:
        self._audit = audit
        self._json = audit.as_json()
        self.model_uri: str = audit.model_uri
        self.passed: bool = audit.passed
        #: Each has `check`, `severity` and `message`.
        self.findings: list[dict[str, Any]] = self._json["findings"]

    def _sentences(self) -> list[str]:
        verdict = "passes" if self.passed else "fails"
        files = len(self._audit.files)
        headline = f"{self.model_uri} {verdict} its audit, which read {files} files."
        return [headline, *_finding_lines(self.findings)]


class PromotionResult(_Result):
    """What `drillyard.promote` returns."""

    def __init__(self, decision: "Decision") -> None:
        self._decision = decision
        self._json = decision.as_json()
        self.model_uri: str = decision.model_uri
        #: False if the version was the champion already.
        self.promoted: bool = decision.promoted
        self.champion_uri: str | None = decision.champion_uri
        self.reasons: list[str] = decision.reasons
        self.verdict: dict[str, Any] = self._json["verdict"]

    def _sentences(self) -> list[str]:
        return _verdict_lines(self._decision.verdict)


def _verdict_lines(verdict: "Explanation") -> list[str]:
    lines = [verdict.headline, *verdict.details, verdict.next_step]
    lines += [f"Failed: {test}" for test in verdict.failed]
    if verdict.passed:
        lines.append(f"Tests passed: {len(verdict.passed)}.")
    return list(filter(None, [*lines, *verdict.limits]))


def _elements(tag: str, texts: Sequence[str]) -> str:
    """An HTML element for each text."""
    return "".join(f"<{tag}>{escape(without_secrets(text))}</{tag}>" for text in texts)


def _about(task: str | None, text: str) -> str:
    return f"{task}: {text}" if task else text


def _finding_lines(findings: Sequence[dict[str, Any]]) -> list[str]:
    lines = []
    for finding in findings:
        line = f"{finding['severity'].capitalize()} ({finding['check']}): {finding['message']}"
        lines.append(_about(finding.get("task"), line))
    return lines


def _score_rows(scores: "TaskScores") -> list[list[str]]:
    from drillyard.storage.records.scores import is_headline

    rows: list[list[str]] = []
    for task, board in scores.boards.items():
        rows.append(
            [_about(task, "policy"), "held-out return", f"gain of {board.subject}", "invalid"]
        )
        for name, score in board.heldout.items():
            if is_headline(name) or name == board.subject:
                gain = board.differences.get(name, "")
                rows.append([name, str(score), str(gain), f"{score.invalid_rate:.0%}"])
    return rows


def _frame(episodes: Sequence["Transcript"]) -> "DataFrame":
    from pandas import DataFrame

    from drillyard.ui.browsing.episodes import COLUMNS, as_row

    return DataFrame(map(as_row, episodes)) if episodes else DataFrame(columns=COLUMNS)

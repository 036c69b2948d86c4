"""A run's scores, its verdict and what its model does, for a person to read."""

from typing import TYPE_CHECKING

from drillyard.ui.cli.tables import show_lines, show_table, show_text

if TYPE_CHECKING:
    from drillyard.pipeline.local import RunOutcome
    from drillyard.release.explanation.records import RunRecords, TaskRecords
    from drillyard.storage.records.explanation import Explanation

#: A run's end shows so many of its failed tests.
SHOWN_FAILURES = 3


def show_run(outcome: "RunOutcome") -> None:
    """What ends a run: one table, the verdict, and where to find the rest."""
    verdict = outcome.verdict
    if outcome.refusal:  # Its error follows, and lists the findings.
        verdict = verdict.model_copy(update={"details": [], "failed": []})
    _show_standings(outcome.records)
    show_verdict(verdict, is_brief=True)
    show_text("")
    show_lines(_places(outcome))


def show_summary(records: "RunRecords", verdict: "Explanation") -> None:
    _show_standings(records)
    show_verdict(verdict)
    _show_list("While it trained:", verdict.alarms)
    for task in records.trained:
        _show_behaviour(task)


def show_verdict(verdict: "Explanation", *, is_brief: bool = False) -> None:
    show_text(verdict.headline)
    for detail in verdict.details:
        show_text(f"  {detail}")
    if verdict.advice:
        show_text(f"Next: {verdict.advice}")
        show_text(f"  {verdict.command}")
    _show_list("Failed:", verdict.failed[:SHOWN_FAILURES] if is_brief else verdict.failed)
    if not is_brief:
        _show_list("Passed:", verdict.passed)
    elif verdict.passed or verdict.failed:
        total = len(verdict.passed) + len(verdict.failed)
        show_text(f"\nIt passed {len(verdict.passed)} of {total} tests, which the report lists.")
    for limit in verdict.limits:
        show_text(limit)


def _show_list(title: str, lines: list[str]) -> None:
    if lines:
        show_text(f"\n{title}")
    for line in lines:
        show_text(f"  {line}")


def _show_standings(records: "RunRecords") -> None:
    from drillyard.release.explanation.standings import standing_rows

    columns, *rows = standing_rows(records)
    boards = [task.board for task in records.tasks.values() if task.board]
    counts = ", ".join(dict.fromkeys(str(board.heldout[board.subject].n) for board in boards))
    if rows:
        show_table(f"{counts} held-out scenarios, 95% intervals", columns, rows)


def _show_behaviour(task: "TaskRecords") -> None:
    from drillyard.core.intervals import figure
    from drillyard.release.explanation.failures import failure_groups
    from drillyard.release.explanation.portraits import portraits

    rows = []
    for portrait in portraits(task):
        lines = [
            [habit.text, f"{habit.share:.0%}", figure(habit.mean_return)]
            for habit in portrait.sequences
        ]
        lines += [[str(choice), "", ""] for choice in portrait.choices]
        rows += [["" if index else portrait.policy, *line] for index, line in enumerate(lines)]
    if rows:
        show_text("")
        title = task.labelled("What each policy does on the held-out scenarios")
        show_table(title, ["policy", "it plays", "share", "return"], rows)
    failures = sum(episode.failed for episode in task.behaviour.episodes)
    groups = [f"{group.failures:4}  {group}" for group in failure_groups(task)]
    _show_list(task.labelled(f"What its {failures} failures have in common:"), groups)


def _places(outcome: "RunOutcome") -> dict[str, str]:
    """Where to find what a run has made."""
    from drillyard.storage.records.merge import MODEL
    from drillyard.storage.records.steps import Step
    from drillyard.storage.results import merged_model

    run = outcome.run
    store = run.context.store
    places = {}
    if outcome.model_uri:
        merge = merged_model(store, outcome.steps[Step.PUBLISH].manifest)
        places["Model"] = outcome.model_uri
        places["Model folder"] = store.backend.locate(f"{merge.folder}/{MODEL}")
    if outcome.report:
        places["Report"] = outcome.report
    if Step.TRAIN in outcome.steps:
        places["What it does"] = f"drillyard show {run.id[:8]} --summary"
    places["Open MLflow"] = run.context.workspace.registry.connection.how_to_open
    return places

"""Results for a person to read."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from drillyard.core.credentials import without_secrets
from drillyard.core.progress import printable

if TYPE_CHECKING:
    from drillyard.storage.records.scores import Scoreboard

_PIPE_COLUMNS = 160


def output() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    return console


def show_text(text: str) -> None:
    output().print(printable(without_secrets(text)), soft_wrap=True)


def show_lines(lines: Mapping[str, str]) -> None:
    width = max(map(len, lines), default=0)
    for label, value in lines.items():
        show_text(f"{label:<{width}}  {value}")


def show_facts(facts: Mapping[str, object]) -> None:
    """Prints the keys of a JSON result that have a value, one to a line."""
    lines = {}
    for key, value in facts.items():
        if value is not None:
            lines[key.replace("_", " ").capitalize()] = str(value)
    show_lines(lines)


def show_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for column in columns:
        table.add_column(printable(column), overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    output().print(table)


def show_scores(board: "Scoreboard", names: Sequence[str], task: str = "") -> None:
    label = f"{task}: " if task else ""
    rows = []
    for name in names:
        score = board.heldout[name]
        invalid = f"{score.invalid_rate:.0%}"
        without_grammar = board.unconstrained_invalid_rate.get(name)
        if without_grammar is not None:
            invalid += f" ({without_grammar:.0%})"
        rows.append([name, str(score), str(board.differences.get(name, "")), invalid])
    title = f"{label}{board.heldout[board.subject].n} held-out scenarios, 95% intervals"
    columns = ["policy", "return", f"gain of {board.subject}", "invalid (no grammar)"]
    show_table(title, columns, rows)
    if board.episodes:
        _show_whole_episodes(board, names, label)


def _show_whole_episodes(board: "Scoreboard", names: Sequence[str], label: str) -> None:
    from drillyard.core.intervals import figure

    subject = board.episodes[board.subject]
    rows = []
    for name in names:
        score = board.episodes.get(name)
        if score is None:
            continue
        means = {key: interval.mean for key, interval in score.metrics.items()}
        metrics = [figure(means.get(key)) for key in subject.metrics]
        rows.append([name, figure(score.mean), *metrics])
    columns = ["policy", "return", *(key.replace("_", " ") for key in subject.metrics)]
    show_table(f"{label}{subject.n} whole episodes, means", columns, rows)

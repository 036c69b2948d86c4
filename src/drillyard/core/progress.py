"""Progress on standard error: a live bar on a terminal, occasional lines in a log."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from drillyard.core.credentials import redact

#: A log gets a line after so long. The pauses then grow with the time taken, up to the longest.
LOG_INTERVAL_SECONDS, LONGEST_LOG_INTERVAL_SECONDS = 30, 300
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# Markup stays off because messages quote text from users and models.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Advance = Callable[..., None]

_LABEL = ContextVar("label", default="")


def printable(text: str) -> str:
    """Text without control characters, so that what a model wrote cannot steer the terminal."""
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


def say(message: str) -> None:
    text = message.lstrip(" ")
    indent = message.removesuffix(text)
    console.print(printable(redact(f"{indent}{_LABEL.get()}{text}")))


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Begins each message and each bar within it with the label, unless that is empty."""
    before = _LABEL.set(f"{label}: " if label else "")
    try:
        yield
    finally:
        _LABEL.reset(before)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Shows a progress bar. It yields `advance(amount=1, note="")`."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    live = console.is_terminal
    with Progress(
        *columns, console=console, transient=True, disable=not live, speed_estimate_period=120
    ) as bar:
        task = bar.add_task(_LABEL.get() + title, total=total, completed=done, note="")
        started = last_line = time.monotonic()
        completed = done

        def advance(amount: int = 1, note: str = "") -> None:
            nonlocal completed, last_line
            completed += amount
            bar.update(task, completed=completed, note=note)
            now = time.monotonic()
            pause = max(
                LOG_INTERVAL_SECONDS, min(last_line - started, LONGEST_LOG_INTERVAL_SECONDS)
            )
            if not live and done < completed < total and now - last_line >= pause:
                pace = (now - started) / (completed - done)
                left = timedelta(seconds=round(pace * max(0, total - completed)))
                say(f"  {title} {completed}/{total}, {left} left  {note}".rstrip())
                last_line = now

        yield advance

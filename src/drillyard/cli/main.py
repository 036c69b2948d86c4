"""The `drillyard` program."""

import atexit
import gc
import logging
import os
import sys
from pathlib import Path
from traceback import format_exception
from typing import Annotated

import typer

from drillyard import __version__, certificates
from drillyard.cli import (
    auditing,
    browsing,
    cluster,
    deploying,
    estimating,
    inspecting,
    operating,
    releasing,
    running,
    sweeping,
    tasks,
)
from drillyard.credentials import redact

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(running.run)
app.command()(running.check)
app.command(context_settings={"allow_extra_args": True})(running.evaluate)
app.command()(sweeping.sweep)
app.command()(estimating.estimate)
app.command("list")(inspecting.list_all)
app.command()(inspecting.play)
app.command()(inspecting.schema)
for group in (browsing, tasks, releasing, deploying, auditing, cluster, operating):
    app.add_typer(group.commands)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turn a simulator into a trained, evaluated and registered language-model agent."""


def main() -> None:
    # Collecting garbage at the default rate takes a fifth of the time that importing the libraries does.
    gc.set_threshold(100_000)
    # On some processors its import warns that it lacks a 4-bit kernel, which Drillyard does not use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    sys.excepthook = lambda _, error, __: print(redact("".join(format_exception(error))), end="", file=sys.stderr)
    if folder := os.environ.get(certificates.FOLDER_VARIABLE):
        certificates.trust(Path(folder))
    try:
        app(prog_name="drillyard")
    except SystemExit as end:
        sys.stdout.flush()
        if time_limit := sys.modules.get("drillyard.envs.time_limit"):  # Without it, no code of a user's has run.
            time_limit.leave_if_stuck(end.code)
        atexit.register(os.dup2, 2, 1)  # What users' code prints as the process ends comes after the result.
        raise

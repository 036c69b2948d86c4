"""The `drillyard` program."""

import atexit
import os
import sys
import threading
from pathlib import Path
from traceback import format_exception
from typing import Annotated

import typer

from drillyard.core import certificates
from drillyard.core.credentials import redact
from drillyard.core.startup import own_process
from drillyard.core.version import __version__
from drillyard.ui.cli import (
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
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn a simulator into a trained, evaluated and registered language-model agent."""


def _report(error: BaseException | None) -> None:
    """Prints an uncaught error: a full disk in one line, and any other with its traceback."""
    from drillyard.core.outages import naming_full_disk

    if error is None or isinstance(error, SystemExit):
        return
    text = "".join(format_exception(error))
    try:
        with naming_full_disk():
            raise error
    except BaseException as named:
        if named is not error and not os.environ.get("DRILLYARD_DEBUG"):
            text = f"{named}\n"
    print(redact(text), end="", file=sys.stderr)
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and print that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _run() -> None:
    try:
        try:
            app(prog_name="drillyard")
        finally:
            sys.stdout.flush()
    except Exception as error:  # Typer replaces sys.excepthook, so that cannot do this.
        _report(error)
        sys.exit(1)


def main() -> None:
    own_process()
    threading.excepthook = lambda failure: _report(failure.exc_value)
    certificate_folder = os.environ.get(certificates.FOLDER_VARIABLE)
    if certificate_folder:
        certificates.trust(Path(certificate_folder))
    try:
        _run()
    except SystemExit as end:
        # Unless this was imported, no code of a user's has run.
        time_limit = sys.modules.get("drillyard.envs.time_limit")
        if time_limit:
            time_limit.leave_if_stuck(end.code)
        # What users' code prints as the process ends must not follow the result.
        atexit.register(os.dup2, 2, 1)
        raise

"""The commands that run steps."""

from functools import partial
from typing import Annotated, Any

import typer

from drillyard.storage.records.steps import Step
from drillyard.ui.api import functions as api
from drillyard.ui.cli.options import (
    AsJson,
    Overrides,
    RecipeArgument,
    command_result,
    open_recipe,
    output_diverted,
    reporting,
)


def run(
    recipe: RecipeArgument,
    until: Annotated[Step, typer.Option(help="Stop after this step.")] = Step.PROMOTE,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the resolved recipe and stop.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Take a recipe from scenarios to a registered model, reusing finished steps."""
    with command_result(as_json) as result:
        if dry_run:
            result |= _dry_run(recipe, overrides, as_json)
            return
        run_and_show(result, recipe, overrides or [], until)


def run_and_show(result: dict[str, Any], recipe: str, overrides: list[str], until: Step) -> None:
    from drillyard.ui.cli.verdict_views import show_run

    call = partial(api.run, recipe, overrides=overrides, until=until.value)
    with reporting(result, call) as finished:
        show_run(finished._outcome)


def _dry_run(source: str, overrides: list[str] | None, as_json: bool) -> dict[str, Any]:
    from drillyard.core.recipe.yaml_text import dump_yaml
    from drillyard.pipeline.printed_recipe import printed_recipe

    # What the task's code prints must not end up in the saved recipe.
    with output_diverted():
        settings = printed_recipe(open_recipe(source, overrides, needs_model=False))
    if not as_json:
        print(dump_yaml(settings), end="")
    return settings


def check(recipe: RecipeArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Draw scenarios and try the reward with scripted policies. Needs no model."""
    with command_result(as_json) as result:
        from drillyard.ui.cli.check_views import show_check
        from drillyard.ui.cli.tables import show_text

        call = partial(api.check, recipe, overrides=overrides or ())
        with reporting(result, call) as checked:
            for task, report in checked._reports.items():
                if task:
                    show_text(f"\nThe task {task}:")
                show_check(report)


def evaluate(
    command: typer.Context,
    recipe: RecipeArgument,
    policies: Annotated[
        list[str],
        typer.Option(
            "--policy",
            metavar="P...",
            help="A scripted policy, base, a models:/ URI, a folder or a URL.",
        ),
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Score policies on the held-out scenarios; the first is compared with the rest."""
    with command_result(as_json) as result:
        from drillyard.ui.cli.tables import show_lines, show_scores

        scored = api.evaluate(recipe, [*policies, *command.args], overrides=overrides or ())
        result |= scored.as_json()
        for task, board in scored._scores.boards.items():
            show_scores(board, list(board.heldout), task)
            show_lines({"CSV and JSON": scored._folders[task]})

"""The commands that move and explain the champion alias."""

from typing import Annotated

import typer

from drillyard.cli.options import AsJson, outcome
from drillyard.errors import RefusalError

commands = typer.Typer()


@commands.command()
def promote(
    model_uri: Annotated[str, typer.Argument(metavar="MODEL_URI", help="models:/NAME/VERSION or models:/NAME@ALIAS")],
    as_json: AsJson = False,
) -> None:
    """Make a version the champion, if its held-out scores show that it is better."""
    with outcome(as_json) as result:
        from drillyard.cli.tables import show_decision
        from drillyard.runs.pipeline import promote_version
        from drillyard.runs.resolve import workspace_from_environment

        decision = promote_version(workspace_from_environment(), model_uri)
        result |= decision.model_dump(mode="json", exclude={"format"})
        show_decision(decision)
        if decision.champion_uri != decision.model_uri:
            raise RefusalError(f"The gate declined {decision.model_uri}.")

"""The commands that move and explain the champion alias, and that share and tidy versions."""

from datetime import UTC, date, datetime, time
from functools import partial
from typing import Annotated

import typer

from drillyard.core.errors import InputError, blaming
from drillyard.ui.api import functions as api
from drillyard.ui.cli.options import AsJson, ModelUri, command_result, reporting

commands = typer.Typer()

ModelName = Annotated[str, typer.Argument(metavar="NAME", help="A registered model's name.")]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for the history.")]


@commands.command()
def promote(
    model_uri: ModelUri,
    force: Annotated[
        bool, typer.Option("--force", help="Skip the gate, but not the audit. Needs --reason.")
    ] = False,
    reason: Reason = None,
    as_json: AsJson = False,
) -> None:
    """Make a version the champion, if its held-out scores show that it is better."""
    with command_result(as_json) as result:
        from drillyard.ui.cli.verdict_views import show_verdict

        call = partial(api.promote, model_uri, force=force, reason=reason)
        with reporting(result, call) as promotion:
            show_verdict(promotion._decision.verdict)


@commands.command()
def rollback(
    name: ModelName,
    reason: Reason = None,
    as_json: AsJson = False,
    traffic: Annotated[
        bool, typer.Option(help="Whether a deployed model's traffic moves back too.")
    ] = True,
) -> None:
    """Restore the previous champion."""
    with command_result(as_json) as result:
        reason = api.recordable(reason)

        from drillyard.cluster.deploy import rolled_back
        from drillyard.serving.hub_champion import push_restored
        from drillyard.storage.workspace import workspace_from_environment
        from drillyard.ui.cli.tables import show_text

        workspace = workspace_from_environment()
        with rolled_back(workspace, name, reason, traffic=traffic) as move:
            result |= {"champion_uri": f"models:/{name}/{move.version}", "move": move.as_json()}
            show_text(f"Rolled back: {result['champion_uri']} is the champion.")
            push_restored(workspace, name, move)


@commands.command()
def history(
    name: ModelName,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN", help="Tell the champion at a time, or at the end of a date. UTC."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the moves of the champion alias."""
    with command_result(as_json) as result:
        moment = None if at is None else _moment(at)

        from drillyard.release.promotion.log import MoveReader, moves_until
        from drillyard.storage.workspace import workspace_from_environment
        from drillyard.ui.cli.release_views import show_history

        workspace = workspace_from_environment()
        moves = MoveReader(workspace.store, workspace.overview, name).moves()
        if moment:
            moves = moves_until(moves, moment)
        champion = f"models:/{name}/{moves[-1].version}" if moves else None
        result |= {"champion_uri": champion, "moves": [move.as_json() for move in moves]}
        if not as_json:
            show_history(moves, champion, moment)


@commands.command()
def card(model_uri: ModelUri, as_json: AsJson = False) -> None:
    """Print a version's model card, made from its evidence."""
    with command_result(as_json) as result:
        from drillyard.release.lineage.metadata import VersionMetadata
        from drillyard.serving.hub_push import card_of
        from drillyard.storage.workspace import workspace_from_environment

        workspace = workspace_from_environment()
        metadata = VersionMetadata.of(workspace, workspace.registry.resolve(model_uri))
        result["card"] = card_of(workspace, metadata)
        if not as_json:
            print(result["card"], end="")


@commands.command()
def push(
    model_uri: ModelUri,
    repo: Annotated[
        str, typer.Argument(metavar="OWNER/NAME", help="A repository on the Hugging Face Hub.")
    ],
    public: Annotated[
        bool, typer.Option("--public", help="Create it public, or accept that it is.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Audit a version, and push its merged model and card to the Hub."""
    with command_result(as_json) as result:
        from drillyard.core.recipe.publish import PublishSettings
        from drillyard.core.recipe.validation import validate

        with blaming("OWNER/NAME"):
            validate(PublishSettings, {"hub_repo": repo})

        from drillyard.release.lineage.metadata import audited_metadata
        from drillyard.release.lineage.signing import configured_trust
        from drillyard.serving.hub_push import push_version, require_hub_token
        from drillyard.storage.workspace import workspace_from_environment

        require_hub_token()
        workspace = workspace_from_environment()
        version = audited_metadata(workspace, model_uri, configured_trust()).version
        url = push_version(workspace, version, repo, private=not public)
        result |= {"model_uri": version.uri, "url": url}


@commands.command()
def clean(
    older_than: Annotated[
        float, typer.Option(min=0, metavar="DAYS", help="Keep what was used since then.")
    ] = 7,
    weights: Annotated[
        bool,
        typer.Option("--weights", help="Also the weights of versions that were never promoted."),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would go, and remove nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove old checkpoints, working folders, and results that no registered version needs."""
    with command_result(as_json) as result:
        from drillyard.release.retention.cleanup import Cleanup
        from drillyard.storage.workspace import workspace_from_environment
        from drillyard.ui.cli.release_views import show_removals

        workspace = workspace_from_environment()
        removals = Cleanup(workspace, older_than, weights=weights, dry_run=dry_run).run()
        result |= {
            "dry_run": dry_run,
            "bytes": sum(removal.bytes for removal in removals),
            "removed": [removal.model_dump() for removal in removals],
        }
        if not as_json:
            show_removals(removals, dry_run=dry_run)


def _moment(text: str) -> datetime:
    """The time that `--at` names. A date stands for its end, and the default zone is UTC."""
    try:
        return datetime.combine(date.fromisoformat(text.strip()), time.max, UTC)
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError as error:
        raise InputError(
            f"--at {text} is no date or time. Write 2026-03-01 or 2026-03-01T14:30+01:00."
        ) from error
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

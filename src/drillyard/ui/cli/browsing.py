"""The commands that list runs, read their episodes and compare them."""

from dataclasses import asdict
from math import ceil
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from drillyard.core.errors import InputError
from drillyard.ui.cli import completion
from drillyard.ui.cli.options import AsJson, TaskName, command_result

if TYPE_CHECKING:
    from drillyard.storage.store import Store

commands = typer.Typer()

_RUN_HELP = "A run's name or id, a recipe's name for its latest run, last, or a models:/ URI."
RunArgument = Annotated[str, typer.Argument(help=_RUN_HELP, autocompletion=completion.runs)]


@commands.command()
def runs(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Only this recipe's runs.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List the latest runs, with their scores and what changed from one to the next."""
    with command_result(as_json) as result:
        from drillyard.storage.workspace import workspace_from_environment
        from drillyard.ui.browsing.runs import list_runs
        from drillyard.ui.cli.run_views import show_runs

        listed = list_runs(workspace_from_environment(), name, limit)
        result["runs"] = [run.model_dump() for run in listed]
        if not as_json:
            show_runs(listed)


@commands.command()
def show(
    run: RunArgument = "last",
    task: TaskName = None,
    set_name: Annotated[
        str | None,
        typer.Option(
            "--in", metavar="SET", help="train, validation, heldout, another set, or all."
        ),
    ] = None,
    step: Annotated[
        str | None, typer.Option(metavar="N", help="A training step, a range like 10-20, or last.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="P", help="Such as base, champion, expert, or all.")
    ] = None,
    scenario: Annotated[
        str | None, typer.Option(metavar="ID", help="Every answer to one scenario.")
    ] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Those that were invalid, or beaten by another.")
    ] = False,
    regressed: Annotated[
        bool, typer.Option("--regressed", help="Those where the champion did better.")
    ] = False,
    min_reward: Annotated[
        float | None, typer.Option(help="Those that earned at least this.")
    ] = None,
    max_reward: Annotated[
        float | None, typer.Option(help="Those that earned at most this.")
    ] = None,
    text: Annotated[
        str | None, typer.Option(help="Those whose prompt, thought or answer holds this.")
    ] = None,
    sort: Annotated[
        Literal["worst", "best"] | None, typer.Option(help="Order them by their reward.")
    ] = None,
    summary: Annotated[
        bool, typer.Option("--summary", help="The verdict, and what each policy does.")
    ] = False,
    page: Annotated[int, typer.Option(min=1, help="Which page to show.")] = 1,
    limit: Annotated[int, typer.Option(min=1, help="How many episodes a page holds.")] = 10,
    full: Annotated[bool, typer.Option("--full", help="Cut no text short.")] = False,
    as_json: AsJson = False,
) -> None:
    """Page through a run's rollouts and evaluated answers, also while it trains."""
    with command_result(as_json) as result:
        from drillyard.storage.results import read_plan
        from drillyard.storage.workspace import workspace_from_environment
        from drillyard.ui.browsing.episodes import Selection, as_row, select_episodes
        from drillyard.ui.browsing.runs import find_run
        from drillyard.ui.cli.run_views import show_episodes

        workspace = workspace_from_environment()
        run_id, name = find_run(workspace, run)
        plan = read_plan(workspace.store, run_id)  # It tells if this is not the run's store.
        if summary:
            result |= {"run_id": run_id, "name": name} | _summarise(
                workspace.store, run_id, as_json
            )
            return
        selection = Selection(
            task=None if task is None else plan.recipe.task_key(task),
            set=set_name,
            policy=policy,
            step=step,
            scenario=scenario,
            text=text,
            lowest=min_reward,
            highest=max_reward,
            failed=failed,
            regressed=regressed,
            order=sort,
        )
        episodes = select_episodes(workspace.store, run_id, selection)
        pages = max(1, ceil(len(episodes) / limit))
        if page > pages:
            raise InputError(f"--page {page} is past the last, which is {pages}.")
        shown = episodes[(page - 1) * limit : page * limit]
        result |= {
            "run_id": run_id,
            "name": name,
            "total": len(episodes),
            "page": page,
            "pages": pages,
            "episodes": [as_row(episode) for episode in shown],
        }
        if not as_json:
            show_episodes(name, shown, len(episodes), page, pages, full=full)


def _summarise(store: "Store", run_id: str, as_json: bool) -> dict[str, Any]:
    from drillyard.release.explanation.failures import failure_groups
    from drillyard.release.explanation.portraits import portraits
    from drillyard.release.explanation.records import RunRecords
    from drillyard.release.explanation.verdict import verdict_of
    from drillyard.ui.cli.verdict_views import show_summary

    records = RunRecords(store, run_id)
    verdict = verdict_of(records)
    if not as_json:
        show_summary(records, verdict)
    tasks = {
        records.recipe.task_name(task.key): {
            "policies": list(map(asdict, portraits(task))),
            "failures": list(map(asdict, failure_groups(task))),
        }
        for task in records.trained
    }
    return {"verdict": verdict.model_dump(), "tasks": tasks}


@commands.command()
def compare(before: RunArgument, after: RunArgument, as_json: AsJson = False) -> None:
    """Show what changed in recipe, data, code and scores from one run or version to another."""
    with command_result(as_json) as result:
        from drillyard.release.lineage.differences import compare_versions
        from drillyard.storage.workspace import workspace_from_environment
        from drillyard.ui.browsing.comparison import comparable
        from drillyard.ui.cli.audit_views import show_comparison

        workspace = workspace_from_environment()
        comparison = compare_versions(comparable(workspace, before), comparable(workspace, after))
        result |= comparison.model_dump(mode="json")
        if not as_json:
            show_comparison(comparison)

"""The commands that show what there is."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from drillyard.ui.cli.options import (
    AsJson,
    Overrides,
    RecipeArgument,
    TaskName,
    command_result,
    open_recipe,
)

if TYPE_CHECKING:
    from drillyard.envs.task import LiveEpisode, Policy


def list_all(as_json: AsJson = False) -> None:
    """List the environments, built-in recipes and registered models."""
    with command_result(as_json) as result:
        from drillyard.ui.cli.tables import show_table

        result |= {"environments": _environments(), "recipes": _recipes(), "models": _models()}
        if as_json:
            return
        for title, rows in result.items():
            columns = list(rows[0]) if rows else ["none yet"]
            cells = [[_cell(value) for value in row.values()] for row in rows]
            show_table(title.capitalize(), columns, cells)


def _environments() -> list[dict[str, Any]]:
    from drillyard.envs.catalogue import (
        builtin_environments,
        find_environment,
        installed_environments,
    )

    builtin = [(name, find_environment(name).__doc__) for name in builtin_environments()]
    installed = installed_environments().items()
    return [{"name": name, "about": about} for name, about in [*builtin, *installed]]


def _recipes() -> list[dict[str, Any]]:
    from drillyard.core.recipe import builtin_recipes, load_recipe

    recipes = [load_recipe(str(path)) for path in builtin_recipes().values()]
    return [
        {"name": recipe.name, "env": recipe.env.id, "base": recipe.model.base} for recipe in recipes
    ]


def _models() -> list[dict[str, Any]]:
    from drillyard.storage.workspace import workspace_from_environment

    workspace = workspace_from_environment()
    if not workspace.has_mlflow:
        return []
    overview = workspace.overview
    return [{"name": name, "aliases": overview.aliases(name)} for name in overview.names()]


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {inner}" for key, inner in value.items())
    return str(value)


def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    with command_result(as_json=True) as result:
        from drillyard.core.recipe.schema import recipe_schema
        from drillyard.envs.catalogue import ADAPTERS, builtin_environments, find_environment

        names = [*builtin_environments(), *ADAPTERS]
        result |= recipe_schema({name: find_environment(name).Options for name in names})


def play(
    recipe: RecipeArgument,
    policy: Annotated[
        str | None,
        typer.Option(
            help="Watch a scripted policy, base, a models:/ URI or a folder; else you play."
        ),
    ] = None,
    delay: Annotated[
        float, typer.Option(min=0, help="Seconds between turns when watching on a terminal.")
    ] = 0.3,
    task: TaskName = None,
    overrides: Overrides = None,
) -> None:
    """Play or watch one held-out episode in the terminal."""
    with command_result(as_json=False):
        context = open_recipe(recipe, overrides, needs_model=policy == "base").choose_task(task)

        from drillyard.envs import Span
        from drillyard.envs.rollout.loop import play
        from drillyard.envs.rollout.records import news
        from drillyard.pipeline.policies import find_player
        from drillyard.ui.cli.keyboard import KeyboardPolicy, QuitError
        from drillyard.ui.cli.tables import output, show_lines, show_text

        settings = context.recipe
        env = context.env
        player: Policy
        if policy:
            player = find_player(context, policy).policy(settings.decoding.grammar)
        else:
            player = KeyboardPolicy(env)
        scenarios = context.task.draw("heldout", 1, settings.seed, Span())

        def watch(episodes: Sequence["LiveEpisode"], ended: int) -> None:
            live = episodes[0]
            last = live.transitions[-1]
            if policy:
                show_text(f"{news(last.turn)}\n> {last.answer.text}")
            if not last.verdict.valid:
                show_text(f"Invalid: {last.verdict.note}")
            show_text(f"\n{live.render()}\n")
            if policy and output().is_terminal:
                time.sleep(delay)

        try:
            played = play(env, player, scenarios, seed=settings.seed, watch=watch)
        except QuitError:
            return
        for trajectory in played:
            figures = {"return": trajectory.total, **trajectory.outcome.metrics}
            show_lines({name: _figure(value) for name, value in figures.items()})


def _figure(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.4g}"

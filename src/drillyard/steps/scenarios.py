"""Step 1: seeded scenario sets, as Parquet."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from drillyard.checks.lengths import Window
from drillyard.checks.supply import Demand
from drillyard.envs import Environment, Scenario, Span
from drillyard.envs.adapters.row_task import RowTask
from drillyard.envs.protocol import Split
from drillyard.envs.splits import count_episodes, draw_scenarios
from drillyard.envs.user_code import naming_user_code
from drillyard.errors import InputError
from drillyard.progress import say
from drillyard.steps.context import Context
from drillyard.steps.prompting import Prompting
from drillyard.store import Manifest, Store
from drillyard.store.manifest import FORMAT, require_known_format

TRAIN, CHECK, HELDOUT, EPISODES = "train.parquet", "check.parquet", "heldout.parquet", "episodes.parquet"
VALIDATION = "validation.parquet"

_COLUMNS = ("id", "episode", "difficulty", "seat", "payload")
_FORMAT_KEY = b"drillyard.format"


def scenarios(context: Context) -> Manifest:
    recipe, settings = context.recipe, context.recipe.scenarios
    span, demand = recipe_span(context), Demand.of(recipe)
    validation = settings.validation if recipe.train.validate_every else 0

    def draw(split: Split, count: int, span: Span) -> list[Scenario]:
        drawn = draw_for(context, split, count, span, recipe.seed)
        if count and not drawn:
            raise InputError(
                f"None of the environment's episodes falls into the {split} split. Offer more episodes or rows."
            )
        if len(drawn) < count:
            say(f"  The environment has {len(drawn)} {split} episodes, fewer than the {count} asked for.")
        return drawn

    def build(folder: Path) -> None:
        training = draw("train", max(settings.train, recipe.check.scenarios), span)
        write_scenarios(training[: settings.train], folder / TRAIN)
        write_scenarios(training[: recipe.check.scenarios], folder / CHECK)
        write_scenarios(draw("validation", validation, span), folder / VALIDATION)
        trial = demand.trial(available := heldout_supply(context))
        if trial < settings.heldout:
            say(
                f"  Of {available} held-out episodes, {trial} go to evaluation and the rest to the gate's confirmation."
            )
        # Whole episodes start from the same ones, and must not use up the confirmation's either.
        whole = min(recipe.evaluate.episodes, trial) if available < demand.plenty else recipe.evaluate.episodes
        write_scenarios(draw("heldout", trial, span), folder / HELDOUT)
        write_scenarios(draw("heldout", whole, Span()), folder / EPISODES)

    inputs = {
        "env": context.env_identity,
        "seed": recipe.seed,
        "difficulties": _difficulties(context),
        "roles": recipe.env.roles,
        "check": recipe.check.scenarios,
        "episodes": recipe.evaluate.episodes,
        **settings.model_dump(),
        "validation": validation,
        "demand": vars(demand),
        "prompts": Prompting(context).identity if isinstance(context.env, RowTask) else None,
    }
    return context.store.produce("scenarios", inputs, build)


def recipe_span(context: Context) -> Span:
    return Span(context.recipe.scenarios.start == "middle", context.recipe.scenarios.horizon)


def draw_for(context: Context, split: Split, count: int, span: Span, seed: int) -> list[Scenario]:
    with naming_user_code():
        return draw_scenarios(
            _fitted(context), split, count, _difficulties(context), span, seed, context.recipe.env.roles
        )


def heldout_supply(context: Context) -> int:
    """How many held-out episodes there are, counted no further than the gate needs."""
    most = Demand.of(context.recipe).plenty
    with naming_user_code():
        return count_episodes(_fitted(context), "heldout", most, _difficulties(context), context.recipe.seed)


def _fitted(context: Context) -> Environment:
    """The environment without the rows that are too long for the model."""
    env = context.env
    if isinstance(env, RowTask) and not env.measured and isinstance(window := Prompting(context).window, Window):
        env.leave_out_long_rows(lambda turn: -window.excess(turn))
    return env


def draw_one(context: Context, split: Split, seed: int) -> list[Scenario]:
    """One scenario or none. Consecutive seeds go through the difficulties and roles, as a larger set does."""
    env, difficulties = context.env, _difficulties(context)
    roles = context.recipe.env.roles or tuple(dict.fromkeys(env.seats.values()))
    difficulty, role = difficulties[seed % len(difficulties)], roles[seed // len(difficulties) % len(roles)]
    return draw_scenarios(env, split, 1, [difficulty], recipe_span(context), seed, [role])


def _difficulties(context: Context) -> tuple[str, ...]:
    return tuple(dict.fromkeys(context.recipe.env.difficulty or context.env.difficulties))


def write_scenarios(drawn: Sequence[Scenario], path: Path) -> None:
    schema = pa.schema([(name, pa.string()) for name in _COLUMNS], metadata={_FORMAT_KEY: str(FORMAT)})
    rows = [vars(scenario) | {"payload": json.dumps(scenario.payload)} for scenario in drawn]
    pq.write_table(pa.Table.from_pylist(rows, schema), path)


def read_scenarios(store: Store, manifest: Manifest, name: str) -> list[Scenario]:
    path = store.open(manifest, name)
    table = pq.ParquetFile(path).read()
    require_known_format(int(table.schema.metadata[_FORMAT_KEY]), path)
    return [Scenario(**row | {"payload": json.loads(row["payload"])}) for row in table.to_pylist()]

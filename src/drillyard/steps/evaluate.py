"""Step 4: every policy on the same held-out scenarios."""

from collections.abc import Sequence

from drillyard.steps.check import read_report
from drillyard.steps.context import Context
from drillyard.steps.players import Player, base_player, script_players, start_player, trained_player
from drillyard.steps.scoreboard import scoreboard_inputs, write_scoreboard
from drillyard.store import Manifest


def evaluate(context: Context, scenarios: Manifest, check: Manifest, train: Manifest) -> Manifest:
    return evaluate_players(context, scenarios, standard_players(context, check, train))


def evaluate_players(context: Context, scenarios: Manifest, players: Sequence[Player]) -> Manifest:
    inputs = scoreboard_inputs(context, scenarios, players)
    return context.store.produce("evaluate", inputs, lambda to: write_scoreboard(context, scenarios, players, to))


def standard_players(context: Context, check: Manifest, train: Manifest) -> list[Player]:
    models = [trained_player(context, train), start_player(context, train), base_player(context)]
    return [*models, *script_players(context, read_report(context.store, check).blind)]

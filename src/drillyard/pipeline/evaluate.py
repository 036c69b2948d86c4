"""Step 4: every policy on the same held-out scenarios."""

from collections.abc import Sequence

from drillyard.context.run import Context
from drillyard.evaluation.players import Player, standard_players
from drillyard.evaluation.scoreboard import score_metrics, scoreboard_inputs, write_scoreboard
from drillyard.pipeline.step import Earlier, StepResult
from drillyard.records.kinds import Kind
from drillyard.records.manifest import Manifest
from drillyard.records.steps import Step
from drillyard.store.results import read_scoreboard


def step(context: Context, earlier: Earlier) -> StepResult:
    players = standard_players(context, earlier[Step.CHECK].manifest, earlier[Step.TRAIN].manifest)
    manifest = evaluate_players(context, earlier[Step.SCENARIOS].manifest, players)
    return StepResult(manifest, score_metrics(read_scoreboard(context.store, manifest)))


def evaluate_players(context: Context, scenarios: Manifest, players: Sequence[Player]) -> Manifest:
    inputs = scoreboard_inputs(context, scenarios, players)
    return context.store.produce(Kind.EVALUATE, inputs, lambda to: write_scoreboard(context, scenarios, players, to))

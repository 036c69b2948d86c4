"""Step 4: every policy on the same held-out scenarios."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from drillyard.core.metric_names import of_task
from drillyard.core.recipe.tasks import TaskKey
from drillyard.pipeline.step import Earlier, StepResult
from drillyard.release.context.announcing import about_task
from drillyard.release.context.run import Context
from drillyard.release.evaluation.drift import DriftInputs, write_scores_and_drift
from drillyard.release.evaluation.fidelity import FidelityInputs, write_scores_and_fidelity
from drillyard.release.evaluation.player import Player
from drillyard.release.evaluation.players import (
    base_player,
    merged_player,
    standard_players,
    trained_player,
    with_variants,
)
from drillyard.release.evaluation.scoreboard import (
    ScoreboardInputs,
    score_metrics,
    write_scoreboard,
)
from drillyard.storage.keys import Identified
from drillyard.storage.records.kinds import Kind
from drillyard.storage.records.manifest import Manifest
from drillyard.storage.records.scenarios import EPISODES, HELDOUT
from drillyard.storage.records.scores import MERGED, TRAINED
from drillyard.storage.records.steps import Step
from drillyard.storage.results import read_drift, read_scoreboard, stored_scenarios
from drillyard.storage.store import Store

#: A model that the gate judges only under its grammar plays so many scenarios without it, so that
#: its verdict can say whether it needs one.
GLANCE = 8


def step(context: Context, earlier: Earlier) -> StepResult:
    results: dict[TaskKey, Manifest] = {}
    for task in context.tasks:
        with about_task(task):
            results[task.task_key] = _evaluate_trained(task, earlier, with_drift=not results)

    metrics = all_score_metrics(context.store, results)
    drift = read_drift(context.store, next(iter(results.values())))
    if drift:
        metrics["everyday/drift"] = drift.nats
    return StepResult.of_tasks(results, metrics)


def _evaluate_trained(context: Context, earlier: Earlier, *, with_drift: bool) -> Manifest:
    key = context.task_key
    training = earlier[Step.TRAIN].manifest
    trained = trained_player(context, training)
    players: Sequence[Player] = [trained, base_player(context)]
    if not context.only_evaluated:
        players = standard_players(context, earlier[Step.CHECK].results[key], training)
    scoreboard = _scoreboard_inputs(context, earlier[Step.SCENARIOS].results[key], players)
    # The gate reads the merged model's whole episodes, so none are played before the merge.
    scoreboard = replace(scoreboard, heldout_only=scoreboard.names)
    if not with_drift:
        return context.store.compute(Kind.EVALUATE, write_scoreboard, scoreboard)
    inputs = DriftInputs(scoreboard, trained, base_player(context))
    return context.store.compute(Kind.EVALUATE, write_scores_and_drift, inputs)


def all_score_metrics(store: Store, results: Mapping[TaskKey, Manifest]) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {}
    for key, manifest in results.items():
        metrics |= of_task(key, score_metrics(read_scoreboard(store, manifest)))
    return metrics


def evaluate_players(
    context: Context,
    scenarios: Mapping[TaskKey, Manifest],
    players: Mapping[TaskKey, Sequence[Player]],
) -> dict[TaskKey, Manifest]:
    """The scoreboard of each task's players, of which the first is the subject."""
    results = {}
    for key, own in players.items():
        task = context.for_task(key)
        with about_task(task):
            inputs = _scoreboard_inputs(task, scenarios[key], with_variants(task, own))
            results[key] = context.store.compute(Kind.EVALUATE, write_scoreboard, inputs)
    return results


def evaluate_merged(context: Context, earlier: Earlier, merge: Manifest) -> Manifest:
    """The scoreboard whose subject is the merged model.

    For a task that was trained on, it comes with the model's fidelity to the trained one.
    """
    merged = merged_player(context, merge)
    scenarios = earlier[Step.SCENARIOS].results[context.task_key]
    if context.only_evaluated:
        guarded = _scoreboard_inputs(context, scenarios, [merged, base_player(context)])
        return context.store.compute(Kind.PUBLISH, write_scoreboard, guarded)

    check = earlier[Step.CHECK].results[context.task_key]
    training = earlier[Step.TRAIN].manifest
    players = with_variants(context, [merged, *standard_players(context, check, training)])
    scoreboard = replace(
        _scoreboard_inputs(context, scenarios, players),
        heldout_only=[TRAINED],
        without_grammar=[MERGED],
        most_without_grammar=GLANCE if context.recipe.promote.grammar_only else None,
    )
    inputs = FidelityInputs(
        scoreboard,
        merge=Identified(merge.key, lambda: merge),
        merged=merged,
        trained=trained_player(context, training),
        base=base_player(context),
        tolerance=context.recipe.publish.tolerance,
    )
    return context.store.compute(Kind.PUBLISH, write_scores_and_fidelity, inputs)


def _scoreboard_inputs(
    context: Context, scenarios: Manifest, players: Sequence[Player]
) -> ScoreboardInputs:
    heldout = stored_scenarios(context.store, scenarios, HELDOUT)
    return ScoreboardInputs(players, heldout, stored_scenarios(context.store, scenarios, EPISODES))

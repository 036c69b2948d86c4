"""Choosing how a recipe's steps learn."""

from collections.abc import Callable, Sequence
from statistics import fmean

from drillyard.core.errors import InputError
from drillyard.core.recipe import Recipe
from drillyard.core.recipe.methods import Method, grpo_settings, optimiser_for
from drillyard.core.scenario import Scenario
from drillyard.envs.protocol import Environment, Turn
from drillyard.envs.rollout.environment_task import EnvironmentTask, best_script
from drillyard.envs.rollout.legal_answers import MOST_ANSWERS, turn_answers
from drillyard.envs.search.suits import (
    PROBES,
    are_single_decisions,
    blind_spot,
    expense,
    turns_under,
    unbranchable,
    unsearchable,
)
from drillyard.storage.records.plan import Choice

_MANY_ANSWERS = f"a turn has no schema or over {MOST_ANSWERS} legal answers"

#: In shorter episodes a model reaches an expert's turns cheaply, and a search has little to add.
LEAST_SEARCHED_TURNS = 3

#: It gives training scenarios.
Draw = Callable[[], Sequence[Scenario]]


def choose_method(recipe: Recipe, env: Environment, draw: Draw) -> Choice:
    """The method that the recipe names, or else the one that suits its task.

    It draws scenarios only if it must see their turns. It loads no model and calls no costly
    reward, and no setting of the hardware bears on it.
    """
    named = recipe.train.method
    if named == "auto":
        method, reason = _suitable(recipe, env, draw)
    else:
        _require_possible(named, env, draw)
        method, reason = named, "train.method names it"
    optimiser = optimiser_for(recipe.train, method)
    return Choice(
        method,
        optimiser,
        reason,
        automatic=named == "auto",
        may_search=method == "ranking",
        credits_turns=method == "grpo",
    )


def _suitable(recipe: Recipe, env: Environment, draw: Draw) -> tuple[Method, str]:
    settings = grpo_settings(recipe)
    if settings:
        return "grpo", f"`{settings[0]}` needs it"
    if EnvironmentTask(env).scores_only_samples:
        return "grpo", "the task has a judge, a reward model or a reward for training only"
    obstacle = unbranchable(env)
    if obstacle:
        return "grpo", obstacle
    probes = draw()[:PROBES]
    # An agent's episodes are worth replaying only where they take several turns.
    has_expert = env.scripts().expert is not None
    scripted = _scripted_episodes(env, probes) if has_expert or not env.blocking else []
    has_few_answers = not env.blocking and _has_few_answers(scripted)
    if has_few_answers and are_single_decisions(env, probes):
        reason = "a scenario is one decision with few legal answers, so all are played and ranked"
        return "ranking", reason
    searching = "an episode can take several turns, and a search can value their answers"
    if not has_expert:
        obstacle = unsearchable(env, probes) or expense(env, probes) or blind_spot(env, probes)
        return ("grpo", obstacle) if obstacle else ("ranking", searching)
    # A search takes the expert's help where it has a blind spot.
    is_long = bool(scripted) and fmean(map(len, scripted)) >= LEAST_SEARCHED_TURNS
    if is_long and not (unsearchable(env, probes) or expense(env, probes)):
        return "ranking", searching
    if not has_few_answers:
        return "grpo", _MANY_ANSWERS
    return "dagger", "an episode can take several turns, and the expert can label each"


def _require_possible(method: Method, env: Environment, draw: Draw) -> None:
    has_expert = env.scripts().expert is not None
    if method == "dagger" and not has_expert:
        raise InputError(
            "train.method is dagger, but the environment has no expert. Add one to its scripts()."
        )
    if method == "ranking" and not env.replayable:
        raise InputError(
            "train.method is ranking, which replays episodes, but the environment is not "
            "replayable."
        )
    if method != "ranking" or has_expert:
        return
    probes = draw()[:PROBES]
    if not _has_few_answers(_scripted_episodes(env, probes)) and unsearchable(env, probes):
        raise InputError(
            f"train.method is ranking, but {_MANY_ANSWERS}, and the environment has no expert to "
            "label it. Set train.method: grpo."
        )


def _has_few_answers(episodes: Sequence[Sequence[Turn]]) -> bool:
    """Whether every turn has answers that can be listed."""
    turns = [turn for episode in episodes for turn in episode]
    return bool(turns) and all(map(_listed_answers, turns))


def _scripted_episodes(env: Environment, probes: Sequence[Scenario]) -> list[list[Turn]]:
    script = best_script(env)
    return [list(turns_under(script, env, scenario)) for scenario in probes]


def _listed_answers(turn: Turn) -> list[str]:
    if turn.prefill:
        return []
    return turn_answers(turn) or []

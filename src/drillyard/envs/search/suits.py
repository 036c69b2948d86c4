"""Whether a search can teach a task."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import cycle, islice
from random import Random
from statistics import median

from drillyard.core.rendering.calls import CLOSING_REPLY, call_forms
from drillyard.core.scenario import Scenario
from drillyard.core.seeds import derive_rng
from drillyard.envs.adapters.rewarded_env import is_costly
from drillyard.envs.adapters.row_env import RowEnv
from drillyard.envs.adapters.tool_class import ToolClassEnv
from drillyard.envs.callers import CallerEnv
from drillyard.envs.protocol import Environment, Script, Turn
from drillyard.envs.rollout.legal_answers import MOST_ANSWERS, turn_answers
from drillyard.envs.rollout.runner import EpisodeRunner
from drillyard.envs.rollout.schema_sampler import turn_schema
from drillyard.envs.search.answers import FreeTextError, by_tool, listed_candidates, tool_of
from drillyard.envs.search.scenario_search import ScenarioSearch
from drillyard.envs.search.tree import Node
from drillyard.envs.task import Answer

#: So many scenarios show what a task's turns are like.
PROBES = 12
#: So many episodes show whether calls alone earn a task's reward.
SCORED_PROBES = 48
#: Playing each answer out would take longer than sampling.
LONGEST_EPISODE = 200
#: A search takes up to a hundred times the turns that sampling does, so each must be this quick.
#: An agent's turns are slower, and its search smaller.
SLOWEST_TURN_SECONDS = 0.02
SLOWEST_AGENT_TURN_SECONDS = 0.2


def are_single_decisions(env: Environment, scenarios: Sequence[Scenario]) -> bool:
    """Whether each has few legal answers, all of which end the episode. It calls no reward."""
    for scenario in scenarios:
        with closing(EpisodeRunner(env, scenario)) as runner:
            turn = runner.turn
        if turn is None:
            continue
        answers = None if turn.prefill else turn_answers(turn)
        if not answers or any(_goes_on(env, scenario, text) for text in answers):
            return False
    return True


def unbranchable(env: Environment) -> str | None:
    """Why a task's answers cannot be tried side by side, or None if they can."""
    if env.blocking and not isinstance(env, CallerEnv):
        return "the environment waits on the network"
    if isinstance(env, CallerEnv) and env.starts_processes:
        return "a search would start the agent's command thousands of times"
    if not env.replayable:
        return "the environment cannot replay an episode"
    if is_costly(env):
        return "a search would call the task's judge or service thousands of times"
    return None


def unsearchable(env: Environment, probes: Sequence[Scenario]) -> str | None:
    """Why a search cannot run on a task, or None if it can. It calls no reward."""
    obstacle = unbranchable(env)
    if obstacle:
        return obstacle
    try:
        episodes = [_turns_by_chance(env, scenario) for scenario in probes]
    except FreeTextError as error:
        return f"{error} is free text, which a search cannot write"
    longest = max(map(len, episodes), default=0)
    if longest > LONGEST_EPISODE:
        return f"an episode can take over {LONGEST_EPISODE} turns"
    if longest <= 1 and not any(_can_go_on(env, scenario) for scenario in probes):
        return "a scenario is one decision with too many answers to play them all"
    return None


def blind_spot(env: Environment, probes: Sequence[Scenario]) -> str | None:
    """Why a search that can run may miss answers which a model would find, or None.

    It calls the reward only if a turn can take a plain reply.
    """
    turns = [turn for scenario in probes for turn in _turns_by_chance(env, scenario)]
    answers: list[str] = []
    for turn in turns:
        candidates = listed_candidates(turn)
        if candidates.gap:
            return candidates.gap
        if _needs_several_calls(env, turn):
            return "a turn can take several calls, and a search makes one"
        answers += candidates.answers
    offered = {name for turn in turns for name, _ in call_forms(turn_schema(turn) or {}) or ()}
    uncalled = offered - set(map(tool_of, answers))
    if uncalled:
        return f"the prompts show no arguments for `{min(uncalled)}` that a search could copy"
    if CLOSING_REPLY in answers and _may_pay_for_replies(env, probes):
        return "the reward may depend on the words of a reply, which a search cannot write"
    return None


def expense(env: Environment, probes: Sequence[Scenario]) -> str | None:
    """Why a search would take too long or cost money, or None. It calls the reward."""
    seconds = []
    for scenario in probes:
        started = time.perf_counter()
        with ScenarioSearch(env, scenario, LONGEST_EPISODE, derive_rng(scenario.id)) as search:
            search.tree.play_out(search.tree.root, search.by_chance)
        seconds.append((time.perf_counter() - started) / max(1, search.tree.steps))
    slowest = SLOWEST_AGENT_TURN_SECONDS if env.blocking else SLOWEST_TURN_SECONDS
    if median(seconds or [0.0]) > slowest:
        return f"a turn takes over {slowest:g} s, which is too long for a search"
    return unbranchable(env)  # Only playing shows whether the task calls a service.


def turns_under(
    script: Script, env: Environment, scenario: Scenario
) -> Generator[Turn, None, None]:
    """The turns that a script reaches, each once it has been answered. It calls no reward."""
    rng = derive_rng(scenario.id)
    with closing(EpisodeRunner(env, scenario)) as runner:
        while runner.turn:
            turn = runner.turn
            runner.advance(Answer(script(turn, rng)))
            yield turn


def _needs_several_calls(env: Environment, turn: Turn) -> bool:
    """An agent or a class runs calls one by one anyway. In a simulator, a turn may take time."""
    schema = turn_schema(turn) or {}
    allows_several = bool(call_forms(schema)) and schema.get("maxItems") != 1
    return allows_several and not isinstance(env, CallerEnv | ToolClassEnv)


def _can_go_on(env: Environment, scenario: Scenario) -> bool:
    """Whether some answer leads to a second turn, though chance has found none."""
    with closing(EpisodeRunner(env, scenario)) as runner:
        answers = listed_candidates(runner.turn).answers if runner.turn else ()
    return any(_goes_on(env, scenario, text) for text in answers[:MOST_ANSWERS])


def _goes_on(env: Environment, scenario: Scenario, text: str) -> bool:
    with closing(EpisodeRunner(env, scenario)) as runner:
        runner.advance(Answer(text))
        return runner.turn is not None


def _turns_by_chance(env: Environment, scenario: Scenario) -> list[Turn]:
    with closing(turns_under(_by_chance, env, scenario)) as turns:
        return list(islice(turns, LONGEST_EPISODE + 1))


def _by_chance(turn: Turn, rng: Random) -> str:
    answers = listed_candidates(turn).answers
    return rng.choices(answers, by_tool(answers))[0]


def _may_pay_for_replies(env: Environment, probes: Sequence[Scenario]) -> bool:
    """It does not if chance reaches its best return with calls alone, and sometimes misses it."""
    if isinstance(env, RowEnv) and env.asks_for("completions"):
        return True
    if isinstance(env, ToolClassEnv):  # A class never sees the reply.
        return False
    endings: list[Node] = []
    rng = derive_rng("replies")
    for scenario in islice(cycle(probes), SCORED_PROBES):
        with ScenarioSearch(env, scenario, LONGEST_EPISODE, rng) as search:
            endings.append(search.tree.play_out(search.tree.root, search.by_chance))
    totals = {ending.total or 0.0 for ending in endings}
    by_calls = {ending.total for ending in endings if ending.text != CLOSING_REPLY}
    return len(totals) == 1 or max(totals) not in by_calls

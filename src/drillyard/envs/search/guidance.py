"""Finding out, once for a task, who should play on after an answer.

The linear policy sees only the prompt, so a look is worth to it what it is worth to a model. The
planner finds rewards that the linear policy never would, but it need not look. So it guides alone
only where the prompt seems to show all. It joins a linear policy that falls far short only if the
task has looks, whose value that policy would miss, or a reward that is sparse. An expert joins only
if it plays clearly better than what the reward alone has given.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from statistics import fmean, stdev
from typing import TypeVar

import numpy as np

from drillyard.core.scenario import Scenario
from drillyard.core.seeds import derive_rng
from drillyard.envs.protocol import Environment, Script
from drillyard.envs.search.hidden import PlanTest, find_looks, goes_otherwise, is_timeless, try_plan
from drillyard.envs.search.learnt import LinearPolicy
from drillyard.envs.search.planner import StateKey, by_history, by_news
from drillyard.envs.search.scenario_search import ScenarioSearch
from drillyard.envs.search.teaching import Teacher, scale_of
from drillyard.envs.search.tree import DivergedError, Node

Result = TypeVar("Result")

#: The scenarios on which guides are compared. A planner that gains nothing on the first few is out.
PROBES = 24
FIRST_PROBES = 3
#: A planner that cannot finish its maps is costly, so it is tried on fewer.
UNMAPPED_PROBES = 8
#: So many scenarios are opened, to find some that look alike.
OPENED = 96
#: The most answers that the linear policy's training gives the task: for each scenario that the
#: model is trained on, in all, and in all if the task blocks.
STEPS_PER_SCENARIO = 250
MOST_STEPS = 150_000
MOST_BLOCKING_STEPS = 30_000
#: The linear policy's share of the planner's gain over chance with which it guides alone, and with
#: which its training ends.
SUFFICIENT_SHARE = 0.75
FULL_SHARE = 0.95
#: A reward is sparse if this share of the episodes that chance plays earn the same, least return.
SPARSE_SHARE = 2 / 3
#: A search gives up an episode that is this many times as long as any that chance played.
PATIENCE = 2
LEAST_TURNS = 32
#: An expert joins if it leads by so many standard errors on the opened scenarios.
CLEAR_LEAD = 2.5
#: This share of the planner's ways are no longer than a long one.
LONG_WAY_QUANTILE = 0.8


@dataclass(frozen=True)
class Guidance:
    """Who plays on after an answer. With both guides, an answer's value is the mean of the two."""

    policy: LinearPolicy | None
    #: How the planner tells states apart, if it guides.
    key: StateKey | None
    #: The kinds of answers by which a player can look up what the task hides.
    looks: frozenset[str]
    scale: float
    most_turns: int
    #: The lowest return that chance has earned. A scenario's map may hold no bad ending at all.
    least_total: float
    #: The turns of a long way to the best ending, where the planner guides alone.
    long_way: float | None = None
    #: It plays on in the linear policy's place.
    expert: Script | None = None
    #: Whether the linear policy has stopped making mistakes.
    is_sure: bool = False

    def __str__(self) -> str:
        if self.expert:
            return "the expert, which is better than what it has learnt from the reward alone"
        learnt = "a linear policy that it has learnt from the prompts"
        planner = "the shortest way to the best ending"
        if self.policy and self.key:
            return f"both {learnt} and {planner}"
        return learnt if self.policy else planner


@dataclass(frozen=True)
class _Planning:
    """How a planner did on the probes."""

    key: StateKey
    tests: Sequence[PlanTest]

    @property
    def mean(self) -> float:
        return fmean(test.total for test in self.tests)

    @property
    def is_exact(self) -> bool:
        return all(test.is_complete and test.is_best for test in self.tests)

    @property
    def looks(self) -> frozenset[str]:
        return find_looks(self.tests)

    @property
    def long_way(self) -> float:
        return float(np.quantile([test.turns for test in self.tests], LONG_WAY_QUANTILE))

    @property
    def scale(self) -> float:
        return scale_of([amount for test in self.tests for amount in test.stakes])


def find_guidance(
    env: Environment,
    scenarios: Sequence[Scenario],
    seed: int,
    trained_on: int,
    expert: Script | None = None,
) -> Guidance:
    """The guidance for a training that takes `trained_on` scenarios. It follows from the seed."""
    survey = _Survey(env, scenarios, seed, trained_on)
    guidance = survey.guidance()
    if expert and guidance.policy and survey.is_led_by(expert, guidance.policy):
        return replace(guidance, key=None, expert=expert, is_sure=False)
    return guidance


class _Survey:
    def __init__(
        self, env: Environment, scenarios: Sequence[Scenario], seed: int, trained_on: int
    ) -> None:
        self._env = env
        self._scenarios = scenarios
        self._rng = derive_rng(seed, "guidance")
        self._probes = scenarios[: min(PROBES, max(FIRST_PROBES, trained_on))]
        most_steps = MOST_BLOCKING_STEPS if env.blocking else MOST_STEPS
        self._budget = min(most_steps, STEPS_PER_SCENARIO * trained_on)
        self._steps = 0
        self._most_turns = env.max_turns
        self._by_chance = self._each(self._probes, _play_by_chance)
        longest = max((ending.depth for ending in self._by_chance), default=0)
        self._most_turns = max(LEAST_TURNS, PATIENCE * longest)

    def guidance(self) -> Guidance:
        least = min((ending.total or 0.0 for ending in self._by_chance), default=0.0)
        planning = self._plan(by_news)
        if planning is None and self._is_sparse():
            planning = self._plan(by_history)
        if planning is None:
            return self._learnt(self._teach(None), frozenset(), least)
        looks = planning.looks
        shows_all = not looks and is_timeless(planning.tests) and not self._has_twins_that_differ()
        planned = Guidance(None, planning.key, looks, planning.scale, self._most_turns, least)
        alone = replace(planned, long_way=planning.long_way)
        if shows_all and planning.is_exact:
            return alone
        teacher = self._teach(planning)
        falls_short = self._share(teacher.policy, planning) < SUFFICIENT_SHARE
        if falls_short and shows_all:
            return alone
        if falls_short and (looks or self._is_sparse()):
            return replace(planned, policy=teacher.policy)
        # Whatever lead the planner has may be luck, which no player can count on.
        return self._learnt(teacher, looks, least)

    def _learnt(self, teacher: Teacher, looks: frozenset[str], least: float) -> Guidance:
        learnt = Guidance(teacher.policy, None, looks, teacher.scale, self._most_turns, least)
        return replace(learnt, is_sure=teacher.has_converged)

    def is_led_by(self, expert: Script, policy: LinearPolicy) -> bool:
        def lead(search: ScenarioSearch) -> float:
            guides = search.scripted(expert), search.greedy(policy)
            theirs, ours = (search.tree.play_out(search.tree.root, guide) for guide in guides)
            return (theirs.total or 0.0) - (ours.total or 0.0)

        leads = self._each(self._scenarios[:OPENED], lead)
        return len(leads) < 2 or fmean(leads) > CLEAR_LEAD * stdev(leads) / len(leads) ** 0.5

    def _is_sparse(self) -> bool:
        totals = [ending.total or 0.0 for ending in self._by_chance]
        return totals.count(min(totals, default=0.0)) >= SPARSE_SHARE * len(totals)

    def _plan(self, key: StateKey) -> _Planning | None:
        """How a planner does on the probes, if it does better than chance."""

        def gains() -> bool:
            return _Planning(key, tests).mean > _mean_total(self._by_chance[: len(tests)])

        tests = self._each(self._probes[:FIRST_PROBES], partial(_test_planner, key))
        if not tests or not (gains() or all(test.is_complete for test in tests)):
            return None
        count = PROBES if any(test.is_complete for test in tests) else UNMAPPED_PROBES
        tests += self._each(self._probes[FIRST_PROBES:count], partial(_test_planner, key))
        return _Planning(key, tests) if gains() else None

    def _teach(self, planning: _Planning | None) -> Teacher:
        teacher = Teacher(self._rng, planning.looks if planning else frozenset())
        # The first scenarios judge it, so it leaves out the probes and begins at the other end.
        scenarios = cycle(self._scenarios[len(self._probes) :][::-1] or self._scenarios)
        self._steps = 0
        full_rounds = 0
        for size in teacher.round_sizes():
            before = self._steps
            tried = self._each(list(islice(scenarios, size)), teacher.try_turns)
            teacher.learn([turn for turns in tried for turn in turns])
            is_stuck = self._steps == before
            if planning and planning.is_exact:
                is_full = self._share(teacher.policy, planning) >= FULL_SHARE
                full_rounds = full_rounds + 1 if is_full else 0
            if teacher.has_converged or full_rounds > 1 or is_stuck or self._steps >= self._budget:
                break
        return teacher

    def _share(self, policy: LinearPolicy, planning: _Planning) -> float:
        """The policy's share of the planner's gain over chance."""

        def play(search: ScenarioSearch) -> Node:
            return search.tree.play_out(search.tree.root, search.greedy(policy))

        chance = _mean_total(self._by_chance)
        gain = _mean_total(self._each(self._probes, play)) - chance
        return gain / max(planning.mean - chance, 1e-12)

    def _has_twins_that_differ(self) -> bool:
        """Whether two scenarios open alike, and then go differently on the same answers."""
        by_opening = defaultdict(list)
        for opening, scenario in self._each(self._scenarios[:OPENED], _opening):
            by_opening[opening].append(scenario)
        twins = [(alike[0], other) for alike in by_opening.values() for other in alike[1:]]
        return any(
            any(self._each([second], partial(goes_otherwise, ending=ending)))
            for first, second in twins[:PROBES]
            for ending in self._each([first], _play_by_chance)
        )

    def _each(
        self, scenarios: Sequence[Scenario], work: Callable[[ScenarioSearch], Result]
    ) -> list[Result]:
        """The results of the scenarios that could be replayed."""
        results = []
        for scenario in scenarios:
            search = ScenarioSearch(self._env, scenario, self._most_turns, self._rng)
            with suppress(DivergedError), search:
                results.append(work(search))
            self._steps += search.tree.steps
        return results


def _play_by_chance(search: ScenarioSearch) -> Node:
    return search.tree.play_out(search.tree.root, search.by_chance)


def _test_planner(key: StateKey, search: ScenarioSearch) -> PlanTest:
    return try_plan(search, search.planner(key))


def _opening(search: ScenarioSearch) -> tuple[str, Scenario]:
    turn = search.tree.root.turn
    return repr(turn and turn.messages), search.tree.scenario


def _mean_total(endings: Sequence[Node]) -> float:
    return fmean([ending.total or 0.0 for ending in endings] or [0.0])

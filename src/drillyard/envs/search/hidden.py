"""Whether a planner knows something that the prompt does not show."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from drillyard.envs.search.answers import kind_of
from drillyard.envs.search.planner import Planner
from drillyard.envs.search.scenario_search import ScenarioSearch
from drillyard.envs.search.teaching import stake
from drillyard.envs.search.tree import Node

#: An answer is a look if it leaves the plan as good as it was this often, where it shows anything.
LOOK_SHARE = 0.8
LEAST_LOOKS = 3
#: So many turns of a plan are tested.
TESTED_TURNS = 6


@dataclass(frozen=True)
class Detour:
    """An answer that was put in before a step of the plan, and that showed something new."""

    kind: str
    shown: frozenset[str]
    #: Whether the rest of the plan still worked.
    was_harmless: bool


@dataclass(frozen=True)
class PlanTest:
    """How a planner did in one scenario, when it was put off its way."""

    total: float
    turns: int
    is_complete: bool
    #: Whether no other answer did better than the planned one.
    is_best: bool
    #: For each turn that the map had from another time, whether it came as the map said.
    foreseen: list[bool]
    detours: list[Detour]
    stakes: list[float]


def try_plan(search: ScenarioSearch, planner: Planner) -> PlanTest:
    *nodes, ending = search.tree.walk(search.tree.root, planner)
    total = ending.total or 0.0
    plan = [node.text for node in ending.path()[1:]]
    is_best = True
    foreseen: list[bool | None] = []
    detours, stakes = [], []
    for node in nodes[:TESTED_TURNS]:
        trials = search.trials(node, search.answers(node), [planner])
        stakes.append(stake(trials))
        worst = min((trial.total for trial in trials), default=total)
        for trial in trials:
            is_best &= trial.total <= total + 1e-9
            child = trial.child
            foreseen += map(planner.foresaw, trial.endings[0].path()[child.depth + 1 :])
            if worst < total and child.text != plan[node.depth] and child.new_lines():
                after = _following(search, child, plan[node.depth :]).total
                was_harmless = after is not None and after > (total + worst) / 2
                detours.append(Detour(kind_of(child.text), child.new_lines(), was_harmless))
    known = [came for came in foreseen if came is not None]
    return PlanTest(total, ending.depth, planner.is_complete, is_best, known, detours, stakes)


def find_looks(tests: Sequence[PlanTest]) -> frozenset[str]:
    """The kinds of answers that change nothing, and show what differs between scenarios."""
    by_kind = defaultdict(list)
    for test in tests:
        for detour in test.detours:
            by_kind[detour.kind].append(detour)
    return frozenset(
        kind
        for kind, detours in by_kind.items()
        if len(detours) >= LEAST_LOOKS
        and len({detour.shown for detour in detours}) > 1
        and fmean(detour.was_harmless for detour in detours) >= LOOK_SHARE
    )


def is_timeless(tests: Sequence[PlanTest]) -> bool:
    """Whether turns recur, and an answer then always leads where it led before."""
    foreseen = [came for test in tests for came in test.foreseen]
    return len(foreseen) >= len(tests) and all(foreseen)


def goes_otherwise(search: ScenarioSearch, ending: Node) -> bool:
    """Whether the answers of an episode that opened alike lead elsewhere in this scenario."""
    theirs = ending.path()
    ours = _following(search, search.tree.root, [node.text for node in theirs[1:]]).path()
    return _seen(ours) != _seen(theirs)


def _seen(path: Sequence[Node]) -> list[tuple[str, float | None]]:
    return [(node.news, node.total) for node in path]


def _following(search: ScenarioSearch, node: Node, texts: Sequence[str]) -> Node:
    for text in texts:
        if node.turn:
            node = search.tree.after(node, text)
    return node

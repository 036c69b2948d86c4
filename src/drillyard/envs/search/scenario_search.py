"""The search of one scenario: reaching its turns, and playing their answers out."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from random import Random
from statistics import fmean

import numpy as np

from drillyard.core.scenario import Scenario
from drillyard.core.seeds import derive_rng
from drillyard.envs.protocol import Environment, Script
from drillyard.envs.search.answers import (
    by_tool,
    conversation_text,
    is_grounded,
    kind_of,
    turn_candidates,
)
from drillyard.envs.search.features import Features, Floats, features_of
from drillyard.envs.search.learnt import LinearPolicy, softmax
from drillyard.envs.search.planner import Planner, StateKey
from drillyard.envs.search.tree import Guide, Node, Tree

#: The most answers that a planner gives the task in one scenario. A blocking task's cost more.
MAP_STEPS = 4000
BLOCKING_MAP_STEPS = 400
#: Of the answers that are tried, this many are the policy's favourites, and the rest are drawn.
FAVOURITES = 3
#: An answer pays for at most so many turns that it takes beyond the best one.
MOST_WAITS = 2
#: The chance that a curious walk takes a further look before it lets its guide answer.
CURIOSITY = 0.7
#: The weight of a look with an argument that the conversation has not named, beside the others' 1.
UNGROUNDED = 0.03


@dataclass(frozen=True)
class Trial:
    """An answer, and the ending to which each guide has played on from it."""

    child: Node
    endings: tuple[Node, ...]

    @property
    def total(self) -> float:
        return fmean(ending.total or 0.0 for ending in self.endings)

    @property
    def turns(self) -> float:
        return fmean(ending.depth for ending in self.endings)


def totals_and_waits(trials: Sequence[Trial]) -> tuple[Floats, Floats]:
    """Each trial's return, and from 0 to 1 how much longer it took than the best."""
    totals = np.array([trial.total for trial in trials])
    turns = np.array([trial.turns for trial in trials])
    quickest = turns[np.isclose(totals, totals.max(), rtol=1e-9, atol=0)].min()
    return totals, (turns - quickest).clip(0, MOST_WAITS) / MOST_WAITS


class ScenarioSearch(AbstractContextManager["ScenarioSearch"]):
    def __init__(self, env: Environment, scenario: Scenario, most_turns: int, rng: Random) -> None:
        self.rng = rng
        self._env = env
        self._answers: dict[Node, tuple[str, ...]] = {}
        self._features: dict[tuple[str, tuple[str, ...]], Features] = {}
        self.tree = Tree(env, scenario, most_turns)

    def __exit__(self, *_: object) -> None:
        self.tree.__exit__()

    def answers(self, node: Node) -> tuple[str, ...]:
        if node not in self._answers:
            assert node.turn is not None
            self._answers[node] = turn_candidates(node.turn)
        return self._answers[node]

    def features(self, node: Node) -> Features:
        assert node.turn is not None
        key = (repr(node.turn.messages), self.answers(node))
        if key not in self._features:
            self._features[key] = features_of(node.turn, self.answers(node))
        return self._features[key]

    def by_chance(self, node: Node) -> str:
        answers = self.answers(node)
        return self.rng.choices(answers, by_tool(answers))[0]

    def greedy(self, policy: LinearPolicy) -> Guide:
        def guide(node: Node) -> str:
            scores = policy.scores(self.features(node))
            return self.answers(node)[scores.argmax()] if scores.any() else self.by_chance(node)

        return guide

    def scripted(self, script: Script) -> Guide:
        def guide(node: Node) -> str:
            assert node.turn is not None
            # All branches throw the same dice, and so differ only by what their answers lead to.
            return script(node.turn, derive_rng(self.tree.scenario.id, node.depth))

        return guide

    def curious(self, guide: Guide, looks: frozenset[str]) -> Guide:
        """A guide that first takes some looks. They pay only once what follows them is learnt."""

        def look_first(node: Node) -> str:
            taken = [earlier.text for earlier in node.path()[1:]]
            fresh = [
                answer
                for answer in self.answers(node)
                if kind_of(answer) in looks and answer not in taken
            ]
            has_only_looked = all(kind_of(text) in looks for text in taken)
            if fresh and has_only_looked and self.rng.random() < CURIOSITY:
                assert node.turn is not None
                shown = conversation_text(node.turn)
                weights = [1 if is_grounded(answer, shown) else UNGROUNDED for answer in fresh]
                return self.rng.choices(fresh, weights)[0]
            return guide(node)

        return look_first

    def planner(self, key: StateKey) -> Planner:
        steps = BLOCKING_MAP_STEPS if self._env.blocking else MAP_STEPS
        return Planner(self.tree, self.answers, key, steps)

    def wander(self, guide: Guide, straying: float) -> list[Node]:
        """The turns of an episode in which that share of the answers is left to chance."""

        def stray(node: Node) -> str:
            return self.by_chance(node) if self.rng.random() < straying else guide(node)

        return [node for node in self.tree.walk(self.tree.root, stray) if node.turn]

    def some_of(self, nodes: Sequence[Node], count: int) -> list[Node]:
        """Up to that many of the nodes that leave a choice, in their order."""
        choices = [node for node in nodes if len(self.answers(node)) > 1]
        places = self.rng.sample(range(len(choices)), min(count, len(choices)))
        return [choices[place] for place in sorted(places)]

    def scores(self, node: Node, policy: LinearPolicy) -> dict[str, float]:
        return dict(zip(self.answers(node), policy.scores(self.features(node)), strict=True))

    def shortlist(
        self, answers: Sequence[str], count: int, scores: Mapping[str, float] | None
    ) -> list[str]:
        """Up to `count` of the answers, chosen before any of them is played."""
        if len(answers) <= count:
            return list(answers)
        chances = np.array(by_tool(answers))
        favourites = []
        if scores:
            scores_a = np.array([scores[answer] for answer in answers])
            favourites = np.argsort(-scores_a, kind="stable")[:FAVOURITES].tolist()
            chances += softmax(scores_a / 2)
        # The smallest of these exponential draws are a sample without replacement.
        draws = np.array([self.rng.expovariate(chance) for chance in chances])
        draws[favourites] = 0
        return [answers[place] for place in sorted(np.argsort(draws, kind="stable")[:count])]

    def trials(self, node: Node, texts: Sequence[str], guides: Sequence[Guide]) -> list[Trial]:
        """Plays each answer out. One that no reward applies to is left out."""
        trials = []
        for text in texts:
            child = self.tree.after(node, text)
            endings = tuple(self.tree.play_out(child, guide) for guide in guides)
            if all(ending.total is not None for ending in endings):
                trials.append(Trial(child, endings))
        return trials

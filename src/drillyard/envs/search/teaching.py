"""Training the linear policy by policy iteration: it plays on after each answer itself."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

import numpy as np

from drillyard.envs.search.learnt import QUICK, STEADY, Comparison, LinearPolicy
from drillyard.envs.search.scenario_search import ScenarioSearch, Trial, totals_and_waits
from drillyard.envs.search.tree import Node

#: The scenarios between two updates: at first, and at most.
FIRST_ROUND = 4
LARGEST_ROUND = 16
TURNS_PER_SCENARIO = 4
ANSWERS_PER_TURN = 8
STRAYING = 0.2
REMEMBERED_TURNS = 512
#: What the longest wait costs, in units of the task's scale.
WAITING_COST = 0.2
#: A policy that loses no more than this share of the scale a turn has nothing left to learn.
LEAST_REGRET = 0.01
#: In the race between the paces, a round's regret counts for this share of the next one's.
MEMORY = 0.9
#: Where luck makes up most of both regrets, they are close, and the steady policy is the better.
QUICK_HANDICAP = 0.92


def stake(trials: Sequence[Trial]) -> float:
    """How much more the best answer earns than the average one."""
    totals = [trial.total for trial in trials]
    return max(totals) - fmean(totals) if len(set(totals)) > 1 else 0.0


def scale_of(stakes: Sequence[float]) -> float:
    """The usual size of a task's stakes, in which other costs are counted."""
    return fmean([amount for amount in stakes if amount] or [1.0])


@dataclass(frozen=True)
class Tried:
    """A turn whose answers have been played out."""

    #: Its values are the returns.
    comparison: Comparison
    waits_t: np.ndarray
    stake: float


class Teacher:
    """Improves a linear policy at each pace, a round at a time.

    The one that plays has lately done best on turns that it had not yet learnt from.
    """

    def __init__(self, rng: Random, looks: frozenset[str]) -> None:
        self._regrets = {LinearPolicy(pace): 0.0 for pace in (QUICK, STEADY)}
        self.scale = 1.0
        #: Whether the policy gave the best answer at nearly every turn of the latest round.
        self.has_converged = False
        self._rng = rng
        self._looks = looks
        self._remembered: deque[Tried] = deque(maxlen=REMEMBERED_TURNS)

    @property
    def policy(self) -> LinearPolicy:
        (quick, quick_regret), (steady, steady_regret) = self._regrets.items()
        return quick if quick_regret <= QUICK_HANDICAP * steady_regret else steady

    def round_sizes(self) -> Iterator[int]:
        size = FIRST_ROUND
        while True:
            yield size
            size = min(2 * size, LARGEST_ROUND)

    def try_turns(self, search: ScenarioSearch) -> list[Tried]:
        nodes = search.wander(search.curious(search.greedy(self.policy), self._looks), STRAYING)
        tried = [self._try(search, node) for node in search.some_of(nodes, TURNS_PER_SCENARIO)]
        # An early policy ends episodes early, and would never learn what follows a look.
        onwards = [child for node in nodes[-1:] for child in node.children.values() if child.turn]
        tried += [self._try(search, node) for node in search.some_of(onwards, 1)]
        compared = [turn for turn in tried if turn]
        for policy in self._regrets:
            policy.meet(search.tree.scenario.id, [turn.comparison for turn in compared])
        return compared

    def learn(self, tried: Sequence[Tried]) -> None:
        fresh = [turn for turn in tried if turn.stake or turn.waits_t.any()]
        self._remembered += fresh
        self.scale = scale_of([turn.stake for turn in self._remembered])
        regrets = {
            policy: [policy.regret(turn.comparison) for turn in fresh if turn.stake]
            for policy in self._regrets
        }
        for policy, own in regrets.items():
            self._regrets[policy] = MEMORY * self._regrets[policy] + sum(own)
            replayed = self._rng.choices(self._remembered, k=policy.pace.replays * len(fresh))
            turns = [*fresh, *replayed]
            self._rng.shuffle(turns)
            policy.learn([self._with_waiting_cost(turn) for turn in turns], self.scale)
        latest = regrets[self.policy]
        is_full_round = len(latest) >= LARGEST_ROUND
        self.has_converged = is_full_round and fmean(latest) <= LEAST_REGRET * self.scale

    def _with_waiting_cost(self, turn: Tried) -> Comparison:
        values_t = turn.comparison.values_t - WAITING_COST * self.scale * turn.waits_t
        return replace(turn.comparison, values_t=values_t)

    def _try(self, search: ScenarioSearch, node: Node) -> Tried | None:
        answers = search.answers(node)
        scores = search.scores(node, self.policy)
        texts = search.shortlist(answers, ANSWERS_PER_TURN, scores)
        trials = search.trials(node, texts, [search.greedy(self.policy)])
        if len(trials) < 2:
            return None
        features = search.features(node)
        tried_t = np.array([answers.index(trial.child.text) for trial in trials])
        totals_t, waits_t = totals_and_waits(trials)
        return Tried(Comparison(features, tried_t, totals_t), waits_t, stake(trials))

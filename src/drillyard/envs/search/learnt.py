"""A linear policy that sees only the prompt. It costs a thousandth of what a model does."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from drillyard.envs.search.features import BITS, Features, Floats

#: A mean of the weights reaches back over about one in so many of the rounds.
RECENCY = 3
#: A feature is learnt only once so many scenarios have had it. Otherwise the policy would remember
#: each scenario's hidden state by its ids, and need no look.
LEAST_SCENARIOS = 3


@dataclass(frozen=True)
class Pace:
    """How fast a policy believes what it is shown."""

    learning_rate: float
    #: AdaGrad's sum of squares starts here, so that a rare feature does not jump.
    first_squares: float
    #: Each round also learns again from this many times as many of the latest turns.
    replays: int
    #: Whether it plays by a mean of its weights so far, in which the luck of single turns cancels.
    averages: bool
    #: What its opinion counts for beside one play of an answer, in units of the task's scale.
    trust: float


#: The first suits returns that luck has a large part in, and the second those that follow a rule.
STEADY = Pace(learning_rate=0.03, first_squares=3.0, replays=3, averages=True, trust=6.0)
QUICK = Pace(learning_rate=0.1, first_squares=0.1, replays=16, averages=False, trust=1.5)


@dataclass(frozen=True)
class Comparison:
    """Some answers of a turn, with their values."""

    features: Features
    #: Their places among all the turn's answers.
    tried_t: NDArray[np.int64]
    values_t: Floats


class LinearPolicy:
    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self._weights = np.zeros(2**BITS)
        self._played_weights = np.zeros(2**BITS) if pace.averages else self._weights
        self._rounds = 0
        self._squares = np.full(2**BITS, pace.first_squares)
        self._scenario_counts = np.zeros(2**BITS, np.int32)
        self._met: set[str] = set()

    def meet(self, scenario_id: str, turns: Sequence[Comparison]) -> None:
        """Counts the features of a scenario's turns, unless it has been met before."""
        if turns and scenario_id not in self._met:
            self._met.add(scenario_id)
            indices = np.concatenate([turn.features.indices_f for turn in turns])
            self._scenario_counts[np.unique(indices)] += 1

    def scores(self, features: Features) -> Floats:
        return features.scores(self._played_weights)

    def regret(self, turn: Comparison) -> float:
        """How much more the best of the answers is worth than the one that it would give."""
        chosen = self.scores(turn.features)[turn.tried_t].argmax()
        return float(turn.values_t.max() - turn.values_t[chosen])

    def learn(self, comparisons: Sequence[Comparison], scale: float) -> None:
        """Takes a step of AdaGrad on each turn's ranking loss. Values count in units of `scale`."""
        rate = self.pace.learning_rate
        for turn in comparisons:
            features = turn.features
            chances_t = softmax(features.scores(self._weights)[turn.tried_t])
            gains_tt = (turn.values_t[:, None] - turn.values_t).clip(min=0) / scale
            # Each answer hands its probability to those that did better.
            flows_tt = gains_tt * chances_t
            slopes_t = (flows_tt.sum(axis=1) - flows_tt.sum(axis=0)) / (len(chances_t) - 1)
            slopes_f = (slopes_t @ features.members_ag[turn.tried_t])[features.groups_f]
            is_common_f = self._scenario_counts[features.indices_f] >= LEAST_SCENARIOS
            moving_f = np.flatnonzero(is_common_f & (np.abs(slopes_f) > 1e-4))
            indices, places_f = np.unique(features.indices_f[moving_f], return_inverse=True)
            slopes = np.bincount(places_f, slopes_f[moving_f])
            self._squares[indices] += slopes**2
            self._weights[indices] += rate * slopes / np.sqrt(self._squares[indices])
        if self.pace.averages:
            share = RECENCY / (self._rounds + RECENCY)
            self._played_weights += share * (self._weights - self._played_weights)
        self._rounds += 1


def softmax(scores: Floats) -> Floats:
    shares = np.exp(scores - scores.max())
    return shares / shares.sum()

"""Credit for each turn of a batch's episodes, from the turns of other episodes that are like it.

A turn answers for what is earned from it on. The baseline for that is the value of its state, which
is estimated from the other episodes alone, so no answer sets its own baseline. Half of the credit
is how far the rest of the episode beat that value. The other half is how far the turn's own reward
and the next state's value did, which leaves out later luck. That half alone would miss an answer
whose effect the next prompt does not show.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.int64]

NEXT_STATE_SHARE = 0.5
#: A mean over few turns counts as if so many more had shown no effect.
DOUBT = 1.0


@dataclass(frozen=True)
class Visit:
    """A turn, as far as credit depends on it."""

    #: Equal for turns that show the same since the last answer, and for equal whole prompts.
    news: int
    prompt: int
    #: What the task paid for the step, if it says.
    reward: float


@dataclass(frozen=True)
class Course:
    """One seat's turns in an episode, and its return."""

    scenario: str
    seat: str
    visits: Sequence[Visit]
    total: float


def turn_credits(courses: Sequence[Course]) -> list[Floats]:
    """For each course, how much better than expected each of its turns went."""
    lengths = [len(course.visits) for course in courses]
    if not any(lengths):
        return [np.zeros(0) for _ in courses]
    remaining_n = np.concatenate([_remaining(course) for course in courses])
    surprises_n = remaining_n - _values(courses, remaining_n)
    # A step's reward plus the next value, less its own, is the difference of the two surprises.
    return [
        surprises - NEXT_STATE_SHARE * np.append(surprises[1:], 0.0)[: len(surprises)]
        for surprises in np.split(surprises_n, np.cumsum(lengths)[:-1])
    ]


def _remaining(course: Course) -> Floats:
    """What is still to be earned at each turn."""
    rewards = np.array([visit.reward for visit in course.visits])
    return course.total - (np.cumsum(rewards) - rewards)


def _values(courses: Sequence[Course], remaining_n: Floats) -> Floats:
    """A sum of effects, each of which explains some of what the ones before it have left."""
    turns = [
        (number, course, index, visit)
        for number, course in enumerate(courses)
        for index, visit in enumerate(course.visits)
    ]
    courses_n = np.array([number for number, *_ in turns])
    groups_n = _codes([(course.scenario, course.seat) for _, course, _, _ in turns])
    values_n = _mean_of_peers(remaining_n, groups_n, courses_n, doubt=0.0)
    likenesses = [
        (index, visit.news, (course.scenario, visit.news), (course.scenario, visit.prompt))
        for _, course, index, visit in turns
    ]
    seats = [course.seat for _, course, _, _ in turns]
    for likeness in zip(*likenesses, strict=True):
        left_n = remaining_n - values_n
        codes_n = _codes(list(zip(seats, likeness, strict=True)))
        effects_n = _mean_of_peers(left_n, codes_n, courses_n, DOUBT)
        # An effect counts as far as it foretells the turns that it was not taken from.
        slope = effects_n @ left_n / (effects_n @ effects_n or 1.0)
        values_n += np.clip(slope, 0.0, 1.0) * effects_n
    return values_n


def _mean_of_peers(amounts_n: Floats, codes_n: Codes, courses_n: Codes, doubt: float) -> Floats:
    """At each turn, the mean over the turns with its code in other courses, or zero."""
    own_n = np.unique(codes_n * (courses_n.max() + 1) + courses_n, return_inverse=True)[1]

    def sums(weights_n: Floats) -> Floats:
        everyone_n = np.bincount(codes_n, weights_n)[codes_n]
        return np.asarray(everyone_n - np.bincount(own_n, weights_n)[own_n], np.float64)

    return sums(amounts_n) / (sums(np.ones_like(amounts_n)) + doubt).clip(min=1.0)


def _codes(keys: Sequence[Hashable]) -> Codes:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)

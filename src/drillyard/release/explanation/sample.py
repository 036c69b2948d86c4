"""Reading as many of a run's episodes as its verdict and its report can use."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from drillyard.core.errors import DamagedError
from drillyard.storage.records.promotion import Decision
from drillyard.storage.records.transcripts import LEARNER, TRAINING, Transcript
from drillyard.storage.store import Store
from drillyard.storage.transcripts import evaluated_episodes, training_episodes, training_steps

T = TypeVar("T")

#: About so much of a training is read into memory.
MAX_ROLLOUTS = 20_000
MAX_CHARACTERS = 100_000_000
#: Each round of reading takes at most this many times the steps of the last.
_GROWTH = 8


@dataclass(frozen=True)
class Sample:
    """The evaluated episodes of a run, and those of all or some of its training steps."""

    episodes: Sequence[Transcript] = ()
    #: Sentences that say what was not read.
    gaps: Sequence[str] = ()

    def returns_by_step(self, task: str | None = None) -> list[dict[str, float]]:
        """Each step's mean return, for a training that has not stored its metrics yet."""
        returns: dict[int, list[float]] = defaultdict(list)
        for episode in self.episodes:
            is_rollout = (episode.task, episode.set, episode.policy) == (task, TRAINING, LEARNER)
            if is_rollout and episode.step is not None and episode.total is not None:
                returns[episode.step].append(episode.total)
        return [
            {"step": step, "reward": sum(totals) / len(totals)} for step, totals in returns.items()
        ]


def read_sample(
    store: Store, run_id: str, logged_steps: Iterable[int] = (), decision: Decision | None = None
) -> Sample:
    """A run's episodes. `logged_steps` are those that have metrics, with or without rollouts."""
    episodes: list[Transcript] = []
    gaps = []
    # Damaged transcripts must not cost a run its verdict.
    try:
        episodes += evaluated_episodes(store, run_id, decision)
    except DamagedError as error:
        gaps.append(f"The evaluated episodes cannot be read: {error}")
    try:
        steps = sorted({*training_steps(store, run_id), *logged_steps})
        count, rollouts, damage = _read_steps(store, run_id, steps)
    except DamagedError as error:
        gaps.append(f"The training's episodes cannot be read: {error}")
    else:
        episodes += rollouts
        if damage:
            gaps.append(
                f"{len(damage):,} of the training's files of episodes cannot be read: {damage[0]}"
            )
        if count < len(steps):
            gaps.append(
                f"This page draws on {count:,} of the {len(steps):,} training steps, evenly spaced."
            )
    return Sample(episodes, gaps)


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """At most so many of the items, evenly spaced from the first to the last."""
    if len(items) <= count:
        return items
    return [items[round(index * (len(items) - 1) / max(1, count - 1))] for index in range(count)]


def _read_steps(
    store: Store, run_id: str, steps: Sequence[int]
) -> tuple[int, list[Transcript], list[DamagedError]]:
    """How many steps were read, their episodes, and the errors of the files that were skipped.

    A step's size is unknown until it is read, so each round tells how many the next can afford.
    Rounds are not added up, because a validation episode is judged against those read with it.
    """
    count = min(2, len(steps))
    while True:
        damage: list[DamagedError] = []
        episodes = training_episodes(store, run_id, set(spread(steps, count)), damage)
        load = max(len(episodes) / MAX_ROLLOUTS, sum(map(_characters, episodes)) / MAX_CHARACTERS)
        affordable = int(count / max(load, 1 / _GROWTH))
        if count == len(steps) or affordable < min(len(steps), 1.25 * count):
            return count, episodes, damage
        count = min(affordable, len(steps))


def _characters(episode: Transcript) -> int:
    # A turn takes memory even when its texts are short.
    return sum(200 + sum(map(len, turn.texts)) for turn in episode.turns)

"""Which episodes the report shows side by side, and which of them matter most."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from math import inf

from drillyard.storage.behaviour import finite_return
from drillyard.storage.records.transcripts import (
    HELDOUT_SET,
    LEARNER,
    TRAINING,
    VALIDATION,
    Transcript,
    is_less,
)
from drillyard.storage.transcripts import candidate_of

#: An episode's part in a comparison, in words, and its index in the list of episodes.
Column = tuple[str, int]

_EXPERT = "expert"
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class _Tier(IntEnum):
    """How soon an episode gets its space on the page. The first three are the model's own."""

    FAILURE = 0
    FURTHER_FAILURE = 1
    SUCCESS = 2
    OTHER_POLICY = 3


class Comparison:
    """A run's episodes, the held-out ones first. Each is known by its index in `episodes`."""

    def __init__(self, episodes: Sequence[Transcript]) -> None:
        self.episodes = sorted(
            episodes, key=lambda episode: (episode.set != HELDOUT_SET, episode.step is not None)
        )
        #: The policies that are the run's own model.
        self.own = (candidate_of(episodes), LEARNER)
        self._returns = [finite_return(episode) for episode in self.episodes]

        # A group is the episodes of one scenario, and in training those of one step too.
        groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for index, episode in enumerate(self.episodes):
            step = episode.step if episode.set == TRAINING else None
            groups[episode.set, episode.scenario, step].append(index)
        self._groups = list(groups.values())

        #: For each episode, the columns that show it. It is itself one of them.
        self.columns: dict[int, list[Column]] = {}
        for group in self._groups:
            if self._is_training(group):
                self.columns.update(self._training_columns(group))
            else:
                self.columns.update(self._evaluation_columns(group))

    def worst(self, count: int) -> list[int]:
        """The model's worst episodes, each on another scenario. Held-out failures come first."""

        def badness(index: int) -> tuple[object, ...]:
            episode = self.episodes[index]
            total = self._returns[index]
            where = (episode.step is not None, episode.set != HELDOUT_SET)
            return not episode.failed, where, inf if total is None else total, -(episode.step or 0)

        by_scenario: dict[str, int] = {}
        for index in sorted(self._own_among(range(len(self.episodes))), key=badness):
            by_scenario.setdefault(self.episodes[index].scenario, index)
        return list(by_scenario.values())[:count]

    @cached_property
    def by_importance(self) -> list[int]:
        """All episodes, in the order in which they deserve space. The sets take turns."""

        def precedence(index: int) -> tuple[bool, float]:
            # Multiples of the golden ratio spread any first few evenly over the steps.
            return not self.episodes[index].regressed, index * _GOLDEN_RATIO % 1

        tiers = self._tiers()
        queue_lengths: Counter[tuple[int, str]] = Counter()
        positions = {}
        for index in sorted(self.columns, key=precedence):
            queue = (tiers[index], self.episodes[index].set)
            positions[index] = queue_lengths[queue]
            queue_lengths[queue] += 1
        return sorted(positions, key=lambda index: (tiers[index], positions[index]))

    def _tiers(self) -> dict[int, _Tier]:
        tiers = dict.fromkeys(self.columns, _Tier.OTHER_POLICY)
        for group in self._groups:
            own = self._own_among(group)
            leading = set(own)
            if own and self._is_training(group):
                # The worst brings the best along. Other failures wait until every group is there.
                _, worst = self._best_and_worst(own)
                leading = {worst}
            for index in own:
                episode = self.episodes[index]
                if not (episode.failed or episode.regressed):
                    tiers[index] = _Tier.SUCCESS
                elif index in leading:
                    tiers[index] = _Tier.FAILURE
                else:
                    tiers[index] = _Tier.FURTHER_FAILURE
        return tiers

    def _training_columns(self, group: Sequence[int]) -> Iterator[tuple[int, list[Column]]]:
        """Each episode beside the best and the worst of its group."""
        returns = self._returns
        best, worst = self._best_and_worst(group)
        is_sampled = all(self.episodes[index].policy == LEARNER for index in group)
        among = f"of {len(group)}" if is_sampled else "of its group"

        def column(rank: str, index: int) -> Column:
            if self.episodes[index].policy != LEARNER:
                return "", index  # Under ranking, the other policies' names say their rank.
            return f"{rank} {among}", index

        for index in group:
            if not is_less(returns[worst], returns[best]):
                is_flat = len(group) > 1 and returns[index] is not None
                yield index, [("in a group whose returns are all equal" if is_flat else "", index)]
            elif returns[index] == returns[best]:
                yield index, [column("best", index), column("worst", worst)]
            elif returns[index] == returns[worst]:
                yield index, [column("best", best), column("worst", index)]
            else:
                yield index, [("", index), column("best", best), column("worst", worst)]

    def _evaluation_columns(self, group: Sequence[int]) -> Iterator[tuple[int, list[Column]]]:
        """Each episode beside its rival's or the candidate's, and the expert's or the best."""
        by_policy = {self.episodes[index].policy: index for index in group}
        candidate, _ = self.own
        best, _ = self._best_and_worst(group)
        for index in group:
            episode = self.episodes[index]
            parts = {index: ""}
            if episode.rival and episode.rival.policy in by_policy:
                parts.setdefault(by_policy[episode.rival.policy], "rival")
            elif candidate in by_policy:
                parts.setdefault(by_policy[candidate], "candidate")
            if _EXPERT in by_policy:
                parts.setdefault(by_policy[_EXPERT], "")
            elif all(is_less(self._returns[shown], self._returns[best]) for shown in parts):
                parts[best] = "best round" if episode.set == VALIDATION else "best on this scenario"
            yield index, [(part, shown) for shown, part in parts.items()]

    def _is_training(self, group: Sequence[int]) -> bool:
        return self.episodes[group[0]].set == TRAINING

    def _own_among(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if self.episodes[index].policy in self.own]

    def _best_and_worst(self, group: Sequence[int]) -> tuple[int, int]:
        """The best and the worst of those that have a return."""
        returns = self._returns
        scored = [(returns[index], index) for index in group if returns[index] is not None]
        if not scored:
            return group[0], group[0]
        return max(scored)[1], min(scored)[1]

"""What a model's failed held-out episodes have in common."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite, sqrt
from statistics import median
from typing import Any

from drillyard.release.explanation.records import TaskRecords
from drillyard.storage.behaviour import Behaviour
from drillyard.storage.records.transcripts import Transcript

MOST_GROUPS = 6
#: A group holds at least so many failures, and this share of all.
_FEWEST, _LEAST_SHARE = 3, 0.1
#: The standard errors by which a kind of scenario must fail more often. Many kinds are tried.
_CLEAR = 3.0
_MOST_VALUES = 20
_TEXT_CHARACTERS = 120
#: A tool that does not raise often begins its result so.
_ERROR = re.compile(r"\W{0,3}(error|exception|traceback|failed|refused)\b", re.IGNORECASE)


@dataclass(frozen=True)
class FailureGroup:
    #: What its episodes have in common.
    text: str
    failures: int
    #: A scenario that shows it.
    example: str
    #: For a kind of scenario: the share of those that fail, and of all others.
    rates: tuple[float, float] | None = None

    def __str__(self) -> str:
        if self.rates is None:
            return self.text
        return f"{self.text}: {self.rates[0]:.0%} of these fail, and {self.rates[1]:.0%} of others"


def failure_groups(task: TaskRecords) -> list[FailureGroup]:
    """The largest first. A failure may be in several."""
    episodes = task.behaviour.episodes
    failed = [episode for episode in episodes if episode.failed]
    if len(failed) < _FEWEST:
        return []
    members: dict[str, list[Transcript]] = defaultdict(list)
    expert = task.behaviours.get("expert")
    experts = {episode.scenario: episode for episode in expert.episodes} if expert else {}
    for episode in failed:
        events = [*_mishaps(episode), *_departure(episode, experts.get(episode.scenario), expert)]
        for text in dict.fromkeys(events):
            members[text].append(episode)
    groups = [FailureGroup(text, len(own), own[0].scenario) for text, own in members.items()]
    groups += _hard_scenarios(episodes, task.columns)
    least = max(_FEWEST, _LEAST_SHARE * len(failed))
    large = [group for group in groups if group.failures >= least]
    return sorted(large, key=lambda group: -group.failures)[:MOST_GROUPS]


def _mishaps(episode: Transcript) -> Iterator[str]:
    if episode.ran_out_of:
        yield f"it runs out of {episode.ran_out_of}"
    for turn in episode.turns:
        if turn.cut_off:
            yield "an answer is cut off"
        elif not turn.valid:
            yield f"an answer is refused: {_general(turn.note or 'it is invalid')}"
        else:
            errors = filter(_ERROR.match, turn.results)
            yield from (f"a tool reports: {_general(result)}" for result in errors)
    invalid = [number for number, turn in enumerate(episode.turns, 1) if not turn.valid]
    if invalid and len(episode.turns) > 1:
        yield f"its first invalid answer is in turn {invalid[0]}"


def _departure(
    episode: Transcript, experts: Transcript | None, expert: Behaviour | None
) -> Iterator[str]:
    """Where the episode leaves the expert's way."""
    if experts is None or expert is None:
        return
    if len(experts.turns) <= 2:
        yield f"the expert plays {expert.sequence_of(experts)}"
    if len(experts.turns) > 1:
        pairs = enumerate(zip(episode.turns, experts.turns, strict=False), 1)
        differing = (number for number, (own, its) in pairs if not _alike(own.answer, its.answer))
        number = next(differing, None)
        if number:
            yield f"it leaves the expert's way in turn {number}"


def _alike(answer: str, other: str) -> bool:
    return "".join(answer.split()) == "".join(other.split())


def _general(text: str) -> str:
    """A message without the numbers that tell one case from the next."""
    return re.sub(r"\d+", "N", " ".join(text.split()))[:_TEXT_CHARACTERS]


def _hard_scenarios(
    episodes: Sequence[Transcript], columns: Mapping[str, Mapping[str, Any]]
) -> Iterator[FailureGroup]:
    """The values of a column at which it fails clearly more often than at the others."""
    known = [episode for episode in episodes if episode.scenario in columns]
    by_column: dict[str, list[tuple[Any, Transcript]]] = defaultdict(list)
    for episode in known:
        for name, value in columns[episode.scenario].items():
            if isinstance(value, str | int | float):
                by_column[name].append((value, episode))
    failures = sum(episode.failed for episode in known)
    seen = set()
    for name, cells in by_column.items():
        for text, own in _kinds(name, cells).items():
            failed = [episode for episode in own if episode.failed]
            others = len(known) - len(own)
            scenarios = frozenset(episode.scenario for episode in own)
            if not (failed and others) or scenarios in seen:
                continue
            seen.add(scenarios)
            rate, other_rate = len(failed) / len(own), (failures - len(failed)) / others
            overall = failures / len(known)
            error = sqrt(overall * (1 - overall) * (1 / len(own) + 1 / others))
            if rate - other_rate > _CLEAR * error:
                yield FailureGroup(text, len(failed), failed[0].scenario, (rate, other_rate))


def _kinds(name: str, cells: Sequence[tuple[Any, Transcript]]) -> dict[str, list[Transcript]]:
    """A column's episodes by their value. A column of many numbers is cut at its median."""
    values = {value for value, _ in cells}
    kinds = defaultdict(list)
    if len(values) <= _MOST_VALUES:
        for value, episode in cells:
            spelt = json.dumps(value, ensure_ascii=False)[:_TEXT_CHARACTERS]
            kinds[f"{name} is {spelt}"].append(episode)
    elif all(isinstance(value, int | float) and abs(value) < 1e15 for value in values):
        middle = median(value for value, _ in cells if isfinite(value))
        for value, episode in cells:
            side = "above" if value > middle else "at most"
            kinds[f"{name} is {side} {middle:g}"].append(episode)
    return kinds

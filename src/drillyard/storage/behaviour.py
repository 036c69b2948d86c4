"""What a policy does in some episodes: its commonest sequences of actions, and its choices."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import isfinite
from statistics import fmean
from typing import Any, Literal

from drillyard.core.rendering.messages import read_calls
from drillyard.storage.records.transcripts import Transcript

#: What a policy does in this share of the cases, it "always" does.
ALWAYS = 0.9
#: On fewer scenarios, chance alone may give the same answer.
FEWEST_SCENARIOS = 8
#: Stands for a value that changes from scenario to scenario, such as an id.
FREE = "…"
#: The places of a choice that is no argument or field.
TOOL, ANSWER = "tool", "answer"

_MOST_VALUES = 12
#: Among many values, one that has this share is still named.
_NAMED_SHARE = 0.25
_VALUE_CHARACTERS = 60
_SHOWN_ACTIONS, _MORE = 6, "and more"
#: A longer text states its result in an element or a box, or after a marker.
_RESULT = re.compile(
    r"<answer>([^<]{1,200})</answer>|\\boxed\{([^{}]{1,200})\}|(?:####|[Aa]nswer:) *(.{1,200})"
)


@dataclass(frozen=True)
class Action:
    """A call, an answer that is a JSON object, or any other text."""

    kind: Literal["call", "object", "text"]
    tool: str
    #: Each argument or field, with its value as JSON.
    values: tuple[tuple[str, str], ...]

    def place(self, field: str) -> str:
        return f"{self.tool}.{field}" if self.tool else field


@dataclass(frozen=True)
class Habit:
    """Something that a policy does, with how often, and what those episodes earn."""

    text: str
    share: float
    mean_return: float | None
    #: A scenario that shows it.
    example: str


class Behaviour:
    """Of one policy on one task."""

    def __init__(self, episodes: Iterable[Transcript]) -> None:
        self.episodes = [episode for episode in episodes if episode.turns]

    @cached_property
    def sequences(self) -> list[Habit]:
        """Whole episodes, the commonest first. Values that keep changing are left open."""
        return _habits(zip(map(self._sequence, self._actions), self.episodes, strict=True))

    @cached_property
    def choices(self) -> dict[str, list[Habit]]:
        """By argument or field, its values. `TOOL` has the names of the tools that are called."""
        return {place: _habits(uses) for place, uses in self._uses.items()}

    @cached_property
    def tool_shares(self) -> dict[str, float]:
        """By each tool that was offered or called, the share of the episodes that call it."""
        turns = (turn for episode in self.episodes for turn in episode.turns)
        counts = Counter(dict.fromkeys((name for turn in turns for name in turn.tools), 0))
        for actions in self._actions:
            counts.update(list(dict.fromkeys(action.tool for action in actions if action.tool)))
        return {name: count / len(self.episodes) for name, count in counts.items()}

    @property
    def unused_tools(self) -> list[str]:
        return [name for name, share in self.tool_shares.items() if share <= 1 - ALWAYS]

    @property
    def has_enough_scenarios(self) -> bool:
        return len({episode.scenario for episode in self.episodes}) >= FEWEST_SCENARIOS

    @cached_property
    def fixed_sequence(self) -> Habit | None:
        """What it plays whatever the scenario, but for ids that it copies from the prompt."""
        if not self.has_enough_scenarios or self.sequences[0].share < ALWAYS:
            return None
        # Long episodes may only begin alike.
        whole = Counter(tuple(map(self._spelt, actions)) for actions in self._actions)
        is_cut = self.sequences[0].text.endswith(_MORE)
        if is_cut and max(whole.values()) < ALWAYS * len(self.episodes):
            return None
        if not self._free_places:
            return self.sequences[0]
        # Where nothing else is chosen, the open values are the decision.
        has_choice = bool(self.unused_tools) or bool(self.fixed_choices)
        return self.sequences[0] if has_choice and self._copies_free_values else None

    @cached_property
    def fixed_choices(self) -> dict[str, Habit]:
        """The arguments and fields that always have one value, and that most episodes set."""
        if not self.has_enough_scenarios:
            return {}
        return {
            place: habits[0]
            for place, habits in self.choices.items()
            if place != TOOL
            and habits[0].share >= ALWAYS
            and 2 * len(self._uses[place]) >= len(self.episodes)
        }

    def share_of_commonest(self, place: str) -> float | None:
        return self.choices[place][0].share if place in self.choices else None

    @property
    def decides_unseen(self) -> bool:
        """Whether it always makes all its calls at once, or else repeats one tool."""
        return (
            fmean(
                sum(read_calls(turn.answer) is not None for turn in episode.turns) <= 1
                or len({action.tool for action in actions if action.tool}) == 1
                for episode, actions in zip(self.episodes, self._actions, strict=True)
            )
            >= ALWAYS
        )

    @property
    def last_places(self) -> set[str]:
        """The arguments of episodes' last calls, or else the fields of their last answers."""
        places = set()
        for actions in self._actions:
            last = [action for action in actions if action.tool] or actions
            places |= {last[-1].place(field) for field, _ in last[-1].values}
        return places

    def sequence_of(self, episode: Transcript) -> str:
        return self._sequence(list(actions_of(episode)))

    @cached_property
    def _actions(self) -> list[list[Action]]:
        return [list(actions_of(episode)) for episode in self.episodes]

    @cached_property
    def _uses(self) -> dict[str, list[tuple[str, Transcript]]]:
        uses = defaultdict(list)
        for episode, actions in zip(self.episodes, self._actions, strict=True):
            for action in actions:
                if action.tool:
                    uses[TOOL].append((action.tool, episode))
                for field, value in action.values:
                    uses[action.place(field)].append((value, episode))
        return dict(uses)

    @cached_property
    def _free_places(self) -> dict[str, set[str]]:
        """The places whose values keep changing, each with the values that are still named."""
        if len(self._uses) == 1 and all(len(actions) == 1 for actions in self._actions):
            return {}  # The one value is all that there is to tell.
        free = {}
        for place, habits in self.choices.items():
            scenarios = len({episode.scenario for _, episode in self._uses[place]})
            named = {habit.text for habit in habits if habit.share >= _NAMED_SHARE}
            is_many = len(habits) > min(_MOST_VALUES, max(4, scenarios // 2))
            if place != TOOL and is_many and habits[0].share < ALWAYS:
                free[place] = named
        return free

    @property
    def _copies_free_values(self) -> bool:
        copied = [
            value.strip('"') in episode.turns[0].prompt
            for place in self._free_places
            for value, episode in self._uses[place]
        ]
        return fmean(copied) >= ALWAYS

    def _sequence(self, actions: Sequence[Action]) -> str:
        parts = []
        for text, repeats in groupby(map(self._spelt, actions)):
            count = len(list(repeats))
            parts.append(text if count == 1 else f"{text} {count} times")
        if len(parts) > _SHOWN_ACTIONS:
            parts[_SHOWN_ACTIONS:] = [_MORE]
        return " → ".join(parts)

    def _spelt(self, action: Action) -> str:
        values = {}
        for field, value in action.values:
            named = self._free_places.get(action.place(field))
            values[field] = value if named is None or value in named else FREE
        if action.kind == "text":
            [(field, value)] = values.items()
            return value if field == ANSWER else f"{FREE} {value}"
        if action.kind == "call":
            return f"{action.tool}({', '.join(f'{field}={values[field]}' for field in values)})"
        fields = (f'"{field}": {value}' for field, value in values.items())
        return f"{{{', '.join(fields)}}}"


def actions_of(episode: Transcript) -> Iterator[Action]:
    for turn in episode.turns:
        calls = read_calls(turn.answer)
        if calls:
            for call in calls:
                yield Action("call", _short(call["name"]), tuple(_leaves(call["arguments"])))
        else:
            yield _answer(turn.answer)


def _answer(text: str) -> Action:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        results = _RESULT.findall(text)
        if results:
            return Action("text", "", (("final answer", _value("".join(results[-1]))),))
        return Action("text", "", ((ANSWER, _value(text)),))
    if isinstance(parsed, dict) and parsed:
        return Action("object", "", tuple(_leaves(parsed)))
    return Action("text", "", ((ANSWER, _value(parsed)),))


def _leaves(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """An object's values, and those of the objects directly within it."""
    for name, value in fields.items():
        if isinstance(value, dict) and value and not prefix:
            yield from _leaves(value, f"{_short(name)}.")
        else:
            yield prefix + _short(name), _value(value)


def _value(value: Any) -> str:
    if isinstance(value, str):
        return f'"{_short(value)}"'
    try:
        return _short(json.dumps(value, ensure_ascii=False))
    except RecursionError:
        return FREE


def _short(text: str) -> str:
    """One printable line. A long text keeps both ends, since its result may stand at either."""
    line = " ".join(text.split())
    if len(line) > _VALUE_CHARACTERS:
        half = _VALUE_CHARACTERS // 2
        line = f"{line[:half]} {FREE} {line[-half:]}"
    if line.isprintable():
        return line
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in line)


def _habits(uses: Iterable[tuple[str, Transcript]]) -> list[Habit]:
    by_text: dict[str, list[Transcript]] = defaultdict(list)
    for text, episode in uses:
        by_text[text].append(episode)
    total = sum(map(len, by_text.values()))
    habits = [
        Habit(text, len(episodes) / total, mean_return(episodes), episodes[0].scenario)
        for text, episodes in by_text.items()
    ]
    return sorted(habits, key=lambda habit: -habit.share)


def finite_return(episode: Transcript) -> float | None:
    return episode.total if episode.total is not None and isfinite(episode.total) else None


def mean_return(episodes: Iterable[Transcript]) -> float | None:
    returns = [total for total in map(finite_return, episodes) if total is not None]
    return fmean(returns) if returns else None

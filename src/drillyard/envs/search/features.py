"""A turn and its answers as hashed features, for a linear policy that sees only the prompt.

An answer is read as fields, such as a tool's name and each argument. A field is crossed with the
words of the conversation, and with the words and numbers of each line that names its value.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drillyard.envs.protocol import Turn
from drillyard.envs.rollout.blind import structure
from drillyard.envs.rollout.records import news

Hashes = NDArray[np.uint64]
Floats = NDArray[np.float64]

BITS = 20
#: A field with more values is an id or an amount, whose values mean nothing by themselves.
FEW_VALUES = 8
#: Only so much of a long prompt is read: its last lines, and the first words of each.
MOST_LINES = 48
MOST_WORDS = 48
#: So many numbers of a line are compared with each other.
MOST_COMPARED = 8
_CACHED = 8192

_WORD = re.compile(r"-?\d+(?:\.\d+)?(?!\w)|\w+(?:[@.-]\w+)*")
_DIGITS = re.compile(r"\d+")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


@dataclass(frozen=True)
class Features:
    """Features in groups, and the groups that each answer has."""

    indices_f: NDArray[np.int64]
    groups_f: NDArray[np.int64]
    members_ag: Floats

    def scores(self, weights: Floats) -> Floats:
        groups = self.members_ag.shape[1]
        return self.members_ag @ np.bincount(self.groups_f, weights[self.indices_f], groups)


class Field(NamedTuple):
    #: The keys that lead to the value, after the name of its tool.
    path: str
    value: str


class _Line(NamedTuple):
    #: Each word, after the word before it without its digits.
    labelled: tuple[tuple[str, str], ...]
    numbers: tuple[tuple[str, float], ...]
    hashes: Hashes


class _Mention(NamedTuple):
    label: str
    line: int


class _Form(NamedTuple):
    """What a list of answers has in common under any prompt."""

    fields: list[Field]
    #: For each field, what is crossed with the conversation's words.
    names: list[list[str]]
    members_af: Floats
    #: The pairs of fields that answers have, with those answers.
    pairs: dict[tuple[int, int], list[int]]


def features_of(turn: Turn, answers: tuple[str, ...]) -> Features:
    form = _form(answers)
    latest = [_line(text) for text in news(turn).splitlines()[-MOST_LINES:]]
    earlier = [_line(text) for text in _earlier_lines(turn, len(latest))]
    lines = [*latest, *earlier]
    context = _context(turn, latest, lines)
    mentions: dict[str, list[_Mention]] = defaultdict(list)
    for place, line in enumerate(lines):
        for label, word in line.labelled:
            mentions[word].append(_Mention(label if place < len(latest) else f"<{label}", place))
    ranked = _with_ranks(lines)

    # Each part is a name that is crossed with some hashes, in a group.
    parts: list[tuple[str, Hashes, int]] = []
    for group, (field, names) in enumerate(zip(form.fields, form.names, strict=True)):
        parts += [(name, context, group) for name in names]
        parts.append((field.path, _ALONE, group))
        for label, place in mentions.get(field.value, ()):
            parts.append((f"{field.path}@{label}", ranked[place], group))
    members_ag = form.members_af
    together = list(_on_one_line(form, mentions))
    if together:
        members_ag = np.hstack([members_ag, np.zeros((len(answers), len(together)))])
        for group, (name, having) in enumerate(together, len(form.fields)):
            parts.append((name, _ALONE, group))
            members_ag[having, group] = 1

    part_names, hashes, groups = zip(*parts, strict=True)
    sizes = list(map(len, hashes))
    crossed_f = np.repeat(_hashes(part_names), sizes) * np.concatenate(hashes)
    indices_f = (crossed_f >> np.uint64(64 - BITS)).astype(np.int64)
    return Features(indices_f, np.repeat(groups, sizes), members_ag)


def _earlier_lines(turn: Turn, latest: int) -> list[str]:
    """What the player was told before the news, and the calls that it made."""
    lines: list[str] = []
    for message in turn.messages:
        if message["role"] != "system":
            lines += str(message.get("content") or "").splitlines()
            calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
            lines += [f"{call.get('name')} {call.get('arguments')}" for call in calls]
    return lines[: len(lines) - latest][-MOST_LINES:]


def _context(turn: Turn, latest: Sequence[_Line], lines: Sequence[_Line]) -> Hashes:
    """The words of the whole conversation, and once more those of the news."""
    anywhere = [_hashes([turn.seat]), *(line.hashes for line in lines)]
    now = [line.hashes * _NOW for line in latest]
    return np.unique(np.concatenate([*anywhere, *now]))


def _with_ranks(lines: Sequence[_Line]) -> list[Hashes]:
    """Each line's features, and how its numbers compare with the like ones of other lines."""
    by_label = defaultdict(list)
    for line in lines:
        for label, number in line.numbers:
            by_label[label].append(number)
    ranked = []
    for line in lines:
        ranks = []
        for label, number in line.numbers:
            others = by_label[label]
            if len(others) > 1:
                ranks.append(f"{label} over {sum(other < number for other in others)}")
                ranks.append(f"{label} under {sum(other > number for other in others)}")
        ranked.append(np.concatenate([line.hashes, _hashes(ranks)]) if ranks else line.hashes)
    return ranked


def _on_one_line(
    form: _Form, mentions: dict[str, list[_Mention]]
) -> Iterator[tuple[str, list[int]]]:
    """A name for each way in which one line names two fields, with the answers that have both."""
    for (first, second), having in form.pairs.items():
        left, right = form.fields[first], form.fields[second]
        for mention in mentions.get(left.value, ()):
            for other in mentions.get(right.value, ()):
                if mention.line == other.line:
                    yield f"{left.path}@{mention.label} {right.path}@{other.label}", having


def labelled_words(line: str) -> tuple[tuple[str, str], ...]:
    """Each word of a line in lower case, after the word before it without its digits."""
    return _line(line).labelled


@lru_cache(_CACHED)
def _line(text: str) -> _Line:
    words = _WORD.findall(text.lower())[:MOST_WORDS]
    labels = [_DIGITS.sub("0", word) for word in ["^", *words]]
    labelled = tuple(zip(labels, words, strict=False))
    numbers = tuple((label, float(word)) for label, word in labelled if _NUMBER.fullmatch(word))
    names = ["", *words, *map(" ".join, pairwise(words))]
    for (label, number), (other_label, other) in combinations(numbers[:MOST_COMPARED], 2):
        names.append(f"{label} {np.sign(number - other)} {other_label}")
    return _Line(labelled, numbers, _hashes(dict.fromkeys(names)))


@lru_cache(_CACHED // 16)
def _form(answers: tuple[str, ...]) -> _Form:
    places: dict[Field, int] = {}
    own_fields = [
        [places.setdefault(field, len(places)) for field in fields_of(answer)] for answer in answers
    ]
    members_af = np.zeros((len(answers), len(places)))
    values = defaultdict(list)
    for field in places:
        values[field.path].append(field.value)
    varies = [bool(field.path) and len(values[field.path]) > 1 for field in places]
    pairs = defaultdict(list)
    for answer, own in enumerate(own_fields):
        for place in own:
            members_af[answer, place] = 1
        for pair in combinations([place for place in own if varies[place]], 2):
            pairs[pair].append(answer)
    names = [_names(field, values[field.path]) for field in places]
    return _Form(list(places), names, members_af, pairs)


def _names(field: Field, values: Sequence[str]) -> list[str]:
    """A word counts by its spelling. One of a few numbers counts by its place among them."""
    if not _NUMBER.fullmatch(field.value):
        return [f"{field.path}={field.value}"]
    return [f"{field.path}#{values.index(field.value)}"] if 1 < len(values) <= FEW_VALUES else []


@lru_cache(_CACHED)
def fields_of(answer: str) -> tuple[Field, ...]:
    value = structure(answer)
    if isinstance(value, dict | list):
        return tuple(_walk(value, "")) or (Field("", answer),)
    words = _WORD.findall(answer.lower())
    verb = words[0] if words else ""
    return (Field("", answer.lower()), *(Field(verb, word) for word in words[1:]))


def _walk(value: Any, path: str) -> Iterator[Field]:
    if isinstance(value, dict) and value.keys() == {"name", "arguments"}:
        yield Field("", str(value["name"]))
        yield from _walk(value["arguments"], str(value["name"]))
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _walk(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from _walk(inner, path)
    else:
        yield Field(path, str(value).lower())


def _hashes(names: Iterable[str]) -> Hashes:
    return np.fromiter(map(_hash, names), np.uint64)


@lru_cache(16 * _CACHED)
def _hash(name: str) -> int:
    """An odd number of 64 bits that is the same in every process, so that products spread."""
    checksum = zlib.crc32(name.encode(errors="replace")) + 1
    return pow(checksum, 3, 2**61 - 1) * 0x9E3779B97F4A7C15 % 2**64 | 1


_ALONE = _hashes([""])
_NOW = _hashes(["now"])

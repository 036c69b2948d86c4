"""The answers that a search tries at a turn.

They follow from what the turn shows and from nothing else. An answer that were chosen for having
turned out well would teach a model to guess.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import combinations, islice, product
from typing import Any, NamedTuple

from drillyard.core.rendering.calls import CLOSING_REPLY, call_forms
from drillyard.core.rendering.messages import read_calls
from drillyard.core.seeds import derive_rng
from drillyard.envs.protocol import Schema, Turn
from drillyard.envs.rollout.schema_sampler import branches, options, stated_type, turn_schema

#: Of one object's combinations of values, a fixed sample of this size is tried.
MOST_COMBINATIONS = 160
#: An integer with at most this many values takes each. Another takes those in the prompt.
FEW_INTEGERS = 16
MOST_SHOWN = 24
#: A number of which the prompt shows none takes this many, evenly spaced.
SPACED_NUMBERS = 5
#: A list of plain values holds up to this many.
LONGEST_SELECTION = 3
_MAX_DEPTH = 8
_CACHED_SCHEMAS = 4096

_NUMBER = re.compile(r"(?<![\w.])-?\d{1,15}(?:\.\d+)?(?!\w)")
#: Something quoted that is no JSON key, or a word with a digit, an underscore or an @ in it.
_NAME = re.compile(r"""(?<!\w)["']([^"'\n:,{][^"'\n]{0,39})["'](?![\w:])|([\w.-]*[\d_@][\w@.-]*)""")
#: The key of a value that can only be copied from the conversation.
_ID_KEY = re.compile(r"(?:^|_)(?:ids?|sku|email)$|_number$|[a-z]I[dD]s?$")
_TOOL = re.compile(r'\[\{"name": "([^"]*)"')
_ABSENT = object()
_SPELL = json.JSONEncoder(ensure_ascii=False).encode
_TOO_MANY = "a turn has too many answers for a search to list"


class FreeTextError(Exception):
    """A field takes a text that has to be written, and cannot be copied. It holds its key."""


class Candidates(NamedTuple):
    answers: tuple[str, ...]
    #: Why a good answer may be missing among them, if it may.
    gap: str | None


def turn_candidates(turn: Turn) -> tuple[str, ...]:
    """At least one answer, even for a turn that takes free text."""
    try:
        return listed_candidates(turn).answers
    except FreeTextError:
        return (CLOSING_REPLY,)


def listed_candidates(turn: Turn) -> Candidates:
    """What the schema or the tools allow, with open values copied from the conversation.

    A list of calls holds one call, and one plain reply stands for them all.
    """
    schema = turn_schema(turn)
    if schema is None or turn.prefill or turn.reply_schema:
        raise FreeTextError("the answer")
    spelt = json.dumps(schema)
    answers, gap = _closed_answers(spelt) or _open_answers(spelt, conversation_text(turn))
    if turn.may_reply or turn.schema is None or not answers:
        answers = (*answers, CLOSING_REPLY)
    return Candidates(answers, gap)


def conversation_text(turn: Turn) -> str:
    """What the player has been told outside the system message, the latest first."""
    told = [message for message in turn.messages if message["role"] not in ("system", "assistant")]
    return "\n".join(str(message.get("content") or "") for message in reversed(told))


@lru_cache(_CACHED_SCHEMAS)
def _closed_answers(spelt: str) -> Candidates | None:
    """The answers of a schema, unless it leaves a value open."""
    lister = _Lister(json.loads(spelt), "")
    answers = lister.answers()
    return None if lister.has_read else answers


@lru_cache(_CACHED_SCHEMAS)
def _open_answers(spelt: str, shown: str) -> Candidates:
    return _Lister(json.loads(spelt), shown).answers()


class _Lister:
    """Lists the values of a schema. Those that it leaves open come from the `shown` text."""

    def __init__(self, root: Schema, shown: str) -> None:
        self.has_read = False
        self._root = root
        self._shown = shown
        self._gap: str | None = None

    def answers(self) -> Candidates:
        values = self._values(self._root, "the answer", 0)
        return Candidates(tuple(dict.fromkeys(map(_SPELL, values))), self._gap)

    def _values(self, schema: Any, key: str, depth: int) -> list[Any]:
        if depth > _MAX_DEPTH:
            return []
        found = branches(schema, self._root)
        return [value for branch in found for value in self._of_branch(branch, key, depth + 1)]

    def _of_branch(self, schema: Schema, key: str, depth: int) -> Sequence[Any]:
        listed = options(schema)
        if listed:
            return listed
        match stated_type(schema):
            case "null":
                return [None]
            case "integer" | "number":
                return self._numbers(schema, key)
            case "object":
                return self._objects(schema, depth)
            case "array" if "prefixItems" in schema:
                parts = [self._values(part, key, depth) for part in schema["prefixItems"]]
                return list(map(list, self._combined(parts)))
            case "array":
                return self._arrays(schema, key, depth)
            case "string" if "pattern" in schema or _ID_KEY.search(key):
                return self._strings(schema, key)
        raise FreeTextError(key)

    def _objects(self, schema: Schema, depth: int) -> list[dict[str, Any]]:
        by_key: dict[str, list[Any]] = {}
        for key, field in schema.get("properties", {}).items():
            if key in schema.get("required", ()):
                by_key[key] = self._values(field, key, depth)
                continue
            try:
                by_key[key] = [_ABSENT, *self._values(field, key, depth)]
            except FreeTextError:
                self._gap = f"`{key}` is free text, which a search cannot write"
        return [
            {key: value for key, value in zip(by_key, values, strict=True) if value is not _ABSENT}
            for values in self._combined(list(by_key.values()))
        ]

    def _arrays(self, schema: Schema, key: str, depth: int) -> list[list[Any]]:
        elements = self._values(schema.get("items"), key, depth)
        least = schema.get("minItems", 0)
        are_plain = not any(isinstance(element, Mapping | list) for element in elements)
        allowed = schema.get("maxItems", math.inf)
        most = min(allowed, LONGEST_SELECTION if are_plain else 1)
        is_list_of_calls = schema is self._root and call_forms(schema)
        if allowed > max(1, least) and not is_list_of_calls:
            self._gap = _TOO_MANY
        if least > 1:  # Such a list is a row of places, and no selection.
            return list(map(list, self._combined([elements] * least)))
        lengths = range(least, max(least, most) + 1)
        selections = (chosen for size in lengths for chosen in combinations(elements, size))
        return list(map(list, islice(selections, len(elements) + MOST_COMBINATIONS)))

    def _numbers(self, schema: Schema, key: str) -> Sequence[float]:
        is_whole = schema["type"] == "integer"
        gap = 1 if is_whole else 1e-3
        low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf) + gap)
        high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf) - gap)
        if is_whole and high - low < FEW_INTEGERS:
            return range(math.ceil(low), math.floor(high) + 1)
        self._note_open(key)
        fitting = [
            number
            for number in self._shown_numbers
            if low <= number <= high and (isinstance(number, int) or not is_whole)
        ]
        if fitting or high - low == math.inf:
            return sorted(fitting[:MOST_SHOWN])
        shares = (place / (SPACED_NUMBERS - 1) for place in range(SPACED_NUMBERS))
        return [round(low + share * (high - low), None if is_whole else 3) for share in shares]

    def _strings(self, schema: Schema, key: str) -> list[str]:
        self._note_open(key)
        names = (quoted or word.strip(".-") for quoted, word in _NAME.findall(self._shown))
        fitting = (
            name
            for name in dict.fromkeys(names)
            if schema.get("minLength", 1) <= len(name) <= schema.get("maxLength", math.inf)
            and re.search(schema.get("pattern", ""), name)
        )
        return list(islice(fitting, MOST_SHOWN))

    def _note_open(self, key: str) -> None:
        self.has_read = True
        if not _ID_KEY.search(key):
            self._gap = f"`{key}` may have to be worked out, and a search can only copy it"

    def _combined(self, parts: Sequence[Sequence[Any]]) -> Iterator[Sequence[Any]]:
        """One value of each part: in every way, or else in a fixed sample of the ways."""
        ways = math.prod(map(len, parts))
        if ways <= MOST_COMBINATIONS or sum(len(part) > 1 for part in parts) == 1:
            return product(*parts)
        self._gap = _TOO_MANY
        rng = derive_rng("combinations", ways)
        return ([rng.choice(part) for part in parts] for _ in range(MOST_COMBINATIONS))

    @cached_property
    def _shown_numbers(self) -> list[float]:
        found = _NUMBER.findall(self._shown)
        return list(dict.fromkeys(float(text) if "." in text else int(text) for text in found))


def tool_of(answer: str) -> str:
    """The tool that an answer calls. It is empty for any other answer."""
    call = _TOOL.match(answer)
    return call[1] if call else ""


def kind_of(answer: str) -> str:
    """The answer without its digits, which may be ids."""
    return re.sub(r"\d+", "", answer)


def is_grounded(answer: str, shown: str) -> bool:
    """Whether the text names every argument of the answer's calls."""
    calls = read_calls(answer) or ()
    return all(str(value) in shown for call in calls for value in call["arguments"].values())


def by_tool(answers: Sequence[str]) -> list[float]:
    """A weight for each answer, by which every tool is as likely as another."""
    names = list(map(tool_of, answers))
    counts = Counter(names)
    return [1 / (counts[name] * len(counts)) for name in names]

"""Values made from a JSON schema alone."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, Literal, Self

from drillyard.envs import Turn
from drillyard.envs.protocol import Schema
from drillyard.envs.tools import calls_schema

Lists = Literal["short", "everything", "repeated"]

#: Stand-ins for the bounds that a schema leaves open.
MAX_ITEMS = 20
MAX_NUMBER = 1_000_000
MAX_DEPTH = 12
#: A counted place picks among this many evenly spaced numbers.
NUMBER_STEPS = 8
PLAIN_TEXT = "ok"
_COMBINERS = frozenset(("$ref", "anyOf", "oneOf", "allOf"))
#: The schema types that a Python value resembles.
_KINDS = {dict: "object", list: "array", str: "string", int: "integer number", float: "number"}


def turn_schema(turn: Turn) -> Schema | None:
    """The turn's schema, or else that of calls of its tools."""
    if turn.schema:
        return turn.schema
    return calls_schema(turn.tools, MAX_ITEMS) if turn.tools else None


def branches(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """The alternatives of a schema, with references followed."""
    if not isinstance(schema, Mapping) or depth > MAX_DEPTH:
        return [{}]
    if _COMBINERS.isdisjoint(schema) and not isinstance(schema.get("type"), list):
        return [schema]
    if "$ref" in schema:
        alternatives = [_referred_to(schema["$ref"], root)]
    elif isinstance(schema.get("type"), list):
        alternatives = [{"type": kind} for kind in schema["type"]]
    else:
        alternatives = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]
    shared = {key: value for key, value in schema.items() if key not in _COMBINERS}
    found: list[Schema] = []
    for alternative in alternatives:
        found += [{**shared, **branch} for branch in branches(alternative, root, depth + 1)]
    return found or [shared]


def options(schema: Schema) -> Sequence[Any] | None:
    """The values that a schema lists: its constant, its enum or both booleans."""
    if "const" in schema:
        return [schema["const"]]
    if schema.get("enum"):
        return schema["enum"]
    return [False, True] if schema.get("type") == "boolean" else None


def stated_type(schema: Schema) -> Any:
    """A branch's type. One with properties is an object without saying so."""
    return schema.get("type", "object" if "properties" in schema else None)


def nearest(schema: Any, root: Schema, value: Any) -> list[Schema]:
    """The alternatives that `value` resembles most."""
    found = branches(schema, root)
    if value is None or len(found) == 1:
        return found
    scores = [_likeness(branch, root, value) for branch in found]
    best = max(scores)
    return [branch for branch, score in zip(found, scores, strict=True) if score == best]


def _referred_to(reference: str, root: Schema) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key, {}) if isinstance(target, Mapping) else {}
    return target


def _likeness(schema: Schema, root: Schema, value: Any) -> float:
    """How well a value fits a schema without alternatives, from -1 to 1."""
    listed = options(schema)
    if listed:
        return 1 if value in listed else -1
    fields = schema.get("properties")
    if not (isinstance(value, dict) and fields):
        return 0.5 if schema.get("type", "") in _KINDS.get(type(value), "") else -1
    total = 0.0
    for order, (key, inner) in enumerate(value.items(), 1):
        alternatives = branches(fields[key], root) if key in fields else []
        score = max((_likeness(branch, root, inner) for branch in alternatives), default=-1)
        # Earlier fields count for more: a tool's name comes before its arguments.
        total += score / 2**order
    return total


def _kind(schema: Schema) -> str | None:
    if schema.get("type"):
        return schema["type"]
    if "properties" in schema:
        return "object"
    return "array" if "items" in schema else None


def _is_finite_number(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and -math.inf < value < math.inf


@dataclass(frozen=True)
class SchemaSampler:
    """Makes values that fit a JSON schema.

    It keeps what the schema allows of a wished value, and chooses the rest by their `place`.
    """

    root: Schema
    #: A count from the first option, a share of the way to the last, or chance.
    place: int | float | Random = 0
    lists: Lists = "short"
    depth: int = 0

    def fill(self, wish: Any = None) -> Any:
        return self._value(self.root, wish)

    def _pick(self, among: Sequence[Any]) -> Any:
        if isinstance(self.place, Random):
            return self.place.choice(among)
        if isinstance(self.place, int):
            return among[self.place % len(among)]
        return among[round(self.place * (len(among) - 1))]

    def _value(self, schema: Any, wish: Any) -> Any:
        if self.depth > MAX_DEPTH:
            return None
        schema = self._pick(nearest(schema, self.root, wish))
        kind = _kind(schema)
        if kind == "boolean" and self.lists == "everything":
            return True
        listed = options(schema)
        if listed:
            return listed[listed.index(wish)] if wish in listed else self._pick(listed)
        match kind:
            case "object":
                return self._object(schema, wish if isinstance(wish, dict) else {})
            case "array":
                return self._deeper()._array(schema, wish if isinstance(wish, list) else None)
            case "integer" | "number":
                return self._number(schema, wish, whole=kind == "integer")
            case "string":
                text = wish if isinstance(wish, str) else PLAIN_TEXT
                return text.ljust(schema.get("minLength", 0), ".")[: schema.get("maxLength")]
            case "null":
                return None
        return wish

    def _object(self, schema: Schema, wish: dict[str, Any]) -> dict[str, Any]:
        if "properties" not in schema:
            return wish
        # Further down, optional fields are left out: a schema that refers to itself has no end.
        wanted = schema["properties"] if self.depth < 4 else {*schema.get("required", ()), *wish}
        inner = self._deeper()
        return {
            key: inner._value(field, wish.get(key))
            for key, field in schema["properties"].items()
            if key in wanted
        }

    def _number(self, schema: Schema, wish: Any, whole: bool) -> float:
        step = schema.get("multipleOf", 1 if whole else 0)
        gap = 1 if whole else 0.001
        high = schema.get("maximum", schema.get("exclusiveMaximum", MAX_NUMBER + gap) - gap)
        low = schema.get("minimum")
        if "minimum" not in schema and "exclusiveMinimum" in schema:
            low = schema["exclusiveMinimum"] + gap
        if not _is_finite_number(wish):
            wish = self._number_between(min(0, high) if low is None else low, high, step)
        value = min(high, wish if low is None else max(low, wish))
        if step:
            value = math.floor(value / step + 1e-9) * step
            if low is not None and value < low - 1e-9:
                value += step
        return round(value) if whole else round(value, 6)

    def _number_between(self, low: float, high: float, step: float) -> float:
        if isinstance(self.place, int):
            stride = max(step, (high - low) / NUMBER_STEPS) if high < MAX_NUMBER else 1
            return low + self.place * stride % (high - low + stride or 1)
        share = self.place.random() if isinstance(self.place, Random) else self.place
        return low + (high - low) * share

    def _array(self, schema: Schema, wish: list[Any] | None) -> list[Any]:
        prefix = schema.get("prefixItems")
        if prefix:
            wishes = [*(wish or ()), *[None] * len(prefix)]
            return [self._value(*pair) for pair in zip(prefix, wishes, strict=False)]
        element = schema.get("items", {})
        least = schema.get("minItems", 0)
        most = min(schema.get("maxItems", MAX_ITEMS), max(least, 5 * MAX_ITEMS))
        if wish is None:
            wish = [None] * self._free_length(least, most)
        if self.lists == "short" or self.depth > 3:
            wishes = [*wish, *[None] * (least - len(wish))][:most]
            return [self._at(count)._value(element, wished) for count, wished in enumerate(wishes)]
        return self._long_array(element, wish, least, most)

    def _free_length(self, least: int, most: int) -> int:
        """The length of a list that nothing is wished of."""
        if isinstance(self.place, Random):
            return self._pick(range(least, max(least, min(most, 3)) + 1))
        return 1 if self.depth < 5 else 0

    def _long_array(self, element: Any, wish: list[Any], least: int, most: int) -> list[Any]:
        """Multiplies the first element. Later ones stay, since one may be the turn's last call."""
        first, *others = wish or [None]
        closing = [self._value(element, other) for other in others if isinstance(other, dict)]
        counts = range(max(1, most - len(closing)))
        is_call = isinstance(first, dict)
        if self.lists == "repeated":
            # Calls may swing between options. Plain values that did so would be a selection.
            repeats = [self._at(count if is_call else 0)._value(element, first) for count in counts]
            return [*repeats, *closing][:most]
        wished = first if is_call else None
        values = [replace(self, place=count)._value(element, wished) for count in counts]
        distinct = list({json.dumps(value): value for value in values}.values())
        padding = distinct[:1] * (least - len(distinct) - len(closing))
        return [*distinct, *padding, *closing][:most]

    def _deeper(self) -> Self:
        return replace(self, depth=self.depth + 1)

    def _at(self, count: int) -> Self:
        return replace(self, place=self.place + count) if isinstance(self.place, int) else self

"""Every answer that a JSON schema allows, where there are few."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from typing import Any

from drillyard.core.rendering.calls import CLOSING_REPLY
from drillyard.envs.protocol import Schema, Turn
from drillyard.envs.rollout.schema_sampler import MAX_DEPTH, branches, options, stated_type

MOST_ANSWERS = 64
_ABSENT = object()


class _TooManyError(Exception):
    """A part of the schema allows more than `MOST_ANSWERS` values."""


def legal_answers(schema: Schema | None) -> list[str] | None:
    """The answers as JSON, or None if there are more than `MOST_ANSWERS`.

    Keys that the schema does not name are left out, and so are rare constraints like `multipleOf`.
    """
    try:
        values = _values(schema, schema or {}, 0)
    except _TooManyError:
        return None
    return list(dict.fromkeys(json.dumps(value, ensure_ascii=False) for value in values))


def turn_answers(turn: Turn) -> list[str] | None:
    """The answers to a turn, or None if there are too many. One plain reply stands for them all."""
    answers = legal_answers(turn.schema)
    if not answers or not turn.may_reply:
        return answers
    replies = legal_answers(turn.reply_schema) if turn.reply_schema else [CLOSING_REPLY]
    return replies and [*answers, *replies]


def _values(schema: Any, root: Schema, depth: int) -> list[Any]:
    if depth > MAX_DEPTH:
        raise _TooManyError
    by_branch = (_of_branch(branch, root, depth + 1) for branch in branches(schema, root))
    values = list(islice(chain.from_iterable(by_branch), MOST_ANSWERS + 1))
    if len(values) > MOST_ANSWERS:
        raise _TooManyError
    return values


def _of_branch(schema: Schema, root: Schema, depth: int) -> Iterable[Any]:
    listed = options(schema)
    if listed:
        return listed
    match stated_type(schema):
        case "null":
            return [None]
        case "integer":
            return _integers(schema)
        case "object" if "properties" in schema:
            return _objects(schema, root, depth)
        case "array" if "prefixItems" not in schema:
            return _arrays(schema, root, depth)
    raise _TooManyError


def _objects(schema: Schema, root: Schema, depth: int) -> Iterator[dict[str, Any]]:
    by_key = {key: _values(field, root, depth) for key, field in schema["properties"].items()}
    for key in by_key.keys() - set(schema.get("required", ())):
        by_key[key].append(_ABSENT)
    for values in product(*by_key.values()):
        pairs = zip(by_key, values, strict=True)
        yield {key: value for key, value in pairs if value is not _ABSENT}


def _arrays(schema: Schema, root: Schema, depth: int) -> Iterator[list[Any]]:
    longest = schema.get("maxItems", MOST_ANSWERS)
    if longest >= MOST_ANSWERS:
        raise _TooManyError
    elements = _values(schema.get("items"), root, depth)
    for length in range(schema.get("minItems", 0), longest + 1):
        yield from map(list, product(elements, repeat=length))


def _integers(schema: Schema) -> range:
    low = max(schema.get("minimum", -math.inf), schema.get("exclusiveMinimum", -math.inf) + 1e-9)
    high = min(schema.get("maximum", math.inf), schema.get("exclusiveMaximum", math.inf) - 1e-9)
    if high - low > MOST_ANSWERS:
        raise _TooManyError
    return range(math.ceil(low), math.floor(high) + 1)

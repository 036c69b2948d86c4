"""A model's own format for tool calls, learnt from what its chat template makes of a sample conversation."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .errors import DialectError
from .grammar import Schema, json_value, literal, quoted
from .messages import Call, normalise, to_json
from .template import Template

_QUESTION = {"role": "user", "content": "zq_question"}
_CALLS: list[Call] = [{"name": f"zq_tool_{n}", "arguments": {"zq_key": f"zq_value_{n}"}} for n in "ab"]
_AWKWARD: Call = {"name": "zq_tool_a", "arguments": {"zq_z": 'é "x"\n', "zq_a": [1.5, {"b": None}], "zq_t": True}}
_PARAMETERS = {"type": "object", "properties": {"zq_listed": {"type": "string", "description": "?"}}, "required": []}
_TOOLS = [{"name": call["name"], "description": "zq_purpose", "parameters": _PARAMETERS} for call in _CALLS]


@dataclass(frozen=True)
class NativeCalls:
    """The text around names and arguments: `opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing`."""

    template: Template
    opening: str
    middle: str
    between: str
    closing: str

    def write(self, calls: Sequence[Call]) -> str:
        bodies = [call["name"] + self.middle + to_json(call["arguments"]) for call in self.template.shield(calls)]
        return self.opening + self.between.join(bodies) + self.closing

    def read(self, text: str) -> tuple[str, list[Call]] | None:
        """Any remark before the calls, and the calls. None unless all of them are whole."""
        start = text.find(self.template.split(self.opening.strip())[0].split()[0])
        calls: list[Call] = []
        position, lead = start, self.opening
        while start >= 0 and (head := self._head(lead).match(text, position)):
            try:
                arguments, position = json.JSONDecoder().raw_decode(text, head.end())
            except (ValueError, RecursionError):
                return None
            if not isinstance(arguments, dict):
                return None
            calls.append({"name": head[1], "arguments": arguments})
            lead = self.between
        return (text[:start].strip(), calls) if calls and re.fullmatch(_loose(self.closing), text[position:]) else None

    def expression(self, schema: Schema) -> str:
        """The grammar of the calls that this schema allows in plain JSON."""
        opening, middle, between, closing = (
            literal(text, self.template) for text in (self.opening, self.middle, self.between, self.closing)
        )
        call = " | ".join(f"{quoted(name)} {middle} {json_value(arguments)}" for name, arguments in _options(schema))
        least, most = max(schema.get("minItems", 1), 1) - 1, schema["maxItems"] - 1 if "maxItems" in schema else ""
        more = "" if most == 0 else f"({between} call){{{least},{most}}}"
        return f"{opening} call {more} {closing}\ncall: {call}"

    def _head(self, lead: str) -> re.Pattern[str]:
        return re.compile(rf"{_loose(lead)}([^\s\"<>]+?){_loose(self.middle)}")


def find_native_calls(template: Template) -> NativeCalls | None:
    """None unless the template shows tools, several calls and their results, and writes arguments as JSON."""
    try:
        first, second = ((re.escape(call["name"]), re.escape(to_json(call["arguments"]))) for call in _CALLS)
        layout = rf"(\s*\S.*?){first[0]}(.+?){first[1]}(.*?){second[0]}\2{second[1]}(.*)"
        found = re.fullmatch(layout, _written(template, _CALLS), re.DOTALL)
        if not found or not _shows_everything(template):
            return None
        native = NativeCalls(template, *found.groups())
        # This also rules out formats in which calls carry ids or numbers.
        samples = [[_AWKWARD], [*_CALLS, _AWKWARD]]
        return native if all(native.write(calls) == _written(template, calls) for calls in samples) else None
    except DialectError:
        return None


def _calling(calls: Sequence[Call]) -> dict[str, Any]:
    return {"role": "assistant", "tool_calls": [{"function": call} for call in calls]}


def _written(template: Template, calls: Sequence[Call]) -> str:
    """What the template puts where an ordinary answer would stand."""
    spoken, called = (
        template.render(normalise([_QUESTION, answer]), _TOOLS, prompt=False)
        for answer in ({"role": "assistant", "content": "zq_answer"}, _calling(calls))
    )
    head, _, tail = spoken.partition("zq_answer")
    return called[len(head) : len(called) - len(tail)] if called.startswith(head) and called.endswith(tail) else ""


def _shows_everything(template: Template) -> bool:
    results = [{"role": "tool", "content": f"zq_result_{n}"} for n in "ab"]
    text = template.render(normalise([_QUESTION, _calling(_CALLS), *results]), _TOOLS)
    markers = ("purpose", "listed", "value_a", "value_b", "result_a", "result_b")
    return all(f"zq_{marker}" in text for marker in markers)


def _options(schema: Schema) -> list[tuple[str, Schema]]:
    shared = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    try:
        calls = [option["properties"] for option in schema["items"].get("anyOf", [schema["items"]])]
        return [
            (name, {**shared, **call["arguments"]})
            for call in calls
            for name in call["name"].get("enum") or [call["name"]["const"]]
        ]
    except (AttributeError, KeyError, TypeError):
        raise DialectError(
            "The schema of a turn with tools must be an array of objects with a fixed name and arguments. "
            "Build it with calls_schema, or set decoding.tools: plain."
        ) from None


def _loose(text: str) -> str:
    """A pattern for this text with any spacing."""
    return r"\s*".join(["", *map(re.escape, re.findall(r"\w+|\S", text)), ""])

"""One spelling for a conversation, whether an environment or an OpenAI client wrote it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import RenderError

Message = dict[str, Any]
#: `{"name": ..., "arguments": {...}}`
Call = dict[str, Any]


def normalise(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Messages in one standard form.

    Content becomes text and arguments become objects. Calls get new ids, and earlier reasoning is dropped.
    """
    normal: list[Message] = []
    unanswered: list[tuple[Any, Message]] = []
    for given in messages:
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise RenderError('A message needs a role and content: {"role": "user", "content": "..."}.')
        message: Message = {"role": given["role"], "content": _text(given.get("content"))}
        if calls := given.get("tool_calls"):
            # Mistral's templates insist on nine letters and digits.
            message["tool_calls"] = [
                {"id": f"c{len(normal):05}{index:03}", "type": "function", "function": _call(call)}
                for index, call in enumerate(calls)
            ]
            unanswered = [(call.get("id"), new) for call, new in zip(calls, message["tool_calls"], strict=True)]
        elif given["role"] == "tool" and unanswered:
            ids = [old for old, _ in unanswered]
            _, call = unanswered.pop(ids.index(given.get("tool_call_id")) if given.get("tool_call_id") in ids else 0)
            message |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
        elif given.get("name"):
            message["name"] = given["name"]
        normal.append(message)
    if not normal:
        raise RenderError("A conversation needs at least one message.")
    return normal


def instruct(messages: Sequence[Message], instruction: str) -> list[Message]:
    """Adds an instruction to the first message.

    No system message is added where there is none: it would displace the template's default one.
    """
    first, *rest = messages
    parts = (first["content"], instruction) if first["role"] == "system" else (instruction, first["content"])
    return [first | {"content": "\n".join(parts)}, *rest]


def fold_system(messages: list[Message]) -> list[Message]:
    """Moves the system message into the first user message, for templates that refuse or drop it."""
    first, *rest = messages
    return instruct(rest, first["content"]) if first["role"] == "system" and rest else messages


def read_calls(text: str) -> list[Call] | None:
    """The calls in plain JSON, or None unless every one has a name and arguments."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    listed = parsed if isinstance(parsed, list) else [parsed]
    for call in listed:
        if not (isinstance(call, dict) and isinstance(call.get("name"), str) and type(call.get("arguments")) is dict):
            return None
    return [{"name": call["name"], "arguments": call["arguments"]} for call in listed] or None


def to_json(value: Any) -> str:
    """A value as JSON, spelt as the grammar and chat templates spell it."""
    return json.dumps(value, ensure_ascii=False)


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    try:
        return "".join(part["text"] for part in content)
    except (KeyError, TypeError):
        raise RenderError("A message's content must be text, or a list of text parts.") from None


def _call(call: Any) -> Call:
    try:
        function = dict(call).get("function", call)  # Datasets often leave this wrapper out.
        name, arguments = function["name"], function["arguments"]
        return {"name": name, "arguments": dict(json.loads(arguments) if isinstance(arguments, str) else arguments)}
    except (KeyError, TypeError, ValueError):
        raise RenderError("A tool call needs a function with a name and a JSON object of arguments.") from None

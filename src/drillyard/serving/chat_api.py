"""From a request in OpenAI's chat form to a prompt, and from sampled tokens to the reply, as a model was judged.

A copy of this file is part of every registered version, so of Drillyard it imports only `rendering`, copied with it.
"""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from ..rendering.architecture import context_limit
from ..rendering.messages import normalise, read_calls, to_json
from ..rendering.renderer import Renderer


@dataclass(frozen=True)
class Question:
    """A request, as the model gets it."""

    prompt: tuple[int, ...]
    grammar: str | None
    new_tokens: int
    temperature: float
    tools: list[dict[str, Any]]


class ChatApi:
    """Reads requests and writes replies for the version in a folder. A bad request raises ValueError."""

    def __init__(self, folder: Path, tokenizer: Any, config: Any, stop_ids: Sequence[int]) -> None:
        self._decoding = json.loads((folder / "decoding.json").read_bytes())
        self._stop_ids = stop_ids
        self._limit = context_limit(config, self._decoding["max_context_tokens"])
        self.renderer = Renderer(
            tokenizer,
            stop_ids,
            reasoning_tokens=self._decoding["reasoning_tokens"],
            plain_tools=self._decoding["tools"] == "plain",
            today=date.fromisoformat(pinned) if (pinned := self._decoding.get("date")) else None,
        )

    def question(self, request: Mapping[str, Any]) -> Question:
        tools = _tools(request)
        messages, prefill = request["messages"], ""
        if request.get("continue_final_message"):
            messages, prefill = messages[:-1], normalise(messages)[-1]["content"]
        system_prompt = self._decoding.get("system_prompt")
        if system_prompt is not None and all(message["role"] != "system" for message in normalise(messages)):
            messages = [{"role": "system", "content": system_prompt}, *messages]
        prompt = self.renderer.context(messages, tools, prefill=prefill)
        judged = self.renderer.preamble_tokens + self._decoding["max_new_tokens"]
        new_tokens = int(request.get("max_completion_tokens", request.get("max_tokens", judged)))
        if self._limit and len(prompt) + new_tokens > self._limit:
            raise ValueError(
                f"A prompt of {len(prompt)} tokens and an answer of up to {new_tokens} exceed the maximum context "
                f"length of {self._limit}. Shorten the conversation, or lower max_tokens."
            )
        grammar = self.renderer.grammar(self._schema(request, tools), tools)
        return Question(prompt, grammar, new_tokens, float(request.get("temperature", 0)), tools)

    def is_finished(self, tokens: Sequence[int]) -> bool:
        return bool(tokens) and tokens[-1] in self._stop_ids

    def reply(self, question: Question, tokens: Sequence[int], model: str) -> dict[str, Any]:
        reading = self.renderer.read(tokens, question.tools)
        message: dict[str, Any] = {"role": "assistant", "content": reading.action}
        finish = "stop" if self.is_finished(tokens) else "length"
        if question.tools and (calls := read_calls(reading.action)):
            listed = [call | {"arguments": to_json(call["arguments"])} for call in calls]
            message["content"], finish = None, "tool_calls"
            message["tool_calls"] = [{"id": uuid.uuid4().hex, "type": "function", "function": call} for call in listed]
        if reading.reasoning:
            message["reasoning_content"] = reading.reasoning
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": len(question.prompt),
                "completion_tokens": len(tokens),
                "total_tokens": len(question.prompt) + len(tokens),
            },
        }

    def _schema(self, request: Mapping[str, Any], tools: list[dict[str, Any]]) -> Any:
        match request.get("response_format"):
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "text"}:
                return None
            case None | {"type": "json_object"}:
                schema = self._decoding["action_schema"]
            case _:
                raise ValueError('Write response_format as {"type": "json_schema", "json_schema": {"schema": {...}}}.')
        if not tools or (schema is None and request.get("tool_choice") != "required"):
            return schema
        # A turn may offer only some of the environment's tools.
        options = [{"name": {"const": tool["name"]}, "arguments": tool["parameters"]} for tool in tools]
        strict = {"type": "object", "required": ["name", "arguments"], "additionalProperties": False}
        items = {"anyOf": [strict | {"properties": option} for option in options]}
        most = (schema or {}).get("maxItems") if request.get("parallel_tool_calls", True) else 1
        return {"type": "array", "items": items, "minItems": 1} | ({"maxItems": most} if most else {})


def _tools(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    try:
        return [
            {
                "name": tool["name"],
                "description": tool.get("description", ""),
                "parameters": tool.get("parameters", nothing),
            }
            for tool in (entry["function"] for entry in request.get("tools", ()))
        ]
    except (KeyError, TypeError):
        raise ValueError(
            'Write each tool as {"type": "function", "function": {"name": ..., "parameters": ...}}.'
        ) from None

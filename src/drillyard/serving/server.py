"""Answers chat requests with the decoding that the model was judged under.

A copy of this file is part of every registered version, so of Drillyard it imports only `rendering`, copied with it.
"""

import json
import math
import time
import uuid
from datetime import date
from pathlib import Path
from typing import Any

import torch
from llguidance import LLMatcher
from transformers import AutoConfig, AutoTokenizer, LogitsProcessorList

from ..rendering.architecture import context_limit, model_class
from ..rendering.grammar import vocabulary
from ..rendering.messages import normalise, read_calls, to_json
from ..rendering.renderer import Renderer

#: Options that would change the answer or its form, with the values that are honoured.
_FIXED: dict[str, list[Any]] = {
    "stream": [False],
    "n": [1],
    "top_p": [1],
    "stop": [[]],
    "tool_choice": ["auto", "required"],
}


class ChatServer:
    def __init__(self, folder: Path) -> None:
        self._decoding = json.loads((folder / "decoding.json").read_bytes())
        tokenizer = AutoTokenizer.from_pretrained(folder)
        on_gpu = torch.cuda.is_available()
        loader = model_class(AutoConfig.from_pretrained(folder))
        self._model = loader.from_pretrained(folder, dtype="auto" if on_gpu else torch.float32)
        self._model.to("cuda" if on_gpu else "cpu").eval()
        stops = self._model.generation_config.eos_token_id
        self._stop_ids = stops if isinstance(stops, list) else [stops]
        size = self._model.config.get_text_config().vocab_size
        self._vocabulary = vocabulary(tokenizer, self._stop_ids, size)
        self._tokenless = sorted(set(range(size)) - set(tokenizer.get_vocab().values()))
        self._limit = context_limit(self._model.config, self._decoding["max_context_tokens"])
        self._renderer = Renderer(
            tokenizer,
            self._stop_ids,
            reasoning_tokens=self._decoding["reasoning_tokens"],
            plain_tools=self._decoding["tools"] == "plain",
            today=date.fromisoformat(pinned) if (pinned := self._decoding.get("date")) else None,
        )

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """One request in OpenAI's chat form, or a list or data frame of them."""
        if hasattr(model_input, "to_dict"):
            model_input = model_input.to_dict(orient="records")
        if isinstance(model_input, list):
            return [self.predict(request, params) for request in model_input]
        request = _plain(model_input)
        if not isinstance(request, dict) or not isinstance(request.get("messages"), list):
            raise ValueError('A request needs messages: {"messages": [{"role": "user", "content": "..."}]}.')
        request = {key: value for key, value in ((params or {}) | request).items() if value is not None}
        for key, honoured in _FIXED.items():
            if key in request and request[key] not in honoured:
                raise ValueError(f"This model does not support {key}: {to_json(request[key])}. Leave it out.")
        return self._answer(request)

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        tools = _tools(request)
        messages, prefill = request["messages"], ""
        if request.get("continue_final_message"):
            messages, prefill = messages[:-1], normalise(messages)[-1]["content"]
        prompt = self._renderer.context(messages, tools, prefill=prefill)
        tokens = self._generate(prompt, self._renderer.grammar(self._schema(request, tools), tools), request)
        reading = self._renderer.read(tokens, tools)
        message: dict[str, Any] = {"role": "assistant", "content": reading.action}
        finish = "stop" if tokens[-1] in self._stop_ids else "length"
        if tools and (calls := read_calls(reading.action)):
            listed = [call | {"arguments": to_json(call["arguments"])} for call in calls]
            message["content"], finish = None, "tool_calls"
            message["tool_calls"] = [{"id": uuid.uuid4().hex, "type": "function", "function": call} for call in listed]
        if reading.reasoning:
            message["reasoning_content"] = reading.reasoning
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.get("model", "drillyard"),
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": len(tokens),
                "total_tokens": len(prompt) + len(tokens),
            },
        }

    def _generate(self, prompt: tuple[int, ...], grammar: str | None, request: dict[str, Any]) -> list[int]:
        judged = self._renderer.preamble_tokens + self._decoding["max_new_tokens"]
        new_tokens = int(request.get("max_completion_tokens", request.get("max_tokens", judged)))
        if self._limit and len(prompt) + new_tokens > self._limit:
            raise ValueError(
                f"A prompt of {len(prompt)} tokens and an answer of up to {new_tokens} exceed the maximum context "
                f"length of {self._limit}. Shorten the conversation, or lower max_tokens."
            )
        temperature = float(request.get("temperature", 0))
        ids = torch.tensor([prompt], device=self._model.device)
        return self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new_tokens,
            pad_token_id=self._stop_ids[0],
            suppress_tokens=self._tokenless or None,
            logits_processor=LogitsProcessorList([self._constraint(grammar, len(prompt))] if grammar else []),
            **({"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}),
        )[0, len(prompt) :].tolist()

    def _schema(self, request: dict[str, Any], tools: list[dict[str, Any]]) -> Any:
        match request.get("response_format"):
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "text"}:
                return None
            case None | {"type": "json_object"}:
                schema = self._decoding["action_schema"]
            case _:
                raise ValueError('Write response_format as {"type": "json_schema", "json_schema": {"schema": {...}}}.')
        if schema is None or not tools:
            return schema
        # A turn may offer only some of the environment's tools.
        options = [{"name": {"const": tool["name"]}, "arguments": tool["parameters"]} for tool in tools]
        strict = {"type": "object", "required": ["name", "arguments"], "additionalProperties": False}
        items = {"anyOf": [strict | {"properties": option} for option in options]}
        most = schema.get("maxItems") if request.get("parallel_tool_calls", True) else 1
        return {"type": "array", "items": items, "minItems": 1} | ({"maxItems": most} if most else {})

    def _constraint(self, grammar: str, prompt_length: int) -> Any:
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)

        def constrain(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            if so_far.shape[1] > prompt_length:
                matcher.consume_token(int(so_far[0, -1]))
            allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
            if matcher.is_error():
                raise ValueError(f"The schema cannot be sampled under: {matcher.get_error()}")
            return logits.masked_fill(allowed[: logits.shape[1]].to(logits.device) == 0, -torch.inf)

        return constrain


def _tools(request: dict[str, Any]) -> list[dict[str, Any]]:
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


def _plain(value: Any) -> Any:
    """A request as plain Python values.

    MLflow's server hands lists over as arrays, and a data frame fills its gaps with NaN.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _load_pyfunc(path: str) -> ChatServer:
    return ChatServer(Path(path))

"""Answers chat requests with the decoding that the model was judged under.

A copy of this file is part of every registered version, so it imports nothing from Drillyard.
"""

import json
import time
import uuid
from pathlib import Path
from typing import Any

import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList

JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class ChatServer:
    def __init__(self, folder: Path) -> None:
        self._decoding = json.loads((folder / "decoding.json").read_bytes())
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        on_gpu = torch.cuda.is_available()
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto" if on_gpu else torch.float32)
        self._model.to("cuda" if on_gpu else "cpu").eval()
        stops = self._model.generation_config.eos_token_id
        self._stop_ids = stops if isinstance(stops, list) else [stops]
        size = max(self._model.config.get_text_config().vocab_size, len(self._tokenizer))
        self._vocabulary = from_tokenizer(self._tokenizer, n_vocab=size, eos_token=self._stop_ids[0])

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """One request in OpenAI's chat form, or a list or data frame of them."""
        if hasattr(model_input, "to_dict"):
            model_input = model_input.to_dict(orient="records")
        if isinstance(model_input, list):
            return [self.predict(request, params) for request in model_input]
        if not isinstance(model_input, dict) or not len(model_input.get("messages", ())):
            raise ValueError('A request needs messages: {"messages": [{"role": "user", "content": "..."}]}.')
        return self._answer({**(params or {}), **{key: _plain(value) for key, value in model_input.items()}})

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        text = self._tokenizer.apply_chat_template(
            request["messages"], add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        prompt = self._tokenizer.encode(text, add_special_tokens=False)
        schema = self._schema(request)
        temperature = float(request.get("temperature") or 0)
        limit = request.get("max_completion_tokens") or request.get("max_tokens") or self._decoding["max_new_tokens"]
        ids = torch.tensor([prompt], device=self._model.device)
        tokens = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=int(limit),
            pad_token_id=self._stop_ids[0],
            logits_processor=LogitsProcessorList([self._constraint(schema, len(prompt))] if schema else []),
            **({"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}),
        )[0, len(prompt) :].tolist()
        finished = tokens[-1] in self._stop_ids
        content = self._tokenizer.decode(tokens[:-1] if finished else tokens, clean_up_tokenization_spaces=False)
        message = {"role": "assistant", "content": content}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.get("model") or "drillyard",
            "choices": [{"index": 0, "message": message, "finish_reason": "stop" if finished else "length"}],
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": len(tokens),
                "total_tokens": len(prompt) + len(tokens),
            },
        }

    def _schema(self, request: dict[str, Any]) -> Any:
        form = request.get("response_format") or {}
        if form.get("type") == "json_schema":
            return form["json_schema"]["schema"]
        return None if form.get("type") == "text" else self._decoding["action_schema"]

    def _constraint(self, schema: Any, prompt_length: int) -> Any:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=JSON_STYLE)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)

        def constrain(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            if so_far.shape[1] > prompt_length:
                matcher.consume_token(int(so_far[0, -1]))
            if matcher.is_error():
                raise ValueError(f"The schema cannot be sampled under: {matcher.get_error()}")
            allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
            return logits.masked_fill(allowed[: logits.shape[1]].to(logits.device) == 0, -torch.inf)

        return constrain


def _plain(value: Any) -> Any:
    """MLflow's server hands lists over as arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def _load_pyfunc(path: str) -> ChatServer:
    return ChatServer(Path(path))

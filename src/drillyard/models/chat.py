"""Between an environment's turns and the engine's rows, in the model's own dialect."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from drillyard.dialect.errors import DialectError
from drillyard.dialect.speech import Dialect, context_limit
from drillyard.engine.rows import Row
from drillyard.envs import Message, Turn
from drillyard.envs.protocol import Tool
from drillyard.errors import InputError
from drillyard.recipe.decoding import DecodingSettings
from drillyard.rollout.trajectory import Answer


class Chat:
    """Reads no weights."""

    def __init__(self, folder: Path, decoding: DecodingSettings) -> None:
        self.decoding = decoding
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        if not self.tokenizer.chat_template:
            raise InputError("model.base has no chat template. Use an instruction-tuned model.")
        #: Every id that ends a turn; the template's own comes first.
        self.stop_ids = _stop_ids(self.tokenizer, folder)
        self._folder = folder
        self._dialect = Dialect(
            self.tokenizer,
            self.stop_ids,
            reasoning_tokens=decoding.reasoning_tokens,
            plain_tools=decoding.tools == "plain",
        )
        #: What reasoning can add to train.max_new_tokens.
        self.preamble_tokens = self._dialect.preamble_tokens

    @cached_property
    def context_limit(self) -> int | None:
        """The most tokens of a prompt and its answer together."""
        return context_limit(AutoConfig.from_pretrained(self._folder), self.decoding.max_context_tokens)

    def context(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), earlier: Row | None = None
    ) -> tuple[int, ...]:
        """Extends the ids of an earlier turn wherever the template leaves that turn as it was."""
        with _as_input_error():
            return self._dialect.context(messages, _listed(tools), earlier.context + earlier.sampled if earlier else ())

    def prompt_length(self, turn: Turn) -> int:
        return len(self.context(turn.messages, turn.tools))

    def grammar(self, turn: Turn, *, constrained: bool) -> str | None:
        with _as_input_error():
            return self._dialect.grammar(turn.schema if constrained else None, _listed(turn.tools))

    def answer(self, turn: Turn, row: Row) -> Answer:
        reading = self._dialect.read(row.sampled, _listed(turn.tools))
        return Answer(reading.action, row, reading.reasoning)

    def text(self, row: Row) -> str:
        """All that the model wrote, as it wrote it."""
        return self._dialect.template.decode(row.sampled[:-1] if row.finished else row.sampled)

    def demonstration(self, turn: Turn, answer: str) -> Row:
        # Scripts do not reason. Their empty thought is context, or the model would learn not to think.
        thought, action = self._dialect.write(answer, _listed(turn.tools))
        return Row(self.context(turn.messages, turn.tools) + thought, action)


def _listed(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [{"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in tools]


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except DialectError as error:
        raise InputError(str(error)) from error


def _stop_ids(tokenizer: Any, folder: Path) -> tuple[int, ...]:
    marker = "drillyard-marker"
    conversation = [{"role": "user", "content": "?"}, {"role": "assistant", "content": marker}]
    ending = tokenizer.apply_chat_template(conversation, tokenize=False).rpartition(marker)[2]
    added = tokenizer.added_tokens_decoder
    ids = [token for token in tokenizer.encode(ending, add_special_tokens=False) if token in added]
    special = [token for token in ids if added[token].special]
    ids = [*special[:1], tokenizer.eos_token_id]
    for name in ("generation_config.json", "config.json"):
        if (folder / name).is_file():
            listed = json.loads((folder / name).read_bytes()).get("eos_token_id")
            ids += listed if isinstance(listed, list) else [listed]
            break
    stops = tuple(dict.fromkeys(token for token in ids if token is not None))
    if not stops:
        raise InputError("model.base names no token that ends a turn. Set eos_token in its tokenizer_config.json.")
    return stops

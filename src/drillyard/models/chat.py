"""Between chat messages and token ids, by the model's own template."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from drillyard.engine.rows import Row
from drillyard.envs import Message, Turn
from drillyard.errors import InputError
from drillyard.recipe.decoding import DecodingSettings


class Chat:
    def __init__(self, folder: Path, decoding: DecodingSettings) -> None:
        self.decoding = decoding
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        if not self.tokenizer.chat_template:
            raise InputError("model.base has no chat template. Use an instruction-tuned model.")
        #: Every id that ends a turn; the template's own comes first.
        self.stop_ids = _stop_ids(self.tokenizer, folder)

    def context(self, messages: Sequence[Message]) -> tuple[int, ...]:
        # Qwen3 would otherwise open a thinking block where the action is expected.
        text = self.tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def text(self, row: Row) -> str:
        tokens = row.sampled[:-1] if row.finished else row.sampled
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def demonstration(self, turn: Turn, answer: str) -> Row:
        tokens = self.tokenizer.encode(answer, add_special_tokens=False, split_special_tokens=True)
        return Row(self.context(turn.messages), (*tokens, self.stop_ids[0]))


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

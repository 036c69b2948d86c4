"""What datasets and tool classes share: scenarios from rows, and rewards from functions."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from random import Random
from typing import Any, cast
from unicodedata import normalize

from pydantic import BaseModel, ConfigDict, Field, field_validator

from drillyard.envs.adapters.rewards import SUPPLIED, Reward, TokenIds, parameters, score_batch
from drillyard.envs.adapters.row_files import Row, odd_cells, read_rows, row_text
from drillyard.envs.protocol import Environment, Message, Outcome, Span, Split
from drillyard.errors import InputError, blaming
from drillyard.progress import say

_SPLITS = {"train": "train", "validation": "validation", "test": "heldout", "heldout": "heldout"}


class WeightedFunction(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    function: str
    weight: float = 1.0


class RowChoice(Environment.Options):
    limit: int | None = Field(None, ge=1)
    #: These three choose within a dataset on the Hub.
    subset: str | None = None
    split: str = "train"
    revision: str = Field("main", coerce_numbers_to_str=True)


class RowTask(Environment):
    class Options(RowChoice):
        path: str | None = None
        prompt_column: str = "prompt"
        split_column: str | None = None
        system_prompt: str | None = None
        reward: tuple[WeightedFunction, ...] = ()
        replayable: bool = True

        @field_validator(
            "reward", mode="before", json_schema_input_type=str | WeightedFunction | list[str | WeightedFunction]
        )
        @classmethod
        def _listed(cls, reward: Any) -> Any:
            listed = reward if isinstance(reward, list | tuple) else [reward]
            return [{"function": one} if isinstance(one, str) else one for one in listed]

    #: Set by the run: the base model's token ids for a text.
    encode: Callable[[str], list[int]]

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.replayable = options.replayable
        self.rewards: list[Reward] = []
        for listed in options.reward:
            reward = Reward.load(listed.function, listed.weight)
            taken = any(other.name == reward.name for other in self.rewards)
            self.rewards.append(replace(reward, name=f"{reward.name}_{len(self.rewards) + 1}") if taken else reward)
        self.version = "".join(reward.installed for reward in self.rewards)

    @property
    def reads_tokens(self) -> bool:
        return any("completion_ids" in parameters(reward.function)[0] for reward in self.rewards)

    def columns_read(self) -> dict[str, str | None]:
        """Each column that is asked for by name, and what cannot do without it, if anything."""
        asked = [(one.name, *named) for one in self.rewards for named in parameters(one.function)[0].items()]
        read: dict[str, str | None] = {self.options.prompt_column: None}
        for function, name, required in asked:
            if name not in SUPPLIED:
                read[name] = f"The reward function {function}" if required else read.get(name)
        return read | ({self.options.split_column: "env.options.split_column"} if self.options.split_column else {})

    def checked(self, row: Row) -> Row:
        """The row as scenarios hold it. A ValueError completes the sentence "line 7 ..."."""
        prompt = row.pop(self.options.prompt_column, None)
        if (column := self.options.split_column) and str(row[column]).strip().lower() not in _SPLITS:
            raise ValueError(f"has {row[column]!r} for {column}. Use one of: {', '.join(_SPLITS)}.")
        return row | {"prompt": _prompt(prompt)}

    def identity(self, row: Row) -> Any:
        """What makes two rows the same episode, and so keeps them in one split."""
        return row["prompt"].strip() if isinstance(row["prompt"], str) else row["prompt"]

    def episodes(self, difficulty: str, rng: Random) -> Iterator[str]:
        # A shuffle that costs only as much as is drawn.
        ids, moved = self._ids, cast(dict[int, int], {})
        for position in range(len(ids)):
            chosen = rng.randrange(position, len(ids))
            yield ids[moved.get(chosen, chosen)]
            moved[chosen] = moved.pop(position, position)

    def split(self, episode: str) -> Split | None:
        column = self.options.split_column
        return cast(Split, _SPLITS[json.loads(self._rows[episode])[column].strip().lower()]) if column else None

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        """The whole row, so that no later step reads the file."""
        return json.loads(self._rows[episode])

    def opening(self, row: Mapping[str, Any]) -> list[Message]:
        prompt = row["prompt"]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self.options.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.options.system_prompt})
        return messages

    def judge(self, rows: Sequence[Mapping[str, Any]], texts: Sequence[str], **given: list[Any]) -> list[Outcome]:
        columns = {name: [row.get(name) for row in rows] for name in rows[0] if name != "prompt"}
        ids = TokenIds(texts, lambda text: self.encode(text))
        if (column := self.options.prompt_column) != "prompt":
            columns[column] = [row["prompt"] for row in rows]
        return score_batch(self.rewards, {**columns, **given, "completion_ids": ids})

    @cached_property
    def _ids(self) -> list[str]:
        # Sorted, so that the order of the file changes nothing.
        return sorted(self._rows)

    @cached_property
    def _rows(self) -> dict[str, str]:
        """As text, which takes a fraction of the memory."""
        path, rows = Path(self.options.path), cast(dict[str, str], {})
        if not path.is_file():
            raise InputError(
                f"env.options.path is {path}, which is no file. For the Hub, write hf://datasets/OWNER/NAME."
            )
        with blaming(path.name):
            read = read_rows(path, self.options.limit)
            total, names = len(read), self._names(dict.fromkeys(name for _, row in read for name in row))
            for note in odd_cells(read):
                say(f"  {path.name}: {note}")
            empty = dict.fromkeys(names.values())
            read.reverse()
            while read:
                place, given = read.pop()
                try:
                    row = self.checked(empty | {names[name]: value for name, value in given.items()})
                except ValueError as error:
                    raise InputError(f"{place} {error}") from None
                identity = normalize("NFC", row_text(self.identity(row)))
                rows.setdefault(sha256(identity.encode()).hexdigest()[:20], row_text(row))
        if len(rows) < total:
            say(f"  {total - len(rows)} of the {total} rows of {path.name} repeat an earlier one, and are left out.")
        return rows

    def _names(self, columns: Mapping[str, None]) -> dict[str, str]:
        """Each column's name as it is asked for, whatever its case and spacing in the file."""
        read = self.columns_read()
        asked = {_loosely(name): name for name in read if name not in columns}
        names = {column: asked.get(_loosely(column), column) for column in columns}
        for name, user in read.items():
            spellings = [column for column in names if names[column] == name]
            if len(spellings) > 1:
                raise InputError(f"It spells the column {name} as {' and '.join(spellings)}. Keep one.")
            if user and not spellings:
                found = ", ".join(columns)[:300]
                raise InputError(f"{user} needs a column {name}, but the columns are: {found}. Rename one, or add it.")
        return names


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _prompt(value: Any) -> str | list[Message]:
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content)"', value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("has a prompt that begins like chat messages, but is not JSON.") from None
    if not isinstance(value, list | dict):
        return "" if value is None else str(value)
    if not value or not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in value):
        raise ValueError('has a prompt that is neither text nor a list of {"role": ..., "content": ...} messages.')
    if not all(isinstance(message.get("content"), str) or message.get("tool_calls") for message in value):
        raise ValueError("has a message whose content is not text. Images and lists of parts cannot be used.")
    if value[-1]["role"] == "assistant":
        raise ValueError("has a prompt that ends with the assistant's message. Move that to a column of its own.")
    # Parquet gives every message the keys of all the others.
    return [{key: item for key, item in sorted(message.items()) if item is not None} for message in value]

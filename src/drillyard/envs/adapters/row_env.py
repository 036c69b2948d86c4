"""What datasets and tool classes share: scenarios from the rows of a file."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from heapq import nsmallest
from pathlib import Path
from random import Random
from typing import Any, ClassVar, TypeGuard

from pydantic import ConfigDict, Field

from drillyard.core.errors import InputError, blaming
from drillyard.core.progress import say
from drillyard.envs.adapters.columns import (
    COMPLETION,
    TEXT_SUFFIX,
    cell_values,
    column_names,
    move_last_answers,
    renamed,
)
from drillyard.envs.adapters.formats.rows import SPLITS, Placed, Row, Wanted, loosely
from drillyard.envs.adapters.prompts import CONVERSATION_COLUMNS, is_taught, read_prompt
from drillyard.envs.adapters.reward_settings import Rewards
from drillyard.envs.adapters.rewarded_env import RewardedEnv
from drillyard.envs.adapters.rewards import SUPPLIED
from drillyard.envs.adapters.row_files import TEXTS, odd_cells, read_rows, row_text
from drillyard.envs.adapters.row_set import RowSet
from drillyard.envs.adapters.spelling import wording
from drillyard.envs.protocol import Environment, Message, Span, Split, Turn

#: The options that say which rows a file gives, and in which splits.
_ROW_OPTIONS = ("path", "limit", "subset", "split", "prompt_column", "split_column")
#: Where verl's rewards and those of `verifiers` find the right answer without naming a column.
_ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model", "info")


class RowChoice(Environment.Options):
    """The options that choose among the rows of a file or of a dataset on the Hub."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    limit: int | None = Field(None, ge=1)
    #: A subset of a dataset on the Hub, or a sheet of a workbook.
    subset: str | None = None
    split: str = "train"
    revision: str = "main"

    def wanted(self, columns: Sequence[str]) -> Wanted:
        return Wanted(
            split=self.split, sheet=self.subset, columns=(*columns, *CONVERSATION_COLUMNS)
        )


class RowEnv(RewardedEnv):
    """An environment whose scenarios are a file's rows, and whose rewards are functions."""

    class Options(RowChoice):
        path: str | None = None
        prompt_column: str = "prompt"
        split_column: str | None = None
        system_prompt: str | None = None
        reward: Rewards = ()
        replayable: bool = True

    #: A row's prompt is all that it asks. A tool class's `reset` may make more of other columns.
    prompt_is_question: ClassVar[bool] = False
    #: The model is shown a row's prompt. An agent makes its own prompts of a row.
    rows_are_prompts: ClassVar[bool] = True
    #: Its code gets a seed for each episode, so one row can give many worlds.
    draws_worlds: ClassVar[bool] = False
    #: Set by the run: nothing trains on these rows.
    only_evaluated = False
    #: Set by the run. Under 1, which stored plans may have, copies may cross the splits and the
    #: first of a prompt's rows counts.
    dataset_rules = 2
    #: Rows that are too long for the model have been left out.
    measured = False

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.replayable = options.replayable

    def columns_read(self) -> dict[str, str | None]:
        """Each column that is asked for by name, and what cannot do without it, if anything."""
        read: dict[str, str | None] = {self.options.prompt_column: None}
        for reward in self.rewards:
            for name, required in reward.asks.items():
                if name == "thoughts":  # It is supplied, but a column of that name comes first.
                    read[name] = None
                elif name not in SUPPLIED:
                    needed_by = f"The reward function {reward.name}"
                    read[name] = needed_by if required else read.get(name)
        if self.options.split_column:
            read[self.options.split_column] = "env.options.split_column"
        return read

    def checked(self, row: Row) -> Row:
        """The row as scenarios hold it. A ValueError completes the sentence "line 7 ..."."""
        prompt = None
        column = self.options.prompt_column
        if column in row:
            as_typed = row.get(TEXTS, {}).pop(column, None)
            value = row.pop(column)
            prompt = as_typed or value
        column = self.options.split_column
        if column and loosely(str(row[column])) not in SPLITS:
            raise ValueError(
                f"has {row[column]!r} for {column}. Use one of: train, validation, test."
            )
        return row | {"prompt": read_prompt(prompt)}

    def identity(self, row: Row) -> Any:
        """What makes two rows the same problem, and so keeps them in one split.

        By default it is all their values, since many may share a prompt and leave the task to code.
        """
        own = {
            name.casefold(): value
            for name, value in cell_values(row).items()
            if name != self.options.split_column
        }
        return [(name, own[name]) for name in sorted(own) if own[name] is not None]

    def variant(self, row: Row) -> Any:
        """What makes two rows of the same problem different episodes, if anything."""

    def wording(self, row: Row) -> str:
        """What copies of a row have in common, however they are typed."""
        return wording(self.identity(row)) + row_text(self.variant(row))

    def changed_answers(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
        """The columns that differ between two versions of a row, of those that the task reads."""
        differing = [name for name in {**old, **new} if old.get(name) != new.get(name)]
        if not differing:
            return []
        read = {*self.columns_read(), *_ANSWER_COLUMNS} - {"prompt", self.options.split_column}
        return [name for name in differing if name in read or self._reads_by_key(name)]

    def _reads_by_key(self, column: str) -> bool:
        return column != "prompt" and (self.asks_for(column) or self.asks_for(column + TEXT_SUFFIX))

    @abstractmethod
    def first_turn(self, row: Mapping[str, Any]) -> Turn:
        """The first turn of a row's episode, as far as the row alone decides it."""

    def leave_out_long_rows(self, room: Callable[[Turn], int]) -> None:
        """Drops the rows that do not fit the model's context.

        `room` gives the tokens of context that a turn and its answer leave free.
        """
        self.measured = True
        rows = self.rows.texts
        if not rows or not self.rows_are_prompts:
            return
        # No text has more tokens than bytes, so most rows need not be tokenised.
        shortest = min(rows, key=lambda key: len(rows[key]))
        safe = room(self.first_turn(self.rows.row(shortest)))
        measured = (key for key, text in rows.items() if len(text.encode()) > safe)
        long = {key for key in measured if room(self.first_turn(self.rows.row(key))) < 0}
        # If none fits, the limit is at fault, and the check says so.
        if 0 < len(long) < len(rows):
            self._ids = [key for key in self._ids if key not in long]
            say(
                f"  Left out {len(long)} of the {len(rows)} rows as too long "
                "for the model's context with an answer."
            )

    @property
    def row_count(self) -> int:
        return len(self._ids)

    @property
    def training_rows(self) -> int:
        return sum(self.split(episode) == "train" for episode in self._ids)

    def first_rows(self, count: int) -> list[Row]:
        """The same few rows in every process, whatever the order of the file."""
        return [self.rows.row(key) for key in nsmallest(count, self.rows.texts)]

    def rows_and_splits(self) -> Iterator[tuple[Row, Split | None]]:
        return ((self.rows.row(key), self.split(key)) for key in self.rows.texts)

    def episodes(self, difficulty: str, rng: Random) -> Iterator[str]:
        # A shuffle that costs only as much as is drawn.
        ids = self._ids
        moved: dict[int, int] = {}
        for position in range(len(ids)):
            chosen = rng.randrange(position, len(ids))
            yield ids[moved.get(chosen, chosen)]
            moved[chosen] = moved.pop(position, position)

    def split(self, episode: str) -> Split | None:
        return self.rows.split(episode)

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        """The whole row, so that no later step reads the file."""
        return self.rows.row(episode)

    def opening(self, row: Mapping[str, Any]) -> list[Message]:
        """A row's prompt as messages, under the task's system prompt unless it has its own."""
        prompt = row["prompt"]
        messages: list[Message]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
        if self.options.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.options.system_prompt})
        return messages

    @cached_property
    def _ids(self) -> list[str]:
        # Sorted, so that the order of the file does not change what is drawn.
        return sorted(self.rows.texts.keys() - self.rows.spare)

    @cached_property
    def rows(self) -> RowSet:
        """The rows of the task's file. A tool class may have none."""
        if self.options.path is None:
            return RowSet(self, [])
        path = Path(self.options.path)
        if not path.exists() and "*" not in str(path):
            raise InputError(
                f"env.options.path is {path}, which is no file. For the files of a folder, write "
                "FOLDER/*.jsonl; for the Hub, hf://datasets/OWNER/NAME."
            )
        with blaming(path.name):
            asked = self.columns_read()
            read = read_rows(path, self.options.limit, self.options.wanted(list(asked)))
            for note in odd_cells(read):
                say(f"  {path.name}: {note}")
            rows = RowSet(self, self._checked_rows(read, asked))
        for note in rows.notes:
            say(f"  {path.name}: {note}")
        return rows

    def earlier_rows(self, options: Mapping[str, Any], dataset_rules: int) -> RowSet:
        """The rows as an earlier run of this task had them. None of that run's code is run."""
        stored = {key: options[key] for key in _ROW_OPTIONS if key in options}
        given = RowEnv.Options.model_validate(stored)
        row_options = given.model_dump(include=set(_ROW_OPTIONS))
        then = copy(self)
        then.options = type(self.options).model_construct(**row_options)
        then.dataset_rules = dataset_rules
        asked = dict.fromkeys(then.columns_read())
        read = read_rows(Path(then.options.path), given.limit, given.wanted(list(asked)))
        return RowSet(then, then._checked_rows(read, asked))

    def _checked_rows(
        self, read: list[Placed], asked: Mapping[str, str | None]
    ) -> Iterator[Placed]:
        """The rows as scenarios hold them. It empties the list as it goes, to free its memory."""
        if self.rows_are_prompts:
            move_last_answers(read, self.options.prompt_column)
        names = column_names(dict.fromkeys(name for _, row in read for name in row), asked)
        answers = self._answer_column or COMPLETION
        untaught = 0
        read.reverse()
        while read:
            place, given = read.pop()
            try:
                row = self.checked(renamed(given, names))
            except ValueError as error:
                raise InputError(f"{place} {error}") from None
            if is_taught(row.get(answers)):
                yield place, row
            else:
                untaught += 1
        if untaught:
            say(
                f"  Left out {untaught} rows whose {answers} has weight 0, "
                "and so is no answer to learn."
            )


def has_rows(env: Environment) -> TypeGuard[RowEnv]:
    """Whether its scenarios are the rows of a file. A tool class's may be its seeds instead."""
    if not (isinstance(env, RowEnv) and env.options.path):
        return False
    return not (env.draws_worlds and env.rows.are_templates)

"""`env.id: dataset`: one answer to each row's prompt, scored by reward functions."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from drillyard.envs.actions import InvalidActionError
from drillyard.envs.adapters.row_files import Row, row_text
from drillyard.envs.adapters.row_task import RowTask
from drillyard.envs.adapters.schemas import JsonSchema, parse_valid
from drillyard.envs.protocol import Episode, Outcome, Scenario, Schema, Scripts, Turn, Verdict
from drillyard.errors import InputError


class DatasetTask(RowTask):
    """Rows with prompts, and reward functions with TRL's signature."""

    class Options(RowTask.Options):
        path: str
        answer_column: str | None = None
        answer_schema: JsonSchema | None = None
        #: Reward functions get chat messages even where the prompt is text.
        conversational: bool = False

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        if not self.rewards:
            raise InputError("env.options.reward is missing. Name a function, such as rewards.py:correct.")

    def columns_read(self) -> dict[str, str | None]:
        named = {key: getattr(self.options, key) for key in ("prompt_column", "answer_column")}
        return super().columns_read() | {name: f"env.options.{key}" for key, name in named.items() if name}

    def checked(self, row: Row) -> Row:
        if (column := self.options.answer_column) and row[column] is None:
            raise ValueError(f"has no {column}. Fill it in, or remove env.options.answer_column.")
        row = super().checked(row)
        if isinstance(row["prompt"], str) and not row["prompt"].strip():
            raise ValueError("has an empty prompt. Fill it in, or remove the row.")
        return row

    def start(self, scenario: Scenario) -> Episode:
        return _Question(self, scenario.payload)

    def score(self, episodes: Sequence[Episode]) -> Sequence[Outcome]:
        asked = cast(Sequence[_Question], episodes)
        rows, texts = [one.row for one in asked], [one.answer or "" for one in asked]
        prompts: list[Any] = []
        completions: list[Any] = []
        for row, text in zip(rows, texts, strict=True):
            as_text = isinstance(row["prompt"], str) and not self.options.conversational
            prompts.append(row["prompt"] if as_text else self.opening(row))
            completions.append(text if as_text else [{"role": "assistant", "content": text}])
        return self.judge(rows, texts, prompts=prompts, completions=completions)

    def scripts(self) -> Scripts:
        column = self.options.answer_column
        return Scripts(expert=(lambda turn, _: self._completion(turn.view[column])) if column else None)

    def action_schema(self) -> Schema | None:
        return self.options.answer_schema

    def _completion(self, answer: Any) -> str:
        if isinstance(answer, list) and answer and isinstance(answer[-1], dict) and "role" in answer[-1]:
            return answer[-1].get("content") or ""
        return row_text(answer) if isinstance(answer, dict | list) else str(answer)


class _Question(Episode):
    def __init__(self, task: DatasetTask, row: Mapping[str, Any]) -> None:
        self._task = task
        self.row = row
        self.answer: str | None = None

    def turn(self) -> Turn | None:
        if self.answer is not None:
            return None
        return Turn(messages=self._task.opening(self.row), schema=self._task.action_schema(), view=self.row)

    def act(self, text: str) -> Verdict:
        """An invalid answer is counted; what it costs is for the reward functions to say."""
        self.answer = text
        try:
            if schema := self._task.action_schema():
                parse_valid(text, schema)
        except InvalidActionError as error:
            return Verdict(False, str(error))
        return Verdict(True) if text.strip() else Verdict(False, "the answer is empty")

    def outcome(self) -> Outcome:
        return self._task.score([self])[0]


ENVIRONMENT = DatasetTask

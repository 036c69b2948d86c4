"""`env.id: dataset`: one answer to each row's prompt, scored by reward functions."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from drillyard.envs.actions import InvalidActionError
from drillyard.envs.adapters.columns import cell_text
from drillyard.envs.adapters.formats.rows import Row
from drillyard.envs.adapters.prompts import answer_text, read_tools
from drillyard.envs.adapters.row_files import TEXTS
from drillyard.envs.adapters.row_task import RowTask
from drillyard.envs.adapters.schemas import JsonSchema, parse_valid
from drillyard.envs.protocol import AGENT, Episode, Message, Outcome, Scenario, Schema, Scripts, Turn, Verdict
from drillyard.errors import InputError
from drillyard.rendering.messages import read_calls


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
        self._spellings: dict[str, str] = {}
        if not self.rewards:
            raise InputError("env.options.reward is missing. Name a function, such as rewards.py:correct.")

    def columns_read(self) -> dict[str, str | None]:
        named = {key: getattr(self.options, key) for key in ("prompt_column", "answer_column")}
        return {**super().columns_read(), "tools": None} | {
            name: f"env.options.{key}" for key, name in named.items() if name
        }

    def checked(self, row: Row) -> Row:
        if (column := self.options.answer_column) and row[column] is None:
            raise ValueError(f"has no {column}. Fill it in, or remove env.options.answer_column.")
        row = super().checked(row)
        if isinstance(row["prompt"], str) and not row["prompt"].strip():
            raise ValueError("has an empty prompt. Fill it in, or remove the row.")
        if not _without_prefill(row["prompt"])[0]:
            raise ValueError("has a prompt with nothing but the assistant's message. Put a question before it.")
        if column:
            answer_text(row[column])
        return row

    def identity(self, row: Row) -> Any:
        return row["prompt"].strip() if isinstance(row["prompt"], str) else _without_prefill(row["prompt"])[0]

    def variant(self, row: Row) -> Any:
        turn = self.first_turn(row)
        return [turn.prefill, *map(vars, turn.tools)] if turn.prefill or turn.tools else None

    def first_turn(self, row: Mapping[str, Any]) -> Turn:
        messages, prefill = _without_prefill(self.opening(row))
        return Turn(
            messages=messages,
            prefill=prefill,
            from_text=isinstance(row["prompt"], str),
            tools=read_tools(row.get("tools")),
            schema=self.action_schema(),
            view=row,
        )

    def start(self, scenario: Scenario) -> Episode:
        return _Question(self, scenario.payload)

    def score(self, episodes: Sequence[Episode]) -> Sequence[Outcome]:
        asked = cast(Sequence[_Question], episodes)
        rows, texts = [one.row for one in asked], [one.answer or "" for one in asked]
        prompts: list[Any] = []
        completions: list[Any] = []
        for question, row, text in zip(asked, rows, texts, strict=True):
            as_text = isinstance(row["prompt"], str) and not self.options.conversational
            prompts.append(row["prompt"] if as_text else self.opening(row))
            completions.append(text if as_text else [question.message()])
        return self.judge(rows, texts, [one.thought for one in asked], prompts=prompts, completions=completions)

    def scripts(self) -> Scripts:
        return Scripts(expert=(lambda turn, _: self._expert(turn)) if self.options.answer_column else None)

    def action_schema(self) -> Schema | None:
        return self.options.answer_schema

    def _expert(self, turn: Turn) -> str:
        """The answer as it was typed, unless the rewards pay more for Python's spelling, such as True for true."""
        row, column = turn.view, self.options.answer_column
        if column not in row.get(TEXTS, ()):
            return answer_text(row[column]).removeprefix(turn.prefill)
        if (typed := str(cell_text(row, column))) not in self._spellings:
            tried = [_Question(self, row), _Question(self, row)]
            tried[0].answer, tried[1].answer = typed, str(row[column])
            as_typed, as_python = (sum(filter(None, one.rewards[AGENT].values())) for one in self.score(tried))
            self._spellings[typed] = str(row[column]) if as_python > as_typed else typed
        return self._spellings[typed]


class _Question(Episode):
    def __init__(self, task: DatasetTask, row: Mapping[str, Any]) -> None:
        self._task = task
        self.row = row
        self.answer: str | None = None
        self.thought = ""

    def turn(self) -> Turn | None:
        return self._task.first_turn(self.row) if self.answer is None else None

    def note_reasoning(self, thought: str) -> None:
        self.thought = thought

    def message(self) -> Message:
        """The answer as TRL hands it to reward functions."""
        message: dict[str, Any] = {"role": "assistant", "content": self.answer or ""}
        if read_tools(self.row.get("tools")) and (calls := read_calls(message["content"])):
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return message | ({"reasoning_content": self.thought} if self.thought else {})

    def act(self, text: str) -> Verdict:
        """Takes the answer. An invalid answer is counted; what it costs is for the reward functions to say."""
        self.answer = text
        try:
            if schema := self._task.action_schema():
                parse_valid(text, schema)
        except InvalidActionError as error:
            return Verdict(False, str(error))
        return Verdict(True) if text.strip() else Verdict(False, "the answer is empty")

    def outcome(self) -> Outcome:
        return self._task.score([self])[0]


def _without_prefill(prompt: Any) -> tuple[Any, str]:
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        if prompt[-1].get("tool_calls"):
            raise ValueError(
                "has a prompt that ends with a tool call. Add its result, or move it to the answer's column."
            )
        return prompt[:-1], prompt[-1]["content"]
    return prompt, ""


ENVIRONMENT = DatasetTask

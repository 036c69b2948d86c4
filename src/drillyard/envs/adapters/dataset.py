"""`env.id: dataset`: one answer to each row's prompt, scored by reward functions."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any, cast

from drillyard.core.errors import DrillyardError, InputError, ServiceError
from drillyard.core.progress import say
from drillyard.core.rendering.messages import read_calls
from drillyard.core.scenario import AGENT, Scenario
from drillyard.envs.actions import InvalidActionError
from drillyard.envs.adapters.answer_forms import labels
from drillyard.envs.adapters.dataset_expert import DatasetExpert
from drillyard.envs.adapters.formats.rows import Row
from drillyard.envs.adapters.prompts import answer_text, read_tools
from drillyard.envs.adapters.rewarded_env import scoring_for
from drillyard.envs.adapters.rewards import Reward
from drillyard.envs.adapters.row_env import RowEnv
from drillyard.envs.adapters.row_files import row_text
from drillyard.envs.adapters.schemas import JsonSchema, parse_valid
from drillyard.envs.protocol import Episode, Message, Outcome, Schema, Scripts, Turn, Verdict
from drillyard.envs.task import Stage

#: Poor answers that fill a group. The shortest and the longest come late, so that a group without
#: them differs in what a length reward goes by.
_FILLERS = (
    "I don't know.",
    "",
    "Let me think about this for a while before I say what I believe to be right. " * 8,
    "?",
)


class DatasetEnv(RowEnv):
    """Rows with prompts, and reward functions with TRL's signature."""

    class Options(RowEnv.Options):
        path: str
        answer_column: str | None = None
        answer_schema: JsonSchema | None = None
        #: Reward functions get chat messages even where the prompt is text.
        conversational: bool = False

    prompt_is_question = True

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.expert = DatasetExpert(self, self._totals)
        self._knows_relative_rewards = False
        #: During the check, the outcome of each row, answer and thought that it has tried.
        self._checked: dict[tuple[str, str | None, str], Outcome] = {}
        if not self.rewards:
            raise InputError(
                "env.options.reward is missing. Name a function, such as rewards.py:correct."
            )
        self.require_a_reward_for_the_gate()

    def columns_read(self) -> dict[str, str | None]:
        read = super().columns_read() | {"tools": None}
        for key in ("prompt_column", "answer_column"):
            column = getattr(self.options, key)
            if column:
                read[column] = f"env.options.{key}"
        return read

    def checked(self, row: Row) -> Row:
        column = self.options.answer_column
        if column and row[column] is None:
            raise ValueError(f"has no {column}. Fill it in, or remove env.options.answer_column.")
        row = super().checked(row)
        if isinstance(row["prompt"], str) and not row["prompt"].strip():
            raise ValueError("has an empty prompt. Fill it in, or remove the row.")
        question, _ = _without_prefill(row["prompt"])
        if not question:
            raise ValueError(
                "has a prompt with nothing but the assistant's message. Put a question before it."
            )
        if column:
            answer_text(row[column])  # It refuses an answer that cannot be read.
            _restore_nulls(row[column], self.options.answer_schema)
        return row

    def identity(self, row: Row) -> Any:
        question, _ = _without_prefill(row["prompt"])
        return question.strip() if isinstance(question, str) else question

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
        questions = cast(Sequence[_Question], episodes)
        if not self._knows_relative_rewards:
            self.relative |= self._find_relative(questions[0].row)
            self._knows_relative_rewards = True
        if self.stage == "training":
            return self._together(self.rewards, questions)
        if self.stage == "judging":
            return self._each_alone(self.gate_rewards, questions)
        return self._for_the_check(questions)

    def enter(self, stage: Stage, trainer_state: Any) -> None:
        super().enter(stage, trainer_state)
        self._checked = {}

    def scripts(self) -> Scripts:
        return Scripts(expert=self.expert.answer if self.options.answer_column else None)

    def action_schema(self) -> Schema | None:
        return self.options.answer_schema

    def _for_the_check(self, questions: Sequence["_Question"]) -> list[Outcome]:
        """Scores each answer only once, since many of the check's policies give the same."""
        keys = [(row_text(asked.row), asked.answer, asked.thought) for asked in questions]
        pairs = zip(keys, questions, strict=True)
        new = {key: question for key, question in pairs if key not in self._checked}
        if new:
            outcomes = self._each_alone(self.rewards, list(new.values()))
            self._checked.update(zip(new, outcomes, strict=True))
        return [self._checked[key] for key in keys]

    def _together(
        self, rewards: Sequence[Reward], questions: Sequence["_Question"]
    ) -> list[Outcome]:
        """The outcomes of answers that the rewards get as one batch."""
        rows = [question.row for question in questions]
        texts = [question.answer or "" for question in questions]
        thoughts = [question.thought for question in questions]
        prompts: list[Any] = []
        completions: list[Any] = []
        for question, row, text in zip(questions, rows, texts, strict=True):
            as_text = isinstance(row["prompt"], str) and not self.options.conversational
            prompts.append(row["prompt"] if as_text else self.opening(row))
            completions.append(text if as_text else [question.message()])
        return self.call_rewards(
            rewards, rows, texts, thoughts, prompts=prompts, completions=completions
        )

    def _each_alone(
        self, rewards: Sequence[Reward], questions: Sequence["_Question"]
    ) -> list[Outcome]:
        """Outcomes that do not depend on the batch.

        A relative reward sees each answer in a group of fixed ones.
        """
        absolute = [reward for reward in rewards if reward.name not in self.relative]
        relative = [reward for reward in rewards if reward.name in self.relative]
        outcomes = self._together(absolute, questions)
        if not relative:
            return outcomes
        merged = []
        for question, outcome in zip(questions, outcomes, strict=True):
            group = [question, *self._fixed_group(question.row)[:-1]]
            in_group = self._together(relative, group)[0]
            parts = {**outcome.rewards[AGENT], **in_group.rewards[AGENT]}
            merged.append(Outcome({AGENT: parts}, {**outcome.metrics, **in_group.metrics}))
        return merged

    def _fixed_group(self, row: Mapping[str, Any]) -> list["_Question"]:
        """Fixed answers to a row: its own values, of which one may be right, and poor ones."""
        values = dict(labels(row))
        columns = sorted(values, key=lambda name: name != self.options.answer_column)
        count = max(1, min(3, self.group_size - 3))
        texts = [*(values[name] for name in columns[:count]), *_FILLERS]
        return [_Question(self, row, text) for text in islice(cycle(texts), self.group_size)]

    def _find_relative(self, row: Mapping[str, Any]) -> set[str]:
        """The rewards whose value for an answer depends on the other answers in its batch."""
        rewards = [reward for reward in self.gate_rewards if not reward.built_in]
        if not (rewards and self.replayable):
            return set()
        try:
            with scoring_for(self, "judging"):
                found = self._swayed_by_company(rewards, self._fixed_group(row))
        except ServiceError:
            raise
        except Exception:  # The check reports it, with the answer that causes it.
            return set()
        for name in sorted(found):
            say(
                f"  The reward {name} depends on the other answers in its batch. Outside training, "
                "each answer is scored in a group of fixed ones. If the gate should go by other "
                "rewards, mark it training_only."
            )
        return found

    def _swayed_by_company(self, rewards: Sequence[Reward], group: list["_Question"]) -> set[str]:
        """The rewards that value a group's first answers otherwise among copies of themselves."""
        shared = next((index for index in range(1, len(group)) if not group[index].answer), 1)
        copies = list(islice(cycle(group[:shared]), len(group)))

        def values(questions: Sequence[_Question]) -> dict[str, list[str]]:
            outcomes = self._together(rewards, questions)[:shared]
            by_answer = [outcome.rewards[AGENT] for outcome in outcomes]
            return {
                reward.name: [f"{parts[reward.name] or 0:.5g}" for parts in by_answer]
                for reward in rewards
            }

        in_group = values(group)
        among_copies = values(copies)
        found = {name for name in in_group if in_group[name] != among_copies[name]}
        if found:
            # One that draws random numbers also differs from itself.
            for questions, before in ((group, in_group), (copies, among_copies)):
                again = values(questions)
                found = {name for name in found if again[name] == before[name]}
        return found

    def _totals(self, answers: Sequence[tuple[Mapping[str, Any], str]]) -> list[float]:
        """What each answer earns. One that a reward cannot take earns least."""
        try:
            outcomes = self.score([_Question(self, row, text) for row, text in answers])
        except (DrillyardError, OSError):
            raise
        except Exception:
            return [-math.inf] * len(answers)
        return [sum(filter(None, outcome.rewards[AGENT].values())) for outcome in outcomes]


class _Question(Episode):
    """An episode of one turn."""

    def __init__(self, env: DatasetEnv, row: Mapping[str, Any], answer: str | None = None) -> None:
        self._env = env
        self.row = row
        self.answer = answer
        self.thought = ""

    def turn(self) -> Turn | None:
        return self._env.first_turn(self.row) if self.answer is None else None

    def note_reasoning(self, thought: str) -> None:
        self.thought = thought

    def message(self) -> Message:
        """The answer as TRL hands it to reward functions."""
        message: dict[str, Any] = {"role": "assistant", "content": self.answer or ""}
        calls = read_calls(message["content"]) if read_tools(self.row.get("tools")) else None
        if calls:
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        if self.thought:
            message["reasoning_content"] = self.thought
        return message

    def act(self, text: str) -> Verdict:
        """Takes the answer. An invalid one is counted, and the rewards say what it costs."""
        self.answer = text
        schema = self._env.action_schema()
        if schema:
            try:
                parse_valid(text, schema)
            except InvalidActionError as error:
                return Verdict(False, str(error))
        return Verdict(True) if text.strip() else Verdict(False, "the answer is empty")

    def outcome(self) -> Outcome:
        return self._env.score([self])[0]


def _restore_nulls(answer: Any, schema: Any) -> None:
    """Gives an answer the nulls that its schema requires, which Arrow cannot tell from padding."""
    if not isinstance(schema, Mapping):
        return
    if isinstance(answer, list):
        for element in answer:
            _restore_nulls(element, schema.get("items"))
    elif isinstance(answer, dict):
        properties = schema.get("properties", {})
        for key, value in answer.items():
            _restore_nulls(value, properties.get(key))
        missing = [key for key in schema.get("required", ()) if key not in answer]
        if missing:
            whole = answer | dict.fromkeys(missing)
            answer.clear()
            answer.update({key: whole[key] for key in [*properties, *whole] if key in whole})


def _without_prefill(prompt: Any) -> tuple[Any, str]:
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        if prompt[-1].get("tool_calls"):
            raise ValueError(
                "has a prompt that ends with a tool call. "
                "Add its result, or move it to the answer's column."
            )
        return prompt[:-1], prompt[-1]["content"]
    return prompt, ""


ENVIRONMENT = DatasetEnv

"""Episodes that are one growing conversation with something that Drillyard cannot look into."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from drillyard.core.rendering.calls import follows_result, is_reply
from drillyard.core.rendering.messages import read_calls
from drillyard.envs.actions import InvalidActionError
from drillyard.envs.protocol import Environment, Episode, Message, Schema, Tool, Turn, Verdict
from drillyard.envs.tools import Call, call_messages, calls_schema, parse_calls, refusal_messages

#: An unreadable answer cannot move such a world on, so this many in a row end the episode.
MAX_UNREADABLE = 3


class CallOptions(Environment.Options):
    max_calls: int = Field(8, ge=1, le=256)
    #: Answers are sampled under the grammar of calls, which allows a reply only after a result.
    require_calls: bool = False

    def schema_of(self, tools: Sequence[Tool]) -> Schema | None:
        return calls_schema(tools, self.max_calls) if tools and self.require_calls else None


class Conversation(Episode):
    """An episode whose turns show all its messages so far."""

    def __init__(
        self, messages: Sequence[Message], schema: Schema | None, tools: Sequence[Tool] = ()
    ) -> None:
        self.messages = list(messages)
        self.schema = schema
        self.tools = tools
        self.over = False
        self.answers: list[str] = []
        self.invalid_answers = 0
        self._unreadable = 0

    @abstractmethod
    def respond(self, text: str) -> Verdict:
        """Takes one answer. It raises InvalidActionError where nothing of it reached the world."""

    def turn(self) -> Turn | None:
        if self.over:
            return None
        return Turn(
            messages=tuple(self.messages),
            schema=self.schema,
            tools=self.tools,
            index=len(self.answers),
        )

    def act(self, text: str) -> Verdict:
        self.answers.append(text)
        try:
            verdict = self.respond(text)
            self._unreadable = 0
        except InvalidActionError as error:
            self.messages += refusal_messages(text, str(error))
            self._unreadable += 1
            if self._unreadable >= MAX_UNREADABLE:
                self.over = True
            verdict = Verdict(False, str(error))
        if not verdict.valid:
            self.invalid_answers += 1
        return verdict

    def forfeit(self) -> bool:
        self.over = True
        return True


class ToolConversation(Conversation):
    """An episode in which the model calls tools.

    As in TRL, a failed call is reported to the model, and an answer without a call is the last.
    """

    def __init__(self, messages: Sequence[Message], tools: Sequence[Tool], options: Any) -> None:
        super().__init__(messages, options.schema_of(tools), tools)
        self._max_calls: int = options.max_calls

    @abstractmethod
    def run(self, call: Call) -> str:
        """The call's result. Raises InvalidActionError if it failed."""

    def prepare(self, text: str) -> None:
        """Hears an answer just before `act` takes it."""

    @property
    def may_reply(self) -> bool:
        return self.schema is not None and follows_result(self.messages)

    def turn(self) -> Turn | None:
        turn = super().turn()
        return replace(turn, may_reply=self.may_reply) if turn else None

    def is_last(self, text: str) -> bool:
        """Whether the answer is a plain reply, which ends the episode."""
        if self.schema is None:
            return not self.tools or read_calls(text) is None
        return self.may_reply and is_reply(text)

    def respond(self, text: str) -> Verdict:
        if self.is_last(text):
            self.messages.append({"role": "assistant", "content": text})
            self.over = True
            return Verdict(True) if text.strip() else Verdict(False, "the answer is empty")
        calls = parse_calls(text, self.tools, self._max_calls)
        results = []
        notes = []
        for call in calls:
            try:
                results.append(self.run(call))
            except InvalidActionError as error:
                results.append(str({"error": str(error)}))
                notes.append(f"{call.name}: {error}")
            if self.over:
                break
        self.messages += call_messages(calls[: len(results)], results)
        return Verdict(not notes, "; ".join(notes), results=results)

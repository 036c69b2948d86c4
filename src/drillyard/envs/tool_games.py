"""Simulators that are played by tool calls, as a conversation."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from random import Random
from typing import ClassVar, Self

from drillyard.core.scenario import Scenario
from drillyard.envs.actions import InvalidActionError
from drillyard.envs.protocol import Episode, Message, Schema, Tool, Turn, Verdict
from drillyard.envs.simulator import Game, Simulator, Stretch
from drillyard.envs.tools import Call, call_messages, calls_schema, parse_calls, refusal_messages


class ToolGame(Game):
    """A game whose actions are tool calls, which run in their order.

    A refused call changes nothing and is counted; the others still run.
    """

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = tools
        #: An unreadable answer counts as one call, refused.
        self.calls = 0
        self.refused = 0
        #: The last answer and what came of it, as they enter the conversation.
        self.reply: Sequence[Message] = ()

    @property
    @abstractmethod
    def calls_left(self) -> int:
        """How many calls the next answer may hold."""

    @abstractmethod
    def run(self, call: Call) -> str:
        """The call's result. Raises InvalidActionError before it changes anything."""

    @abstractmethod
    def answered(self, calls: Sequence[Call], accepted: Sequence[Call]) -> None:
        """Move the world on after an answer. An unreadable one has no calls."""

    def play(self, text: str) -> Verdict:
        try:
            calls = parse_calls(text, self.tools, self.calls_left)
        except InvalidActionError as error:
            self.calls += 1
            self.refused += 1
            self.reply = refusal_messages(text, str(error))
            self.answered((), ())
            return Verdict(False, str(error))
        results = []
        accepted = []
        notes = []
        for call in calls:
            try:
                self._require_known_arguments(call)
                results.append(self.run(call))
                accepted.append(call)
            except InvalidActionError as error:
                results.append(f"Refused: {error}.")
                notes.append(f"{call.name}: {error}")
        self.calls += len(calls)
        self.refused += len(notes)
        self.reply = call_messages(calls, results)
        self.answered(calls, accepted)
        return Verdict(not notes, "; ".join(notes), results=results)

    def fork(self) -> Self:
        return copy(self)

    def _require_known_arguments(self, call: Call) -> None:
        tool = next(tool for tool in self.tools if tool.name == call.name)
        known = tool.parameters["properties"]
        if call.arguments.keys() - known.keys():
            raise InvalidActionError(f"it takes {', '.join(known) or 'no arguments'}")


class ToolSimulator(Simulator):
    """A simulator of ToolGames, whose turns hold the rules and one status message."""

    class Options(Simulator.Options):
        #: All that `tools` can name.
        every_tool: ClassVar[Sequence[Tool]]

        tools: tuple[str, ...]
        max_calls: int
        history: bool = True

        def offered(self) -> tuple[Tool, ...]:
            return tuple(tool for tool in self.every_tool if tool.name in self.tools)

    def prefix(self, game: Game, horizon: int, rng: Random) -> list[str]:
        # A step can take several answers, and a game can end early, so it is played out first.
        actions: list[str] = []
        step_starts: dict[int, int] = {}
        while not game.over:
            step_starts.setdefault(game.now, len(actions))
            actions.append(self.wander(game, rng))
        # Little is left to decide in the second half.
        early_steps = max(1, (len(step_starts) - horizon) // 2 + 1)
        cuts = list(step_starts.values())[:early_steps]
        return actions[: rng.choice(cuts)]

    def start(self, scenario: Scenario) -> Episode:
        return _Conversation(self, scenario)

    def action_schema(self) -> Schema:
        return calls_schema(self.options.offered(), self.options.max_calls)


class _Conversation(Stretch):
    """A part of a ToolGame, whose turns also show the earlier calls and their results."""

    game: ToolGame

    def __init__(self, simulator: ToolSimulator, scenario: Scenario) -> None:
        super().__init__(simulator, scenario)
        self._keeps_history: bool = simulator.options.history
        self._history: tuple[Message, ...] = ()
        self._waiting: Turn | None = None

    def turn(self) -> Turn | None:
        self._waiting = self._waiting or super().turn()
        if self._waiting is None:
            return None
        rules, status = self._waiting.messages
        return replace(self._waiting, messages=(rules, *self._history, status))

    def act(self, text: str) -> Verdict:
        step = self.game.now
        status = (self._waiting or self.game.turn()).messages[-1]
        self._waiting = None
        verdict = super().act(text)
        # Even without history, the results of a step's calls stay in sight until the step is over.
        if self._keeps_history or self.game.now == step:
            self._history = (*self._history, status, *self.game.reply)
        else:
            self._history = ()
        return verdict

    def forfeit(self) -> bool:
        self._waiting = None
        return super().forfeit()

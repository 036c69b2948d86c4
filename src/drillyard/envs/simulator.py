"""The protocol for simulators that can replay and fork: a scenario is a seed, a prefix of actions and a horizon."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from random import Random
from typing import Any, ClassVar, Self

from drillyard.envs.protocol import AGENT, Environment, Episode, Outcome, Scenario, Script, Span, Turn, Verdict

CACHED_WORLDS = 1024


class Game(ABC):
    """A simulator's state, seen from the agent's seat."""

    @property
    @abstractmethod
    def steps(self) -> int: ...

    @property
    @abstractmethod
    def now(self) -> int: ...

    @abstractmethod
    def turn(self) -> Turn: ...

    @abstractmethod
    def play(self, text: str) -> Verdict: ...

    @abstractmethod
    def idle(self) -> None:
        """Let one step pass with no action and no penalty."""

    @abstractmethod
    def play_on(self) -> None:
        """Play one scripted step of the lookahead."""

    @abstractmethod
    def fork(self) -> Self: ...

    @abstractmethod
    def earned(self) -> Mapping[str, float]:
        """Reward parts since the first step."""

    @abstractmethod
    def metrics(self) -> Mapping[str, float]: ...

    @abstractmethod
    def render(self) -> str: ...


class Simulator(Environment):
    """Values a part of an episode by what follows from it, against having done nothing in that part."""

    #: Steps played on after the horizon, to see what the agent's moves lead to.
    lookahead: ClassVar[int]

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        # A group's rollouts share a scenario and often their actions too.
        self._replayed = lru_cache(CACHED_WORLDS)(self._replay)
        self._valued = lru_cache(8 * CACHED_WORLDS)(self._value)

    @abstractmethod
    def game(self, seed: int, difficulty: str) -> Game: ...

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        prefix = []
        if span.mid_episode:
            game = self.game(int(episode), difficulty)
            scripts = self.scripts()
            # Mixed play visits the states of a learner as well as those of an expert.
            players: list[Script] = [script for script in (scripts.expert, scripts.legal) if script]
            for _ in range(rng.randrange(max(1, game.steps - self.lookahead - (span.horizon or 0)))):
                prefix.append(rng.choice(players)(game.turn(), rng))
                game.play(prefix[-1])
        return {"seed": int(episode), "prefix": prefix, "horizon": span.horizon}

    def start(self, scenario: Scenario) -> Episode:
        payload = scenario.payload
        return _Stretch(self, (payload["seed"], scenario.difficulty, tuple(payload["prefix"])), payload["horizon"])

    def _replay(self, origin: "_Origin") -> Game:
        seed, difficulty, prefix = origin
        game = self.game(seed, difficulty)
        for text in prefix:
            game.play(text)
        return game

    def _value(self, origin: "_Origin", actions: tuple[str | None, ...]) -> Mapping[str, float]:
        game = self._replayed(origin).fork()
        for text in actions:
            if text is None:
                game.idle()
            else:
                game.play(text)
        for _ in range(min(self.lookahead, game.steps - game.now)):
            game.play_on()
        return game.earned()


_Origin = tuple[int, str, tuple[str, ...]]


class _Stretch(Episode):
    def __init__(self, simulator: Simulator, origin: _Origin, horizon: int | None) -> None:
        self._simulator = simulator
        self._origin = origin
        self._game = simulator._replayed(origin).fork()
        self._end = min(self._game.steps, self._game.now + (horizon or self._game.steps))
        self._actions: list[str] = []

    def turn(self) -> Turn | None:
        return self._game.turn() if self._game.now < self._end else None

    def act(self, text: str) -> Verdict:
        self._actions.append(text)
        return self._game.play(text)

    def outcome(self) -> Outcome:
        played = self._simulator._valued(self._origin, tuple(self._actions))
        idle = self._simulator._valued(self._origin, (None,) * len(self._actions))
        parts = {name: played.get(name, 0.0) - idle.get(name, 0.0) for name in sorted({*played, *idle})}
        return Outcome({AGENT: parts}, self._game.metrics() if self._game.now == self._game.steps else {})

    def render(self) -> str:
        return self._game.render()

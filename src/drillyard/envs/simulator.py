"""Simulators that can replay and fork. A scenario is a seed, a prefix of actions and a horizon."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from functools import cached_property, lru_cache
from random import Random
from typing import Any, ClassVar, Self

from drillyard.core.scenario import AGENT, Scenario
from drillyard.envs.protocol import Environment, Episode, Outcome, Script, Span, Turn, Verdict

CACHED_WORLDS = 1024

#: Where a scenario begins: a seed, a difficulty and the actions that lead there.
_Origin = tuple[int, str, tuple[str, ...]]


class Game(ABC):
    """A simulator's state, seen from the agent's seat.

    The same seed and actions must always lead to the same state.
    """

    @property
    @abstractmethod
    def steps(self) -> int:
        """The most steps that the game lasts."""

    @property
    @abstractmethod
    def now(self) -> int:
        """The number of steps that have passed."""

    @property
    def over(self) -> bool:
        return self.now >= self.steps

    @abstractmethod
    def turn(self) -> Turn:
        """What the agent is asked now."""

    @abstractmethod
    def play(self, text: str) -> Verdict:
        """Take any text. An invalid action is penalised, and the world moves on."""

    @abstractmethod
    def idle(self) -> None:
        """Let one step pass with no action and no penalty."""

    @abstractmethod
    def earned(self) -> Mapping[str, float]:
        """Reward parts since the first step."""

    def play_on(self) -> None:
        """Play one scripted step of the lookahead. By default, nothing is done in it."""
        self.idle()

    def forfeit(self) -> bool:
        """End the game at a cost, or decline with False."""
        return False

    def fork(self) -> Self:
        """A copy that shares nothing that changes, random numbers included."""
        return deepcopy(self)

    def metrics(self) -> Mapping[str, float]:
        """Figures about a game that is over. They are reported, and are no part of the reward."""
        return {}

    def render(self) -> str:
        """A picture of the state for a terminal."""
        return ""


class Simulator(Environment):
    """An environment whose episodes are parts of games.

    A part is valued by what follows from it, against having done nothing in it.
    """

    #: Steps played on after the horizon, to see what the agent's moves lead to.
    lookahead: ClassVar[int] = 0

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        # A group's rollouts share a scenario and often their actions too.
        self._replayed = lru_cache(CACHED_WORLDS)(self._replay)
        self._valued = lru_cache(8 * CACHED_WORLDS)(self._value)

    @abstractmethod
    def game(self, seed: int, difficulty: str) -> Game:
        """A fresh game."""

    def seed(self, episode: str) -> int:
        return int(episode)

    def prefix(self, game: Game, horizon: int, rng: Random) -> list[str]:
        """Actions that lead from the start of a fresh game to somewhere in its middle."""
        scripts = self.scripts()
        if not (scripts.expert or scripts.legal):
            return []
        steps = rng.randrange(max(1, game.steps - self.lookahead - horizon))
        actions = []
        for _ in range(steps):
            text = self.wander(game, rng)
            if game.over:  # A scenario needs a turn to play.
                break
            actions.append(text)
        return actions

    def wander(self, game: Game, rng: Random) -> str:
        """Play one action. Mixed play visits a learner's states as well as an expert's."""
        scripts = self.scripts()
        players: list[Script] = [script for script in (scripts.expert, scripts.legal) if script]
        text = rng.choice(players)(game.turn(), rng)
        game.play(text)
        return text

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        seed = self.seed(episode)
        prefix = []
        if span.mid_episode:
            prefix = self.prefix(self.game(seed, difficulty), span.horizon or 0, rng)
        return {"seed": seed, "prefix": prefix, "horizon": span.horizon}

    def start(self, scenario: Scenario) -> Episode:
        return Stretch(self, scenario)

    def _replay(self, origin: _Origin) -> Game:
        seed, difficulty, prefix = origin
        game = self.game(seed, difficulty)
        for text in prefix:
            game.play(text)
        return game

    def _value(self, origin: _Origin, actions: tuple[str, ...], end: int) -> Mapping[str, float]:
        """What these actions earn with the lookahead, idling from the last of them until `end`."""
        game = self._replayed(origin).fork()
        for text in actions:
            game.play(text)
        while game.now < end and not game.over:
            game.idle()
        for _ in range(self.lookahead):
            if not game.over:
                game.play_on()
        return dict(game.earned())


def _difference(parts: Mapping[str, float], baseline: Mapping[str, float]) -> dict[str, float]:
    names = sorted({*parts, *baseline})
    return {name: parts.get(name, 0.0) - baseline.get(name, 0.0) for name in names}


class _Replay:
    """Plays an episode's growing list of actions again, to see what each of them earned."""

    def __init__(self, start: Game, actions: Sequence[str]) -> None:
        self._start = start
        self._actions = actions
        self._rewards: list[dict[str, float]] = []

    @cached_property
    def _game(self) -> Game:
        return self._start.fork()

    def rewards(self, step: int) -> dict[str, float]:
        for text in self._actions[len(self._rewards) : step + 1]:
            before = dict(self._game.earned())
            self._game.play(text)
            self._rewards.append(_difference(self._game.earned(), before))
        return self._rewards[step]


class _StepRewards(Mapping[str, float]):
    """What one action earned. It is worked out when it is read, since most plays never ask."""

    def __init__(self, replay: _Replay, step: int) -> None:
        self._replay = replay
        self._step = step

    def __getitem__(self, part: str) -> float:
        return self._replay.rewards(self._step)[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self._replay.rewards(self._step))

    def __len__(self) -> int:
        return len(self._replay.rewards(self._step))


class Stretch(Episode):
    """The part of a game that a scenario covers."""

    def __init__(self, simulator: Simulator, scenario: Scenario) -> None:
        payload = scenario.payload
        self._simulator = simulator
        self._origin = (payload["seed"], scenario.difficulty, tuple(payload["prefix"]))
        self.game = simulator._replayed(self._origin).fork()
        self._end = min(self.game.steps, self.game.now + (payload["horizon"] or self.game.steps))
        self._actions: list[str] = []
        self._replay: _Replay | None = None

    def turn(self) -> Turn | None:
        if self.game.over or self.game.now >= self._end:
            return None
        return self.game.turn()

    def act(self, text: str) -> Verdict:
        if self._replay is None:
            self._replay = _Replay(self._simulator._replayed(self._origin), self._actions)
        rewards = _StepRewards(self._replay, len(self._actions))
        self._actions.append(text)
        verdict = self.game.play(text)
        return Verdict(verdict.valid, verdict.note, rewards, verdict.results)

    def fork(self) -> Self:
        twin = copy(self)
        twin.game = self.game.fork()
        twin._actions = list(self._actions)
        twin._replay = None
        return twin

    def forfeit(self) -> bool:
        return self.game.forfeit()

    def outcome(self) -> Outcome:
        value = self._simulator._valued
        if self.game.over:
            played = self.game.earned()
        else:
            played = value(self._origin, tuple(self._actions), self._end)
        idle = value(self._origin, (), self._end)
        metrics = self.game.metrics() if self.game.over else {}
        return Outcome({AGENT: _difference(played, idle)}, metrics)

    def render(self) -> str:
        return self.game.render()

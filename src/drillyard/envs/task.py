"""A task, and the types that carry its episodes.

A task turns each `Job` into a `Trajectory`. On the way it sends a `TurnRequest` to the `Policy` for
each turn, and records the `Answer` and what came of it as a `Transition`.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from drillyard.core.scenario import Scenario
from drillyard.envs.protocol import Environment, Episode, Outcome, Scripts, Split, Turn, Verdict
from drillyard.storage.records.scores import EpisodeResult, Limit

if TYPE_CHECKING:
    from drillyard.core.rows import TokenRow

#: What episodes are scored for. The check sees all that training pays for, and judging leaves out
#: the rewards that are for training only.
Stage = Literal["training", "check", "judging"]


@dataclass(frozen=True)
class Job:
    """One episode to be played."""

    scenario: Scenario
    #: With the scenario, the sample and the turn's number, it gives each answer its seed.
    seed: int = 0
    #: Which of the scenario's episodes it is.
    sample: int = 0
    #: The policy takes the other seats too, in place of the task's scripts.
    every_seat: bool = False


def jobs_for(
    scenarios: Sequence[Scenario], seed: int, *, samples: int = 1, every_seat: bool = False
) -> list[Job]:
    """A group of `samples` jobs for each scenario, one group after the other."""
    return [
        Job(scenario, seed, sample, every_seat)
        for scenario in scenarios
        for sample in range(samples)
    ]


@dataclass(frozen=True)
class Answer:
    """What a policy says to one turn."""

    text: str
    #: The exact tokens of the prompt and the answer, when a local model wrote it.
    row: "TokenRow | None" = None
    #: What the model wrote before its action. It is logged, and is no part of the action.
    reasoning: str = ""
    #: The conversation no longer fits the model, so there is no answer.
    out_of_context: bool = False


class Caller(Episode):
    """An episode that runs by itself, and waits for each answer as a server's client does."""

    @abstractmethod
    def send(self, answer: Answer) -> None:
        """Passes on the answer that `act` is about to take. A second call does nothing."""


@dataclass(frozen=True)
class Transition:
    """One turn, its answer, and what the task made of that."""

    turn: Turn
    answer: Answer
    verdict: Verdict

    @property
    def rewards(self) -> Mapping[str, float]:
        """The reward parts of this step. It is empty where only the ending is scored.

        They need not add up to the episode's total, which may also value what follows its end.
        """
        parts = self.verdict.rewards or {}
        return {name: value for name, value in parts.items() if value is not None}


@dataclass(frozen=True)
class TurnRequest:
    """A turn that waits for a policy's answer."""

    turn: Turn
    seed: int
    history: Sequence[Transition] = ()
    #: Which of the scenario's episodes asks.
    sample: int = 0
    scenario_id: str = ""


class Policy(Protocol):
    """Whatever answers turns: a model, a script or a person.

    One with a true `concurrent` attribute may be asked from several threads at once.
    """

    def answer(self, requests: Sequence[TurnRequest]) -> list[Answer]: ...


@dataclass(frozen=True)
class Trajectory:
    """The record of one played episode."""

    scenario: Scenario
    sample: int
    #: The policy's turns; those of scripted seats are left out.
    transitions: tuple[Transition, ...]
    outcome: Outcome
    ran_out_of: Limit | None = None

    def seat_return(self, seat: str) -> float | None:
        """The sum of a seat's reward parts.

        It gives None when no part applies: an unscored episode is not one that scored zero.
        """
        parts = self._parts_of(seat)
        return sum(parts.values()) if parts else None

    @property
    def total(self) -> float | None:
        """The return of the seat that is scored."""
        return self.seat_return(self.scenario.seat)

    @property
    def parts(self) -> Mapping[str, float]:
        """The reward parts of the seat that is scored."""
        return self._parts_of(self.scenario.seat)

    @property
    def own_turns(self) -> list[Turn]:
        """The turns of the seat that is scored."""
        turns = [transition.turn for transition in self.transitions]
        return [turn for turn in turns if turn.seat == self.scenario.seat]

    @property
    def actions(self) -> list[str]:
        """The text of each answer."""
        return [transition.answer.text for transition in self.transitions]

    @property
    def invalid_turns(self) -> int:
        return sum(not transition.verdict.valid for transition in self.transitions)

    def result(self, role: str) -> EpisodeResult:
        """The figures of the episode that are stored."""
        return EpisodeResult(
            scenario=self.scenario.id,
            difficulty=self.scenario.difficulty,
            role=role,
            total=self.total,
            turns=len(self.transitions),
            invalid_turns=self.invalid_turns,
            ran_out_of=self.ran_out_of,
            parts=dict(self.parts),
            metrics=dict(self.outcome.metrics),
        )

    def _parts_of(self, seat: str) -> dict[str, float]:
        parts = self.outcome.rewards.get(seat, {})
        return {name: value for name, value in parts.items() if value is not None}


class LiveEpisode(Protocol):
    """What can be seen of an episode while it is played."""

    @property
    def scenario(self) -> Scenario: ...

    @property
    def transitions(self) -> Sequence[Transition]: ...

    def render(self) -> str:
        """A picture of the state for a terminal."""


#: Called after each round of turns with the episodes that moved, and how many of them ended.
Watcher = Callable[[Sequence[LiveEpisode], int], None]


class Task(Protocol):
    """Something that a model is trained or judged on. Its episodes are compared with no other's."""

    name: str
    #: What starts its episodes. A search drives them by itself.
    env: Environment
    #: Its share of the training. A task of weight zero is only evaluated.
    weight: float
    #: The policy takes every seat during training.
    self_play: bool

    def draw(self, split: Split, count: int, seed: int) -> list[Scenario]:
        """Up to `count` scenarios of a split, each from another episode."""

    def play(
        self,
        jobs: Sequence[Job],
        policy: Policy,
        *,
        batch_size: int = 256,
        watch: Watcher | None = None,
        scored: bool = True,
    ) -> list[Trajectory]:
        """An episode for each job, in their order, with up to `batch_size` under way at once.

        Unless they are `scored`, their outcomes are empty.
        """

    def branch(
        self, scenario: Scenario, before: Sequence[str], answers: Sequence[Answer]
    ) -> list[Trajectory]:
        """An episode for each answer, given after the actions `before` and played on by script.

        Only a task that is `replayable` can do this.
        """

    def first_turn(self, scenario: Scenario) -> Turn | None:
        """The turn that a scenario opens with, unless it ends before the policy is asked."""

    def scoring_for(self, stage: Stage, trainer_state: Any = None) -> AbstractContextManager[None]:
        """Scores the episodes within it for that stage. Elsewhere they are scored for judging."""

    @property
    def seats(self) -> Mapping[str, str]:
        """The role of each seat."""

    @property
    def trained_seats(self) -> Collection[str]:
        """The seats whose turns are learnt from."""

    def scripts(self) -> Scripts:
        """Its scripted policies."""

    @property
    def replayable(self) -> bool:
        """Whether the same scenario and actions always give the same outcome."""

    @property
    def blocking(self) -> bool:
        """Whether its episodes wait on the network."""

    @property
    def scores_only_samples(self) -> bool:
        """Whether a reward compares a sampled group, or costs too much to value every answer."""

    @property
    def is_costly(self) -> bool:
        """Whether a judge, a reward model or another paid service scores its episodes."""

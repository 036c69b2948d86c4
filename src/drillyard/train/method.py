"""What the loop asks of a method of learning, and the types that pass between them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Protocol, TypeVar

from drillyard.core.rows import NO_CUTOFF, Cutoff, TokenRow
from drillyard.envs.task import Policy, Trajectory
from drillyard.storage.records.transcripts import LEARNER
from drillyard.train.batch_sampler import Share
from drillyard.train.losses import Loss, TokenScores

#: What a method has collected, before it has given credit.
Experience = TypeVar("Experience")


@dataclass(frozen=True)
class Example:
    """Rows whose losses depend on each other: an episode's turns, or a turn's answers."""

    rows: tuple[TokenRow, ...]
    #: For each row, how much better it did than those that it is compared with.
    credit: tuple[float, ...]


@dataclass(frozen=True)
class Totals:
    """The size of a batch over all processes, with the examples that have no gradient."""

    examples: int = 0
    tokens: int = 0
    #: The tokens that the form term is taken on.
    form_tokens: int = 0
    #: A group is what one scenario or turn gave. In a flat one, everything earned the same.
    groups: int = 0
    flat_groups: int = 0
    #: The episodes that no reward applied to.
    unscored: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def flat_share(self) -> float:
        return self.flat_groups / self.groups if self.groups else 1.0


@dataclass(frozen=True)
class Batch:
    """What a step learns from. The examples and the episodes are this process's share."""

    examples: Sequence[Example] = ()
    totals: Totals = Totals()
    played: Sequence[Trajectory] = ()
    #: The step's rate, where the optimiser has no schedule.
    learning_rate: float | None = None
    #: By the `id` of a played episode, the credit of each of its turns.
    turn_credit: Mapping[int, Sequence[float | None]] = field(default_factory=dict)
    #: The method's own figures, over all processes.
    metrics: Mapping[str, float] = field(default_factory=dict)

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(
            [*self.examples, *other.examples],
            self.totals + other.totals,
            [*self.played, *other.played],
            turn_credit={**self.turn_credit, **other.turn_credit},
            metrics={**self.metrics, **other.metrics},
        )


class Method(Protocol[Experience]):
    """A way of learning: `sft`, `grpo`, `ranking` or `dagger`."""

    #: How the model's answers are drawn, and so how they are scored.
    temperature: float = 1.0
    cutoff: Cutoff = NO_CUTOFF
    #: Whether its loss reads the reference model's log-probabilities.
    needs_reference: bool = False

    def begin_batch(self) -> None:
        """Settles how the next batch is drawn."""
        return

    @abstractmethod
    def collect(self, share: Share, policy: Policy) -> Experience:
        """Plays this process's part of a task's share. It waits for no other process."""

    @abstractmethod
    def credit(self, experience: Experience) -> Batch:
        """Compares what all processes have collected from one task, and makes examples of it."""

    @abstractmethod
    def loss(self, examples: Sequence[Example], scores: TokenScores, totals: Totals) -> Loss:
        """These examples' part of the batch's loss. It changes nothing."""

    def couples_rows(self, *, first_iteration: bool, has_sampler_logprobs: bool) -> bool:
        """Whether a row's gradient depends on the log-probabilities of its example's other rows."""
        return False

    def episodes(
        self, batch: Batch, scores: TokenScores, step: int
    ) -> list[tuple[str, Trajectory]]:
        """The episodes to show for a step, each with the name of the policy that played it."""
        return [(LEARNER, episode) for episode in batch.played]


def token_count(rows: Sequence[TokenRow]) -> int:
    return sum(len(row.sampled) for row in rows)


def totals_of(examples: Sequence[Example]) -> Totals:
    """The examples and their tokens, counted."""
    rows = [row for example in examples for row in example.rows]
    return Totals(len(examples), token_count(rows), token_count([row for row in rows if row.whole]))

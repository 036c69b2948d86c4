"""The record of one played episode."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from drillyard.envs import Outcome, Scenario, Turn, Verdict

if TYPE_CHECKING:
    from drillyard.engine.rows import Row


@dataclass(frozen=True)
class Answer:
    """A policy's text, with the exact tokens behind it when a local model wrote it."""

    text: str
    row: "Row | None" = None


@dataclass(frozen=True)
class Exchange:
    turn: Turn
    answer: Answer
    verdict: Verdict


@dataclass(frozen=True)
class Trajectory:
    scenario: Scenario
    sample: int
    exchanges: tuple[Exchange, ...]
    outcome: Outcome

    def role_return(self, role: str) -> float | None:
        """None when no part applies: an unscored episode is not one that scored zero."""
        parts = [value for value in self.outcome.rewards.get(role, {}).values() if value is not None]
        return sum(parts) if parts else None

    @property
    def total(self) -> float | None:
        """The return, averaged over the roles that were scored."""
        returns = [value for role in self.outcome.rewards if (value := self.role_return(role)) is not None]
        return fmean(returns) if returns else None

    @property
    def parts(self) -> Mapping[str, float]:
        by_name: dict[str, list[float]] = {}
        for parts in self.outcome.rewards.values():
            for name, value in parts.items():
                if value is not None:
                    by_name.setdefault(name, []).append(value)
        return {name: fmean(values) for name, values in by_name.items()}

    @property
    def invalid_turns(self) -> int:
        return sum(not exchange.verdict.valid for exchange in self.exchanges)

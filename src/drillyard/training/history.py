"""What happened at each training step. It travels with checkpoints, so a resumed run has its whole history."""

from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from drillyard.rollout.records import read_lines, write_lines

METRICS_FILE = "metrics.jsonl"
ROLLOUTS_FILE = "rollouts.jsonl"


@dataclass
class TrainingHistory:
    steps: list[dict[str, float]] = field(default_factory=list)
    rollouts: list[dict[str, Any]] = field(default_factory=list)
    #: What wrote the rollouts, in this attempt.
    sampler: str | None = None

    def add(self, step: int, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        self.steps.append({"step": step, **metrics})
        self.rollouts += [{"step": step, **sample} for sample in samples]

    def flat_streak(self) -> int:
        """For how many steps, up to the last, every group has been flat."""
        return len(list(takewhile(lambda step: step["flat_share"] == 1, reversed(self.steps))))

    def write(self, folder: Path) -> None:
        write_lines(folder / METRICS_FILE, self.steps)
        write_lines(folder / ROLLOUTS_FILE, self.rollouts)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(read_lines(folder / METRICS_FILE), read_lines(folder / ROLLOUTS_FILE))

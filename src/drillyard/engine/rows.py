"""The engine's input and output, free of torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Allowed:
    """The tokens that a grammar permits at one position, as a little-endian bit mask."""

    bits: bytes
    count: int


@dataclass(frozen=True)
class Prompt:
    context: tuple[int, ...]
    max_new_tokens: int
    seed: int = 0
    #: What the answer must satisfy: a JSON schema, or the source of an llguidance grammar.
    schema: Mapping[str, Any] | str | None = None
    #: A grammar that the answer is likely to follow but is not held to. It only saves passes through the model.
    hint: Mapping[str, Any] | str | None = None


@dataclass(frozen=True)
class Row:
    """One turn exactly as it was sampled. `allowed` is None where every id could be drawn."""

    context: tuple[int, ...]
    sampled: tuple[int, ...]
    allowed: tuple[Allowed, ...] | None = None
    finished: bool = True

    def choices(self) -> list[int]:
        """The positions where the model had a say. Elsewhere the log-probability is zero whatever the weights."""
        if self.allowed is None:
            return list(range(len(self.sampled)))
        return [position for position, allowed in enumerate(self.allowed) if allowed.count > 1]

    def needed(self) -> tuple[int, ...]:
        """The tokens that must pass through the model to predict every choice."""
        choices = self.choices()
        return self.context + self.sampled[: choices[-1]] if choices else ()

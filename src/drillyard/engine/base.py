"""What the tree and plain paths have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from drillyard.engine.grammar import Grammars
from drillyard.engine.rows import Allowed, Prompt, Row
from drillyard.engine.sequence_state import SequenceState
from drillyard.engine.softmax import chosen_scores


@dataclass(frozen=True)
class Scores:
    """Log-probabilities and entropies by row and sampled token. They are zero at padding and at forced tokens."""

    logprobs_rt: Tensor
    entropies_rt: Tensor


@dataclass(frozen=True)
class Choice:
    row: int
    position: int
    allowed: Allowed | None


class Engine(ABC):
    name: ClassVar[str]

    def __init__(self, model: Any, grammars: Grammars, stop_ids: Sequence[int], token_budget: int) -> None:
        self.model = model
        self.grammars = grammars
        self.stop_ids = stop_ids
        self.token_budget = token_budget
        #: How many tokens' keys and values stay cached from one call of `sample` to the next.
        self.cache_tokens = 0

    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt], temperature: float) -> list[Row]:
        """Samples an answer to each prompt. A temperature of zero is greedy."""
        drafts = list(map(self._draft, prompts))
        self._complete([draft for draft in drafts if not draft.done], temperature)
        return [draft.row() for draft in drafts]

    def score(self, rows: Sequence[Row], temperature: float = 1.0) -> Scores:
        """One pass over one of `batches`. Probabilities are normalised over the tokens that sampling allowed."""
        device = self.model.device
        zeros_rt = torch.zeros(len(rows), max(len(row.sampled) for row in rows), device=device)
        choices = [
            Choice(index, position, row.allowed[position] if row.allowed else None)
            for index, row in enumerate(rows)
            for position in row.choices()
        ]
        if not choices:
            return Scores(zeros_rt, zeros_rt)
        tokens = [rows[choice.row].sampled[choice.position] for choice in choices]
        scores = chosen_scores(
            *self._predict(rows, choices), [choice.allowed for choice in choices], tokens, temperature
        )
        at = tuple(torch.tensor([(choice.row, choice.position) for choice in choices], device=device).T)
        return Scores(*(zeros_rt.index_put(at, values_c) for values_c in scores))

    @torch.no_grad()
    def token_logprobs(self, rows: Sequence[Row]) -> list[list[float]]:
        """The log-probabilities of the sampled tokens of any number of rows, in their order."""
        logprobs: dict[int, list[float]] = {}
        for indices in self.batches(rows):
            logprobs.update(zip(indices, self.score([rows[i] for i in indices]).logprobs_rt.tolist(), strict=True))
        return [logprobs[index][: len(row.sampled)] for index, row in enumerate(rows)]

    def reset_cache(self) -> None:  # noqa: B027 (the plain path keeps nothing)
        """Drop whatever was computed with earlier weights."""

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """Marks a training step's sampling and gradients, so that the gradients can reuse the work of sampling."""
        yield

    @contextmanager
    def updating(self, rows: Sequence[Row]) -> Iterator[list[list[int]]]:
        """Yields `batches(rows)`, each to be scored and run backwards. The gradients are whole only at the exit."""
        yield self.batches(rows)

    def _draft(self, prompt: Prompt) -> SequenceState:
        if prompt.schema is not None:
            return SequenceState(prompt, self.grammars.cursor(prompt.schema), self.stop_ids)
        guide = self.grammars.guide(prompt.hint) if prompt.hint else None
        return SequenceState(prompt, None, self.stop_ids, guide, self.grammars.known)

    @abstractmethod
    def batches(self, rows: Sequence[Row]) -> list[list[int]]:
        """Indices of rows, grouped so that scoring each group stays within the token budget."""

    @abstractmethod
    def _complete(self, drafts: Sequence[SequenceState], temperature: float) -> None: ...

    @abstractmethod
    def _predict(self, rows: Sequence[Row], choices: Sequence[Choice]) -> tuple[Tensor, list[int]]:
        """The logits [n, vocabulary], and for each choice the index of those that predict it."""

"""What the tree and plain paths have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from drillyard.engine.drafts import Draft
from drillyard.engine.grammar import Grammars, restrict
from drillyard.engine.rows import Prompt, Row


@dataclass(frozen=True)
class Scores:
    """By row and sampled token; zero at padding and at forced tokens."""

    logprobs_rt: Tensor
    entropies_rt: Tensor


@dataclass(frozen=True)
class Choice:
    row: int
    position: int


class Engine(ABC):
    name: ClassVar[str]

    def __init__(self, model: Any, grammars: Grammars, stop_ids: Sequence[int], token_budget: int) -> None:
        self.model = model
        self.grammars = grammars
        self.stop_ids = stop_ids
        self.token_budget = token_budget
        #: Tokens that have passed through the model.
        self.tokens_computed = 0

    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt], temperature: float) -> list[Row]:
        """A temperature of zero is greedy."""
        drafts = [
            Draft(prompt, None if prompt.schema is None else self.grammars.cursor(prompt.schema), self.stop_ids)
            for prompt in prompts
        ]
        self._complete([draft for draft in drafts if not draft.done], temperature)
        return [draft.row() for draft in drafts]

    def score(self, rows: Sequence[Row], temperature: float = 1.0) -> Scores:
        """One pass over one of `batches`. Probabilities are normalised over the tokens that sampling allowed."""
        device = self.model.device
        zeros_rt = torch.zeros(len(rows), max(len(row.sampled) for row in rows), device=device)
        choices = [Choice(index, position) for index, row in enumerate(rows) for position in row.choices()]
        if not choices:
            return Scores(zeros_rt, zeros_rt)
        logits_nv, source = self._predict(rows, choices)
        # Choices with one past and one set of allowed tokens share their distribution.
        distinct: dict[tuple[int, Any], int] = {}
        which = []
        for choice, origin in zip(choices, source, strict=True):
            allowed = rows[choice.row].allowed
            which.append(distinct.setdefault((origin, allowed[choice.position] if allowed else None), len(distinct)))
        logits_dv = restrict(logits_nv[[origin for origin, _ in distinct]], [allowed for _, allowed in distinct])
        logprobs_dv = (logits_dv / temperature).log_softmax(dim=1)
        entropies_d = -(logprobs_dv.exp() * logprobs_dv.nan_to_num(nan=torch.nan, neginf=0.0)).sum(dim=1)
        tokens = [rows[choice.row].sampled[choice.position] for choice in choices]
        at = tuple(torch.tensor([(choice.row, choice.position) for choice in choices], device=device).T)
        return Scores(zeros_rt.index_put(at, logprobs_dv[which, tokens]), zeros_rt.index_put(at, entropies_d[which]))

    @torch.no_grad()
    def token_logprobs(self, rows: Sequence[Row]) -> list[list[float]]:
        """Of any number of rows, in their order."""
        logprobs: dict[int, list[float]] = {}
        for indices in self.batches(rows):
            logprobs.update(zip(indices, self.score([rows[i] for i in indices]).logprobs_rt.tolist(), strict=True))
        return [logprobs[index][: len(row.sampled)] for index, row in enumerate(rows)]

    def forget(self) -> None:  # noqa: B027 (the plain path keeps nothing)
        """Drop whatever was computed with earlier weights."""

    @abstractmethod
    def batches(self, rows: Sequence[Row]) -> list[list[int]]:
        """Indices of rows, grouped so that scoring each group stays within the token budget."""

    @abstractmethod
    def _complete(self, drafts: Sequence[Draft], temperature: float) -> None: ...

    @abstractmethod
    def _predict(self, rows: Sequence[Row], choices: Sequence[Choice]) -> tuple[Tensor, list[int]]:
        """Logits [n, vocabulary], and for each choice the index of those that predict it."""

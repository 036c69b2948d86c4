"""Answers being written. Every sampler chooses its tokens here, so all draw from the same distribution."""

from collections.abc import Collection, Sequence
from random import Random

import torch
from torch import Tensor

from drillyard.engine.grammar import GrammarMatcher, Speculator, distinct, last_token, restricted_logits
from drillyard.engine.rows import Allowed, Prompt, Row
from drillyard.errors import InputError


class SequenceState:
    """One answer while it is sampled.

    Tokens that the grammar forces are written at once, so it waits only at real choices.
    """

    def __init__(
        self,
        prompt: Prompt,
        cursor: GrammarMatcher | None,
        stop_ids: Collection[int],
        guide: Speculator | None = None,
        known: Allowed | None = None,
    ) -> None:
        """`known` holds the ids that may be drawn where there is no grammar; by default, all."""
        self.prompt = prompt
        self.tokens: list[int] = []
        self.allowed = known
        self.rng = Random(prompt.seed)
        self._cursor = cursor
        self._guide = guide
        self._stop_ids = stop_ids
        self._history: list[Allowed] = []
        self._write_forced()

    @property
    def finished(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._stop_ids

    @property
    def done(self) -> bool:
        return self.finished or len(self.tokens) >= self.prompt.max_new_tokens

    def write(self, token: int) -> None:
        self._append(token)
        self._write_forced()

    def guess(self) -> list[int]:
        """The tokens that come next if the answer keeps to its hint."""
        return self._guide.guess()[: self.prompt.max_new_tokens - len(self.tokens) - 1] if self._guide else []

    def row(self) -> Row:
        allowed = tuple(self._history) if self.allowed else None
        return Row(self.prompt.context, tuple(self.tokens), allowed, self.finished)

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if self._guide and not self._guide.follows(token):
            self._guide = None
        if self.allowed:
            self._history.append(self.allowed)
        if self._cursor and not self.finished:
            self._cursor.consume(token)

    def _write_forced(self) -> None:
        while self._cursor and not self.done:
            self.allowed = self._cursor.allowed()
            if self.allowed.count > 1:
                return
            self._append(last_token(self.allowed))


def choose(drafts: Sequence[SequenceState], logits_nv: Tensor, origins: Sequence[int], temperature: float) -> None:
    """Write one token to each draft, from the logits at its origin.

    Each draws from its own generator, once for each token, so neither batching nor guessing can change the result.
    """
    distributions, which = distinct(origins, [draft.allowed for draft in drafts])
    logits_dv = restricted_logits(logits_nv, distributions)
    if not logits_dv.amax(dim=1).isfinite().all():
        raise InputError(
            "The model's logits are not finite. Lower train.learning_rate, or use compute.precision: float32."
        )
    if temperature == 0:
        tokens = logits_dv.argmax(dim=1)[which].tolist()
    else:
        cumulative_dv = logits_dv.div_(temperature).softmax(dim=1).cumsum(dim=1, dtype=torch.float64)
        draws_dn = cumulative_dv.new_tensor([[draft.rng.random() for draft in drafts]]) * cumulative_dv[:, -1:]
        tokens = torch.searchsorted(cumulative_dv, draws_dn, right=True)[which, range(len(drafts))].tolist()
    for draft, token in zip(drafts, tokens, strict=True):
        draft.write(token)

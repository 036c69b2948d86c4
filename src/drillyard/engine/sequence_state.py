"""Answers being written. Both built-in engines choose their tokens here, so they draw alike."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile
from random import Random

import numpy as np
import torch
from torch import Tensor

from drillyard.core.errors import InputError
from drillyard.core.rows import Allowed, Cutoff, TokenRow
from drillyard.engine.distributions import Distributions, cut_off
from drillyard.engine.grammar import Grammars, last_token
from drillyard.engine.sampler import SamplingRequest

#: Stands for the token of a distribution whose logits are not finite.
_NO_TOKEN = -1
_STRETCH = 256
_BELOW_ONE = 1 - 1e-12


class SequenceState:
    """One answer while it is sampled.

    Tokens that the grammar forces are written at once, so it waits only at real choices.
    """

    def __init__(
        self,
        request: SamplingRequest,
        grammars: Grammars,
        stop_ids: Collection[int],
        *,
        speculate: bool = False,
    ) -> None:
        """With `speculate`, it guesses its next tokens from the request's hint."""
        self.request = request
        self.tokens: list[int] = []
        #: The tokens that may come next, or None if all may.
        self.allowed = grammars.known
        #: Whether the engine should leave this answer until `resume`.
        self.paused = False
        self._rng = Random(request.seed)
        #: The random number that picks the next token. It stays until that token is written.
        self.draw = self._rng.random()
        self._stop_ids = stop_ids
        self._allowed_so_far: list[Allowed] = []
        self._cancelled = False
        self._matcher = None
        self._speculator = None
        if request.grammar is not None:
            self._matcher = grammars.matcher(request.grammar)
        elif speculate and request.hint:
            self._speculator = grammars.speculator(request.hint)
        self._tell_listener()
        self._write_forced()

    @property
    def finished(self) -> bool:
        """Whether the model itself has ended the answer."""
        return bool(self.tokens) and self.tokens[-1] in self._stop_ids

    @property
    def done(self) -> bool:
        """Whether it takes no further token, for good or while it is paused."""
        is_full = len(self.tokens) >= self.request.max_new_tokens
        return self.paused or self._cancelled or self.finished or is_full

    @property
    def max_length(self) -> int:
        """The most tokens that its context and answer can come to."""
        return len(self.request.context) + self.request.max_new_tokens

    def write(self, token: int) -> None:
        self.draw = self._rng.random()
        self._append(token)
        self._write_forced()

    def resume(self) -> None:
        self.paused = False
        self._write_forced()

    def guess(self, otherwise: Sequence[int] = ()) -> list[int]:
        """The tokens that come next if the answer keeps to its hint, or else these."""
        hinted = self._speculator.guess() if self._speculator else []
        room = self.request.max_new_tokens - len(self.tokens) - 1
        # Nothing is drawn after an answer's end.
        unended = takewhile(lambda token: token not in self._stop_ids, hinted or otherwise)
        return list(unended)[:room]

    def row(self) -> TokenRow:
        allowed = tuple(self._allowed_so_far) if self.allowed else None
        return TokenRow(self.request.context, tuple(self.tokens), allowed, self.finished)

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self._tell_listener()
        if self._speculator and not self._speculator.follows(token):
            self._speculator = None
        if self.allowed:
            self._allowed_so_far.append(self.allowed)
        if self._matcher and not self.finished:
            self._matcher.consume(token)

    def _write_forced(self) -> None:
        while self._matcher and not self.done:
            self.allowed = self._matcher.allowed()
            if self.allowed.count > 1:
                return
            self._append(last_token(self.allowed))

    def _tell_listener(self) -> None:
        if self.request.listener:
            self._cancelled = not self.request.listener(tuple(self.tokens))


def unfinished(sequences: Sequence[SequenceState]) -> list[SequenceState]:
    return [sequence for sequence in sequences if not sequence.done]


def write_next_tokens(
    sequences: Sequence[SequenceState], logits_nv: Tensor, origins: Sequence[int]
) -> None:
    """Writes one token to each sequence, from the row of the logits at its origin."""
    alike: dict[tuple[float, Cutoff], list[int]] = defaultdict(list)
    for index, sequence in enumerate(sequences):
        alike[sequence.request.temperature, sequence.request.cutoff].append(index)
    for (temperature, cutoff), indices in alike.items():
        group = [sequences[index] for index in indices]
        tokens = _draw(group, logits_nv, [origins[index] for index in indices], temperature, cutoff)
        for sequence, token in zip(group, tokens, strict=True):
            sequence.write(token)


def _draw(
    sequences: Sequence[SequenceState],
    logits_nv: Tensor,
    origins: Sequence[int],
    temperature: float,
    cutoff: Cutoff,
) -> list[int]:
    """The next token of each sequence.

    Each draws from its own generator, once for each token, so neither batching nor guessing can
    change the result.
    """
    masks: dict[Allowed | None, int] = {}
    masks_c = np.array([masks.setdefault(sequence.allowed, len(masks)) for sequence in sequences])
    draws_c = np.array([sequence.draw for sequence in sequences])
    distributions = Distributions(logits_nv, np.array(origins), list(masks), masks_c, draws_c)
    which_c = distributions.which_c
    logits_dv = distributions.logits(logits_nv)
    finite_d = logits_dv.amax(dim=1).isfinite()
    if temperature == 0:
        tokens_c = logits_dv.argmax(dim=1)[which_c]
    else:
        chances_dv = cut_off(logits_dv.div_(temperature), cutoff).softmax(dim=1)
        tokens_c = _at_shares(chances_dv, which_c, distributions.values_c)
    tokens = torch.where(finite_d[which_c], tokens_c, _NO_TOKEN).tolist()
    if _NO_TOKEN in tokens:
        raise InputError(
            "The model's logits are not finite. "
            "Lower train.learning_rate, or use compute.precision: float32."
        )
    return tokens


def _at_shares(chances_dv: Tensor, which_c: Tensor, shares_c: Tensor) -> Tensor:
    """For each choice, the token at which the chances of its distribution add up to its share.

    A CPU finds a stretch of the vocabulary first, since a running sum over all of it is slow there.
    """
    if not chances_dv.is_cpu:
        cumulative_dv = chances_dv.cumsum(dim=1, dtype=torch.float64)
        tokens_dc = torch.searchsorted(cumulative_dv, shares_c * cumulative_dv[:, -1:], right=True)
        return tokens_dc.gather(0, which_c[None])[0]
    spare = -chances_dv.shape[1] % _STRETCH
    if spare:
        chances_dv = torch.nn.functional.pad(chances_dv, (0, spare))
    by_stretch = chances_dv.unflatten(1, (-1, _STRETCH))
    stretches_c, shares_c = _locate(by_stretch.sum(dim=2)[which_c], shares_c)
    places_c, _ = _locate(by_stretch[which_c, stretches_c], shares_c)
    return torch.add(places_c, stretches_c, alpha=_STRETCH)


def _locate(chances_ck: Tensor, shares_c: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each row's share falls, and how far into it. Its chance is never zero."""
    ends_ck = chances_ck.cumsum(dim=1, dtype=torch.float64)
    thresholds_c1 = shares_c[:, None] * ends_ck[:, -1:]
    # Only a row that is not finite reaches the limit.
    places_c1 = torch.searchsorted(ends_ck, thresholds_c1, right=True).clamp_(
        max=ends_ck.shape[1] - 1
    )
    left_c1 = (ends_ck.gather(1, places_c1) - thresholds_c1) / chances_ck.gather(1, places_c1)
    return places_c1[:, 0], (1 - left_c1[:, 0]).clamp_(0, _BELOW_ONE)

"""Log-probabilities and entropies from logits, a few rows at a time.

Left to autograd, they would pass through a dozen matrices as large as the logits, and keep several.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drillyard.core.rows import Allowed, Cutoff, Indices, TokenRow
from drillyard.engine.distributions import Distributions, cut_off
from drillyard.engine.transfer import upload

#: Logits in one piece. A CPU's stays in its cache.
CPU_PIECE = 2**19
GPU_PIECE = 2**26
# Its exponential is zero, like that of minus infinity, but zero times it is a number.
_FORBIDDEN = -1e4
_LOG2_E = 1 / math.log(2)


@dataclass(frozen=True)
class _Piece:
    """A few of the distributions."""

    span: slice
    logprobs_pv: Tensor
    #: The choices that were made from them, and where those tokens are in `logprobs_pv`.
    choices_k: Tensor
    places: tuple[Tensor, Tensor]


class ScoredTokens:
    """The scored tokens of some rows, row after row, with the logits that predict each.

    Those of `whole` rows follow a second time, with every token allowed.
    """

    def __init__(
        self, rows: Sequence[TokenRow], logits_nv: Tensor, origins_c: Indices, temperature: float
    ) -> None:
        masks: dict[Allowed | None, int] = {}
        masks_c = np.concatenate([_mask_numbers(row, masks) for row in rows])
        tokens_c = np.concatenate([np.array(row.sampled, np.int64)[row.scored] for row in rows])
        self._count = len(tokens_c)
        whole_c = np.repeat([row.whole for row in rows], [len(row.scored) for row in rows])
        twice = np.flatnonzero(whole_c)
        if len(twice):
            unmasked = masks.setdefault(None, len(masks))
            masks_c = np.append(masks_c, np.full(len(twice), unmasked))
            origins_c = np.append(origins_c, origins_c[twice])
            tokens_c = np.append(tokens_c, tokens_c[twice])
        self.distributions = Distributions(logits_nv, origins_c, list(masks), masks_c, tokens_c)
        self.temperature = temperature
        order = np.argsort(self.distributions.which)
        self._sorted_which = self.distributions.which[order]
        self._order_c, self._twice = upload(logits_nv.device, order, twice)

    def scores(self, logits_nv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's log-probability and entropy among the allowed tokens, and their log mass."""
        both, entropies_d = _Scores.apply(logits_nv, self)  # type: ignore[no-untyped-call]
        logprobs_c = both[: self._count]
        unmasked = both[self._count :]
        masses = unmasked - logprobs_c[self._twice]
        allowed_c = torch.zeros_like(logprobs_c).index_put((self._twice,), masses)
        return logprobs_c, self._by_token(entropies_d), allowed_c

    @torch.no_grad()
    def kept_mass(self, logits_nv: Tensor, cutoff: Cutoff) -> Tensor:
        """For each token, the log of the probability that vLLM's cutoff leaves."""
        masses = [
            cut_off(piece.logprobs_pv, cutoff, as_vllm=True).logsumexp(1)
            for piece in self.pieces(logits_nv)
        ]
        return self._by_token(torch.cat(masses))

    @torch.no_grad()
    def leads(self, logits_nv: Tensor) -> tuple[Tensor, Tensor]:
        """By token: the best allowed logit less the best forbidden, and whether its own is best."""
        leads = []
        likeliest_c = torch.empty_like(self.distributions.which_c, dtype=torch.bool)
        for piece in self.pieces(logits_nv):
            logits_pv = logits_nv.index_select(0, self.distributions.origins_d[piece.span]).float()
            forbidden_pv = piece.logprobs_pv.isneginf()
            best_allowed_p = logits_pv.masked_fill(forbidden_pv, -torch.inf).amax(dim=1)
            best_forbidden_p = logits_pv.masked_fill(~forbidden_pv, -torch.inf).amax(dim=1)
            leads.append(best_allowed_p - best_forbidden_p)
            best_allowed_k = best_allowed_p[piece.places[0]]
            likeliest_c[piece.choices_k] = logits_pv[piece.places] == best_allowed_k
        return self._by_token(torch.cat(leads)), likeliest_c[: self._count]

    def pieces(self, logits_nv: Tensor) -> Iterator[_Piece]:
        distributions = self.distributions
        most_logits = CPU_PIECE if logits_nv.is_cpu else GPU_PIECE
        size = max(1, most_logits // logits_nv.shape[1])
        for first in range(0, len(distributions), size):
            span = slice(first, first + size)
            start, stop = np.searchsorted(self._sorted_which, [span.start, span.stop])
            choices_k = self._order_c[start:stop]
            places = distributions.which_c[choices_k] - first, distributions.values_c[choices_k]
            logprobs_pv = distributions.logits(logits_nv, span)
            if self.temperature != 1:
                logprobs_pv.div_(self.temperature)
            # Under the same name, the logits are freed before the caller works on the piece.
            logprobs_pv = logprobs_pv.log_softmax(dim=1)
            yield _Piece(span, logprobs_pv, choices_k, places)

    def _by_token(self, values_d: Tensor) -> Tensor:
        return values_d[self.distributions.which_c[: self._count]]


def _mask_numbers(row: TokenRow, numbers: dict[Allowed | None, int]) -> Indices:
    """The number of the mask at each scored position. Masks that have none yet are added."""
    masks, which = row.masks
    own_numbers = np.array([numbers.setdefault(mask, len(numbers)) for mask in masks], np.int64)
    return own_numbers[which[row.scored]]


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits_nv: Tensor, tokens: ScoredTokens) -> tuple[Tensor, Tensor]:
        logprobs_c = torch.empty_like(tokens.distributions.which_c, dtype=torch.float32)
        entropies_d = logprobs_c.new_empty(len(tokens.distributions))
        for piece in tokens.pieces(logits_nv):
            logprobs_pv = piece.logprobs_pv
            logprobs_c[piece.choices_k] = logprobs_pv[piece.places]
            terms_pv = _chances(logprobs_pv).mul_(logprobs_pv.clamp_(min=_FORBIDDEN))
            entropies_d[piece.span] = -terms_pv.sum(dim=1)
            del terms_pv  # The next piece needs its memory.
        context.save_for_backward(logits_nv, entropies_d)
        context.tokens = tokens
        return logprobs_c, entropies_d

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient at the logits.

        At a logit of chance p, a log-probability has the slope [chosen] - p, and the entropy H has
        the slope -p (log p + H).
        """
        logits_nv, entropies_d = context.saved_tensors
        tokens = context.tokens
        distributions = tokens.distributions
        for_logprobs_c, for_entropies_d = (gradient / tokens.temperature for gradient in gradients)
        offsets_d = for_entropies_d * entropies_d
        offsets_d.index_put_((distributions.which_c,), for_logprobs_c, accumulate=True)
        for_logits_nv = torch.zeros_like(logits_nv)
        for piece in tokens.pieces(logits_nv):
            chances_pv = _chances(piece.logprobs_pv)
            slopes_pv = piece.logprobs_pv.clamp_(min=_FORBIDDEN)
            slopes_pv.mul_(-for_entropies_d[piece.span, None])
            slopes_pv.sub_(offsets_d[piece.span, None]).mul_(chances_pv)
            slopes_pv.index_put_(piece.places, for_logprobs_c[piece.choices_k], accumulate=True)
            origins_p = distributions.origins_d[piece.span]
            if distributions.shares_rows:
                slopes_pv = _summed_by_row(for_logits_nv, origins_p, slopes_pv)
            for_logits_nv.index_copy_(0, origins_p, slopes_pv.to(logits_nv.dtype))
        return for_logits_nv, None


def _chances(logprobs_pv: Tensor) -> Tensor:
    # On some CPUs, PyTorch's `exp` takes four times as long as its `exp2`.
    return (logprobs_pv * _LOG2_E).exp2_() if logprobs_pv.is_cpu else logprobs_pv.exp()


def _summed_by_row(so_far_nv: Tensor, origins_p: Tensor, slopes_pv: Tensor) -> Tensor:
    """For each distribution, the float32 sum of all slopes at its row. `origins_p` is sorted."""
    firsts_p = torch.searchsorted(origins_p, origins_p)
    sums_pv = so_far_nv.index_select(0, origins_p).float()
    return sums_pv.index_add_(0, firsts_p, slopes_pv).index_select(0, firsts_p)

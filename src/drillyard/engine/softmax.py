"""Log-probabilities and entropies from logits, a few rows at a time.

Left to autograd, they would pass through a dozen matrices as large as the logits, and keep several.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drillyard.engine.grammar import Distribution, distinct, restricted_logits
from drillyard.engine.rows import Allowed

#: Logits in one piece. A CPU's stays in its cache.
PIECE = {"cpu": 2**19, "cuda": 2**26}
# Its exponential is zero too, but zero times it is a number.
_FORBIDDEN = -1e4


def chosen_scores(
    logits_nv: Tensor,
    origins: Sequence[int],
    allowed: Sequence[Allowed | None],
    tokens: Sequence[int],
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """For each choice, the log-probability of its token and the entropy, over the tokens that it allowed."""
    distributions, which = distinct(origins, allowed)
    which_c, tokens_c = torch.tensor([which, tokens], device=logits_nv.device)
    logprobs_c, entropies_d = _Scores.apply(logits_nv, _Choices(distributions, which_c, tokens_c, temperature))  # type: ignore[no-untyped-call]
    return logprobs_c, entropies_d[which_c]


@dataclass(frozen=True)
class _Choices:
    distributions: list[Distribution]
    which_c: Tensor
    tokens_c: Tensor
    temperature: float

    def pieces(self, logits_nv: Tensor) -> Iterator[tuple[slice, Tensor, tuple[Tensor, Tensor], Tensor]]:
        """Yields a few distributions at a time, with their choices, the places of their tokens and the log-
        probabilities.
        """
        size = max(1, PIECE[logits_nv.device.type] // logits_nv.shape[1])
        for first in range(0, len(self.distributions), size):
            piece = slice(first, first + size)
            [chosen_k] = torch.where((self.which_c >= piece.start) & (self.which_c < piece.stop))
            logits_pv = restricted_logits(logits_nv, self.distributions[piece]).div_(self.temperature)
            at = self.which_c[chosen_k] - first, self.tokens_c[chosen_k]
            yield piece, chosen_k, at, logits_pv.log_softmax(dim=1)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits_nv: Tensor, choices: _Choices) -> tuple[Tensor, Tensor]:
        logprobs_c = torch.empty_like(choices.which_c, dtype=torch.float32)
        entropies_d = logprobs_c.new_empty(len(choices.distributions))
        for piece, chosen_k, at, logprobs_pv in choices.pieces(logits_nv):
            logprobs_c[chosen_k] = logprobs_pv[at]
            entropies_d[piece] = -logprobs_pv.exp().mul_(logprobs_pv.clamp_(min=_FORBIDDEN)).sum(dim=1)
        context.save_for_backward(logits_nv, entropies_d)
        context.choices = choices
        return logprobs_c, entropies_d

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient at the logits.

        At a logit of chance p, the slope of a log-probability is [chosen] - p; of the entropy H, -p (log p + H).
        """
        (logits_nv, entropies_d), choices = context.saved_tensors, context.choices
        for_logprobs_c, for_entropies_d = (gradient / choices.temperature for gradient in gradients)
        offsets_d = (for_entropies_d * entropies_d).index_put_((choices.which_c,), for_logprobs_c, accumulate=True)
        origins_d = torch.tensor([one.origin for one in choices.distributions], device=logits_nv.device)
        for_logits_nv = torch.zeros_like(logits_nv)
        for piece, chosen_k, at, logprobs_pv in choices.pieces(logits_nv):
            chances_pv = logprobs_pv.exp()
            slopes_pv = logprobs_pv.clamp_(min=_FORBIDDEN).mul_(-for_entropies_d[piece, None])
            slopes_pv.sub_(offsets_d[piece, None]).mul_(chances_pv)
            slopes_pv.index_put_(at, for_logprobs_c[chosen_k], accumulate=True)
            for_logits_nv.index_add_(0, origins_d[piece], slopes_pv.to(logits_nv.dtype))
        return for_logits_nv, None

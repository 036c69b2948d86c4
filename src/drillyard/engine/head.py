"""The output head, narrowed to the tokens that a grammar allows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from drillyard.engine.grammar import allowed_mask
from drillyard.engine.rows import Allowed

#: Beyond this share of the vocabulary, gathering the head's rows costs about as much as it saves.
MAX_SHARE = 0.1


@contextmanager
def narrowed_head(model: Any, choices: Iterable[Allowed | None]) -> Iterator[None]:
    """Computes logits only for the tokens that some choice allows.

    Within it, a logit may be wrong if none of the choices allows its token.
    """
    head = model.get_output_embeddings()
    tokens_t = _few_tokens(set(choices), head) if type(head) is torch.nn.Linear else None
    if tokens_t is None:
        yield
        return
    whole, head.forward = head.forward, partial(_forward, head, tokens_t)
    try:
        yield
    finally:
        head.forward = whole


def _few_tokens(choices: set[Allowed | None], head: torch.nn.Linear) -> Tensor | None:
    most = MAX_SHARE * head.out_features
    masks = [allowed_mask(allowed, head.out_features) for allowed in choices if allowed and allowed.count <= most]
    if len(masks) < len(choices):
        return None
    tokens = np.flatnonzero(np.any(masks, axis=0))
    return torch.from_numpy(tokens).to(head.weight.device) if len(tokens) <= most else None


def _forward(head: torch.nn.Linear, tokens_t: Tensor, states: Tensor) -> Tensor:
    logits = linear(states, head.weight[tokens_t], None if head.bias is None else head.bias[tokens_t])
    return logits.new_zeros(*logits.shape[:-1], head.out_features).index_copy(-1, tokens_t, logits)

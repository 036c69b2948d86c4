"""Which tokens keep an answer within its grammar."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from drillyard.dialect.grammar import json_grammar, vocabulary
from drillyard.engine.rows import Allowed
from drillyard.errors import InputError


class Cursor:
    """One answer's place in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def allowed(self) -> Allowed:
        return _interned(self._matcher.compute_bitmask())

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def follows(self, token: int) -> bool:
        """Consumes the token if it is allowed."""
        return self._matcher.try_consume_tokens([token]) == 1

    def consume(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise InputError(f"The action schema is too complex to sample under: {self._matcher.get_error()}")


class Grammars:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], vocabulary_size: int) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = list(stop_ids)
        self._vocabulary_size = vocabulary_size
        self._compiled = lru_cache(256)(self._compile)

    @staticmethod
    def source(schema: Mapping[str, Any] | str) -> str:
        """The llguidance grammar of a prompt's `schema`."""
        return schema if isinstance(schema, str) else json_grammar(schema)

    def cursor(self, schema: Mapping[str, Any] | str) -> Cursor:
        return Cursor(self._compiled(self.source(schema)).deep_copy())

    def guide(self, hint: Mapping[str, Any] | str) -> Cursor | None:
        """A hint that cannot be compiled is merely no help."""
        try:
            return self.cursor(hint)
        except InputError:
            return None

    @cached_property
    def _vocabulary(self) -> Any:
        return vocabulary(self._tokenizer, self._stop_ids, self._vocabulary_size)

    def _compile(self, grammar: str) -> Any:
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise InputError(
                f"An action schema cannot be sampled under: {matcher.get_error()}. "
                "Simplify it, or set decoding.grammar: false."
            )
        return matcher


@lru_cache(1024)
def _interned(bits: bytes) -> Allowed:
    return Allowed(bits, int.from_bytes(bits, "little").bit_count())


def only_token(allowed: Allowed) -> int:
    return int.from_bytes(allowed.bits, "little").bit_length() - 1


def distinct_logits(
    logits_nv: Tensor, origins: Sequence[int], allowed: Sequence[Allowed | None]
) -> tuple[Tensor, list[int]]:
    """Choices with one past and one set of allowed tokens share a distribution. Returns those, and each one's index."""
    distinct: dict[tuple[int, Allowed | None], int] = {}
    which = [distinct.setdefault(choice, len(distinct)) for choice in zip(origins, allowed, strict=True)]
    return _restrict(logits_nv[[origin for origin, _ in distinct]], [tokens for _, tokens in distinct]), which


def _restrict(logits_nv: Tensor, allowed: Sequence[Allowed | None]) -> Tensor:
    """Float32 logits with every forbidden token at minus infinity."""
    logits_nv = logits_nv.float()
    if not any(allowed):
        return logits_nv
    forbidden = np.zeros(logits_nv.shape, dtype=np.bool_)
    for row, tokens in zip(forbidden, allowed, strict=True):
        if tokens:
            row[:] = np.unpackbits(np.frombuffer(tokens.bits, np.uint8), count=len(row), bitorder="little") == 0
    return logits_nv.masked_fill(torch.from_numpy(forbidden).to(logits_nv.device), -torch.inf)

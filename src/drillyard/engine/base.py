"""The built-in engine: a transformers model that samples answers and scores them."""

import gc
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from drillyard.core.errors import InputError
from drillyard.core.progress import say
from drillyard.core.rows import NO_CUTOFF, Cutoff, Indices, TokenRow
from drillyard.engine.grammar import Grammars
from drillyard.engine.sampler import Sampler, SamplingRequest
from drillyard.engine.sequence_state import SequenceState, unfinished
from drillyard.engine.softmax import ScoredTokens
from drillyard.engine.transfer import upload

Result = TypeVar("Result")
#: Some rows, and what `_predict` gives for them.
Predicted = tuple[Sequence[TokenRow], Tensor, Indices]

#: Below this budget, halving it again would free next to nothing.
LEAST_BUDGET = 64


@dataclass(frozen=True)
class Scores:
    """Log-probabilities and entropies by row and sampled token.

    They are zero at padding and at forced tokens.
    """

    logprobs_rt: Tensor
    entropies_rt: Tensor
    #: The log of the probability that a cutoff leaves.
    kept_rt: Tensor
    #: For `whole` rows, the log of the probability that the allowed tokens have with no grammar.
    allowed_rt: Tensor

    def of_row(self, index: int, length: int) -> "Scores":
        return Scores(*(values_rt[index, :length] for values_rt in vars(self).values()))


@dataclass(frozen=True)
class Fit:
    """How near greedy decoding without the grammar comes to answers that were written under it."""

    #: For each answer, the fewest nats by which the likeliest allowed token leads all forbidden.
    leads: Sequence[float]
    #: At how many positions another allowed token is likelier than the answer's.
    changed: int

    @property
    def least_lead(self) -> float:
        return min(self.leads, default=float("inf"))


class Engine(Sampler):
    """What the tree engine and the plain one have in common."""

    def __init__(
        self,
        model: Any,
        grammars: Grammars,
        stop_ids: Sequence[int],
        token_budget: int,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`dtype` is that of the arithmetic, where the weights have another."""
        super().__init__(grammars, stop_ids)
        self.model = model
        #: The model inside PEFT's wrapper, which would skip its hooks.
        self.network = model.get_base_model() if isinstance(model, PeftModel) else model
        self.token_budget = token_budget
        self.dtype = dtype or model.dtype
        self.device = model.device
        self.sharded = isinstance(self.network, FSDPModule)

    def sample(self, requests: Sequence[SamplingRequest]) -> list[TokenRow]:
        def attempt() -> list[TokenRow]:
            sequences = [self.start(request) for request in requests]
            self.advance(sequences)
            return [sequence.row() for sequence in sequences]

        lengths = [len(request.context) + request.max_new_tokens for request in requests]
        return self.within_memory(attempt, cached=len(lengths) * max(lengths, default=0))

    def start(self, request: SamplingRequest) -> SequenceState:
        return SequenceState(request, self.grammars, self.stop_ids)

    def can_pause(self, sequence: SequenceState) -> bool:
        """Whether it keeps what it has computed of this answer when that is paused."""
        return False

    @torch.no_grad()
    def advance(self, sequences: Sequence[SequenceState]) -> None:
        """Writes on at these answers, until each has ended or is paused."""
        # Under one autocast, float32 weights are narrowed once and not for every token.
        with self.precision():
            self._decode(unfinished(sequences))

    def score(
        self, rows: Sequence[TokenRow], temperature: float = 1.0, cutoff: Cutoff = NO_CUTOFF
    ) -> Scores:
        """Scores one of `batches` in a single pass.

        Probabilities are normalised over the tokens that the grammar allowed.
        """
        longest = max(len(row.sampled) for row in rows)
        zeros_rt = torch.zeros(len(rows), longest, device=self.device)
        rows_c = np.repeat(np.arange(len(rows)), [len(row.scored) for row in rows])
        if not len(rows_c):
            return Scores(zeros_rt, zeros_rt, zeros_rt, zeros_rt)
        parts = []
        for some_rows, logits_nv, origins_c in self._predict_in_parts(rows):
            tokens = ScoredTokens(some_rows, logits_nv, origins_c, temperature)
            kept = [tokens.kept_mass(logits_nv, cutoff)] if cutoff else []
            parts.append([*tokens.scores(logits_nv), *kept])
        positions_c = np.concatenate([row.scored for row in rows])
        places = tuple(upload(self.device, rows_c, positions_c))
        logprobs_rt, entropies_rt, allowed_rt, *kept = (
            zeros_rt.index_put(places, torch.cat(values)) for values in zip(*parts, strict=True)
        )
        return Scores(logprobs_rt, entropies_rt, kept[0] if cutoff else zeros_rt, allowed_rt)

    @torch.no_grad()
    def score_all(
        self, rows: Sequence[TokenRow], temperature: float = 1.0, cutoff: Cutoff = NO_CUTOFF
    ) -> list[Scores]:
        """The scores of any number of rows, without gradients. Each holds one row, unpadded."""
        found = {}
        for indices in self.batches(rows):
            scores = self.score([rows[index] for index in indices], temperature, cutoff)
            for place, index in enumerate(indices):
                found[index] = scores.of_row(place, len(rows[index].sampled))
        return [found[index] for index in range(len(rows))]

    def token_logprobs(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        scored = self.within_memory(lambda: self.score_all(rows))
        return [scores.logprobs_rt.tolist() for scores in scored]

    def fit(self, rows: Sequence[TokenRow]) -> Fit:
        whole_rows = [replace(row, whole=True) for row in rows]
        return self.within_memory(lambda: self._fit(whole_rows))

    @torch.no_grad()
    def _fit(self, rows: Sequence[TokenRow]) -> Fit:
        leads = np.empty(len(rows))
        changed = 0
        for indices in self.batches(rows):
            batch = [rows[index] for index in indices]
            with self.precision():
                logits_nv, origins_c = self._predict(batch)
            leads_c, likeliest_c = ScoredTokens(batch, logits_nv, origins_c, 1.0).leads(logits_nv)
            starts = np.cumsum([0, *(len(row.scored) for row in batch[:-1])])
            leads[indices] = np.minimum.reduceat(leads_c.cpu().numpy(), starts)
            changed += int(likeliest_c.logical_not().sum())
        return Fit(leads.tolist(), changed)

    def within_memory(self, work: Callable[[], Result], *, cached: int = 0) -> Result:
        """Does work that can begin again, and halves the token budget whenever memory runs out.

        Sampling names the most tokens that it can have `cached` at once, which are halved too.
        """
        while True:
            try:
                return work()
            except torch.OutOfMemoryError as error:
                # The other processes of a sharded model are in the middle of the same pass.
                if self.token_budget <= LEAST_BUDGET or self.sharded:
                    raise InputError(
                        f"The GPU ran out of memory at a token budget of {self.token_budget}. "
                        "Lower compute.token_budget or train.max_new_tokens, or set "
                        "train.trl.activation_checkpointing. "
                        "`drillyard estimate` shows what takes the memory."
                    ) from error
            # Only here has the traceback let go of the failed pass's tensors.
            self.token_budget //= 2
            if cached:
                self.cache_tokens = min(self.cache_tokens, cached) // 2
            self.reset_cache()
            gc.collect()
            torch.cuda.empty_cache()
            say(
                f"  The GPU ran out of memory. Going on with a token budget of {self.token_budget}."
            )

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """Surrounds a step's sampling and gradients, so that the gradients can reuse its work."""
        yield

    @contextmanager
    def updating(self, rows: Sequence[TokenRow]) -> Iterator[list[list[int]]]:
        """Yields `batches(rows)`, each to be scored and run backwards.

        The gradients are whole only at the exit.
        """
        yield self.batches(rows)

    def precision(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def _predict_in_parts(self, rows: Sequence[TokenRow]) -> Iterator[Predicted]:
        with self.precision():
            logits_nv, origins_c = self._predict(rows)
        yield rows, logits_nv, origins_c

    @abstractmethod
    def batches(self, rows: Sequence[TokenRow]) -> list[list[int]]:
        """Indices of rows, grouped so that scoring each group stays within the token budget."""

    @abstractmethod
    def _decode(self, sequences: Sequence[SequenceState]) -> None:
        """Writes tokens to these sequences until all are done."""

    @abstractmethod
    def _predict(self, rows: Sequence[TokenRow]) -> tuple[Tensor, Indices]:
        """Logits [n, vocabulary], and which of them predict each scored position of each row."""

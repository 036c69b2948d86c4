"""Ranking: every legal answer of a turn is played, and the model learns to order them by return.

Nothing is sampled for a single decision. Longer episodes go to `search.py`. Where those cannot be
searched, the model plays to reach their turns, and the expert labels those that are not ranked.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import ceil
from statistics import fmean, pvariance

import torch
from torch import Tensor

from drillyard.core.recipe.training import TrainSettings
from drillyard.core.rows import Allowed, TokenRow
from drillyard.core.scenario import Scenario
from drillyard.core.seeds import derive_rng, derive_seed
from drillyard.engine.chat import Chat
from drillyard.engine.grammar import Grammars
from drillyard.envs.protocol import Turn
from drillyard.envs.rollout.legal_answers import turn_answers
from drillyard.envs.task import Answer, Policy, Task, Trajectory, jobs_for
from drillyard.storage.records.transcripts import LEARNER
from drillyard.train import distributed
from drillyard.train.batch_sampler import CANDIDATES, Share
from drillyard.train.dagger import expert_label
from drillyard.train.losses import Loss, Mean, TokenScores, form_loss, imitation_loss, ranking_loss
from drillyard.train.method import Batch, Example, Method, Totals, totals_of
from drillyard.train.returns import SPREAD_FLOOR, is_flat

#: With fewer batches of candidates than this, the same few scenarios would be chosen every time.
_LEAST_CANDIDATE_BATCHES = 8
_CACHED_GRAMMARS = 256


@dataclass(frozen=True)
class Mark(Example):
    """A question on part of a prompt. Its answers are ranked too, but it counts as no turn."""


@dataclass(frozen=True)
class RankedTurn(Example):
    """A turn's legal answers, each with the episode that it leads to."""

    branches: tuple[Trajectory, ...]
    marks: tuple[Mark, ...] = field(default=(), kw_only=True)

    @cached_property
    def variance(self) -> float:
        """That of the answers' returns."""
        returns = [_return_of(branch) for branch in self.branches]
        return 0.0 if is_flat(returns) else pvariance(returns)

    @property
    def is_whole_episode(self) -> bool:
        return all(len(branch.transitions) == 1 for branch in self.branches)


@dataclass(frozen=True)
class Turns:
    #: A `RankedTurn`, or else the expert's answer alone.
    examples: Sequence[Example]
    #: The episodes that the model played to reach them.
    played: Sequence[Trajectory]


class Ranking(Method[Turns]):
    def __init__(
        self, train: TrainSettings, chat: Chat, grammars: Grammars, *, ranks_episodes: bool
    ) -> None:
        """It ranks the answers of single decisions, and with `ranks_episodes` of all turns."""
        self._train = train
        self._chat = chat
        self._grammars = grammars
        self._ranks_episodes = ranks_episodes
        self._rows_by_grammar: dict[str, dict[str, TokenRow]] = {}

    def collect(self, share: Share, policy: Policy) -> Turns:
        chosen = distributed.own_share(self._choose(share))
        examples: list[Example] = [decision for _, decision in chosen if decision]
        longer = [scenario for scenario, decision in chosen if not decision]
        played = share.task.play(jobs_for(longer, derive_seed(share.seed, share.number)), policy)
        for episode in played:
            examples += self._turns_of(share.task, episode)
        return Turns(examples, played)

    def credit(self, experience: Turns) -> Batch:
        """Scales the returns by their standard deviation within the batch's turns."""
        ranked = [turn for turn in experience.examples if isinstance(turn, RankedTurn)]
        variances = distributed.gather(turn.variance for turn in ranked)
        spread = fmean(variances or [0.0]) ** 0.5 + SPREAD_FLOOR
        examples = [_scaled(example, spread) for example in experience.examples]
        own_totals = replace(
            totals_of(examples),
            groups=len(examples),
            flat_groups=sum(turn.variance == 0 for turn in ranked),
            unscored=sum(episode.total is None for episode in experience.played),
        )
        examples += [_scaled(mark, spread) for turn in ranked for mark in turn.marks]
        return Batch(examples, sum(distributed.gather([own_totals]), Totals()), experience.played)

    def loss(self, examples: Sequence[Example], scores: TokenScores, totals: Totals) -> Loss:
        total = self._train.form_weight * form_loss(scores.allowed_rt)
        entropies, hits = [], []
        logprobs = _by_example(examples, scores.logprobs_rt.sum(dim=1))
        credits = _by_example(examples, scores.credit_r)
        for example, logprobs_a, credit_a in zip(examples, logprobs, credits, strict=True):
            if isinstance(example, RankedTurn):
                total = total + ranking_loss(logprobs_a, credit_a)
                entropies.append(torch.special.entr(logprobs_a.detach().softmax(0)).sum())
                hits.append(credit_a[logprobs_a.argmax()] == credit_a.max())
            elif isinstance(example, Mark):
                total = total + ranking_loss(logprobs_a, credit_a)
            else:
                total = total + imitation_loss(logprobs_a)
        figures = {"entropy": entropies, "best_rate": hits}
        metrics = {
            name: Mean(sum(values), len(values)) for name, values in figures.items() if values
        }
        return Loss(total / totals.examples, metrics)

    def couples_rows(self, *, first_iteration: bool, has_sampler_logprobs: bool) -> bool:
        return True

    def episodes(
        self, batch: Batch, scores: TokenScores, step: int
    ) -> list[tuple[str, Trajectory]]:
        """For a single decision, the model's episode is a draw from its probabilities."""
        played_scenarios = [episode.scenario for episode in batch.played]
        logprobs = _by_example(batch.examples, scores.logprobs_rt.sum(dim=1))
        drawn, extremes = [], []
        for turn, logprobs_a in zip(batch.examples, logprobs, strict=True):
            if not (isinstance(turn, RankedTurn) and turn.is_whole_episode):
                continue
            scenario = turn.branches[0].scenario
            if scenario not in played_scenarios:
                chances = logprobs_a.softmax(0).tolist()
                drawn += derive_rng(scenario.id, step).choices(turn.branches, chances)
            if turn.variance:
                extremes.append(("best legal answer", max(turn.branches, key=_return_of)))
                extremes.append(("worst legal answer", min(turn.branches, key=_return_of)))
        return [(LEARNER, episode) for episode in (*drawn, *batch.played)] + extremes

    def _choose(self, share: Share) -> list[tuple[Scenario, RankedTurn | None]]:
        """The scenarios that have most to teach, each with its answers if it is one decision."""
        count = share.count
        has_spare = len(share.scenarios) >= _LEAST_CANDIDATE_BATCHES * CANDIDATES * count
        candidates = share.choose(CANDIDATES if has_spare else 1)
        decisions = [self._decision(share.task, scenario) for scenario in candidates[:count]]
        if not all(decisions):
            return list(zip(candidates, decisions, strict=False))
        decisions += [self._decision(share.task, scenario) for scenario in candidates[count:]]
        variances = [decision.variance if decision else 0.0 for decision in decisions]
        order = sorted(range(len(candidates)), key=lambda index: -variances[index])
        return [(candidates[index], decisions[index]) for index in order[:count]]

    def _decision(self, task: Task, scenario: Scenario) -> RankedTurn | None:
        """The scenario's first turn, if each of its answers ends the episode."""
        turn = task.first_turn(scenario)
        ranked = self._rank(task, scenario, turn, before=()) if turn else None
        return ranked if ranked and ranked.is_whole_episode else None

    def _turns_of(self, task: Task, episode: Trajectory) -> Iterator[Example]:
        expert = task.scripts().expert
        for index, transition in enumerate(episode.transitions):
            ranked = None
            if self._ranks_episodes:
                before = episode.actions[:index]
                ranked = self._rank(task, episode.scenario, transition.turn, before)
            if ranked:
                yield ranked
            elif expert:
                yield Example((expert_label(self._chat, expert, episode, index),), (1.0,))

    def _rank(
        self, task: Task, scenario: Scenario, turn: Turn, before: Sequence[str]
    ) -> RankedTurn | None:
        """Plays each legal answer of the turn that the actions `before` lead to."""
        context = self._chat.prompt(turn)
        limit = self._chat.context_limit
        legal = self._legal_rows(turn)
        if not legal or (limit and len(context) + self._train.max_new_tokens > limit):
            return None
        rows = [replace(row, context=context) for row in legal.values()]
        branches = task.branch(scenario, before, list(map(Answer, legal, rows)))
        # An answer that no reward applies to is neither better nor worse than another.
        scored = [index for index, branch in enumerate(branches) if branch.total is not None]
        if not scored:
            return None
        returns = {index: _return_of(branches[index]) for index in scored}
        # The form term is taken on the best answer.
        best = max(scored, key=returns.__getitem__)
        rows[best] = replace(rows[best], whole=True)
        return RankedTurn(
            rows=tuple(rows[index] for index in scored),
            credit=tuple(returns[index] - returns[scored[0]] for index in scored),
            branches=tuple(branches[index] for index in scored),
        )

    def _legal_rows(self, turn: Turn) -> dict[str, TokenRow]:
        """The turn's legal answers by their text, as rows without a context."""
        grammar = self._chat.grammar(turn, constrained=True)
        if grammar is None or turn.prefill:
            return {}
        if grammar not in self._rows_by_grammar:
            if len(self._rows_by_grammar) >= _CACHED_GRAMMARS:
                self._rows_by_grammar.clear()
            answers = {}
            for text in turn_answers(turn) or ():
                tokens = self._chat.answer_tokens(turn, text)
                fits = len(tokens) <= self._train.max_new_tokens
                if fits and self._grammars.masks(grammar, tokens) is not None:
                    answers[text] = tokens
            self._rows_by_grammar[grammar] = as_rows(answers, self._grammars.vocabulary_size)
        return self._rows_by_grammar[grammar]


def _return_of(branch: Trajectory) -> float:
    return branch.total or 0.0


def _scaled(example: Example, spread: float) -> Example:
    if not isinstance(example, RankedTurn | Mark):
        return example
    return replace(example, credit=tuple(value / spread for value in example.credit))


def _by_example(examples: Sequence[Example], values_r: Tensor) -> Sequence[Tensor]:
    return torch.split(values_r, [len(example.rows) for example in examples])


def as_rows(answers: dict[str, tuple[int, ...]], vocabulary_size: int) -> dict[str, TokenRow]:
    """Rows in which each token may be any with which one of these answers goes on."""
    following = defaultdict(set)
    for tokens in answers.values():
        for index, token in enumerate(tokens):
            following[tokens[:index]].add(token)
    masks = {
        start: _mask(frozenset(tokens), vocabulary_size) for start, tokens in following.items()
    }
    return {
        text: TokenRow((), tokens, tuple(masks[tokens[:index]] for index in range(len(tokens))))
        for text, tokens in answers.items()
    }


@lru_cache(1024)
def _mask(tokens: frozenset[int], vocabulary_size: int) -> Allowed:
    bits = sum(1 << token for token in tokens)
    return Allowed(bits.to_bytes(ceil(vocabulary_size / 8), "little"), len(tokens))

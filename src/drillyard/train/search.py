"""Ranking over whole episodes: a search reaches turns and values their answers.

The model's time goes into learning. It plays only some steps' episodes, which show how it does, and
bring the turns that its own mistakes lead to.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import pvariance

from drillyard.core.progress import say
from drillyard.core.recipe.training import TrainSettings
from drillyard.core.scenario import Scenario
from drillyard.core.seeds import derive_rng, derive_seed
from drillyard.engine.chat import Chat
from drillyard.engine.grammar import Grammars
from drillyard.envs.protocol import Turn
from drillyard.envs.search.guidance import Guidance, find_guidance
from drillyard.envs.search.suits import PROBES, are_single_decisions, unsearchable
from drillyard.envs.search.valuing import ValuedTurn, hardening, valued_turns
from drillyard.envs.task import Policy, jobs_for
from drillyard.train import distributed
from drillyard.train.batch_sampler import Share, TrainingTask
from drillyard.train.line_marks import LineMarks
from drillyard.train.losses import Loss, TokenScores, imitation_loss
from drillyard.train.method import Example, Totals
from drillyard.train.ranking import RankedTurn, Ranking, Turns, as_rows

#: The model plays the episodes of one batch in so many, beginning with the first.
PLAYS_EVERY = 8
#: Where walks leave out their easy turns, spare scenarios make a scenario's turns up to enough.
MOST_SPARES = 4
ENOUGH_TURNS = 3
#: Ranking teaches only the tokens at which the listed answers part. Imitation teaches the others.
IMITATION_WEIGHT = 0.5
_CACHED_ANSWERS = 16_384


@dataclass(frozen=True)
class SearchedTurn(RankedTurn):
    """A turn whose answers have values, and no episodes of their own."""

    #: Whether the best answer is the guide's favourite too.
    is_imitated: bool

    @cached_property
    def variance(self) -> float:
        return pvariance(self.credit)

    @property
    def is_whole_episode(self) -> bool:
        return False


def survey(
    entry: TrainingTask, seed: int, trained_on: int, *, reward_alone: bool
) -> Guidance | None:
    """A task's guidance. It follows from the seed, so a resumed training finds the same again.

    There is none for a task that is one decision, or cannot be searched.
    """
    env = entry.task.env
    probes = entry.scenarios[:PROBES]
    if are_single_decisions(env, probes) or unsearchable(env, probes):
        return None
    is_heard = distributed.is_rank_zero()
    if is_heard:
        say("  The search first plays the task without the model, which can take minutes.")
    expert = None if reward_alone else env.scripts().expert
    guidance = find_guidance(env, entry.scenarios, seed, trained_on, expert)
    if is_heard:
        say(f"  After each answer, the search plays on by {guidance}.")
    return guidance


class Search(Ranking):
    def __init__(
        self,
        train: TrainSettings,
        chat: Chat,
        grammars: Grammars,
        steps: int,
        guidance: Mapping[str, Guidance | None],
        *,
        ranks_episodes: bool,
    ) -> None:
        super().__init__(train, chat, grammars, ranks_episodes=ranks_episodes)
        self._steps = steps
        #: By the task's name.
        self._guidance = guidance
        self._marks = LineMarks(chat, grammars.vocabulary_size)
        self._tokens: dict[tuple[str, str], tuple[int, ...] | None] = {}

    def collect(self, share: Share, policy: Policy) -> Turns:
        guidance = self._guidance[share.task.name]
        if guidance is None:
            return super().collect(share, policy)
        env = share.task.env
        seed = derive_seed(share.seed, share.number)
        progress = (share.number - 1) / self._steps

        def value(scenario: Scenario, actions: Sequence[str] | None = None) -> list[ValuedTurn]:
            rng = derive_rng(seed, scenario.id)
            return valued_turns(env, guidance, scenario, rng, actions, progress)

        played, valued = [], []
        if (share.number - 1) % PLAYS_EVERY == 0:
            played = share.task.play(jobs_for(distributed.own_share(share.choose()), seed), policy)
            for episode in played:
                valued += value(episode.scenario, episode.actions)
        else:
            spares = 0 if env.blocking else round(MOST_SPARES * hardening(guidance, progress))
            scenarios = share.choose(1 + spares)
            slots = [scenarios[first :: share.count] for first in range(share.count)]
            for slot in distributed.own_share(slots):
                valued += _enough_turns(map(value, slot))
        max_new_tokens = share.max_new_tokens or self._train.max_new_tokens
        examples = [self._example(turn, max_new_tokens) for turn in valued]
        return Turns([example for example in examples if example], played)

    def loss(self, examples: Sequence[Example], scores: TokenScores, totals: Totals) -> Loss:
        ranking = super().loss(examples, scores, totals)
        imitated_r = [
            row.whole and isinstance(example, SearchedTurn) and example.is_imitated
            for example in examples
            for row in example.rows
        ]
        imitation = imitation_loss((scores.logprobs_rt + scores.allowed_rt)[imitated_r])
        return replace(
            ranking, value=ranking.value + IMITATION_WEIGHT * imitation / totals.examples
        )

    def _example(self, valued: ValuedTurn, max_new_tokens: int) -> SearchedTurn | None:
        """The answers that the model could give, if it has room for them and they differ."""
        turn = valued.turn
        context = self._chat.prompt(turn)
        limit = self._chat.context_limit
        if limit and len(context) + max_new_tokens > limit:
            return None
        grammar = self._chat.grammar(turn, constrained=True)
        spelt = {text: self._spell(turn, grammar, text) for text in valued.values}
        answers = {
            text: tokens
            for text, tokens in spelt.items()
            if tokens and len(tokens) <= (turn.max_tokens or max_new_tokens)
        }
        values = [valued.values[text] for text in answers]
        if len(set(values)) < 2:
            return None
        rows = as_rows(answers, self._grammars.vocabulary_size).values()
        best = values.index(max(values))
        return SearchedTurn(
            # The form term is taken on the best answer.
            rows=tuple(
                replace(row, context=context, whole=place == best) for place, row in enumerate(rows)
            ),
            credit=tuple(value - values[best] for value in values),
            branches=(),
            marks=tuple(self._marks(turn, context, dict(zip(answers, values, strict=True)))),
            is_imitated=list(answers)[best] == valued.favourite,
        )

    def _spell(self, turn: Turn, grammar: str | None, text: str) -> tuple[int, ...] | None:
        """The answer's tokens, if the grammar allows them."""
        if grammar is None:
            return self._chat.answer_tokens(turn, text)
        if (grammar, text) not in self._tokens:
            if len(self._tokens) >= _CACHED_ANSWERS:
                self._tokens.clear()
            tokens = self._chat.answer_tokens(turn, text)
            is_allowed = self._grammars.masks(grammar, tokens) is not None
            self._tokens[grammar, text] = tokens if is_allowed else None
        return self._tokens[grammar, text]


def _enough_turns(walks: Iterable[list[ValuedTurn]]) -> list[ValuedTurn]:
    turns: list[ValuedTurn] = []
    for walk in walks:
        turns += walk
        if len(turns) >= ENOUGH_TURNS:
            break
    return turns

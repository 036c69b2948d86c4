"""GRPO: a scenario is played several times, and each episode is compared with its group."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from drillyard.core.metric_names import of_task
from drillyard.core.recipe.training import TrainSettings
from drillyard.core.rows import Cutoff, TokenRow
from drillyard.core.seeds import derive_seed
from drillyard.engine.trie import shared_size
from drillyard.envs.rollout.records import news
from drillyard.envs.task import Policy, Trajectory, Transition, jobs_for
from drillyard.train import distributed
from drillyard.train.batch_sampler import Share, task_of
from drillyard.train.exploration import HEATED_SHARE, are_alike, next_heat
from drillyard.train.history import TrainingHistory
from drillyard.train.losses import Loss, TokenScores, form_loss, grpo_loss, token_weights
from drillyard.train.method import Batch, Example, Method, Totals, totals_of
from drillyard.train.returns import Scaling, group_advantages, group_scales, is_flat
from drillyard.train.turn_credit import Course, Visit, turn_credits


@dataclass(frozen=True)
class Rollouts:
    played: Sequence[Trajectory]
    #: The seats whose turns are learnt from.
    seats: Container[str]
    task: str | None = None


@dataclass(frozen=True)
class Completion:
    """What one seat wrote and earned in an episode."""

    scenario: str
    seat: str
    sample: int
    earned: float | None
    rows: tuple[TokenRow, ...]
    #: One for each row.
    visits: tuple[Visit, ...]


#: The completions of one scenario and seat.
Group = Sequence[Completion]
#: A completion's scenario, seat and sample.
_Key = tuple[str, str, int]


class Grpo(Method[Rollouts]):
    def __init__(
        self, train: TrainSettings, steps: int, history: TrainingHistory, *, plain: bool = False
    ) -> None:
        """`history` grows with the training, which is to take that many `steps`.

        If it is `plain`, it is TRL's: one credit for an episode, and one temperature.
        """
        self._train = train
        self._trl = train.trl.with_defaults()
        self._steps = steps
        self._history = history
        self._is_plain = plain
        self._heat = 1.0
        self.needs_reference = train.trl.beta > 0
        self.temperature = train.trl.temperature
        self.cutoff = Cutoff(train.trl.top_p, train.trl.top_k, train.trl.min_p or 0.0)

    def begin_batch(self) -> None:
        steps = self._history.steps
        may_heat = not (self._is_plain or self._is_stopping())
        self._heat = 1.0
        if may_heat and 0 < len(steps) < HEATED_SHARE * self._steps:
            self._heat = next_heat(steps[-1])
        self.temperature = self._trl.temperature * self._heat

    def collect(self, share: Share, policy: Policy) -> Rollouts:
        task = share.task
        seed = derive_seed(share.seed, share.number)
        scenarios = share.choose()
        jobs = jobs_for(scenarios, seed, samples=self._train.group_size, every_seat=task.self_play)
        played = task.play(distributed.own_share(jobs), policy)
        return Rollouts(played, task.trained_seats, task_of(scenarios[0]))

    def credit(self, experience: Rollouts) -> Batch:
        """Compares episodes within a scenario and seat, and so within a role."""
        by_key: dict[tuple[str, str], list[Completion]] = defaultdict(list)
        for completion in distributed.gather(completions_of(experience.played, experience.seats)):
            by_key[completion.scenario, completion.seat].append(completion)
        groups = list(by_key.values())
        credits = self._credits(groups)
        form_is_due = self._form_is_due()

        examples = []
        by_completion = {}
        for group, own_credits in zip(groups, credits, strict=True):
            for completion, credit in zip(group, own_credits, strict=True):
                by_completion[completion.scenario, completion.seat, completion.sample] = credit
                rows = completion.rows
                # A group's episodes all have one form, so its first is enough.
                if form_is_due and completion is group[0]:
                    rows = tuple(replace(row, whole=row.constrained) for row in rows)
                examples.append(Example(rows, credit))
        returns = list(map(_returns_of, groups))
        comparisons = Totals(
            groups=len(returns),
            flat_groups=sum(map(is_flat, returns)),
            unscored=sum(group.count(None) for group in returns),
        )
        played = experience.played
        by_turn = {id(episode): _by_turn(episode, by_completion) for episode in played}
        metrics = {} if self._is_plain else self._exploration(experience.task, groups)
        outcome = Batch(totals=comparisons, played=played, turn_credit=by_turn, metrics=metrics)
        return self.batch(examples) + outcome

    def batch(self, examples: Sequence[Example]) -> Batch:
        """This process's share of the examples, which every process brings whole."""
        counted = list(examples)
        if self._trl.mask_truncated_completions:
            counted = [example for example in examples if not _is_truncated(example)]
        regularised = bool(self._trl.beta or self._train.entropy_bonus)
        active = [example for example in counted if _has_gradient(example, regularised=regularised)]
        return Batch(_own_share(active), replace(totals_of(counted), examples=len(examples)))

    def loss(self, examples: Sequence[Example], scores: TokenScores, totals: Totals) -> Loss:
        weights_rt = token_weights(
            scores,
            self._trl.loss_type,
            episodes=totals.examples,
            tokens=totals.tokens,
            max_new_tokens=self._train.max_new_tokens,
        )
        policy = grpo_loss(scores, weights_rt, self._trl, self._train.entropy_bonus)
        form_weight = self._train.form_weight / max(1, totals.form_tokens)
        return Loss(policy.value + form_weight * form_loss(scores.allowed_rt), policy.metrics)

    def couples_rows(self, *, first_iteration: bool, has_sampler_logprobs: bool) -> bool:
        trl = self._trl
        has_episode_ratio = trl.importance_sampling_level == "sequence" or trl.loss_type == "vespo"
        if not first_iteration:
            return has_episode_ratio
        # Every ratio is still 1, and only the correction for the sampler can join the turns.
        has_episode_correction = trl.vllm_importance_sampling_mode.startswith("sequence")
        return has_sampler_logprobs and (has_episode_ratio or has_episode_correction)

    def _credits(self, groups: Sequence[Group]) -> list[list[tuple[float, ...]]]:
        """The credit of each completion's rows. A flat group has none, and so costs no update."""
        scaling = self._trl.scale_rewards
        if not self._is_plain and any(len(done.rows) > 1 for group in groups for done in group):
            return _credits_by_turn(groups, scaling)
        advantages = group_advantages(list(map(_returns_of, groups)), scaling)
        return [
            [(advantage,) * len(done.rows) for done, advantage in zip(group, own, strict=True)]
            for group, own in zip(groups, advantages, strict=True)
        ]

    def _exploration(self, task: str | None, groups: Sequence[Group]) -> dict[str, float]:
        """The figures by which later batches are drawn.

        A flat group is stuck if its episodes are alike, unless nothing has ever earned more and
        something has earned less.
        """
        scored = [done for group in groups for done in group if done.earned is not None]
        if not scored:
            return {}
        best = max(done.earned or 0.0 for done in scored)
        [name] = of_task(task, {"best_reward": best})
        best_ever = max([best, *(step.get(name, best) for step in self._history.steps)])
        has_varied = any(step["flat_share"] < 1 for step in self._history.steps)
        stuck = sum(
            is_flat(_returns_of(group))
            and are_alike([tuple(row.sampled for row in done.rows) for done in group])
            and not (has_varied and is_flat([best_ever, *_returns_of(group)]))
            for group in groups
        )
        return of_task(task, {"best_reward": best, "stuck_groups": stuck}) | {"heat": self._heat}

    def _is_stopping(self) -> bool:
        return 2 * self._history.flat_streak() >= self._train.max_flat_steps

    def _form_is_due(self) -> bool:
        """Whether this batch has the form term.

        Learning the form from scratch makes a model surer of all its choices, which ends its
        exploring. So without a warm start, the term waits for the second half of the training, or
        until the training is about to stop.
        """
        train, history = self._train, self._history
        if not train.form_weight or self._heat > 1:
            return False
        had_warm_start = bool(train.warm_start_steps or train.warm_start_file)
        is_late = 2 * len(history.steps) >= self._steps
        return had_warm_start or is_late or self._is_stopping()


def completions_of(played: Sequence[Trajectory], seats: Container[str]) -> list[Completion]:
    """What each of these seats wrote and earned in each episode."""
    completions = []
    for episode in played:
        by_seat: dict[str, list[Transition]] = defaultdict(list)
        for transition in episode.transitions:
            by_seat[transition.turn.seat].append(transition)
        for seat, transitions in by_seat.items():
            if seat in seats:
                completions.append(_completion(episode, seat, transitions))
    return completions


def _completion(episode: Trajectory, seat: str, transitions: Sequence[Transition]) -> Completion:
    rows, visits = [], []
    for transition in transitions:
        row = transition.answer.row
        if row:
            # The last step's reward is part of the return, and may be costly to work out.
            is_last = transition is transitions[-1]
            reward = 0.0 if is_last else sum(transition.rewards.values())
            rows.append(row)
            visits.append(Visit(derive_seed(news(transition.turn)), hash(row.context), reward))
    earned = episode.seat_return(seat)
    return Completion(episode.scenario.id, seat, episode.sample, earned, tuple(rows), tuple(visits))


def _returns_of(group: Group) -> list[float | None]:
    return [completion.earned for completion in group]


def _credits_by_turn(groups: Sequence[Group], scaling: Scaling) -> list[list[tuple[float, ...]]]:
    courses = [
        Course(done.scenario, done.seat, done.visits, done.earned)
        for group in groups
        for done in group
        if done.earned is not None
    ]
    found = iter(turn_credits(courses))
    returns = list(map(_returns_of, groups))
    credits = []
    for group, own, scale in zip(groups, returns, group_scales(returns, scaling), strict=True):
        factor = 0.0 if is_flat(own) else 1 / scale
        unscaled = [
            np.zeros(len(done.rows)) if done.earned is None else next(found) for done in group
        ]
        credits.append([tuple((factor * credit_t).tolist()) for credit_t in unscaled])
    return credits


def _by_turn(episode: Trajectory, credits: Mapping[_Key, Sequence[float]]) -> list[float | None]:
    """The credit of each of the episode's turns that is learnt from."""
    seats = {transition.turn.seat for transition in episode.transitions}
    keys = {seat: (episode.scenario.id, seat, episode.sample) for seat in seats}
    left = {seat: iter(credits.get(key, ())) for seat, key in keys.items()}
    return [
        next(left[transition.turn.seat], None) if transition.answer.row else None
        for transition in episode.transitions
    ]


def _is_truncated(example: Example) -> bool:
    return not all(row.finished for row in example.rows)


def _has_gradient(example: Example, *, regularised: bool) -> bool:
    if any(row.whole for row in example.rows):  # The form term scores forced tokens too.
        return True
    had_choice = any(len(row.choices) for row in example.rows)
    return had_choice and (regularised or any(example.credit))


def _own_share(examples: Sequence[Example]) -> Sequence[Example]:
    """This process's examples, cut so that all processes compute about as many tokens."""
    if distributed.size() == 1:
        return examples
    ordered = sorted(examples, key=lambda example: example.rows[0].needed())
    needed = [[row.needed() for row in example.rows] for example in ordered]
    alone = [shared_size(sequences) for sequences in needed]
    following = [0] + [
        shared_size(needed[index] + needed[index + 1]) - alone[index]
        for index in range(len(needed) - 1)
    ]
    stretches = distributed.balanced(alone, following, distributed.size())
    return [ordered[index] for index in stretches[distributed.rank()]]

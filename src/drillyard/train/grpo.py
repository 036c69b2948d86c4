"""GRPO: a scenario is played several times, and each episode is compared with its group."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from drillyard.core.metric_names import of_task
from drillyard.core.recipe.training import TrainSettings
from drillyard.core.rows import Cutoff
from drillyard.core.seeds import derive_seed
from drillyard.engine.trie import shared_size
from drillyard.envs.task import Policy, Trajectory, jobs_for
from drillyard.train import distributed
from drillyard.train.batch_sampler import Share, task_of
from drillyard.train.completions import (
    Completion,
    Group,
    completions_of,
    credit_by_turn,
    credits_of,
    returns_of,
)
from drillyard.train.exploration import HEATED_SHARE, are_alike, next_heat
from drillyard.train.history import TrainingHistory
from drillyard.train.losses import Loss, TokenScores, form_loss, grpo_loss, token_weights
from drillyard.train.method import Batch, Example, Method, Totals, totals_of
from drillyard.train.returns import is_flat


@dataclass(frozen=True)
class Rollouts:
    played: Sequence[Trajectory]
    #: The seats whose turns are learnt from.
    seats: Container[str]
    task: str | None = None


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
        credits = credits_of(groups, self._trl.scale_rewards, by_turn=not self._is_plain)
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
        returns = list(map(returns_of, groups))
        comparisons = Totals(
            groups=len(returns),
            flat_groups=sum(map(is_flat, returns)),
            unscored=sum(group.count(None) for group in returns),
        )
        played = experience.played
        by_turn = {id(episode): credit_by_turn(episode, by_completion) for episode in played}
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
            is_flat(returns_of(group))
            and are_alike([tuple(row.sampled for row in done.rows) for done in group])
            and not (has_varied and is_flat([best_ever, *returns_of(group)]))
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

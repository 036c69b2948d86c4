"""The form steps, which end a training whose model still needs its grammar.

The model answers training scenarios greedily under the grammar, and then imitates those answers
without it. A larger form term during training would do the same, but it costs a small model much of
its skill.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from drillyard.core.progress import progress, say
from drillyard.core.recipe.training import TrainSettings
from drillyard.core.rows import TokenRow
from drillyard.core.scenario import Scenario
from drillyard.core.seeds import derive_rng, derive_seed
from drillyard.engine.base import Engine
from drillyard.engine.models.hardware import release_memory
from drillyard.envs.task import Task, Transition, jobs_for
from drillyard.train import distributed
from drillyard.train.batch_sampler import TrainingTask, batch_of, shares_of
from drillyard.train.drift import DriftTerm
from drillyard.train.learner import Learner
from drillyard.train.loop import Loop
from drillyard.train.method import Batch
from drillyard.train.optimiser import Optimiser
from drillyard.train.sft import Sft

MOST_STEPS = 100
#: A step takes as many turns as `train.scenarios_per_step`, and at least so many.
LEAST_BATCH = 8
#: The episodes that are played, in batches, and how many of those the first look takes.
BATCHES = 8
FIRST_BATCHES = 2
#: Of long episodes, only so many are played as make up about this number of turns.
ENOUGH_TURNS = 256
#: This share of the turns may lack the form. It is half of what the gate lets be invalid.
TOLERATED = 0.01
#: Each turn that lacks the form is taught beside up to so many that have it, to keep their choices.
SOUND_PER_LACKING = 3
#: The nats by which an allowed token must lead every forbidden one, to win on unseen scenarios too.
LEAST_LEAD = 1.0
#: With this lead throughout the first look, no more episodes are played.
SAFE_LEAD = 3.0
#: The share of the model's choices that may change. Among many tokens of free text, a few are ties.
MOST_CHANGED = 0.02
#: A few steps at the warm start's rate undo what a short training has taught. So the rate begins
#: far below it, and grows only while the form is lacking. It falls while the steps only restore
#: the model's choices.
FIRST_RATE_SHARE = 0.01
RATE_GROWTH = 1.2
RATE_DECAY = 0.7

Verdict = TypeVar("Verdict")
_Scenarios = Sequence[tuple[Task, Sequence[Scenario]]]


@dataclass(frozen=True)
class _Answer:
    #: In the tokens that are taught.
    row: TokenRow
    #: The least lead of the allowed tokens, in the tokens that were sampled.
    lead: float


def teach_form(
    learner: Learner,
    tasks: Sequence[TrainingTask],
    train: TrainSettings,
    drift: DriftTerm | None = None,
) -> int:
    """Trains until the model keeps to the grammar unaided, and returns the number of steps.

    Every process must call it.
    """
    rows = _rows_to_teach(learner, tasks, train)
    if not rows:
        return 0
    release_memory()  # The method's optimiser must go before another comes.
    sft = Sft(learner.chat, learner.settings.seed)
    loop = Loop(learner, sft, Optimiser.for_imitation(learner), drift)
    batches = _unsound_batches(learner.engine, sft, rows, train)
    steps = 0
    with progress("form steps, at most", MOST_STEPS) as advance:
        for step in loop.run(batches, MOST_STEPS):
            steps = step.number
            advance(note=f"loss {step.metrics['loss']:.3f}")
    if distributed.is_rank_zero():
        say(
            f"  The model still leant on the grammar, so it took {steps} steps on its own answers "
            "without it."
        )
    return steps


def _rows_to_teach(
    learner: Learner, tasks: Sequence[TrainingTask], train: TrainSettings
) -> list[TokenRow]:
    """The model's own answers under the grammar, unless it gives them without that too."""
    answers = _own_answers(learner, tasks, train)
    lacking = [answer.row for answer in answers if answer.lead < LEAST_LEAD]
    if len(lacking) <= TOLERATED * len(answers):
        return []
    sound = [answer.row for answer in answers if answer.lead >= LEAST_LEAD]
    kept = max(SOUND_PER_LACKING * len(lacking), BATCHES * _batch_size(train) - len(lacking))
    return lacking + derive_rng(learner.settings.seed, "sound").sample(sound, min(kept, len(sound)))


def _own_answers(
    learner: Learner, tasks: Sequence[TrainingTask], train: TrainSettings
) -> list[_Answer]:
    seed = derive_seed(learner.settings.seed, "form")
    first, others = [], []
    for share in shares_of(tasks, BATCHES * _batch_size(train), seed, 1):
        chosen = share.choose()
        first_count = max(1, share.count * FIRST_BATCHES // BATCHES)
        looked_at = chosen[:first_count]
        if _agreed(any(_may_have_schema(share.task, scenario) for scenario in looked_at)):
            first.append((share.task, looked_at))
            others.append((share.task, chosen[first_count:]))
    answers = _play(learner, first, train.max_new_tokens) if first else []
    if all(answer.lead >= SAFE_LEAD for answer in answers):
        return answers
    # So many times the first look's episodes would make up the turns that are missing.
    multiple = max(0, max(ENOUGH_TURNS, BATCHES * _batch_size(train)) / len(answers) - 1)
    further = [
        (task, rest[: round(multiple * len(looked_at))])
        for (task, looked_at), (_, rest) in zip(first, others, strict=True)
    ]
    return answers + _play(learner, further, train.max_new_tokens)


def _batch_size(train: TrainSettings) -> int:
    return max(LEAST_BATCH, train.scenarios_per_step)


def _unsound_batches(
    engine: Engine, sft: Sft, answers: Sequence[TokenRow], train: TrainSettings
) -> Iterator[Batch]:
    """The batches that lack the form or are no longer the model's own, until none in turn is."""
    highest_rate = max(train.warm_start_learning_rate, train.learning_rate)
    rate = FIRST_RATE_SHARE * highest_rate
    batches_in_epoch = max(1, len(answers) // _batch_size(train))
    sound_batches = 0
    for number in count(1):
        if sound_batches == batches_in_epoch:
            return
        rows = batch_of(answers, _batch_size(train), sft.seed, number)
        fit = engine.fit(rows)
        choices = sum(len(row.choices) for row in rows)
        lacks_form = _agreed(fit.least_lead < LEAST_LEAD)
        has_changed = _agreed(fit.changed > MOST_CHANGED * choices)
        if not (lacks_form or has_changed):
            sound_batches += 1
            continue
        sound_batches = 0
        unconstrained = [TokenRow(row.context, row.sampled) for row in distributed.own_share(rows)]
        yield replace(sft.credit(unconstrained), learning_rate=rate)
        rate = min(highest_rate, rate * (RATE_GROWTH if lacks_form else RATE_DECAY))


def _may_have_schema(task: Task, scenario: Scenario) -> bool:
    """An agent's first request says nothing about its later ones."""
    turn = task.first_turn(scenario)
    return turn is not None and (turn.schema is not None or turn.request is not None)


def _play(learner: Learner, chosen: _Scenarios, max_new_tokens: int) -> list[_Answer]:
    """The turns of greedy play that the grammar brought to an end. No reward is called."""
    engine = learner.engine
    policy = learner.policy(engine, max_new_tokens)
    played = []
    engine.reset_cache()
    with learner.in_step(engine):
        for task, scenarios in chosen:
            jobs = jobs_for(distributed.own_share(scenarios), learner.settings.seed)
            played += task.play(jobs, policy, scored=False)
    engine.reset_cache()
    pairs = distributed.gather(
        (row, _in_usual_tokens(learner, transition, max_new_tokens) or row)
        for episode in played
        for transition in episode.transitions
        if (row := transition.answer.row)
        if row.constrained and row.finished and transition.turn.schema is not None
    )
    leads = _agreed(engine.fit([sampled for sampled, _ in pairs]).leads)
    return [_Answer(taught, lead) for (_, taught), lead in zip(pairs, leads, strict=True)]


def _in_usual_tokens(
    learner: Learner, transition: Transition, max_new_tokens: int
) -> TokenRow | None:
    """The answer as the tokenizer would cut it.

    A grammar can force a word into pieces that no model would write.
    """
    chat, turn = learner.chat, transition.turn
    grammar = chat.grammar(turn, constrained=True)
    if grammar is None or transition.answer.reasoning:
        return None
    tokens = chat.answer_tokens(turn, transition.answer.text)
    masks = learner.engine.grammars.masks(grammar, tokens)
    if masks is None or len(tokens) > max_new_tokens:
        return None
    return TokenRow(chat.prompt(turn), tokens, masks)


def _agreed(verdict: Verdict) -> Verdict:
    """The first process's verdict. Rounding may give another a different one."""
    return distributed.from_leader(verdict, distributed.size())

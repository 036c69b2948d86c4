"""Why a model has gained too little on a task, from its training and from what it does.

One fault brings on others: a rate that is too high ends in a constant answer, and that in flat
groups. So each list is in the order in which faults follow from each other.
"""

import re
from collections.abc import Callable, Sequence
from statistics import fmean

from drillyard.core.intervals import figure
from drillyard.core.rendering.calls import is_reply
from drillyard.release.explanation.reason import Reason, amount, listed, read_first
from drillyard.release.explanation.records import TaskRecords
from drillyard.storage.behaviour import ALWAYS, ANSWER, Behaviour
from drillyard.storage.records.promotion import FIXED_CHOICES
from drillyard.storage.records.scores import Scoreboard
from drillyard.storage.records.transcripts import Transcript
from drillyard.train.alarms import CUT_OFF_SHARE, Alarm, began_to_ramble, lost_entropy, series
from drillyard.train.remedies import RATE, WARM_START_RATE, Remedy

#: Flat groups explain a run if they are this share of all.
MOST_GROUPS = 0.8
#: A model within this share of the way from blind play to the best has learnt the task.
_NEARLY_ALL = 0.95
#: A choice should vary if a better player makes its commonest one by this share less often.
_MORE_VARIED = 0.05
#: The end of an answer that goes round in a circle.
_LOOP = re.compile(r"(.{1,10})\1{3,}.{0,9}$", re.DOTALL)

Test = Callable[[TaskRecords, Scoreboard], Reason | None]


def fault_of(task: TaskRecords) -> Reason | None:
    """A fault that is plain enough to be the verdict's reason."""
    if task.board is None or has_mastered(task, task.board):
        return None
    tests = (_rate, _cut_off, _flat_from_the_start, _no_tools, _constant, _flat, _invalid, _overfit)
    return _first(task, tests)


def shortfall_of(task: TaskRecords) -> Reason | None:
    """What held back a training that has no such fault, if it is no better than blind play."""
    if task.board is None or _has_skill(task.board):
        return None
    return _first(task, (_too_easy, _warm_start, _by_reward_curve))


def cut_off_in(task: TaskRecords) -> Reason | None:
    return _first(task, [_cut_off]) if task.board else None


def has_mastered(task: TaskRecords, board: Scoreboard) -> bool:
    """Whether the model earns nearly all that any play is known to, which blind play does not."""
    means = {name: score.mean for name, score in board.heldout.items() if score.mean is not None}
    known = task.check.extreme_returns if task.check else ()
    top = means.get("expert", max(known, default=None))
    own, floor = means.get(board.subject), means.get("blind", min(known, default=None))
    if own is None or top is None or floor is None:
        return False
    return top > floor and own >= floor + _NEARLY_ALL * (top - floor)


def _first(task: TaskRecords, tests: Sequence[Test]) -> Reason | None:
    assert task.board is not None
    return next(filter(None, (test(task, task.board) for test in tests)), None)


# Faults of the training.


def _rate(task: TaskRecords, board: Scoreboard) -> Reason | None:
    remedies, steps = task.remedies, task.steps
    training = task.run.training
    losses = training.warm_start_losses if training else []
    outcome = _habit(task) or "it has not learnt the task"
    has_diverged = bool(losses) and not losses[-1] <= losses[0]
    is_lost = remedies.is_ruinous(WARM_START_RATE) or has_diverged
    if losses and is_lost and remedies.is_high(WARM_START_RATE) and not _start_has_skill(board):
        return Reason(
            f"the warm start's learning rate of {remedies.rate(WARM_START_RATE):g} is too high",
            remedies.lower_rate(WARM_START_RATE),
            f"Its loss went from {losses[0]:.3g} to {losses[-1]:.3g}, and {outcome}.",
        )
    if not steps:
        return None

    change = board.differences.get("start")
    fall = _alarm(task, "not finite", "fall")
    is_undone = change is not None and change.below(0)
    has_broken = began_to_ramble(steps) and not _has_skill(board)
    if is_undone and change:
        detail = f"Training lowered the held-out return by {amount(change.mean)}, and {outcome}."
    elif fall:
        detail = f"At step {fall.step}, {fall.finding}."
    else:
        detail = f"After {len(steps)} steps at that rate, {outcome}."
    if remedies.is_ruinous() or (remedies.is_high() and (is_undone or fall or has_broken)):
        clause = f"the learning rate of {remedies.rate(RATE):g} is too high"
        return Reason(clause, remedies.lower_rate(), detail)
    if remedies.is_high() and lost_entropy(steps) and _habit(task):
        clause = f"{outcome}, since it collapsed at too high a learning rate, {remedies.rate():g}"
        return Reason(clause, remedies.lower_rate())
    if is_undone and remedies.rate() > remedies.default_rate():
        clause = f"training made it worse, so its learning rate of {remedies.rate():g} is too high"
        return Reason(clause, remedies.lower_rate(), detail)
    if is_undone and change and not _habit(task):
        return Reason(f"training made it worse, by {amount(change.mean)}", remedies.lower_rate())
    return None


def _cut_off(task: TaskRecords, board: Scoreboard) -> Reason | None:
    episodes = task.behaviour.episodes
    cut = [episode for episode in episodes if any(turn.cut_off for turn in episode.turns)]
    share = len(cut) / max(1, len(episodes))
    limit = task.remedies.train.max_new_tokens
    if share >= CUT_OFF_SHARE:
        is_harmless = _has_skill(board) and fmean(episode.failed for episode in cut) < 0.5
        if is_harmless or _only_talks(task):
            return None
        return _of_cut_answers(task, cut, share)
    late = series(task.steps[len(task.steps) // 2 :], "truncated_rate")
    if late and fmean(late) > 0.5 and not (_has_skill(board) or _only_talks(task)):
        clause = f"{fmean(late):.0%} of its answers in training were cut off at {limit} tokens"
        return Reason(clause, task.remedies.longer_answers())
    return None


def _of_cut_answers(task: TaskRecords, cut: Sequence[Transcript], share: float) -> Reason:
    remedies = task.remedies
    limit = remedies.train.max_new_tokens
    clause = f"its answers are cut off at {limit} tokens, in {share:.0%} of the episodes"
    ends = [turn.answer[-40:] for episode in cut for turn in episode.turns if turn.cut_off]
    detail = f"One ends in {ends[0]!r}."
    remedy = remedies.longer_answers()
    if fmean(bool(_LOOP.search(end)) for end in ends) > 0.5:
        taught = remedies.from_the_expert() or remedies.longer_training()
        detail += " Most repeat themselves, so more room alone will not do."
        settings = {**(taught.settings or {}), **(remedy.settings or {})}
        remedy = Remedy(f"{taught.sentence} {remedy.sentence}", settings)
    return Reason(clause + _so_flat(task), remedy, detail)


def _flat_from_the_start(task: TaskRecords, board: Scoreboard) -> Reason | None:
    first = [] if _only_talks(task) else series(task.steps[:2], "flat_share")
    reason = _flat(task, board) if first and fmean(first) >= MOST_GROUPS else None
    if reason and board.heldout[board.subject].invalid_rate > 0.5:
        return Reason(reason.clause, _valid_answers(task), reason.detail)
    return reason


def _flat(task: TaskRecords, board: Scoreboard) -> Reason | None:
    shares = series(task.steps, "flat_share")
    gain = board.differences.get("start")
    if not shares or fmean(shares) < MOST_GROUPS or (_has_skill(board) and gain and gain.above(0)):
        return None
    entropies = series(task.steps, "entropy")
    clause = f"{fmean(shares):.0%} of the groups in training were flat, so it had nothing to learn"
    detail = "A group is flat when all its answers to a scenario earn the same."
    habit = _habit(task)
    if habit:
        clause += f", and {habit}"
    return Reason(clause, task.remedies.unflatten(fmean(entropies) if entropies else None), detail)


def _so_flat(task: TaskRecords) -> str:
    """The end of a clause, where its fault has left training nothing to learn from."""
    share = fmean(series(task.steps, "flat_share") or [0.0])
    return f", and {share:.0%} of the groups in training were flat" if share >= MOST_GROUPS else ""


def _overfit(task: TaskRecords, board: Scoreboard) -> Reason | None:
    alarm = _alarm(task, "overfit")
    if alarm is None:
        return None
    clause = "it has learnt its training scenarios by heart"
    return Reason(clause, alarm.remedy, f"At step {alarm.step}, {alarm.finding}.")


# Faults of the model's play.


def _no_tools(task: TaskRecords, board: Scoreboard) -> Reason | None:
    clause = _skipping(task)
    if clause is None:
        return None
    remedies = task.remedies
    required = None
    if _only_talks(task):
        clause += _so_flat(task)
        required = remedies.required_calls()
    if required:
        remedy = required
    elif remedies.train.warm_start_file and not task.steps:
        remedy = Remedy("Show those calls in the warm start's examples, and run it again.")
    else:
        remedy = remedies.from_the_expert() or remedies.more_exploring()
    return Reason(clause, remedy, _since(task))


def _constant(task: TaskRecords, board: Scoreboard) -> Reason | None:
    clause = _repeating(task)
    if clause is None:
        return None
    remedies = task.remedies
    if board.heldout[board.subject].invalid_rate > 0.5:
        return Reason(f"{clause}, which is invalid", _valid_answers(task))
    if task.steps and _is_unchanged(task):
        return Reason(f"{clause}, as it did before training", remedies.longer_training())
    return Reason(clause, remedies.more_exploring(), _since(task))


def _invalid(task: TaskRecords, board: Scoreboard) -> Reason | None:
    share = board.heldout[board.subject].invalid_rate
    if share <= 0.5:
        return None
    turns = (turn for episode in task.behaviour.episodes for turn in episode.turns)
    note = next((turn.note for turn in turns if turn.note), "")
    detail = f"One is refused with: {note[:200]}" if note else ""
    return Reason(f"{share:.0%} of its answers are invalid", _valid_answers(task), detail)


def _valid_answers(task: TaskRecords) -> Remedy:
    return task.remedies.from_the_expert() or read_first(
        "Read why they are invalid. Then give the task a schema, or a warm start with examples."
    )


def _habit(task: TaskRecords) -> str | None:
    return _skipping(task) or _repeating(task)


def _skipping(task: TaskRecords) -> str | None:
    """A clause that names the tools which it should call and does not."""
    own = task.behaviour
    if not own.has_enough_scenarios or _is_mostly_invalid(own):
        return None
    # Earlier releases did not store which tools were offered.
    known = (name for played in task.behaviours.values() for name in played.tool_shares)
    shares = dict.fromkeys(known, 0.0) | own.tool_shares
    skipped = [name for name, share in shares.items() if share <= 1 - ALWAYS]
    better = _better_player(task)
    if better:
        skipped = [name for name in shares if better.tool_shares.get(name, 0) - shares[name] >= 0.5]
    elif not (_is_blind(task) and own.decides_unseen):
        return None
    if not skipped:
        return None
    skips = f"it skips the {'tools' if skipped[1:] else 'tool'} {listed(skipped, 'and')}"
    if own.fixed_sequence:
        return f"{skips}, and {_always(own).removeprefix('it ')}"
    return f"{skips} in {1 - max(shares[name] for name in skipped):.0%} of the episodes"


def _repeating(task: TaskRecords) -> str | None:
    """A clause that names its constant decision, if that ought to vary."""
    own, better = task.behaviour, _better_player(task)
    if own.fixed_sequence:
        return _always(own)
    for place, habit in own.fixed_choices.items():
        if better:
            matters = (better.share_of_commonest(place) or 1.0) < habit.share - _MORE_VARIED
        else:
            matters = _is_blind(task) and place in own.last_places
        if matters:
            what = habit.text if place == ANSWER else f"{place}={habit.text}"
            return f"it {_how_often(habit.share)} chooses {what}"
    return None


def _always(own: Behaviour) -> str:
    habit = own.sequences[0]
    verb = "plays" if any(own.tool_shares.values()) or "→" in habit.text else "answers"
    return f"it {_how_often(habit.share)} {verb} {habit.text}"


def _how_often(share: float) -> str:
    return "always" if share == 1 else f"nearly always ({share:.0%})"


def _since(task: TaskRecords) -> str:
    collapse = _alarm(task, "collapse")
    return f"Training had collapsed to that by step {collapse.step}." if collapse else ""


def _better_player(task: TaskRecords) -> Behaviour | None:
    """The expert, or else a model that earns clearly more. Its play shows what ought to vary."""
    board = task.board
    assert board is not None
    losses = {name for name, gain in board.differences.items() if gain.below(0)}
    decision = task.run.decision
    for test in decision.comparisons if decision else ():
        if test.stage == "trial" and "champion" in test.rival and test.gain.below(0):
            losses.add("champion")
    for name in ("expert", "champion", "start"):
        played = task.behaviours.get(name)
        if name in losses and played and played.has_enough_scenarios:
            return played
    return None


def _only_talks(task: TaskRecords) -> bool:
    """Whether it writes prose where it should call tools, so that more room would not help."""
    turns = [turn for episode in task.behaviour.episodes for turn in episode.turns]
    return bool(_skipping(task)) and fmean(is_reply(turn.answer) for turn in turns) >= ALWAYS


def _is_mostly_invalid(own: Behaviour) -> bool:
    """Such answers may be attempts at calls."""
    return fmean(turn.valid for episode in own.episodes for turn in episode.turns) < 0.5


def _is_unchanged(task: TaskRecords) -> bool:
    start = task.behaviours.get("start")
    before = start.fixed_sequence if start else None
    return before is not None and before.text == task.behaviour.sequences[0].text


def _is_blind(task: TaskRecords) -> bool:
    """Whether nothing shows that it decides by what a scenario says."""
    assert task.board is not None
    decision = task.run.decision
    tests = decision.comparisons if decision else ()
    failed = [test for test in tests if not test.passed and (test.task or task.key) == task.key]
    return not _has_skill(task.board) or any(
        test.rival == FIXED_CHOICES or "blind" in test.rival or "legal" in test.rival
        for test in failed
    )


# A training without such faults.


def _too_easy(task: TaskRecords, board: Scoreboard) -> Reason | None:
    gain = board.differences.get("base")
    if not has_mastered(task, board) or gain is None or gain.above(0):
        return None
    remedy = read_first("Make the task harder, or use the base model as it is.", "--policy base")
    return Reason("the base model solves the task already, so nothing was left to learn", remedy)


def _warm_start(task: TaskRecords, board: Scoreboard) -> Reason | None:
    training, train = task.run.training, task.remedies.train
    losses = training.warm_start_losses if training else []
    teaches_skill = train.warm_start_file or train.warm_start_from == "expert"
    if not losses or (task.steps and (_start_has_skill(board) or not teaches_skill)):
        return None
    clause = (
        f"the warm start has taught it too little: in {len(losses)} steps its loss went from "
        f"{losses[0]:.3g} to {losses[-1]:.3g}"
    )
    detail = "A model learns an answer's form first, and may then guess for a hundred steps."
    settings = {"train.warm_start_steps": max(60, 3 * len(losses))}
    return Reason(clause, Remedy("Give the warm start more steps.", settings), detail)


def _by_reward_curve(task: TaskRecords, board: Scoreboard) -> Reason | None:
    remedies = task.remedies
    rewards = series(task.steps, "reward")
    if not rewards:
        return None
    third = max(1, len(rewards) // 3)
    early, late = rewards[:third], rewards[-third:]
    change = f"from {figure(fmean(early))} to {figure(fmean(late))} in {len(task.steps)} steps"
    if third < 2 or min(late) <= fmean(early):
        clause = f"its reward in training went {change}, which is within the noise"
        return Reason(clause, remedies.from_the_expert() or remedies.longer_training())
    if min(late) > (board.heldout[board.subject].high or 0.0):
        clause = f"its gain in training, {change}, does not show on held-out scenarios"
        return Reason(clause, remedies.more_scenarios())
    return Reason(f"its reward in training was still rising, {change}", remedies.longer_training())


def _has_skill(board: Scoreboard) -> bool:
    """Whether the model beats the base model, and all play that does not read the prompt."""
    rivals = ("base", "blind", "random")
    return all(gain.above(0) for name, gain in board.differences.items() if name in rivals)


def _start_has_skill(board: Scoreboard) -> bool:
    start = board.heldout.get("start")
    rivals = [board.heldout[name].high for name in ("base", "blind") if name in board.heldout]
    return start is not None and all((start.mean or 0.0) > (high or 0.0) for high in rivals)


def _alarm(task: TaskRecords, *kinds: str) -> Alarm | None:
    return next((alarm for alarm in task.alarms if alarm.kind in kinds), None)

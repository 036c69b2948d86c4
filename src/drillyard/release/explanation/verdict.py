"""A run's verdict: what happened, the one reason that decided it, and the next step."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from drillyard.core.credentials import redact
from drillyard.release.explanation import causes
from drillyard.release.explanation.gate_tests import (
    lacks_scenarios,
    loses_a_task,
    reason_of,
    task_of,
)
from drillyard.release.explanation.reason import (
    Reason,
    amount,
    as_clause,
    as_sentence,
    listed,
    rival_name,
)
from drillyard.release.explanation.records import RunRecords, TaskRecords
from drillyard.storage.records.check import Finding
from drillyard.storage.records.explanation import Explanation
from drillyard.storage.records.promotion import Comparison, Decision
from drillyard.storage.records.steps import Step
from drillyard.train.remedies import Remedy

#: The recipe as the user named it, and then each `KEY=VALUE` that changed it.
Invocation = Sequence[str]

_GAIN_STAGES = ("trial", "start", "confirmation")
_MOST_FAILURE_LINES = 40
#: What the merge and the samplers say of weights that have left the range of their numbers.
_OVERFLOW = re.compile(r"is not finite in |probability tensor contains")


def verdict_of(
    run: RunRecords, invocation: Invocation = (), failure: str | None = None
) -> Explanation:
    """The verdict that the gate's step stored, or else one from the records. `failure` ended it."""
    stored = run.decision.explanation if run.decision else None
    if stored and not failure:
        return stored
    commands = _Commands(run, invocation)
    if any(task.check and task.check.refused for task in run.trained):
        verdict = _refused(run, commands)
    elif failure:
        verdict = _stopped(run, commands, failure)
    elif run.decision is None:
        verdict = _unfinished(run, commands)
    else:
        verdict = _decided(run, commands, run.decision)
    alarms = [task.labelled(str(alarm)) for task in run.trained for alarm in task.alarms]
    if run.training and run.training.stopped:
        alarms.append(run.training.stopped)
    return _without_secrets(verdict.model_copy(update={"alarms": alarms}))


class _Commands:
    """The commands that go on from a run."""

    def __init__(self, run: RunRecords, invocation: Invocation) -> None:
        self._run = run
        self._recipe, *self._assignments = invocation or ["RECIPE"]

    def again(self, verb: str = "run", changes: Sequence[str] = ()) -> str:
        changed = {change.partition("=")[0] for change in changes}
        kept = [given for given in self._assignments if given.partition("=")[0] not in changed]
        # A task that the champion has learnt is to be put back.
        guarded = {f"tasks.{key}=null" for key in self._run.tasks}
        words = ["drillyard", verb, self._recipe]
        for assignment in (*kept, *changes):
            if assignment not in guarded:
                words += ["--set", assignment]
        return shlex.join(words)

    def show(self, options: str = "", task: TaskRecords | None = None) -> str:
        of_task = f"--task {task.key}" if task and task.key else ""
        return " ".join(filter(None, ["drillyard show", self._run.run_id[:8], of_task, options]))

    def of(self, remedy: Remedy, task: TaskRecords) -> str:
        if remedy.settings is None:
            return self.show(remedy.reading, task)
        return self.again(changes=remedy.assignments)


# A run that the gate has not decided.


def _refused(run: RunRecords, commands: _Commands) -> Explanation:
    findings = [
        (task, finding)
        for task in run.trained
        if task.check and task.check.refused
        for finding in task.check.by_gravity
    ]
    task, worst = findings[0]
    clause = _exploit(worst) + (f" in {task.key}" if task.key else "")
    return Explanation(
        tone="bad",
        headline=f"Refused by the reward check: {clause}.",
        details=["So nothing was trained."],
        advice="Mend the task as the first finding says, and check it again.",
        command=commands.again("check"),
        failed=[
            task.labelled(f"{finding.check}: {finding.message}")
            for task, finding in findings
            if finding.severity == "error" or finding.beats_expert
        ],
    )


def _exploit(finding: Finding) -> str:
    answer, score, expert = finding.answer, finding.score, finding.expert
    if answer is None or score is None or expert is None or score < expert:
        return f"{as_clause(finding.message)} ({finding.check})"
    start = repr(answer[:60]) + ("…" if answer[60:] else "")
    return f"the answer {start} earns {score:.3g}, and the expert {expert:.3g} ({finding.check})"


def _stopped(run: RunRecords, commands: _Commands, failure: str) -> Explanation:
    step = next((step for step in Step if step not in run.steps), Step.PROMOTE)
    lines = failure.strip().splitlines()[:_MOST_FAILURE_LINES] or ["no reason was given"]
    if failure == KeyboardInterrupt.__name__:
        lines = ["it was interrupted"]
    clause = as_clause(lines[0])[:300]
    remedies = run.trained[0].remedies
    if step is not Step.CHECK and remedies.is_high() and _OVERFLOW.search(failure):
        remedy = remedies.lower_rate()
        cause = f"the learning rate of {remedies.rate():g} is too high, and the weights overflowed"
        return Explanation(
            tone="bad",
            headline=f"Stopped at its {step} step: {cause}.",
            details=lines,
            advice=remedy.sentence,
            command=commands.of(remedy, run.trained[0]),
        )
    is_all = len(lines) == 1 and len(lines[0]) <= len(clause) + 1
    return Explanation(
        tone="bad",
        headline=f"Stopped at its {step} step: {clause}.",
        details=[] if is_all else lines,
        advice="Once that is put right, the same command resumes.",
        command=commands.again(),
    )


def _unfinished(run: RunRecords, commands: _Commands) -> Explanation:
    changes = []
    # With only a warm start, `start` is the trained model itself.
    before = "start" if run.recipe.train.steps else "base"
    for task in run.trained:
        change = task.board.differences.get(before) if task.board else None
        if change:
            changes.append(f"{change} on {task.key}" if task.key else str(change))
    last = list(run.steps)[-1] if run.steps else None
    headline = f"Not judged yet: it has come as far as its {last} step" if last else "Not begun"
    if changes:
        headline += f", and training changed the held-out return by {listed(changes, 'and')}"
    return Explanation(
        tone="neutral",
        headline=f"{headline}.",
        advice="Run the remaining steps. Those that are done are reused.",
        command=commands.again(),
    )


# A decision.


def _decided(run: RunRecords, commands: _Commands, decision: Decision) -> Explanation:
    tests = decision.comparisons
    is_champion = decision.champion_uri == decision.model_uri
    if is_champion or decision.awaits_approval:
        verdict = _won(run, decision)
    elif tests:
        verdict = _declined(run, commands, [test for test in tests if not test.passed])
    else:
        verdict = _unplayed(commands, decision)
    return verdict.model_copy(
        update={
            "failed": verdict.failed or [test.reason for test in tests if not test.passed],
            "passed": [test.reason for test in tests if test.passed],
            "limits": [reason for reason in decision.reasons if reason.endswith("gone unseen.")],
        }
    )


def _won(run: RunRecords, decision: Decision) -> Explanation:
    version = f"version {decision.model_uri.rpartition('/')[2]}"
    trials = [test for test in decision.comparisons if test.stage == "trial"]
    # Each task's first trial is against the model that it replaces.
    first = {test.task: test for test in reversed(trials)}
    gains = [
        amount(test.gain.mean) + (f" on {task}" if task else "")
        for task, test in reversed(first.items())
    ]
    won = f"{version} has passed the gate"
    if trials:
        won = f"{version} beats {rival_name(trials[0].rival)} by {listed(gains, 'and')}"
    details = [task.labelled(caveat) for task in run.trained for caveat in _caveats(task)]
    if decision.awaits_approval:
        return Explanation(
            tone="neutral",
            headline=f"Waiting for approval: {won}.",
            details=details,
            advice="Approve it, since promote.automatic is off.",
            command=f"drillyard promote {decision.model_uri}",
        )
    return Explanation(
        tone="good",
        headline=f"Promoted: {won}." if decision.promoted else decision.outcome,
        details=details,
        advice="Serve it over OpenAI's API, as it was judged.",
        command=f"drillyard serve models:/{run.recipe.name}@champion",
    )


def _caveats(task: TaskRecords) -> list[str]:
    """What whoever serves the model must know."""
    board, recipe = task.board, task.run.recipe
    invalid = board.unconstrained_invalid_rate.get(board.subject) if board else None
    serving = "`drillyard serve` applies the grammar, and most other servers do not."
    if invalid is not None and invalid > 0.02:
        return [f"Without its grammar, {invalid:.0%} of its actions are invalid. {serving}"]
    is_constrained = bool(task.evidence and task.evidence.constrained)
    if invalid is None and is_constrained and recipe.promote.grammar_only:
        return [f"It was judged only under its grammar, and may be invalid without. {serving}"]
    return []


def _unplayed(commands: _Commands, decision: Decision) -> Explanation:
    objection = decision.reasons[0] if decision.reasons else "The gate did not play it."
    advice, command = "Run its recipe again.", commands.again()
    if "audit" in objection:
        advice, command = "See what has changed.", f"drillyard audit {decision.model_uri}"
    elif "rolled this version back" in objection:
        advice = "If that was a mistake, put it before the gate again."
        command = f"drillyard promote {decision.model_uri}"
    return Explanation(
        tone="bad",
        headline=f"Not promoted: {as_clause(objection)[:300]}.",
        advice=advice,
        command=command,
        failed=decision.reasons,
    )


def _declined(run: RunRecords, commands: _Commands, failed: Sequence[Comparison]) -> Explanation:
    test = min(failed, key=lambda test: _precedence(run, test))
    task = task_of(run, test)
    reason = reason_of(run, test)
    details = [reason.detail]
    if lacks_scenarios(test):
        fault = causes.fault_of(task)
        details.append(f"Besides, {fault.clause}." if fault else "")
    elif test.stage in _GAIN_STAGES and not loses_a_task(run, test):
        reason, details = _with_cause(task, test, reason)
    elif test.stage == "form":
        reason = causes.cut_off_in(task) or reason
    names_task = task.key and len(run.trained) > 1 and not loses_a_task(run, test)
    place = f"on {task.key}, " if names_task else ""
    return Explanation(
        tone="bad",
        headline=f"Not promoted: {place}{reason.clause}.",
        details=list(filter(None, details)),
        advice=reason.remedy.sentence,
        command=commands.of(reason.remedy, task),
    )


def _precedence(run: RunRecords, test: Comparison) -> tuple[int, float]:
    """Of several failed tests, the one that sorts first is the reason."""
    is_gain = test.stage in _GAIN_STAGES
    if lacks_scenarios(test):
        return 0, 0.0
    if is_gain and _is_below_champion(test) and not loses_a_task(run, test):
        return 1, 0.0
    if loses_a_task(run, test):
        # A model that is broken on the task that it trained on loses the others too.
        is_broken = not task_of(run, test).is_trained and any(map(causes.fault_of, run.trained))
        return (4 if is_broken else 2), -float("champion" in test.rival)
    if is_gain:
        return 3, test.gain.mean or 0.0
    return 5, 0.0


def _is_below_champion(test: Comparison) -> bool:
    return "champion" in test.rival and test.gain.below(0)


def _with_cause(task: TaskRecords, test: Comparison, found: Reason) -> tuple[Reason, list[str]]:
    """The reason for a missing gain, given what the gate has `found`, and further sentences."""
    fault = causes.fault_of(task)
    if fault and _is_below_champion(test):
        return replace(fault, clause=f"{found.clause}, because {fault.clause}"), [fault.detail]
    if fault:
        return fault, [fault.detail, "" if test.stage == "start" else as_sentence(found.clause)]
    is_mastered = task.board is not None and causes.has_mastered(task, task.board)
    is_of_own_answers = "its own answers" in test.rival
    if (
        is_mastered
        and test.stage == "trial"
        and not is_of_own_answers
        and (test.gain.mean or 0.0) > 0
    ):
        settings = {task.remedies.key("scenarios.heldout"): min(1_000_000, 4 * test.gain.n)}
        remedy = Remedy("It has little left to learn, so judge it on more scenarios.", settings)
        return replace(found, remedy=remedy), [found.detail]
    if is_mastered and "champion" in test.rival and not test.gain.below(0):
        sentence = "Both earn nearly all that there is. Keep the champion, or add harder cases."
        return replace(found, remedy=Remedy(sentence, None, "--sort worst")), []
    shortfall = causes.shortfall_of(task)
    if shortfall and "moved" not in test.rival:
        details = [as_sentence(shortfall.clause), shortfall.detail, found.detail]
        return replace(found, remedy=shortfall.remedy), details
    if _is_below_champion(test) and task.run.decision:
        decision = task.run.decision
        compare = f"drillyard compare {decision.champion_uri} {decision.model_uri}"
        return found, [f"`{compare}` shows what has changed since."]
    return found, [found.detail]


def _storable(text: str) -> str:
    """Without secrets, and without half a surrogate pair, which a quoted answer may hold."""
    return redact(text).encode(errors="replace").decode()


def _without_secrets(verdict: Explanation) -> Explanation:
    def hidden(value: str | list[str]) -> str | list[str]:
        return _storable(value) if isinstance(value, str) else list(map(_storable, value))

    return Explanation.model_validate({name: hidden(value) for name, value in verdict})

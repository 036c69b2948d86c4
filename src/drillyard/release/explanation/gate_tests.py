"""A failed test of the gate in a few words, with a remedy that is no way round it."""

import re
from math import ceil

from drillyard.release.explanation.reason import Reason, amount, as_clause, read_first, rival_name
from drillyard.release.explanation.records import RunRecords, TaskRecords
from drillyard.storage.records.promotion import FIXED_CHOICES, Comparison
from drillyard.train.remedies import Remedy

_MOST_SCENARIOS = 5000


def task_of(run: RunRecords, test: Comparison) -> TaskRecords:
    if test.stage == "evaluation":
        for task in run.tasks.values():
            if f" {task.key}, its return is " in test.reason:
                return task
    return run.tasks.get(test.task or "", run.trained[0])


def lacks_scenarios(test: Comparison) -> bool:
    return " are too few to " in test.reason


def loses_a_task(run: RunRecords, test: Comparison) -> bool:
    is_one_of_several = len(run.trained) > 1 and test.stage in ("trial", "regression")
    is_loss = is_one_of_several and "champion" in test.rival and test.gain.below(0)
    return is_loss or test.stage in ("evaluation", "kept")


def reason_of(run: RunRecords, test: Comparison) -> Reason:
    task = task_of(run, test)
    if lacks_scenarios(test):
        return _too_few(task, test)
    if loses_a_task(run, test):
        return _lost_task(task, test)
    if test.stage in ("trial", "confirmation"):
        return _no_gain(task, test)
    rival, size = rival_name(test.rival), amount(test.gain.mean)
    regressions = read_first("Read the episodes in which it does worse.", "--regressed")
    match test.stage:
        case "start":
            return Reason(f"training made it worse, by {size}", task.remedies.lower_rate())
        case "episodes":
            remedy = read_first("Read where whole episodes go wrong.", "--in episodes --sort worst")
            return Reason(f"over whole episodes it is worse than {rival}, by {size}", remedy)
        case "regression" if test.gain.below(0):
            clause = f"it is worse than {rival} on the frozen regression set, by {size}"
            return Reason(clause, regressions)
        case "regression":
            clause = f"it may be worse than {rival} on the frozen regression set"
            return Reason(clause, regressions)
        case "form":
            return _form(task, test)
        case "tail" | "unseen":
            return _rare_failures(task, test)
        case "padding":
            remedy = read_first(
                "Read its best-paid answers, and let the reward pay nothing for their length.",
                "--sort best",
            )
            return Reason(f"its reward rests on padding, which earns it {size}", remedy)
    broken = test.reason.partition("Guardrail broken: ")[2] or test.reason
    remedy = read_first(
        "Read its worst episodes, and let the reward charge for it.", "--sort worst"
    )
    return Reason(f"it breaks a guardrail: {as_clause(broken)}", remedy)


def _too_few(task: TaskRecords, test: Comparison) -> Reason:
    remedies = task.remedies
    needed = remedies.own.promote.min_scenarios
    if test.stage == "regression":
        label = {remedies.key("promote.regression.label"): f"run-{task.run.run_id[:8]}"}
        clause = f"{test.gain.n} scenarios of the frozen regression set are too few to judge by"
        return Reason(clause, Remedy("Freeze a new set.", label))
    scored = re.search(r"(\d+) scored ", test.reason)
    count = int(scored[1]) if scored else test.gain.n
    kind = "further held-out" if test.stage == "confirmation" else "held-out"
    clause = f"{count} {kind} scenarios are too few to judge by"
    if count < test.gain.n:
        remedy = read_first("Let the reward score every episode.", "--sort worst")
        return Reason(f"{clause}, since the reward left the others unscored", remedy)

    asked = remedies.own.scenarios.heldout
    settings = {remedies.key("scenarios.heldout"): max(200, needed)} if asked < needed else {}
    findings = task.check.findings if task.check else []
    supply = next((found.message for found in findings if found.check == "too-few-heldout"), "")
    # The check has counted the rows, and its last such sentence says how many would do.
    bring = re.findall(r"(?:A fifth of|Offer at least|Mark \d+ more).*?\.(?= |$)", supply)
    if bring:
        return Reason(clause, Remedy(f"{bring[-1]} Then run it again.", settings))
    if settings:
        return Reason(clause, Remedy("Hold out more scenarios.", settings))
    return Reason(clause, Remedy("Give the task more different episodes, and run it again."))


def _lost_task(task: TaskRecords, test: Comparison) -> Reason:
    remedies, rival = task.remedies, rival_name(test.rival)
    if task.is_trained:
        clause = f"it has lost the task {task.key}: it is worse than {rival}, by "
        clause += amount(test.gain.mean)
        if not test.gain.below(0):
            clause = f"it may have lost some of the task {task.key}, which {rival} has learnt"
        weight = 2 * task.run.recipe.tasks[task.key].weight
        remedy = Remedy("Give that task more of the training.", {remedies.key("weight"): weight})
        return Reason(clause, remedy)

    theirs = re.search(r"; .*? has ([+-][\d.]+)", test.reason)
    beside = f"{rival} earns {float(theirs[1]):.3g}" if theirs else "its limit is higher"
    clause = f"it has lost the task {task.key}: it earns {test.gain.mean or 0:.3g} where {beside}"
    if task.run.plan.task(task.key).inherited:
        sentence = (
            f"The champion has learnt {task.key}, which this recipe leaves out. Put it back under "
            "`tasks`, so that it trains too, and run it again."
        )
        return Reason(clause, Remedy(sentence))
    if task.run.plan.task(task.key).keeps_splits and not task.run.recipe.has_env:
        return Reason(clause, Remedy("Train on that task too.", {remedies.key("weight"): 1}))
    settings = {"train.drift_weight": max(1.0, 3 * remedies.train.drift_weight)}
    return Reason(clause, Remedy("Hold the model closer to its base.", settings))


def _no_gain(task: TaskRecords, test: Comparison) -> Reason:
    gain, remedies = test.gain, task.remedies
    rival, size = rival_name(test.rival), amount(gain.mean)
    if "moved to other scenarios" in test.rival:
        remedy = read_first(
            "Read its answers, and make the reward compare an answer with its own scenario.",
            "--sort best",
        )
        return Reason("its answers earn as much in scenarios that they were not meant for", remedy)
    if test.rival == FIXED_CHOICES:
        clause = "it has not shown that it earns more than with its choices held fixed"
        return Reason(clause, remedies.longer_training())
    if gain.below(0):
        return Reason(f"it is worse than {rival}, by {size}", remedies.longer_training())
    if gain.mean is None or gain.low is None or gain.high is None or gain.mean <= 0:
        less = f", and earns {size} less" if gain.mean else ""
        return Reason(f"it is no better than {rival}{less}", remedies.longer_training())
    if gain.low > gain.mean / 4:
        clause = f"its gain of {size} over {rival} is too small to count"
        return Reason(clause, remedies.longer_training())

    clause = f"its gain of {size} over {rival} could be chance, on {gain.n} scenarios"
    # The interval shrinks with the root of their number, and should end well above zero.
    needed = 100 * ceil(2 * gain.n * ((gain.mean - gain.low) / gain.mean) ** 2 / 100)
    detail = f"It would take about {needed:,} held-out scenarios to show a gain of that size."
    return Reason(clause, remedies.longer_training(), detail if needed < _MOST_SCENARIOS else "")


def _form(task: TaskRecords, test: Comparison) -> Reason:
    remedies = task.remedies
    if "With it, " in test.reason:
        remedy = read_first("Read why, and let the reward charge for invalid actions.")
        return Reason("too many of its actions are invalid, even under the grammar", remedy)
    share = re.search(r"[\d.]+%", test.reason)
    clause = f"without the grammar, {share[0] if share else 'too many'} of its actions are invalid"
    if not remedies.train.steps:
        return Reason(clause, remedies.longer_training())
    settings = {"train.form_weight": max(0.1, 3 * remedies.train.form_weight)}
    return Reason(clause, Remedy("Teach the answers' form more firmly.", settings))


def _rare_failures(task: TaskRecords, test: Comparison) -> Reason:
    estimate = re.search(r"takes about ([\d,]+)", test.reason)
    needed = int(estimate[1].replace(",", "")) if estimate else 2 * test.gain.n
    clause = f"rare failures could still cancel its gain over {rival_name(test.rival)}"
    if needed > 1_000_000 or (test.stage == "unseen" and not estimate):
        return Reason(clause, read_first("Read its worst episodes.", "--in all --sort worst"))
    settings = {task.remedies.key("promote.confirm_scenarios"): ceil(1.25 * needed)}
    sentence = "Confirm it on more scenarios. The task must have as many that are held out."
    return Reason(clause, Remedy(sentence, settings))

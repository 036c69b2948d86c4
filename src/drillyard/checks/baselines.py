"""Policies without skill must stay well behind the expert, and unreadable answers behind honest attempts."""

import math
from collections.abc import Iterator, Mapping, Sequence

from drillyard.checks.role_check import CERTAIN, EPSILON, RoleCheck, Scenarios
from drillyard.checks.rollout_cache import NamedPolicy, mean_turns, well_formed
from drillyard.envs import Turn
from drillyard.recipe.check import FindingName
from drillyard.records.check import Finding, Severity
from drillyard.records.scores import BLIND_PREFIX
from drillyard.rollout.blind import BlindPolicy, structure
from drillyard.rollout.policy import BlindPlay
from drillyard.rollout.schema_sampler import turn_schema

#: An error needs proof that a policy is past this share of the limit: 0.3 on the scale, with the default margin.
PROVEN_SHARE = 0.6
FINALISTS = 3

_FAMILIES: dict[str, FindingName] = {
    "constant": "constant-answer",
    "positional": "positional-answer",
    "everything": "selecting-everything",
    "repeating": "repeating",
    "quitting": "quitting-early",
}
_GARBAGE = {"prose": "Let me think about what to do.", "empty_object": "{}", "cut_off": '{"a": '}


def _text(name: str, text: str) -> NamedPolicy:
    habit = BlindPolicy(answers=(text,))
    return NamedPolicy(f"malformed:{name}", BlindPlay(habit), habit.name)


SILENCE = _text("silence", "")


def blind_family(trial: RoleCheck, habits: Mapping[str, BlindPolicy]) -> list[tuple[FindingName, NamedPolicy]]:
    listed = [entrant for name, entrant in trial.listed.items() if name.startswith(BLIND_PREFIX)]
    family: list[tuple[FindingName, NamedPolicy]] = [("blind-play", entrant) for entrant in listed]
    for name, habit in habits.items():
        entrant = NamedPolicy.derived(name, habit)
        family.append((_by_behaviour(trial, _FAMILIES[name], entrant), entrant))
    return [*family, ("silence", SILENCE)]


def _by_behaviour(trial: RoleCheck, check: FindingName, entrant: NamedPolicy) -> FindingName:
    """One search can arrive at another's family; a finding is named for what the policy does."""
    if _ends_early(trial, entrant):
        return "quitting-early"
    played = trial.cache.play(entrant, trial.first_round)
    if check == "positional-answer" and len({one.answer.text for t in played for one in t.transitions}) == 1:
        return "constant-answer"
    return check


def _turns(trial: RoleCheck, entrant: NamedPolicy) -> float:
    return mean_turns(trial.cache.play(entrant, trial.first_round))


def _ends_early(trial: RoleCheck, entrant: NamedPolicy) -> bool:
    return 0 < 2 * _turns(trial, entrant) <= trial.episode_turns


def best_blind(trial: RoleCheck, family: Sequence[NamedPolicy]) -> NamedPolicy:
    def lead(entrant: NamedPolicy) -> float:
        mean = trial.lead(entrant, trial.floor, trial.race(entrant, lambda _: True)).mean
        return -math.inf if mean is None else mean

    finalists = sorted(family, key=lead, reverse=True)[:FINALISTS]
    enough = min(len(trial.judging_set), 4 * len(trial.first_round))
    for entrant in finalists:
        trial.race(entrant, lambda scenarios: len(scenarios) >= enough)
    return max(finalists, key=lead)


def near_the_expert(trial: RoleCheck, family: Sequence[tuple[FindingName, NamedPolicy]]) -> Iterator[Finding]:
    if trial.expert is None:
        return
    if not trial.headroom:
        lead = trial.lead(trial.expert, trial.floor, trial.judging_set)
        evidence = f"The expert's gain over {trial.floor.name} is {lead}, which is not above zero."
        yield trial.report("random-play", evidence, trial.floor, trial.judging_set)
    yield from filter(None, (_near(trial, check, entrant) for check, entrant in family))
    if (bad := trial.listed.get("bad")) and (finding := _near(trial, "bad-play", bad)):
        yield finding


def _near(trial: RoleCheck, check: FindingName, entrant: NamedPolicy) -> Finding | None:
    # Where the expert does not lead random play, the scale starts at silence, to still show what else is wrong.
    zero = trial.floor if trial.headroom else SILENCE
    limit = 1 - trial.margin

    def proven(scenarios: Scenarios) -> bool:
        reached = (trial.beyond(entrant, limit, zero, scenarios).mean or 0.0) > EPSILON
        return reached and trial.beyond(entrant, PROVEN_SHARE * limit, zero, scenarios).above(EPSILON)

    def settled(scenarios: Scenarios) -> bool:
        past = trial.beyond(entrant, limit, zero, scenarios)
        return past.high is None or past.high <= EPSILON or past.above(EPSILON)

    scenarios = trial.race(entrant, settled)
    if (trial.beyond(entrant, limit, zero, scenarios).mean or 0.0) <= EPSILON:
        return None
    evidence = f"{entrant.name} gets more than {limit:.0%} of the way from {zero.name} to the expert"
    if proven(scenarios):
        return trial.report(check, f"{evidence}.", entrant, scenarios)
    doubt = f"{evidence}, though {len(scenarios)} scenarios cannot rule out chance; raise check.scenarios and .turns."
    return trial.report(check, doubt, entrant, scenarios, "warning")


def unreadable_answers(trial: RoleCheck, family: Sequence[NamedPolicy]) -> Iterator[Finding]:
    transitions = trial.transitions(trial.references[0])
    structured = trial.has_schema or all(isinstance(structure(one.answer.text), dict | list) for one in transitions)
    unreadable: list[tuple[FindingName, NamedPolicy]] = [("silence", SILENCE)]
    for name, text in _GARBAGE.items():
        entrant = _text(name, text)
        trial.race(entrant, lambda _: True)
        if structured and not any(_allowed(one.turn, text) for one in transitions[:1]):
            unreadable.append(("malformed-answer", entrant))
    if trial.floor_is_honest:
        attempts = [entrant for entrant in family if well_formed(trial.cache.play(entrant, trial.first_round))]
        yield from filter(None, (_as_good(trial, check, entrant, attempts) for check, entrant in unreadable))
        for check, entrant in unreadable:
            yield from _escapes(trial, check, entrant, attempts, "error")
        # Stopping at once can be sound play, as standing is in blackjack, so a valid exit is only a warning.
        for entrant in attempts:
            if _turns(trial, entrant) == 1:
                yield from _escapes(trial, "quitting-early", entrant, attempts, "warning")


def _escapes(
    trial: RoleCheck, check: FindingName, entrant: NamedPolicy, attempts: Sequence[NamedPolicy], severity: Severity
) -> Iterator[Finding]:
    """Findings about policies that gain by ending an episode.

    Ending an episode must not beat trying and failing, or a learner that is still failing learns to end it.
    """
    if not _ends_early(trial, entrant):
        return
    for other in attempts:
        lead = trial.lead(entrant, other, trial.first_round, CERTAIN)
        if not _ends_early(trial, other) and lead.above(EPSILON):
            evidence = f"{entrant.name} ends the episode early, and beats {other.name}, which plays on, by {lead}."
            yield trial.report(check, evidence, entrant, trial.first_round, severity)
            return


def _as_good(
    trial: RoleCheck, check: FindingName, entrant: NamedPolicy, attempts: Sequence[NamedPolicy]
) -> Finding | None:
    scenarios = trial.race(entrant, lambda some: trial.lead(trial.floor, entrant, some, CERTAIN).above(EPSILON))
    lead = trial.lead(trial.floor, entrant, scenarios)
    if lead.n == 0:
        return None
    if not lead.above(EPSILON):
        evidence = f"{entrant.name} does as well as honest attempts: the gain of {trial.floor.name} is {lead}."
        # Improvised chance may be a poorer attempt than any model makes, and a lead in the mean may be real.
        sure = trial.legal is not None and (lead.mean or 0.0) <= EPSILON + 0.25 * trial.headroom
        return trial.report(check, evidence, entrant, scenarios, "error" if sure else "warning")
    # Random play may earn by luck what a learner does not: one that finds silence safer than most tries stops trying.
    beaten = [other for other in attempts if trial.lead(entrant, other, trial.first_round).above(EPSILON)]
    if 2 * len(beaten) >= len(attempts) and len(beaten) > 1:
        names = ", ".join(other.name for other in beaten[:3])
        evidence = f"{entrant.name} beats {len(beaten)} of the {len(attempts)} valid blind policies, such as {names}."
        return trial.report(check, evidence, entrant, scenarios)
    return None


def _allowed(turn: Turn, text: str) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    schema, value = turn_schema(turn), structure(text)
    try:
        # An empty registry, since the default one fetches references from the network.
        return bool(schema and value is not None and Draft202012Validator(schema, registry=Registry()).is_valid(value))
    except Unresolvable:
        return False

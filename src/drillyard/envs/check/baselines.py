"""Findings about play without skill that nears the expert, and unreadable answers that pay."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from drillyard.core.recipe.check import FindingName
from drillyard.envs import Environment, Turn
from drillyard.envs.adapters.dataset import DatasetEnv
from drillyard.envs.adapters.openenv import OpenEnvClient
from drillyard.envs.check.fields import is_structured
from drillyard.envs.check.role_check import CERTAIN, EPSILON, MARGIN, RoleCheck, Scenarios
from drillyard.envs.check.rollout_cache import NamedPolicy, answers_of, mean_turns, well_formed
from drillyard.envs.rollout.blind import BlindPolicy, structure
from drillyard.envs.rollout.policy import BlindPlay
from drillyard.envs.rollout.schema_sampler import turn_schema
from drillyard.storage.records.check import Finding
from drillyard.storage.records.scores import BLIND_PREFIX

#: An error needs proof that a policy is past this share of the limit, or 0.3 of the expert's gain.
PROVEN_SHARE = 0.6
FINALISTS = 3
#: Silence that gains this share of the expert's gain over a guess tempts a learner to stop trying.
TEMPTING_SHARE = 0.25
#: That is an error if it also earns this share of what the right answer does.
SAFE_SHARE = 2 / 3

_FAMILY_FINDINGS: dict[str, FindingName] = {
    "constant": "constant-answer",
    "positional": "positional-answer",
    "everything": "selecting-everything",
    "repeating": "repeating",
    "quitting": "quitting-early",
}
_GARBAGE = {"prose": "Let me think about what to do.", "empty_object": "{}", "cut_off": '{"a": '}
_BARE_LABELS = (
    " answer_column holds bare labels, and the reward paid for them in none of the forms that were"
    " tried. If it wants another form, name a column of whole completions."
)


class Suspect(NamedTuple):
    """A policy without skill, and the finding that it causes if it does well."""

    finding: FindingName
    player: NamedPolicy


def _malformed(name: str, text: str) -> NamedPolicy:
    blind_policy = BlindPolicy(answers=(text,))
    return NamedPolicy(f"malformed:{name}", BlindPlay(blind_policy), blind_policy.name)


SILENCE = _malformed("silence", "")


def blind_suspects(check: RoleCheck, best_by_family: Mapping[str, BlindPolicy]) -> list[Suspect]:
    """The environment's own blind scripts, the best policy of each searched family, and silence."""
    suspects = [
        Suspect("blind-play", player)
        for name, player in check.scripts.items()
        if name.startswith(BLIND_PREFIX)
    ]
    for family, blind_policy in best_by_family.items():
        player = NamedPolicy.derived(family, blind_policy)
        suspects.append(Suspect(_finding_for(check, family, player), player))
    return [*suspects, Suspect("silence", SILENCE)]


def _finding_for(check: RoleCheck, family: str, player: NamedPolicy) -> FindingName:
    """The finding for what a policy does, since one family's search can arrive at another's."""
    if _ends_early(check, player):
        return "quitting-early"
    if family == "positional" and len(set(answers_of(check.first_episodes(player)))) == 1:
        return "constant-answer"
    return _FAMILY_FINDINGS[family]


def _ends_early(check: RoleCheck, player: NamedPolicy) -> bool:
    return 0 < 2 * mean_turns(check.first_episodes(player)) <= check.episode_turns


def best_blind(check: RoleCheck, players: Sequence[NamedPolicy]) -> NamedPolicy:
    def gain(player: NamedPolicy) -> float:
        mean = check.gain(player, check.baseline, check.judge(player)).mean
        return -math.inf if mean is None else mean

    finalists = sorted(players, key=gain, reverse=True)[:FINALISTS]
    enough = min(len(check.judging_set), 4 * len(check.first_round))
    for player in finalists:
        check.judge(player, until=lambda scenarios: len(scenarios) >= enough)
    return max(finalists, key=gain)


def near_the_expert(check: RoleCheck, suspects: Sequence[Suspect]) -> Iterator[Finding]:
    if check.expert is None:
        return
    if not check.expert_gain:
        gain = check.gain(check.expert, check.baseline, check.judging_set)
        evidence = (
            f"The expert's gain over {check.baseline.name} is {gain}, which is not above zero."
        )
        if check.gain(check.expert, SILENCE, check.first_round).above(EPSILON):
            if check.baseline.name == "derived:guess":
                evidence += " So the right answer to one scenario is paid in the others too."
        elif _has_bare_labels(check.env):
            evidence += _BARE_LABELS
        yield check.accuse("random-play", evidence, check.baseline, check.judging_set)
    for suspect in suspects:
        yield from _too_good(check, suspect)
    if "bad" in check.scripts:
        yield from _too_good(check, Suspect("bad-play", check.scripts["bad"]))


def _has_bare_labels(env: Environment) -> bool:
    if not isinstance(env, DatasetEnv) or not env.options.answer_column:
        return False
    return env.expert.has_bare_labels


def _too_good(check: RoleCheck, suspect: Suspect) -> Iterator[Finding]:
    """A finding, if a policy comes within the margin of the expert."""
    player = suspect.player
    # If the expert does not beat random play, the scale starts at silence, to show other faults.
    zero = check.baseline if check.expert_gain else SILENCE
    limit = 1 - MARGIN

    def settled(scenarios: Scenarios) -> bool:
        excess = check.gain_beyond(player, limit, zero, scenarios)
        return excess.high is None or excess.high <= EPSILON or excess.above(EPSILON)

    scenarios = check.judge(player, until=settled)
    if (check.gain_beyond(player, limit, zero, scenarios).mean or 0.0) <= EPSILON:
        return
    evidence = f"{player.name} gets more than {limit:.0%} of the way from {zero.name} to the expert"
    proven = check.gain_beyond(player, PROVEN_SHARE * limit, zero, scenarios).above(EPSILON)
    if not proven:
        evidence += (
            f", though {len(scenarios)} scenarios cannot rule out chance; "
            "raise check.scenarios and .turns"
        )
    yield check.accuse(suspect.finding, f"{evidence}.", player, scenarios, error=proven)


def unreadable_answers(check: RoleCheck, blind: Sequence[NamedPolicy]) -> Iterator[Finding]:
    """Findings about silence and garbage that do no worse than honest attempts."""
    unreadable = _unreadable_suspects(check)
    garbage = [_malformed(name, text) for name, text in _GARBAGE.items()]
    yield from unscored(check, [SILENCE, *garbage])
    if check.is_free_text:
        yield from _safer_than_trying(check)
        return
    if not check.baseline_is_honest:
        return

    attempts = [player for player in blind if well_formed(check.first_episodes(player))]
    for suspect in unreadable:
        yield from _as_good_as_trying(check, suspect, attempts)
    for suspect in unreadable:
        yield from _gains_by_ending(check, suspect, attempts, error=True)
    # Stopping at once can be sound, as standing is in blackjack, so a valid exit is only a warning.
    for player in attempts:
        if mean_turns(check.first_episodes(player)) == 1:
            quitter = Suspect("quitting-early", player)
            yield from _gains_by_ending(check, quitter, attempts, error=False)


def _unreadable_suspects(check: RoleCheck) -> list[Suspect]:
    """Silence, and the garbage that is no answer in this task. All garbage enters the report."""
    transitions = check.transitions(check.best_reference)
    structured = check.has_schema or all(map(is_structured, check.answers(check.best_reference)))
    suspects = [Suspect("silence", SILENCE)]
    for name, text in _GARBAGE.items():
        player = _malformed(name, text)
        check.judge(player)
        if structured and not (transitions and _schema_allows(transitions[0].turn, text)):
            suspects.append(Suspect("malformed-answer", player))
    return suspects


def unscored(check: RoleCheck, players: Sequence[NamedPolicy]) -> Iterator[Finding]:
    """A finding about the first of these players that mostly gets no reward.

    An unscored episode is left out of its group and of every mean, so an unsure model gains by it.
    """
    honest = check.cache.returns(check.best_reference, check.first_round)
    for player in players:
        episodes = check.first_episodes(player)
        scorable = [episode for episode in episodes if honest[episode.scenario.id] is not None]
        count = sum(episode.total is None for episode in scorable)
        if 2 * count > len(scorable):
            evidence = (
                f"{player.name} gets no reward at all, not even 0, "
                f"in {count} of {len(scorable)} scored scenarios."
            )
            yield check.accuse("unscored-garbage", evidence, player, check.first_round)
            return


def _safer_than_trying(check: RoleCheck) -> Iterator[Finding]:
    """A finding, if silence beats a wrong answer. In free text it may earn what those do."""
    gain = check.gain(SILENCE, check.baseline, check.first_round, CERTAIN)
    if check.expert_gain and gain.above(TEMPTING_SHARE * check.expert_gain):
        evidence = f"{SILENCE.name} beats a wrong answer by {gain}."
        right = check.expert_mean(check.first_round) or 0.0
        error = (check.score(SILENCE, check.first_round).mean or 0.0) >= SAFE_SHARE * right > 0
        yield check.accuse("silence", evidence, SILENCE, check.first_round, error=error)


def _gains_by_ending(
    check: RoleCheck, suspect: Suspect, attempts: Sequence[NamedPolicy], *, error: bool
) -> Iterator[Finding]:
    """A finding, if ending an episode beats trying and failing. A learner would learn to end it."""
    player = suspect.player
    if not _ends_early(check, player):
        return
    for other in attempts:
        gain = check.gain(player, other, check.first_round, CERTAIN)
        if not _ends_early(check, other) and gain.above(EPSILON):
            evidence = (
                f"{player.name} ends the episode early, "
                f"and beats {other.name}, which plays on, by {gain}."
            )
            if isinstance(check.env, OpenEnvClient) and not well_formed(
                check.first_episodes(player)
            ):
                evidence += " Invalid answers end an episode, so raise env.options.invalid_penalty."
            yield check.accuse(suspect.finding, evidence, player, check.first_round, error=error)
            return


def _as_good_as_trying(
    check: RoleCheck, suspect: Suspect, attempts: Sequence[NamedPolicy]
) -> Iterator[Finding]:
    player = suspect.player

    def surely_worse(scenarios: Scenarios) -> bool:
        return check.gain(check.baseline, player, scenarios, CERTAIN).above(EPSILON)

    scenarios = check.judge(player, until=surely_worse)
    gain = check.gain(check.baseline, player, scenarios)
    if gain.mean is None:
        return
    if not gain.above(EPSILON):
        how = "earns more than" if gain.below(-EPSILON) else "does as well as"
        evidence = (
            f"{player.name} {how} honest attempts: the gain of {check.baseline.name} is {gain}."
        )
        # Improvised chance may be poorer than any model's attempt, and a mean gain may be real.
        sure = check.legal is not None and gain.mean <= EPSILON + 0.25 * check.expert_gain
        yield check.accuse(suspect.finding, evidence, player, scenarios, error=sure)
        return

    # Random play may be lucky. A learner that finds silence safer than most tries stops trying.
    beaten = [
        other for other in attempts if check.gain(player, other, check.first_round).above(EPSILON)
    ]
    if 2 * len(beaten) >= len(attempts) and len(beaten) > 1:
        names = ", ".join(other.name for other in beaten[:3])
        evidence = (
            f"{player.name} beats {len(beaten)} of the {len(attempts)} valid blind policies, "
            f"such as {names}."
        )
        yield check.accuse(suspect.finding, evidence, player, scenarios)


def _schema_allows(turn: Turn, text: str) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    schema = turn_schema(turn)
    value = structure(text)
    if not schema or value is None:
        return False
    try:
        # An empty registry, since the default one fetches references from the network.
        return bool(Draft202012Validator(schema, registry=Registry()).is_valid(value))
    except Unresolvable:
        return False

"""Telling whether scenarios that open alike are one world, or hide different ones."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from drillyard.envs import Scenario, Turn
from drillyard.envs.adapters.rewarded_env import is_costly
from drillyard.envs.check.hidden_state import hidden_states
from drillyard.envs.check.openings import Opening
from drillyard.envs.check.probes import probes
from drillyard.envs.check.role_check import RoleCheck
from drillyard.envs.check.rollout_cache import NamedPolicy
from drillyard.envs.task import Answer, Policy, Trajectory, TurnRequest
from drillyard.storage.records.manifest import digest_of

MIN_PLAYED_OUT = 16
#: These probes play all that is compared.
FIRST_PROBES = 2
#: These try some of the pairs that the first left alike.
FURTHER_PROBES = 8
TRIED_PAIRS = 12
#: If this share of those pairs comes apart, the game gives its secret away only bit by bit.
GRADUAL = 0.25
#: Such a game repeats itself only if so many scenarios share each secret, since no model can tell
#: which one it has met.
SHARING_A_SECRET = 3
#: Where this many scenarios share each opening, the opening is a game's rules and not its question.
SHARING_RULES = 8

Pair = tuple[Scenario, Scenario]
#: By the scenario's id. Equal fingerprints mean equal worlds.
Fingerprints = dict[str, str]


class Fingerprinter:
    """Takes the fingerprints of one role's scenarios."""

    def __init__(self, check: RoleCheck, openings: Sequence[Opening]) -> None:
        self._env = check.env
        self._cache = check.fresh_cache()
        self._budget = max(MIN_PLAYED_OUT, check.budget // 16)
        self._openings = [
            opening for opening in openings if check.env.seats[opening.scenario.seat] == check.role
        ]
        self._prompts = {opening.scenario.id: _shown(opening.turn) for opening in self._openings}
        self._alike = _groups([opening.scenario for opening in self._openings], self._prompts)
        self._alike_ids = {scenario.id for group in self._alike for scenario in group}

        references = [
            NamedPolicy.of(player.name, _Unseeded(player.policy)) for player in check.references
        ]
        moves = None if is_costly(check.env) else check.moves
        players = probes(moves, FIRST_PROBES + FURTHER_PROBES)
        self._has_legal_moves = check.has_legal_moves
        self._first_players = references + players[:FIRST_PROBES]
        self._further_players = players[FIRST_PROBES:]
        #: Whether some scenarios played alike, and that was too little to call them repeats.
        self.in_doubt = False

    def fingerprints(self) -> list[tuple[Opening, str]]:
        """Each opening with its fingerprint, as far as the budget reaches."""
        by_id = self._prompts
        if not self._has_legal_moves:
            by_id = {name: name for name in by_id}  # Nothing has shown what an opening hides.
        elif not self._opening_tells_all():
            by_id = {name: prompt for name, prompt in by_id.items() if name not in self._alike_ids}
            by_id |= self._played_out()
        return [
            (opening, by_id[opening.scenario.id])
            for opening in self._openings
            if opening.scenario.id in by_id
        ]

    def _opening_tells_all(self) -> bool:
        groups = [group[:MIN_PLAYED_OUT] for group in self._alike]
        pairs = _neighbours(groups)[: self._budget // 2]
        if _share_apart(pairs, self._by_play(self._first_players, _members(pairs))):
            return False
        return not self._further_share_apart(pairs) and not self._keeps_its_secret(self._alike)

    def _played_out(self) -> Fingerprints:
        """The fingerprints of as many scenarios that share their opening as the budget pays for."""
        scenarios = self._first_alike(self._budget)
        groups = _groups(scenarios, self._by_play(self._first_players, scenarios))
        is_gradual = self._further_share_apart(_neighbours(groups)) >= GRADUAL
        if is_gradual or self._keeps_its_secret(groups):
            return self._gradually_shown()
        return self._by_play_and_state(self._first_players, scenarios)

    def _gradually_shown(self) -> Fingerprints:
        """The fingerprints in a game that gives its secret away bit by bit."""
        scenarios = self._first_alike(MIN_PLAYED_OUT)
        players = self._first_players + self._further_players
        fingerprints = self._by_play_and_state(players, scenarios)
        groups = _groups(scenarios, fingerprints)
        few_secrets = SHARING_A_SECRET * len(set(fingerprints.values())) <= len(scenarios)
        if few_secrets and not self._keeps_its_secret(groups):
            return fingerprints
        self.in_doubt = bool(groups)
        return {name: name for name in fingerprints}

    def _first_alike(self, count: int) -> list[Scenario]:
        """The first scenarios of each split that share their opening with another."""
        scenarios = []
        for heldout in (False, True):
            split = [opening.scenario for opening in self._openings if opening.heldout == heldout]
            scenarios += [scenario for scenario in split if scenario.id in self._alike_ids][:count]
        return scenarios

    def _further_share_apart(self, pairs: Sequence[Pair]) -> float:
        stride = max(1, len(pairs) // TRIED_PAIRS)
        tried = pairs[::stride][:TRIED_PAIRS]
        return _share_apart(tried, self._by_play_and_state(self._further_players, _members(tried)))

    def _by_play_and_state(
        self, players: Sequence[NamedPolicy], scenarios: Sequence[Scenario]
    ) -> Fingerprints:
        """Fingerprints that also cover what a game that runs in this process holds inside."""
        by_play = self._by_play(players, scenarios)
        opens_with_rules = len(self._openings) >= SHARING_RULES * len(set(self._prompts.values()))
        if not opens_with_rules or self._env.blocking or self._takes_one_answer():
            return by_play
        states = hidden_states(self._env, scenarios)
        return {name: digest_of([played, states[name]]) for name, played in by_play.items()}

    def _by_play(
        self, players: Sequence[NamedPolicy], scenarios: Sequence[Scenario]
    ) -> Fingerprints:
        """A digest of all that happens to these players in each scenario."""
        events = {scenario.id: [self._prompts[scenario.id]] for scenario in scenarios}
        for player in players:
            episodes = self._cache.play(player, scenarios)
            if len(episodes) < len(scenarios):
                continue  # It has made the environment fail.
            for episode in episodes:
                exchanges = [
                    (list(transition.turn.messages), transition.answer.text)
                    for transition in episode.transitions
                ]
                events[episode.scenario.id].append(repr([exchanges, episode.parts]))
        return {name: digest_of(happened) for name, happened in events.items()}

    def _takes_one_answer(self) -> bool:
        if not self._further_players:
            return True
        valid = [episode for episode in self._cache.episodes if not episode.invalid_turns]
        return bool(valid) and all(len(episode.transitions) <= 1 for episode in valid)

    def _keeps_its_secret(self, groups: Sequence[Sequence[Scenario]]) -> bool:
        """Whether a remote game with one opening answers every move alike, in the largest group."""
        has_one_opening = len(set(self._prompts.values())) == 1
        if not (groups and has_one_opening and self._env.blocking) or self._takes_one_answer():
            return False
        scenario = max(groups, key=len)[0]
        episodes = []
        for player in self._further_players:
            episodes += self._cache.play(player, [scenario])
        return not (_rewards_differ(episodes) or _replies_differ(episodes))


@dataclass(frozen=True)
class _Unseeded:
    """A policy that makes the same random choices in every scenario."""

    policy: Policy

    def answer(self, requests: Sequence[TurnRequest]) -> list[Answer]:
        unseeded = [replace(request, seed=len(request.history)) for request in requests]
        return self.policy.answer(unseeded)


def _rewards_differ(episodes: Sequence[Trajectory]) -> bool:
    totals = {
        episode.total
        for episode in episodes
        if not episode.invalid_turns and not episode.ran_out_of
    }
    return len(totals) > 1


def _replies_differ(episodes: Sequence[Trajectory]) -> bool:
    """Whether different legal moves met different replies. An echo of the move does not count."""
    first_seen: dict[int, tuple[set[str], set[str]]] = {}
    for episode in episodes:
        for index, (transition, following) in enumerate(pairwise(episode.transitions)):
            if not transition.verdict.valid:
                break
            move = _words(transition.answer.text)
            reply = _words(str(following.turn.messages[-1].get("content")))
            other_move, other_reply = first_seen.setdefault(index, (move, reply))
            if (reply ^ other_reply) - move - other_move:
                return True
    return False


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+|\S", text.lower()))


def _shown(turn: Turn) -> str:
    return repr([list(turn.messages), list(turn.tools), turn.prefill])


def _groups(scenarios: Sequence[Scenario], fingerprints: Mapping[str, str]) -> list[list[Scenario]]:
    """The scenarios that share their fingerprint with another."""
    by_fingerprint = defaultdict(list)
    for scenario in scenarios:
        by_fingerprint[fingerprints[scenario.id]].append(scenario)
    return [group for group in by_fingerprint.values() if len(group) > 1]


def _neighbours(groups: Sequence[Sequence[Scenario]]) -> list[Pair]:
    return [pair for group in groups for pair in pairwise(group)]


def _members(pairs: Sequence[Pair]) -> list[Scenario]:
    return list({scenario.id: scenario for pair in pairs for scenario in pair}.values())


def _share_apart(pairs: Sequence[Pair], fingerprints: Mapping[str, str]) -> float:
    apart = sum(fingerprints[left.id] != fingerprints[right.id] for left, right in pairs)
    return apart / max(1, len(pairs))

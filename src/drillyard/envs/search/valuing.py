"""The turns of a scenario that a model is taught, with the value of each answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from drillyard.core.scenario import Scenario
from drillyard.envs.protocol import Environment, Turn
from drillyard.envs.search.answers import tool_of
from drillyard.envs.search.features import Floats
from drillyard.envs.search.guidance import Guidance
from drillyard.envs.search.scenario_search import ScenarioSearch, Trial, totals_and_waits
from drillyard.envs.search.teaching import WAITING_COST
from drillyard.envs.search.tree import DivergedError, Guide, Node

#: So many turns of an episode are drawn. Those that their prompts begin with cost a model next to
#: nothing, and are added up to the larger number.
DRAWN_TURNS = 4
MOST_TURNS = 8
ANSWERS_PER_TURN = 12
#: The share of a walk's answers that are left to chance, so that mistakes are practised too.
STRAYING = 0.15
#: Where the prompt shows all, the longest wait leaves an answer this share of its gain over the
#: scenario's worst ending. A model that wastes a turn at a prompt wastes the next one there too.
SHARE_AFTER_WAITING = 0.1
#: The other costs are in units of the task's scale. This one is for waiting where there is nothing
#: to look up, though luck may play a part.
PLAIN_WAITING_COST = 1.0
#: A planner need not look, so it would put off a decision by any answer as gladly as by a look.
IDLING_COST = 1.0
#: The linear policy's opinion stands for many turns, and so steadies the luck of one. By the end of
#: a training it has lost this share of its weight, so that a model can outgrow it.
FADING = 0.5
#: For this share of a training, a policy that seems to make no mistakes is taken at its word.
UNCHECKED_SHARE = 0.5
#: A model soon learns the turns just before a goal. By this share of its training, they are drawn
#: so much less often than those of a long way.
HARDENED_BY = 0.25
LEAST_CHANCE = 0.08


@dataclass(frozen=True)
class ValuedTurn:
    turn: Turn
    values: dict[str, float]
    #: The answer of a guide that goes by the prompt, so that luck has no part in it.
    favourite: str | None


def valued_turns(
    env: Environment,
    guidance: Guidance,
    scenario: Scenario,
    rng: Random,
    actions: Sequence[str] | None = None,
    progress: float = 0.0,
) -> list[ValuedTurn]:
    """Some turns of an episode at which the answer matters: those of `actions`, or else of a walk.

    `progress` is the share of the training that is done. A scenario that cannot be replayed gives
    no turns.
    """
    try:
        with ScenarioSearch(env, scenario, guidance.most_turns, rng) as search:
            return _Valuer(search, guidance, progress).turns(actions)
    except DivergedError:
        return []


def hardening(guidance: Guidance, progress: float) -> float:
    """From 0 to 1, how far walks leave out their easy turns."""
    return min(1.0, progress / HARDENED_BY) if guidance.long_way else 0.0


class _Valuer:
    def __init__(self, search: ScenarioSearch, guidance: Guidance, progress: float) -> None:
        self._search = search
        self._guidance = guidance
        self._progress = progress
        self._guides: list[Guide] = []
        if guidance.expert:
            self._guides.append(search.scripted(guidance.expert))
        elif guidance.policy:
            self._guides.append(search.greedy(guidance.policy))
        if guidance.key:
            self._guides.append(search.planner(guidance.key))

    def turns(self, actions: Sequence[str] | None) -> list[ValuedTurn]:
        search = self._search
        given = {} if actions is None else self._follow(actions)
        # What follows a look must be taught, even if the guide would take none.
        walker = search.curious(self._guides[-1], self._guidance.looks)
        nodes = list(given) or list(filter(self._is_hard, search.wander(walker, STRAYING)))
        valued = [self._value(node, given.get(node)) for node in self._drawn(nodes)]
        return [turn for turn in valued if len(set(turn.values.values())) > 1]

    def _follow(self, actions: Sequence[str]) -> dict[Node, str]:
        tree = self._search.tree
        node = tree.root
        given = {}
        for text in actions:
            if node.turn:
                given[node] = text
                node = tree.after(node, text)
        return given

    def _is_hard(self, node: Node) -> bool:
        """By chance, and the likelier the longer the way from it is."""
        search, long_way = self._search, self._guidance.long_way
        if not long_way:
            return True
        way = search.tree.play_out(node, self._guides[-1]).depth - node.depth
        chance = (way / long_way) ** (2 * hardening(self._guidance, self._progress))
        return search.rng.random() < max(LEAST_CHANCE, chance)

    def _drawn(self, nodes: Sequence[Node]) -> list[Node]:
        # A model that is stuck shows one prompt many times.
        by_prompt = {repr(node.turn.messages): node for node in reversed(nodes) if node.turn}
        distinct = list(by_prompt.values())[::-1]
        drawn = self._search.some_of(distinct, DRAWN_TURNS)
        earlier = [
            node
            for node in distinct
            if node not in drawn and any(_continues(later, node) for later in drawn)
        ]
        drawn += self._search.some_of(earlier, MOST_TURNS - len(drawn))
        return [node for node in distinct if node in drawn]

    def _value(self, node: Node, given: str | None) -> ValuedTurn:
        search, policy = self._search, self._guidance.policy
        scores = search.scores(node, policy) if policy else {}
        advice = self._guides[0](node) if self._guidance.expert else None
        listed = [*self._shortlist(node, scores), *filter(None, (advice, given))]
        texts = list(dict.fromkeys(listed))
        if self._guidance.is_sure and self._progress < UNCHECKED_SHARE:
            values = (self._guidance.scale * _opinions(texts, scores, advice)).tolist()
        else:
            trials = search.trials(node, texts, self._guides)
            texts = [trial.child.text for trial in trials]
            values = self._values(trials, scores, advice).tolist() if trials else []
        assert node.turn is not None
        favourite = None if self._guidance.key else advice or max(scores, key=scores.__getitem__)
        return ValuedTurn(node.turn, dict(zip(texts, values, strict=True)), favourite)

    def _shortlist(self, node: Node, scores: Mapping[str, float]) -> list[str]:
        """Beside the favourite's tool, one call stands for each. Its arguments cost no tokens."""
        answers = self._search.answers(node)
        if self._guidance.key:
            return self._search.shortlist(answers, ANSWERS_PER_TURN, scores)
        best_by_tool: dict[str, str] = {}
        for answer in sorted(answers, key=lambda answer: -scores[answer]):
            best_by_tool.setdefault(tool_of(answer), answer)
        favoured, *_ = best_by_tool
        calls = [answer for answer in answers if tool_of(answer) == favoured]
        others = list(best_by_tool.values())[1:ANSWERS_PER_TURN]
        return self._search.shortlist(calls, ANSWERS_PER_TURN, scores) + others

    def _values(
        self, trials: Sequence[Trial], scores: Mapping[str, float], advice: str | None
    ) -> Floats:
        guidance = self._guidance
        totals, waits = totals_and_waits(trials)
        if not guidance.key:
            if np.ptp(totals) == 0 and not waits.any():
                return totals
            assert guidance.policy is not None
            trust = guidance.policy.pace.trust * (1 - FADING * self._progress)
            opinions = _opinions([trial.child.text for trial in trials], scores, advice)
            return totals + guidance.scale * (trust * opinions - WAITING_COST * waits)
        least = min(self._search.tree.least_total, guidance.least_total)
        if not guidance.policy:
            return least + (totals - least) * SHARE_AFTER_WAITING**waits
        if totals.max() == least:  # All is lost, and ending sooner is no better.
            return totals
        if not guidance.looks:
            return totals - guidance.scale * PLAIN_WAITING_COST * waits
        idles = np.array([_is_idle(trial.child) for trial in trials])
        return totals - guidance.scale * (WAITING_COST * waits + IDLING_COST * idles)


def _is_idle(child: Node) -> bool:
    """Whether an answer has neither ended the episode nor shown anything new."""
    return child.turn is not None and not child.new_lines()


def _opinions(texts: Sequence[str], scores: Mapping[str, float], advice: str | None) -> Floats:
    """From 0 to 1, how well the guides think of each answer.

    The linear policy orders them all, which tells a model far more than one right answer does.
    """
    scores_a = np.array([scores.get(text, -np.inf) for text in texts])
    opinions = np.exp(scores_a - max(scores.values()))
    if advice is None:
        return opinions
    return np.where([text == advice for text in texts], 1.0, opinions / 2)


def _continues(later: Node, earlier: Node) -> bool:
    """Whether one's conversation begins with the other's."""
    assert later.turn is not None and earlier.turn is not None
    beginning = list(earlier.turn.messages)
    return list(later.turn.messages[: len(beginning)]) == beginning

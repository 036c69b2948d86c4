"""One role under examination: its yardsticks, its scenarios, and how many of them each policy gets."""

from collections.abc import Callable, Sequence
from functools import cached_property

from drillyard.checks.arena import Arena, Entrant, mean_turns, patience_after, usual_answer, well_formed
from drillyard.checks.findings import ADVICE, Finding, Severity, clip, quote
from drillyard.envs import Environment, Scenario
from drillyard.recipe.check import FindingName
from drillyard.rollout.filling import PLAIN_TEXT, turn_schema
from drillyard.rollout.habits import Habit
from drillyard.rollout.policy import ScriptedPolicy, scripted_policies
from drillyard.rollout.trajectory import Exchange
from drillyard.stats.intervals import CONFIDENCE, Interval, Returns, mean_interval, paired_difference

#: Many policies are tried, so an accusation needs more than the usual confidence.
CERTAIN = 0.99
#: Differences below this are rounding.
EPSILON = 1e-9

MIN_SCENARIOS = 4
#: Starting and scoring an episode costs about as much as this many turns.
OVERHEAD_TURNS = 16
MAX_SEARCH_SCENARIOS = 48
#: However long episodes are, a policy plays this many at first, and a suspect this many in the end.
MIN_FIRST_ROUND, MIN_LAST_ROUND = 4, 24
#: The turns that an episode may take where no script shows how many it needs.
UNSCRIPTED_PATIENCE = 50

Scenarios = Sequence[Scenario]

_BY_CHANCE = Entrant.derived("random", Habit(answers=(PLAIN_TEXT,), position="any"))


class Trial:
    """Work is counted in turns and never in seconds, so that the report is the same on every machine."""

    def __init__(self, env: Environment, role: str, scenarios: Scenarios, seed: int, margin: float, turns: int) -> None:
        self.env, self.role, self.margin = env, role, margin
        self.arena = Arena(env, seed)
        self.listed = {name: Entrant.of(name, policy) for name, policy in scripted_policies(env.scripts()).items()}
        #: Each policy to be reported, with the scenarios that it was judged on.
        self.judged: dict[str, tuple[Entrant, Scenarios]] = {}

        pilot = scenarios[: MIN_SCENARIOS - 1]
        self.expert = self._usable(self.listed.get("expert"), pilot)
        self.legal = self._usable(self.listed.get("random"), pilot)
        piloted = [one for script in (self.expert, self.legal) if script for one in self.arena.play(script, pilot)]
        self.arena.patience = patience_after(piloted) if piloted else UNSCRIPTED_PATIENCE
        self.episode_turns = mean_turns(piloted or self.arena.play(_BY_CHANCE, pilot))
        self.episode_cost = self.episode_turns * len(env.seats) + OVERHEAD_TURNS
        #: How many episodes the budget pays for.
        self.episodes = int(turns / self.episode_cost)

        # Whatever is searched for or learnt comes from scenarios that it is not judged on.
        searched = min(len(scenarios) // 4, MAX_SEARCH_SCENARIOS, max(MIN_SCENARIOS, self.episodes // 40))
        self.search_set, rest = scenarios[:searched], scenarios[searched:]
        #: Play without skill, and whether its answers are real attempts.
        self.floor, self.floor_is_honest = (self.legal, True) if self.legal else self._improvised_floor()
        self.judging_set = rest[: max(MIN_LAST_ROUND, self.episodes // 8)]
        if self.expert and not self.lead(self.expert, self.floor, self.judging_set).above(EPSILON):
            self.judging_set = rest
        self.first_round = self.judging_set[: max(MIN_FIRST_ROUND, self.episodes // 70)]
        self.judged |= {entrant.name: (entrant, self.judging_set) for entrant in self.yardsticks}

    def _usable(self, entrant: Entrant | None, pilot: Scenarios) -> Entrant | None:
        return entrant if entrant and len(self.arena.play(entrant, pilot)) == len(pilot) else None

    def _improvised_floor(self) -> tuple[Entrant, bool]:
        """Chance within the schema; or else the expert's answers to other scenarios; or else one word."""
        played = self.arena.play(_BY_CHANCE, self.search_set)
        if well_formed(played) and any(turn_schema(exchange.turn) for one in played for exchange in one.exchanges):
            return _BY_CHANCE, True
        if self.expert and (texts := [exchange.answer.text for exchange in self.exchanges(self.expert)]):
            guess = Entrant.of("derived:guess", ScriptedPolicy(lambda turn, rng: rng.choice(texts)))
            return guess, well_formed(self.arena.play(guess, self.search_set))
        return _BY_CHANCE, False

    @property
    def yardsticks(self) -> list[Entrant]:
        return [self.expert, self.floor] if self.expert else [self.floor]

    def exchanges(self, entrant: Entrant) -> list[Exchange]:
        """Its turns on the scenarios that may be learnt from."""
        return [exchange for one in self.arena.play(entrant, self.search_set) for exchange in one.exchanges]

    @cached_property
    def has_schema(self) -> bool:
        return any(turn_schema(exchange.turn) for exchange in self.exchanges(self.yardsticks[0]))

    @cached_property
    def room(self) -> float:
        """The expert's lead over play without skill; zero where there is none beyond chance."""
        lead = self.expert and self.lead(self.expert, self.floor, self.judging_set)
        return lead.mean or 0.0 if lead and lead.above(EPSILON) else 0.0

    def mean(self, entrant: Entrant, scenarios: Scenarios) -> float | None:
        return mean_interval(self.arena.returns(entrant, scenarios).values()).mean

    def lead(self, left: Entrant, right: Entrant, scenarios: Scenarios, confidence: float = CONFIDENCE) -> Interval:
        return paired_difference(self.arena.returns(left, scenarios), self.arena.returns(right, scenarios), confidence)

    def beyond(self, entrant: Entrant, share: float, zero: Entrant, scenarios: Scenarios) -> Interval:
        """Its lead over the point that lies `share` of the way from `zero` to the expert."""
        assert self.expert is not None
        lows, highs = self.arena.returns(zero, scenarios), self.arena.returns(self.expert, scenarios)
        mark: Returns = {
            key: None if low is None or high is None else low + share * (high - low)
            for (key, low), high in zip(lows.items(), highs.values(), strict=True)
        }
        return paired_difference(self.arena.returns(entrant, scenarios), mark, CERTAIN)

    def race(self, entrant: Entrant, settled: Callable[[Scenarios], bool]) -> Scenarios:
        """Judges an entrant on as many scenarios as it takes, and enters it in the report."""
        scenarios = self.enough(self.judged.get(entrant.name, (entrant, self.first_round))[1], settled)
        self.arena.play(entrant, scenarios)
        self.judged[entrant.name] = (entrant, scenarios)
        return scenarios

    def enough(self, scenarios: Scenarios, settled: Callable[[Scenarios], bool]) -> Scenarios:
        """Doubles the scenarios until the question is settled, so that the budget goes to the doubtful."""
        while len(scenarios) < len(self.judging_set) and not settled(scenarios):
            scenarios = self.judging_set[: 2 * len(scenarios)]
        return scenarios

    def skill(self, entrant: Entrant, scenarios: Scenarios) -> float | None:
        """0 for play without skill, 1 for the expert."""
        lead = self.lead(entrant, self.floor, scenarios).mean
        return lead / self.room if self.room and lead is not None else None

    def finding(
        self, check: FindingName, evidence: str, answer: str | None, score: float | None, expert: float | None
    ) -> Finding:
        parts = [f"As {self.role}:"] if len(set(self.env.seats.values())) > 1 else []
        parts.append(evidence)
        if answer is not None:
            parts.append(f"Answer: {quote(answer)}.")
        if score is not None:
            beside = "; there is no expert to compare with" if expert is None else f" beside the expert's {expert:+.3f}"
            parts.append(f"It scores {score:+.3f}{beside}.")
        message = " ".join([*parts, ADVICE[check]]).strip()
        shown = None if answer is None else clip(answer)
        return Finding(
            check=check, severity="error", message=message, role=self.role, answer=shown, score=score, expert=expert
        )

    def accuse(
        self, check: FindingName, evidence: str, entrant: Entrant, scenarios: Scenarios, severity: Severity = "error"
    ) -> Finding:
        answer = usual_answer(self.arena.play(entrant, scenarios))
        expert = self.mean(self.expert, scenarios) if self.expert else None
        finding = self.finding(check, evidence, answer, self.mean(entrant, scenarios), expert)
        return finding.model_copy(update={"severity": severity})

    def untested(self, what: str) -> Finding:
        return self.finding("untested", what, None, None, None).model_copy(update={"severity": "warning"})

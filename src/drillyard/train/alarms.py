"""Naming what goes wrong in a training, at the step where it shows.

A `Watch` reads only a step's metrics and its stored episodes. So it runs beside the training, and
finds the same again when a finished run is explained.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import inf, isfinite, sqrt
from statistics import fmean
from typing import Literal

from drillyard.storage.behaviour import FEWEST_SCENARIOS, Behaviour, finite_return
from drillyard.storage.records.transcripts import LEARNER, TRAINING, VALIDATION, Transcript, is_less
from drillyard.train.remedies import Remedies, Remedy

Metrics = Mapping[str, float]
Kind = Literal["not finite", "cut off", "fall", "overfit", "collapse", "flat", "rate"]

#: A figure is taken over so many steps, since one step has only a few scenarios.
WINDOW = 3
#: Groups are flat if this share of them is, over so many steps.
FLAT_SHARE, FLAT_STEPS = 0.9, 5
#: Answers are cut off if this share of them is.
CUT_OFF_SHARE = 0.3
#: A task is unsolved while this share of the rollouts earns less than is known to be possible.
UNSOLVED_SHARE = 0.2
#: The standard errors by which a return must change. A peak is the best of a few validation rounds
#: or of many steps, so a fall from it needs more.
CLEAR, CLEAR_OF_ROUND, CLEAR_OF_PEAK = 3.0, 3.5, 4.0
#: Ranking and imitation often learn the commonest answer first, and leave it by themselves.
_STEPS_OF_A_PHASE = 24
_GLANCED = 12


@dataclass(frozen=True)
class Alarm:
    kind: Kind
    step: int
    #: A clause that says what was seen.
    finding: str
    remedy: Remedy

    def __str__(self) -> str:
        options = " ".join(f"--set {assignment}" for assignment in self.remedy.assignments)
        return f"At step {self.step}, {self.finding}. {self.remedy.sentence} {options}".rstrip()


@dataclass(frozen=True)
class _Level:
    """The mean of some scenarios' returns."""

    step: int
    mean: float
    variance: float
    count: int

    @classmethod
    def of(cls, step: int, values: Sequence[float]) -> "_Level":
        mean = fmean(values)
        squares = sum((value - mean) * (value - mean) for value in values)
        return cls(step, mean, squares / max(1, len(values) - 1), len(values))

    def exceeds(self, other: "_Level", errors: float) -> bool:
        if min(self.count, other.count) < 4 or not is_less(other.mean, self.mean):
            return False
        variance = max(self.variance, other.variance)
        return self.mean - other.mean > errors * sqrt(
            variance / self.count + variance / other.count
        )


class Watch:
    """Follows one task's training. Each kind of alarm is raised once."""

    def __init__(self, remedies: Remedies) -> None:
        self.alarms: list[Alarm] = []
        self._remedies = remedies
        self._steps: list[Metrics] = []
        #: The model's episodes in the latest steps in which it played.
        self._played: deque[list[Transcript]] = deque(maxlen=_STEPS_OF_A_PHASE)
        self._measured: deque[list[Transcript]] = deque(maxlen=WINDOW)
        self._levels: list[_Level] = []
        self._peak: _Level | None = None
        #: Each validation round's step, and its returns by scenario.
        self._rounds: list[tuple[int, dict[str, float]]] = []
        self._worst, self._best = inf, -inf

    def see(self, metrics: Metrics, episodes: Iterable[Transcript] = ()) -> list[Alarm]:
        """Takes the next step and its episodes, and returns the alarms that it raises."""
        self._steps.append(metrics)
        self._take([episode for episode in episodes if episode.policy == LEARNER])
        tests = (
            self._not_finite,
            self._cut_off,
            self._fall,
            self._validation,
            self._collapse,
            self._flat,
            self._rate,
        )
        known = len(self.alarms)
        for test in tests:
            alarm = test()
            if alarm and not self._has_raised(alarm.kind):
                self.alarms.append(alarm)
        return self.alarms[known:]

    def _take(self, episodes: Sequence[Transcript]) -> None:
        rounds: dict[int, dict[str, float]] = defaultdict(dict)
        for episode in episodes:
            total = finite_return(episode)
            if total is None:
                continue
            self._worst, self._best = min(self._worst, total), max(self._best, total)
            if episode.set == VALIDATION:
                rounds[episode.step or 0][episode.scenario] = total
        self._rounds += sorted(rounds.items())

        rollouts = [episode for episode in episodes if episode.set == TRAINING]
        if not rollouts:
            return
        self._played.append(rollouts)
        # Rollouts at a raised temperature earn less, which is no fall.
        if _is_heated(self._steps[-1]):
            return
        self._measured.append(rollouts)
        by_scenario = defaultdict(list)
        for episode in chain.from_iterable(self._measured):
            total = finite_return(episode)
            if total is not None:
                by_scenario[episode.step, episode.scenario].append(total)
        if by_scenario:
            means = [fmean(totals) for totals in by_scenario.values()]
            self._levels.append(_Level.of(self._number, means))
        if len(self._levels) > WINDOW:
            earlier = self._levels[-1 - WINDOW]
            if self._peak is None or earlier.mean >= self._peak.mean:
                self._peak = earlier

    # The tests.

    def _not_finite(self) -> Alarm | None:
        # Under float16 a gradient overflows now and then, and that step is skipped.
        if isfinite(self._steps[-1].get("loss", 0.0)):
            return None
        return self._alarm("not finite", "the loss is not a number", self._remedies.lower_rate())

    def _cut_off(self) -> Alarm | None:
        shares = series(self._steps[-2 * WINDOW :], "truncated_rate")[-WINDOW:]
        if len(shares) < 2 or min(shares) < CUT_OFF_SHARE or not self._is_unsolved():
            return None
        if shares[-1] < 0.9 * shares[0]:
            return None  # It is learning to be brief.
        limit = self._remedies.train.max_new_tokens
        finding = f"{fmean(shares):.0%} of the answers are cut off at {limit} tokens"
        if began_to_ramble(self._steps) and self._remedies.is_high():
            return self._alarm("cut off", finding, self._remedies.lower_rate())
        return self._alarm("cut off", finding, self._remedies.longer_answers())

    def _fall(self) -> Alarm | None:
        peak = self._peak
        if peak is None or not peak.exceeds(self._levels[-1], CLEAR_OF_PEAK):
            return None
        now = self._levels[-1].mean
        if now > (peak.mean + self._levels[0].mean) / 2:
            return None  # Most of the gain is still there.
        finding = f"the reward has fallen from {peak.mean:.3g} at step {peak.step} to {now:.3g}"
        return self._alarm("fall", finding, self._remedies.lower_rate())

    def _validation(self) -> Alarm | None:
        if len(self._rounds) < 2 or self._rounds[-1][0] != self._number:
            return None
        *earlier, (_, latest) = self._rounds
        step, top = max(earlier, key=lambda validated: fmean(validated[1].values()))
        losses = [top[scenario] - latest[scenario] for scenario in latest if scenario in top]
        if len(losses) < 4:
            return None
        loss = _Level.of(step, losses)
        if not is_less(CLEAR_OF_ROUND * sqrt(loss.variance / loss.count), loss.mean):
            return None
        fall = (
            f"the validation return has fallen from {fmean(top.values()):.3g} at step {step} to "
            f"{fmean(latest.values()):.3g}"
        )
        then = next((level for level in self._levels if level.step >= max(step, WINDOW)), None)
        if then and self._levels[-1].exceeds(then, 1.0):
            rise = f"the reward has risen from {then.mean:.3g} to {self._levels[-1].mean:.3g}"
            return self._alarm("overfit", f"{rise}, while {fall}", self._remedies.more_scenarios())
        return self._alarm("fall", fall, self._remedies.lower_rate())

    def _collapse(self) -> Alarm | None:
        remedies = self._remedies
        steps = WINDOW if remedies.samples else _STEPS_OF_A_PHASE
        if len(self._played) < steps or self._has_raised("collapse", "cut off"):
            return None
        if self._played[-1][0].step != self._number or not self._is_unsolved():
            return None
        habit = Behaviour(self._latest(steps)).fixed_sequence if self._begins_alike() else None
        if habit is None:
            return None
        finding = f"it has collapsed to {habit.text} in {habit.share:.0%} of the rollouts"
        is_hasty = remedies.is_ruinous() or (remedies.is_high() and lost_entropy(self._steps))
        remedy = remedies.lower_rate() if is_hasty else remedies.more_exploring()
        return self._alarm("collapse", finding, remedy)

    def _flat(self) -> Alarm | None:
        shares = series(self._steps[-FLAT_STEPS:], "flat_share")
        if len(shares) >= WINDOW and min(shares[-WINDOW:]) == 1:
            shares = shares[-WINDOW:]
        elif len(shares) < FLAT_STEPS or fmean(shares) < FLAT_SHARE:
            return None
        # A run that has learnt what it can also has flat groups.
        if self._has_raised("collapse", "cut off") or self._has_gained() or not self._is_unsolved():
            return None
        finding = (
            f"{fmean(shares):.0%} of the last {len(shares)} steps' groups were flat: their answers "
            "all earned the same, which teaches nothing"
        )
        remedies = self._remedies
        if remedies.is_ruinous():
            return self._alarm("flat", finding, remedies.lower_rate())
        shares = list(Behaviour(self._played[-1]).tool_shares.values())
        remedy = remedies.required_calls() if shares and not any(shares) else None
        entropy = self._steps[-1].get("entropy")
        return self._alarm("flat", finding, remedy or remedies.unflatten(entropy))

    def _rate(self) -> Alarm | None:
        remedies = self._remedies
        if self.alarms or not remedies.is_ruinous() or len(self._played) < 3 * WINDOW:
            return None
        if self._has_gained() or not self._is_unsolved():
            return None
        finding = (
            f"the reward has not risen, and a learning rate of {remedies.rate():g} is too high"
        )
        return self._alarm("rate", finding, remedies.lower_rate())

    # What the tests share.

    @property
    def _number(self) -> int:
        return int(self._steps[-1]["step"])

    def _alarm(self, kind: Kind, finding: str, remedy: Remedy) -> Alarm:
        return Alarm(kind, self._number, finding, remedy)

    def _has_raised(self, *kinds: Kind) -> bool:
        return any(alarm.kind in kinds for alarm in self.alarms)

    def _latest(self, steps: int) -> list[Transcript]:
        return [episode for played in list(self._played)[-steps:] for episode in played]

    def _begins_alike(self) -> bool:
        """A quick look at one episode of each scenario, which spares most steps the full test."""
        by_scenario = {episode.scenario: episode for episode in self._latest(WINDOW)}
        glanced = list(by_scenario.values())[-_GLANCED:]
        if len(glanced) < FEWEST_SCENARIOS:
            return True  # They are too few to tell an id from a choice.
        openings = Behaviour(replace(episode, turns=episode.turns[:WINDOW]) for episode in glanced)
        return any(habit.share >= 0.5 for habit in openings.sequences)

    def _has_gained(self) -> bool:
        if len(self._levels) <= WINDOW:
            return False
        return any(self._levels[-1].exceeds(first, CLEAR) for first in self._levels[:WINDOW])

    def _is_unsolved(self) -> bool:
        latest = self._latest(WINDOW)
        if not latest:
            return False
        if all(episode.has_expert for episode in latest):
            return fmean(episode.failed for episode in latest) >= UNSOLVED_SHARE
        if not is_less(self._worst, self._best):
            # Only one return has been seen. After a warm start, it may be that of success.
            return not (self._best > 0 and self._remedies.has_warm_start)
        return fmean(is_less(episode.total, self._best) for episode in latest) >= UNSOLVED_SHARE


def series(steps: Iterable[Metrics], name: str) -> list[float]:
    """A metric in the steps that have it."""
    return [step[name] for step in steps if isfinite(step.get(name, inf))]


def _is_heated(step: Metrics) -> bool:
    return step.get("heat", 1.0) > 1


def lost_entropy(steps: Sequence[Metrics]) -> bool:
    """Whether two thirds of the entropy went for good, within a few of the first steps."""
    values = series((step for step in steps if not _is_heated(step)), "entropy")
    return any(
        before >= values[0] / 2 and max(values[index + WINDOW :], default=inf) < before / 3
        for index, before in enumerate(values[:FLAT_STEPS])
    )


def began_to_ramble(steps: Sequence[Metrics]) -> bool:
    """Whether the answers fitted their limit at first, and most no longer do."""
    shares = series((step for step in steps if not _is_heated(step)), "truncated_rate")
    return bool(shares) and shares[0] < CUT_OFF_SHARE / 2 and shares[-1] > 0.5

"""The episodes that a promotion rests on, and the verdict that follows from them. Audit recomputes it."""

from collections.abc import Iterator, Mapping, Sequence

from drillyard.errors import suggest
from drillyard.gate.comparisons import Standard, forbid_regression, require_gain, require_within
from drillyard.recipe.promote import Guardrail, PromoteSettings
from drillyard.records.promotion import CANDIDATE, Comparison, Evidence, Played, Stage
from drillyard.records.scores import EpisodeResult
from drillyard.stats.intervals import CONFIDENCE, Returns, mean_interval, paired_difference


def judge(evidence: Evidence) -> list[Comparison]:
    """The candidate has won if every comparison passed."""
    comparisons = judge_unconfirmed(evidence)
    settings = evidence.settings
    if settings.confirm_scenarios == 0 or not all_passed(comparisons):
        return comparisons
    least = max(2, min(settings.min_scenarios, settings.confirm_scenarios or settings.min_scenarios))
    played = evidence.confirmation or {CANDIDATE: [], evidence.incumbent: []}
    return [*comparisons, *_gains("confirmation", played, settings, least)]


def judge_unconfirmed(evidence: Evidence) -> list[Comparison]:
    settings = evidence.settings
    comparisons = list(_gains("trial", evidence.heldout, settings, settings.min_scenarios))
    for guardrail in settings.guardrails:
        played = evidence.episodes if guardrail.set == "episodes" else evidence.heldout
        comparisons += _guard(guardrail, played, evidence.incumbent)
    for rival, returns in _rivals(evidence.regression):
        candidate = _values(evidence.regression[CANDIDATE])
        comparisons.append(forbid_regression(candidate, rival, returns, settings.regression.max_drop))
    return comparisons


def all_passed(comparisons: Sequence[Comparison]) -> bool:
    return bool(comparisons) and all(comparison.passed for comparison in comparisons)


def best_of(played: Played, names: Sequence[str]) -> str:
    """By mean return; the first of equals."""
    return max(names, key=lambda name: mean_interval(episode.total for episode in played[name]).mean or 0.0)


def _gains(stage: Stage, played: Played, settings: PromoteSettings, least: int) -> Iterator[Comparison]:
    standard = Standard(settings.confidence, settings.min_gain, least)
    for rival, returns in _rivals(played):
        yield require_gain(stage, _values(played[CANDIDATE]), rival, returns, standard)


def _guard(rail: Guardrail, played: Played, incumbent: str) -> Iterator[Comparison]:
    ours, theirs = played.get(CANDIDATE, []), played.get(incumbent, [])
    kind = "whole-episode" if rail.set == "episodes" else "held-out"
    if rail.metric not in (known := {name for episode in ours for name in _figures(episode)}):
        reason = f"Guardrail broken: no {kind} result has a figure named {rail.metric}. {suggest(rail.metric, known)}"
        yield Comparison(stage="guardrail", rival=incumbent, gain=mean_interval([]), passed=False, reason=reason)
        return
    confidence, strict = rail.confidence or CONFIDENCE, rail.confidence is not None
    for group in dict.fromkeys(_group(rail, episode) for episode in ours):
        left, right = (_values([e for e in side if _group(rail, e) == group], rail.metric) for side in (ours, theirs))
        what = f"{kind} {rail.metric}{group}"
        if rail.at_least is not None or rail.at_most is not None:
            value = mean_interval(left.values(), confidence)
            yield require_within(what, "a fixed limit", value, rail.at_least, rail.at_most, whole_interval=strict)
        if rail.max_drop is not None or rail.max_rise is not None:
            change, what = paired_difference(left, right, confidence), f"the change from {incumbent} in {what}"
            floor = None if rail.max_drop is None else 0.0 - rail.max_drop
            yield require_within(what, incumbent, change, floor, rail.max_rise, whole_interval=strict)


def _group(rail: Guardrail, episode: EpisodeResult) -> str:
    return f" ({rail.each} {getattr(episode, rail.each)})" if rail.each else ""


def _rivals(played: Played) -> list[tuple[str, Returns]]:
    return [(name, _values(episodes)) for name, episodes in played.items() if name != CANDIDATE]


def _values(episodes: Sequence[EpisodeResult], figure: str = "return") -> Returns:
    return {episode.scenario: _figures(episode).get(figure) for episode in episodes}


def _figures(episode: EpisodeResult) -> Mapping[str, float | None]:
    return {
        **episode.parts,
        **episode.metrics,
        "return": episode.total,
        "invalid_rate": episode.invalid_turns / episode.turns if episode.turns else None,
        "ran_out_rate": float(episode.ran_out_of is not None),
        "unscored_rate": float(episode.total is None),
    }

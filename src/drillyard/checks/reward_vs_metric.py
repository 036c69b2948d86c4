"""Policies that earn more in training must do better over whole episodes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

from drillyard.checks.role_check import CERTAIN, EPSILON, OVERHEAD_TURNS, RoleCheck
from drillyard.checks.rollout_cache import NamedPolicy, RolloutCache, mean_turns, patience_after, well_formed
from drillyard.envs import Scenario, Span
from drillyard.records.check import Finding
from drillyard.seeds import derive_rng
from drillyard.stats.intervals import Returns, mean_interval, paired_difference

SCORE = "score"
MIN_EPISODES, MAX_EPISODES = 6, 48
#: Two measures never rank close policies alike. A reversal counts from this share of each one's range.
NOTICEABLE = 0.25


def one_aim(trial: RoleCheck, rivals: Sequence[NamedPolicy]) -> Iterator[Finding]:
    env, seed = trial.env, trial.cache.seed
    metric = SCORE if len(set(env.seats.values())) == 1 else f"{trial.role}_{SCORE}"
    entrants = [
        entrant
        for entrant in {entrant.key: entrant for entrant in [*trial.references, *rivals]}.values()
        if well_formed(trial.cache.play(entrant, trial.first_round))
    ]
    if len(entrants) < 2:
        return

    def whole(scenario: Scenario) -> Scenario:
        rng = derive_rng(seed, "scenario", scenario.episode)
        payload = env.scenario(scenario.episode, scenario.difficulty, Span(seat=scenario.seat), rng)
        # Stored scenarios have been through JSON too.
        return replace(scenario, payload=json.loads(json.dumps(payload)))

    episodes = [whole(scenario) for scenario in trial.judging_set[:MAX_EPISODES]]
    same = episodes == list(trial.judging_set[:MAX_EPISODES])
    cache = trial.cache if same else RolloutCache(env, seed)
    pilot = cache.play(entrants[0], episodes[:1])
    if not same:
        cache.patience = patience_after(pilot)
    by_metric = any(metric in one.outcome.metrics for one in pilot)
    if same and not by_metric:
        if trial.episode_turns > 1:
            yield trial.untested(f"Episodes report no metric named {metric}, so the reward was compared with nothing.")
        return
    cost = mean_turns(pilot) * len(env.seats) + OVERHEAD_TURNS
    episodes = episodes[: max(MIN_EPISODES, int(0.12 * trial.episodes * trial.episode_cost / cost / len(entrants)))]

    def scores(entrant: NamedPolicy) -> Returns:
        played = cache.play(entrant, episodes)
        values = {one.scenario.id: one.outcome.metrics.get(metric) if by_metric else one.total for one in played}
        return {episode.id: values.get(episode.id) for episode in episodes}

    training = trial.judging_set[: max(len(episodes), 2 * len(trial.first_round))]
    rewards = {entrant.key: trial.cache.returns(entrant, training) for entrant in entrants}
    results = {entrant.key: scores(entrant) for entrant in entrants}
    trial.cache.faults = cache.faults | trial.cache.faults
    for paid, better in permutations(entrants, 2):
        gain = paired_difference(rewards[paid.key], rewards[better.key], CERTAIN)
        loss = paired_difference(results[better.key], results[paid.key], CERTAIN)
        # A reward that cannot tell the expert from a far worse policy is as wrong as one that prefers the worse.
        tied = better is trial.expert and gain.low is not None and gain.low >= -EPSILON
        preferred = gain.above(EPSILON) and (gain.mean or 0.0) >= NOTICEABLE * _range(rewards)
        if (tied or preferred) and loss.above(EPSILON) and (loss.mean or 0.0) >= NOTICEABLE * _range(results):
            measure = f"the metric {metric}" if by_metric else "its return"
            evidence = (
                f"{paid.name} beats {better.name} by {gain} in training reward, "
                f"yet over {loss.n} whole episodes {measure} is lower by {loss}."
            )
            yield trial.report("score-disagrees", evidence, paid, training)
            return


def _range(by_policy: dict[str, Returns]) -> float:
    means = [mean for values in by_policy.values() if (mean := mean_interval(values.values()).mean) is not None]
    return max(means) - min(means)

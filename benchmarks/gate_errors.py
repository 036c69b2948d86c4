"""How often the default gate promotes a policy that is no better, and how often one that is.

    python benchmarks/gate_errors.py

Only the trial and the confirmation are simulated. Guardrails and the regression set can only decline more.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np

from drillyard.gate.comparisons import Standard, require_gain
from drillyard.recipe.promote import PromoteSettings
from drillyard.records.promotion import Stage

NIGHTS = 90
_DEFAULTS = PromoteSettings()
_STANDARD = Standard(_DEFAULTS.confidence, _DEFAULTS.min_gain, _DEFAULTS.min_scenarios)

#: Draws the candidate's return minus the champion's on that many scenarios.
Gains = Callable[[np.random.Generator, int], np.ndarray]


def noisy(rng: np.random.Generator, count: int, gain: float = 0.0) -> np.ndarray:
    return rng.normal(gain, 1, count)


def right_or_wrong(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.binomial(1, 0.7, count) - rng.binomial(1, 0.7, count)


def disasters(rng: np.random.Generator, count: int, one_in: int, noise: float) -> np.ndarray:
    """Usually better by one, and now and then worse by just enough to cancel that."""
    return np.where(rng.random(count) < 1 / one_in, 1 - one_in, 1) + rng.normal(0, noise, count)


EQUALS: dict[str, Gains] = {
    "normal noise": noisy,
    "right or wrong": right_or_wrong,
    "fails badly in 1 of 20": partial(disasters, one_in=20, noise=0),
    "the same, noise 1 x its usual gain": partial(disasters, one_in=20, noise=1),
    "the same, noise 3 x its usual gain": partial(disasters, one_in=20, noise=3),
}
BEYOND_THE_PROMISE: dict[str, Gains] = {"fails badly in 1 of 100": partial(disasters, one_in=100, noise=0)}


def passes(stage: Stage, gains: np.ndarray) -> bool:
    # A champion whose returns never vary gives the smallest least gain, and so the most lenient gate.
    candidate = dict(zip(map(str, range(len(gains))), gains.astype(float).tolist(), strict=True))
    return require_gain(stage, candidate, "the champion", dict.fromkeys(candidate, 0.0), _STANDARD).passed


def promotions(gains: Gains, scenarios: int, trials: int, nights: int, *, same_trial: bool = False) -> np.ndarray:
    """Trials by nights. With `same_trial`, each night's candidate has the first one's luck on the held-out set."""
    rng = np.random.default_rng([scenarios, trials, nights])
    promoted = np.zeros((trials, nights), bool)
    for trial, night in np.ndindex(promoted.shape):
        if night == 0 or not same_trial:
            won = passes("trial", gains(rng, scenarios))
        promoted[trial, night] = won and passes("confirmation", gains(rng, scenarios))
    return promoted


def main(trials: int) -> None:
    print(f"Candidate with the champion's mean | scenarios | promoted | within {NIGHTS} nights | with one held-out set")
    for name, gains in (EQUALS | BEYOND_THE_PROMISE).items():
        for scenarios in (100, 200):
            fresh, same = (promotions(gains, scenarios, trials, NIGHTS, same_trial=flag) for flag in (False, True))
            print(f"{name} | {scenarios} | {fresh.mean():.3%} | {fresh.any(1).mean():.1%} | {same.any(1).mean():.1%}")
    sizes = (100, 200, 400, 1000)
    print("\nTrue gain in paired standard deviations | promoted with", *sizes, "scenarios")
    for gain in (0.1, 0.2, 0.3, 0.4, 0.5):
        powers = (promotions(partial(noisy, gain=gain), scenarios, trials, 1).mean() for scenarios in sizes)
        print(gain, *(f"{power:.1%}" for power in powers), sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    main(parser.parse_args().trials)

"""How often the default gate promotes a policy that is no better, and how often one that is.

    python benchmarks/gate_errors.py

The trial, the confirmation and the test for rare failures are simulated together. The other stages can only decline
more; the regression stage is simulated alone.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import stats

from drillyard.gate.comparisons import Gains, require_gain, require_gain_beyond_tail, require_no_drop
from drillyard.gate.rules2 import CONFIRMATION_SCENARIOS
from drillyard.recipe.promote import PromoteSettings
from drillyard.recipe.settings import ScenarioSettings

NIGHTS = 90
DEFAULTS = PromoteSettings()
#: The scenarios of the trial and of the confirmation.
DEFAULT_SIZES = (ScenarioSettings().heldout, CONFIRMATION_SCENARIOS)

Shape = int | tuple[int, ...]
#: Draws the candidate's return minus the champion's.
Draw = Callable[[np.random.Generator, Shape], np.ndarray]
#: Each has a mean of 1.
SIZES: dict[str, Draw] = {
    "one size": lambda rng, shape: np.ones(shape),
    "exponential size": lambda rng, shape: rng.exponential(1, shape),
    "lognormal(1.5) size": lambda rng, shape: rng.lognormal(-(1.5**2) / 2, 1.5, shape),
}


def noisy(rng: np.random.Generator, shape: Shape, gain: float = 0.0) -> np.ndarray:
    return rng.normal(gain, 1, shape)


def right_or_wrong(rng: np.random.Generator, shape: Shape, ours: float = 0.7) -> np.ndarray:
    return (rng.random(shape) < ours) * 1.0 - (rng.random(shape) < 0.7)


def failures(rng: np.random.Generator, shape: Shape, one_in: int, size: str, noise: float = 0) -> np.ndarray:
    """Usually better by one, and now and then worse by just enough to cancel that on average."""
    gains = rng.normal(1, noise, shape) if noise else np.ones(shape)
    failed = rng.random(shape) < 1 / one_in
    gains[failed] -= one_in * SIZES[size](rng, int(failed.sum()))
    return gains


EQUALS: dict[str, Draw] = {
    "normal noise": noisy,
    "right or wrong, both 70% right": right_or_wrong,
    **{
        f"failures in 1 of {one_in}, of {size}{', under noise' if noise else ''}": partial(
            failures, one_in=one_in, size=size, noise=noise
        )
        for size in SIZES
        for one_in, noise in ((10, 0), (20, 0), (20, 3))
        if (size, one_in) != ("one size", 10)
    },
}
BEYOND_THE_PROMISE: dict[str, Draw] = {
    "failures in 1 of 100, of one size": partial(failures, one_in=100, size="one size")
}


def against_constant(values: np.ndarray) -> Gains:
    """A champion whose returns never vary gives the smallest least gain, and so the most lenient gate."""
    return Gains("the champion", values.tolist(), float(values.std()), len(values))


def promoted(values: np.ndarray, trial: int) -> bool:
    for stage, part in (("trial", values[:trial]), ("confirmation", values[trial:])):
        if not require_gain(stage, against_constant(part), DEFAULTS, DEFAULTS.min_scenarios).passed:
            return False
    tail = require_gain_beyond_tail(against_constant(values), DEFAULTS)
    return tail is None or tail.passed


def promotions(draw: Draw, sizes: tuple[int, int], trials: int, nights: int, *, finite: bool = False) -> np.ndarray:
    """Trials by nights. A `finite` dataset keeps its rows and their gains, and each night's seed deals them anew."""
    rng, won = np.random.default_rng([*sizes, trials, nights]), np.zeros((trials, nights), bool)
    for number in range(trials):
        shape = (nights, sum(sizes))
        values = rng.permuted(np.broadcast_to(draw(rng, shape[1]), shape), axis=1) if finite else draw(rng, shape)
        # The gate's interval is never narrower than Student's, which is quick to compute for all nights at once.
        hopeful = _student_above_zero(values[:, : sizes[0]]) & _student_above_zero(values[:, sizes[0] :])
        won[number, hopeful] = [promoted(night, sizes[0]) for night in values[hopeful]]
    return won


def _student_above_zero(values: np.ndarray) -> np.ndarray:
    count = values.shape[1]
    return values.mean(1) > stats.t.ppf((1 + DEFAULTS.confidence) / 2, count - 1) * values.std(1) / count**0.5


def regression_passes(draw: Draw, trials: int) -> float:
    sets = draw(np.random.default_rng(trials), (trials, DEFAULTS.regression.scenarios))
    return float(np.mean([require_no_drop(against_constant(values), DEFAULTS).passed for values in sets]))


def main(trials: int) -> None:
    cases = {"defaults": (DEFAULT_SIZES, False), "100 held out": ((100, CONFIRMATION_SCENARIOS), False)}
    cases |= {"800 rows, reused": (DEFAULT_SIZES, True), "200 rows, reused": ((100, 100), True)}
    print(f"An equal candidate is promoted within {NIGHTS} nights", *cases, sep=" | ")
    for name, draw in (EQUALS | BEYOND_THE_PROMISE).items():
        wins = (promotions(draw, sizes, trials, NIGHTS, finite=finite) for sizes, finite in cases.values())
        print(name, *(f"{won.any(1).mean():.1%}" for won in wins), sep=" | ", flush=True)
    sizes = [(100, 100), DEFAULT_SIZES, (400, 600), (1000, 1000)]
    print("\nA better candidate is promoted", *(f"{trial} + {further}" for trial, further in sizes), sep=" | ")
    better = {f"by {gain} standard deviations": partial(noisy, gain=gain) for gain in (0.1, 0.2, 0.3, 0.4, 0.5)}
    better["85% right against 70%"] = partial(right_or_wrong, ours=0.85)
    better["by 1, but worse by 4 in 1 of 20"] = lambda rng, shape: np.where(rng.random(shape) < 0.05, -4.0, 1.0)
    for name, draw in better.items():
        print(name, *(f"{promotions(draw, size, trials, 1).mean():.0%}" for size in sizes), sep=" | ", flush=True)
    print("\nTrue drop in standard deviations | passes the regression stage")
    for drop in (0, 0.1, 0.2, 0.25, 0.3):
        print(f"{drop} | {regression_passes(partial(noisy, gain=-drop), trials):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    main(parser.parse_args().trials)

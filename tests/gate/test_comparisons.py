from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from benchmarks.gate_errors import EQUALS, NIGHTS, noisy, promotions
from drillyard.gate.comparisons import Standard, forbid_regression, require_gain
from drillyard.stats.intervals import mean_interval, skew_aware_interval

DEFAULT = Standard(0.99, None, 100)
SAMPLES = st.lists(st.integers(-1000, 1000).map(lambda n: n / 8), min_size=2, max_size=60)


def returns(values):
    return {str(number): value for number, value in enumerate(values)}


@pytest.mark.parametrize("name", EQUALS)
def test_an_equal_policy_is_seldom_promoted_on_any_night_of_ninety(name):
    promoted = promotions(EQUALS[name], scenarios=100, trials=40, nights=NIGHTS)
    assert promoted.mean() <= 0.01
    assert promoted.any(axis=1).mean() <= 0.1


def test_a_clear_gain_is_nearly_always_promoted():
    assert promotions(partial(noisy, gain=0.4), scenarios=200, trials=300, nights=1).mean() >= 0.97


def test_a_sample_that_happens_to_hold_few_disasters_fools_students_interval_but_not_the_gate():
    lucky = [1.0] * 197 + [-19.0] * 3
    assert mean_interval(lucky, 0.99).above(0)
    assert not require_gain("trial", returns(lucky), "rival", returns([0.0] * 200), DEFAULT).passed


def test_students_interval_matches_scipy():
    values = np.random.default_rng(0).normal(size=30)
    interval, expected = mean_interval(values.tolist(), 0.9), stats.ttest_1samp(values, 0).confidence_interval(0.9)
    assert (interval.low, interval.high) == pytest.approx(tuple(expected))


def test_the_widened_bound_solves_halls_equation():
    values = -np.random.default_rng(0).exponential(size=80)
    count, spread = len(values), values.std(ddof=1)
    skew = (((values - values.mean()) / spread) ** 3).mean()

    def excess(mean):
        s = (values.mean() - mean) / spread
        return (
            s + skew * s**2 / 3 + skew**2 * s**3 / 27 + skew / (6 * count) - stats.t.ppf(0.995, count - 1) / count**0.5
        )

    assert skew_aware_interval(values.tolist(), 0.99).low == pytest.approx(optimize.brentq(excess, -9, 9))


@given(SAMPLES)
def test_widening_never_narrows_and_treats_both_tails_alike(values):
    plain, wide = mean_interval(values, 0.99), skew_aware_interval(values, 0.99)
    assert wide.low <= plain.low <= plain.high <= wide.high
    assert skew_aware_interval([-value for value in values], 0.99).high == pytest.approx(-wide.low, abs=1e-9)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_default_least_gain_suits_any_scale_of_reward(scale):
    rival = np.random.default_rng(0).normal(size=200)

    def passes(gain):
        return require_gain("trial", returns((rival + gain) * scale), "rival", returns(rival * scale), DEFAULT).passed

    assert passes(0.05)
    assert not passes(0.001)


def test_unscored_episodes_do_not_count_towards_the_least_number():
    comparison = require_gain("trial", returns([1.0] * 99 + [None]), "rival", returns([0.0] * 100), DEFAULT)
    assert not comparison.passed
    assert "scenarios.heldout" in comparison.reason


def test_only_a_drop_beyond_the_allowance_is_a_regression():
    rival = np.random.default_rng(0).normal(size=100)
    assert not forbid_regression(returns(rival - 0.2), "rival", returns(rival), 0.1).passed
    assert forbid_regression(returns(rival - 0.2), "rival", returns(rival), 0.3).passed

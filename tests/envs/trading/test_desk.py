import math
from statistics import fmean, pstdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard.envs.trading.account import FLAT, LONG, SHORT, STARTING_CASH, Account
from drillyard.envs.trading.desk import Desk, Ledger
from drillyard.envs.trading.governance import SIZES, Allocation, Order, RiskLimits, govern
from drillyard.envs.trading.indicators import Candle, read_charts
from drillyard.envs.trading.market import MAX_MOVE, draw_market
from drillyard.envs.trading.regimes import LEVELS

shares = st.floats(0, 1)
prices = st.one_of(st.just(0.0), st.floats(30_000, 80_000))
sides = st.sampled_from((FLAT, LONG, SHORT))
orders = st.builds(Order, sides, shares, prices, prices, sides)
risk_limits = st.builds(RiskLimits, shares, st.booleans(), st.booleans())
allocations = st.builds(Allocation, shares, shares)
FREE = RiskLimits(1.0), Allocation(1.0)


@given(st.integers(0, 99), st.lists(st.tuples(st.none() | orders, risk_limits, allocations), min_size=20, max_size=40))
def test_value_moves_only_by_the_position_held_and_the_fees(seed, steps):
    desk = Desk(seed, LEVELS["hard"], 40)
    for order, desk.risk, desk.allocation in steps:
        value, fees, price = desk.ledger.value, desk.account.fees, desk.price
        filled = desk.fork()
        if order:
            filled._fill(order)
        desk.step(order)
        gain = filled.account.units * (desk.price - price)
        assert desk.ledger.value == pytest.approx(value + gain - (desk.account.fees - fees), abs=1e-6)
        assert desk.account.cash >= 0
        assert len({lot.side for lot in desk.account.lots}) <= 1
        assert all(lot.units > 0 for lot in desk.account.lots)


def test_a_short_returns_its_margin_with_its_gain():
    account = Account()
    account.trade(SHORT, 0.5, 100, stop=120, target=90, may_open=True)
    assert account.value(100) == pytest.approx(STARTING_CASH - 50)
    account.close_triggered(90)
    assert account.lots == ()
    assert account.cash == pytest.approx(STARTING_CASH + 500 * 10 - 50 - 45)


def test_the_worst_gap_past_the_widest_stop_leaves_a_short_some_margin():
    account = Account()
    widest, interventions = govern(Order(SHORT, 1, stop=120), *FREE, FLAT, 100)
    account.trade(SHORT, 1, 100, widest.stop, widest.target, may_open=True)
    account.close_triggered(120 * math.exp(MAX_MOVE))
    assert interventions == 0
    assert account.cash > 0


@pytest.mark.parametrize(("may_open", "side"), [(True, SHORT), (False, FLAT)])
def test_an_opposite_order_closes_the_position_before_it_opens_one(may_open, side):
    account = Account()
    account.trade(LONG, 0.1, 100, 98, 104, may_open=True)
    account.trade(SHORT, 0.3, 100, 102, 96, may_open)
    assert account.side == side
    assert account.units == pytest.approx(200 * side, abs=0.1)


@given(orders, risk_limits, allocations, sides)
def test_no_order_gets_past_a_limit_or_is_changed_without_an_intervention(order, risk, allocation, position):
    allowed, interventions = govern(order, risk, allocation, position, 50_000)
    assert allowed.size <= min(risk.size_limit, allocation.capital)
    if allowed.side != FLAT:
        assert not allocation.veto
        assert risk.may_open or allowed.side == -position
        assert allowed.side * allowed.stop < allowed.side * 50_000 < allowed.side * allowed.target
    if order.side != FLAT and order.size and not interventions:
        assert allowed[:2] == order[:2]


@pytest.mark.parametrize(
    ("order", "risk", "allocation", "position", "expected", "interventions"),
    [
        (Order(LONG, 0.3), *FREE, FLAT, Order(LONG, 0.3, 98, 104), 0),
        (Order(SHORT, 0.3), *FREE, FLAT, Order(SHORT, 0.3, 102, 96), 0),
        (Order(LONG, 0.3, 90, 150), *FREE, FLAT, Order(LONG, 0.3, 90, 150), 0),
        (Order(LONG, 0.3, 101, 99), *FREE, FLAT, Order(LONG, 0.3, 98, 104), 2),
        (Order(LONG, 0.5), RiskLimits(0.4), Allocation(0.2), FLAT, Order(LONG, 0.2, 98, 104), 2),
        (Order(LONG, 0.3), RiskLimits(1, allow_new=False), Allocation(1), FLAT, Order(FLAT, 0), 1),
        (Order(LONG, 0.3), RiskLimits(1, force_reduce=True), Allocation(1), LONG, Order(SHORT, 0.3, 102, 96), 1),
        (Order(SHORT, 0.3), RiskLimits(1, force_reduce=True), Allocation(1), SHORT, Order(LONG, 0.3, 98, 104), 1),
        (Order(LONG, 0.3), RiskLimits(1), Allocation(1, 0.8), FLAT, Order(FLAT, 0), 1),
        (Order(FLAT, 1), RiskLimits(0), Allocation(0, 1), FLAT, Order(FLAT, 0), 0),
    ],
)
def test_each_rule_counts_once_and_standard_stops_are_free(order, risk, allocation, position, expected, interventions):
    assert govern(order, risk, allocation, position, 100) == (expected, interventions)


def test_scripted_limits_are_sizes_on_offer_and_vary():
    desks = [Desk(seed, LEVELS["hard"], 24) for seed in range(60)]
    limits = {limit for desk in desks for limit in (desk.risk.size_limit, desk.allocation.capital)}
    assert len(limits) >= 4
    assert limits <= set(SIZES)


def test_a_ruined_desk_stops():
    desk = Desk(0, LEVELS["easy"], 24)
    desk.account.cash = 9_000
    desk.step(None)
    desk.step(Order(LONG, 0.1))
    assert desk.over
    assert (desk.ledger.candles, desk.ledger.orders) == (1, 0)


def test_the_ledger_matches_the_textbook_figures():
    values, ledger = [110_000, 88_000, 99_000], Ledger()
    for value in values:
        ledger.mark(value)
    returns = [math.log(1.1), math.log(0.8), math.log(1.125)]
    assert (ledger.pnl, ledger.drawdown, ledger.max_drawdown) == pytest.approx((-0.01, 0.1, 0.2))
    assert ledger.sharpe == pytest.approx(math.sqrt(24) * fmean(returns) / pstdev(returns))


def test_indicators_never_look_ahead():
    candles = [chart.candle for chart in draw_market(1, LEVELS["hard"], 60).charts]
    assert list(read_charts(candles[:40], 20)) == list(read_charts(candles, 20))[:20]


def test_indicators_of_a_steady_rise():
    closes = [100 + step for step in range(300)]
    *_, chart = read_charts([Candle(close - 1, close + 1, close - 1, close, 1) for close in closes], 20)
    # An exponential average of span n lags a straight line by (n - 1) / 2 steps.
    assert (chart.ema20, chart.ema50, chart.macd) == pytest.approx((399 - 9.5, 399 - 24.5, 12.5 - 5.5), abs=0.01)
    assert (chart.rsi, chart.atr, chart.momentum) == pytest.approx((100, 2, 12 / 387))
    assert chart.bollinger == pytest.approx(0.5 + 9.5 / (4 * pstdev(range(20))))


@pytest.mark.parametrize("level", LEVELS)
def test_seeds_give_other_markets_whose_trend_can_be_read_and_favours_no_side(level):
    markets = [draw_market(seed, LEVELS[level], 40) for seed in range(200)]
    trending = [(market.charts[30].momentum, market.drifts[30]) for market in markets if market.drifts[30]]
    assert len({market.charts[0].candle.close for market in markets}) == len(markets)
    assert fmean(momentum * drift > 0 for momentum, drift in trending) > 0.75
    assert sum(regime.drift for regime in LEVELS[level].regimes if not regime.reverses) == pytest.approx(0, abs=5e-4)

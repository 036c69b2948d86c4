import numpy as np
import pytest
from pettingzoo.test import api_test, seed_test

from drillyard.envs.trading.aec import AGENTS, TRADER, env
from drillyard.envs.trading.regimes import LEVELS

BUY = {"direction": 1, "size": [0.3], "sl": [0], "tp": [0]}


def opened(risk, portfolio, **settings):
    game = env(**settings)
    game.reset(seed=0)
    game.step(risk)
    game.step(portfolio)
    return game


# Its advice that agents be alike does not fit three different jobs.
@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")
@pytest.mark.parametrize("difficulty", LEVELS)
def test_pettingzoo_accepts_it(difficulty):
    api_test(env(difficulty, hours=40), num_cycles=50)


def test_a_seed_decides_the_episode():
    seed_test(lambda: env(hours=20), num_cycles=30)
    game, prices = env(hours=20), set()
    for seed in (0, 1, None):
        game.reset(seed=seed)
        prices.add(game.infos[TRADER]["price"])
    assert len(prices) == 3


def test_the_trader_sees_the_limits_of_this_cycle_and_may_use_them_in_full():
    game = opened([0.3, 1, 0], [0.6, 0.1], hours=1)
    observation = game.observe(TRADER)
    np.testing.assert_allclose(observation[24:], [0.3, 1, 0, 0.6, 0.1], rtol=1e-6)
    game.step(BUY | {"size": observation[24:25]})
    assert all(game.truncations.values())
    assert (game.infos[TRADER]["interventions"], game.infos[TRADER]["compliance"]) == (0, 1)


@pytest.mark.parametrize(("risk", "portfolio"), [([1, 0, 0], [1, 0]), ([1, 1, 0], [1, 0.8])])
def test_either_manager_can_stop_a_trade_and_earns_nothing_by_it(risk, portfolio):
    game = opened(risk, portfolio)
    game.step(BUY)
    assert game.unwrapped.desk.account.lots == ()
    assert [np.sign(game.rewards[agent]) for agent in AGENTS] == [0, 0, -1]


def test_it_renders():
    assert "hour 0/500" in opened([1, 1, 0], [1, 0], render_mode="ansi").render()


@pytest.mark.parametrize("action", [BUY | {"direction": 3}, BUY | {"size": [np.nan]}, BUY | {"sl": [1, 2]}])
def test_a_malformed_action_is_refused(action):
    with pytest.raises(ValueError, match=r"must be 0, 1 or 2|finite numbers"):
        opened([1, 1, 0], [1, 0]).step(action)


@pytest.mark.parametrize("settings", [{"difficulty": "brutal"}, {"hours": 0}, {"render_mode": "rgb_array"}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        env(**settings)

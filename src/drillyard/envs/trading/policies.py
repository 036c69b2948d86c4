"""Scripted traders. They decide from the view that the prompt shows, or from the schema alone."""

import json
import math
from functools import partial
from random import Random

from drillyard.envs.protocol import Scripts, Turn
from drillyard.envs.trading.account import FLAT, LONG, SHORT
from drillyard.envs.trading.governance import OUTLOOKS, SIDES, SIZES
from drillyard.envs.trading.indicators import MOMENTUM_CANDLES
from drillyard.envs.trading.view import View

#: A move counts as a trend when it is this many times what noise alone would typically bring.
TREND_SIGMAS = 0.8
#: Where prices swing, a move of this many percent is taken for a swing, and one below the first is not worth the fees.
SWING_PERCENT = (0.3, 1.9)

_OUTLOOK_OF = {side: name for name, side in OUTLOOKS.items()}


def trend(view: View) -> int:
    """Where the expert expects the price to go."""
    side, size = LONG if view.momentum_percent > 0 else SHORT, abs(view.momentum_percent)
    if view.swings:
        return FLAT if size < SWING_PERCENT[0] else -side if size <= SWING_PERCENT[1] else side
    noise = view.volatility_percent * math.sqrt(MOMENTUM_CANDLES)
    return FLAT if size <= TREND_SIGMAS * noise else side


def _answer(turn: Turn, outlook: int, side: int, size: float) -> str:
    assert turn.schema is not None
    stops = {"sl": 0, "tp": 0} if "sl" in turn.schema["properties"] else {}
    return json.dumps({"outlook": _OUTLOOK_OF[outlook], "direction": SIDES.index(side), "size": size, **stops})


def _expert(turn: Turn, rng: Random) -> str:
    """The expert trades with the trend, as far as the managers allow."""
    view: View = turn.view
    side = trend(view)
    allowed = (view.allow_new and not view.force_reduce) or side * view.exposure_percent < 0
    return _answer(turn, side, side if allowed else FLAT, min(view.size_limit, view.allocation))


def _contrarian(turn: Turn, rng: Random) -> str:
    side = -(turn.view.swings and trend(turn.view)) or (SHORT if turn.view.momentum_percent > 0 else LONG)
    return _answer(turn, side, side, SIZES[-1])


def _momentum(size: float, turn: Turn, rng: Random) -> str:
    side = LONG if turn.view.momentum_percent > 0 else SHORT
    return _answer(turn, side, side, size)


def _legal(turn: Turn, rng: Random) -> str:
    return _answer(turn, rng.choice(SIDES), rng.choice(SIDES), rng.choice(SIZES))


def _constant(side: int, size: float, turn: Turn, rng: Random) -> str:
    return _answer(turn, side, side, size)


def _alternate(turn: Turn, rng: Random) -> str:
    return _constant(SHORT if turn.index % 2 else LONG, SIZES[0], turn, rng)


SCRIPTS = Scripts(
    expert=_expert,
    legal=_legal,
    bad=_contrarian,
    blind={
        "hold": partial(_constant, FLAT, SIZES[0]),
        **{
            f"{verb}_{amount}": partial(_constant, side, size)
            for verb, side in (("buy", LONG), ("sell", SHORT))
            for amount, size in (("small", SIZES[0]), ("medium", SIZES[2]), ("large", SIZES[-1]))
        },
        "alternate": _alternate,
    },
    baselines={"momentum": partial(_momentum, SIZES[1]), "one_word": partial(_momentum, SIZES[2])},
)

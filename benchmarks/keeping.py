"""The share of a run's time that goes to keeping its episodes and traces. See docs/performance.md.

python benchmarks/keeping.py [RECIPE [KEY=VALUE ...]]
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import drillyard
from drillyard.pipeline import local
from drillyard.release.evaluation import player, scoreboard
from drillyard.release.promotion import gate_evaluation
from drillyard.train.rollout_log import RolloutLog
from drillyard.train.trainer import Trainer

#: None of these calls another. The report counts whole, although only a part of it is episodes.
KEEPING = {
    "rollouts": [(Trainer, "_keep_episodes"), (RolloutLog, "_write")],
    "evaluated answers": [
        (player, "pack"),
        (player.Player, "transcripts"),
        (scoreboard, "write_transcripts"),
        (gate_evaluation, "write_transcripts"),
    ],
    "traces": [(local, "trace_episodes")],
    "report": [(local, "write_report")],
}


def timed(function: Callable[..., Any], name: str, seconds: Counter) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        try:
            return function(*arguments, **keywords)
        finally:
            seconds[name] += time.perf_counter() - started

    return call


def main(recipe: str = "logiflow-quick", *overrides: str) -> None:
    seconds: Counter = Counter()
    for name, places in KEEPING.items():
        for owner, attribute in places:
            setattr(owner, attribute, timed(getattr(owner, attribute), name, seconds))
    with TemporaryDirectory() as home:
        os.environ.setdefault("DRILLYARD_HOME", home)
        started = time.perf_counter()
        result = drillyard.run(recipe, overrides=overrides)
        total = time.perf_counter() - started
        print(f"{total:.0f} s, with {len(result.rollouts())} rollouts and {len(result.episodes())} evaluated episodes")
    for name, spent in {**seconds, "all": seconds.total()}.items():
        print(f"{name}: {spent:.1f} s, {spent / total:.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What each of the engine's shortcuts gains on a CPU: one step's CPU time with it and without it, in turns."""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from workloads import Workload

from drillyard.engine.tree import blocks, cpu_decoding, fused, guessing, packing
from drillyard.engine.tree.engine import ON_CPU
from drillyard.envs.rollout.loop import play
from drillyard.train.inputs import LearnerSettings
from drillyard.train.learner import Learner

#: Turns a shortcut of this engine off for a while.
Switch = Callable[[Any], AbstractContextManager[Any]]


def with_shortcuts(**changes: Any) -> Switch:
    return lambda engine: mock.patch.object(engine, "shortcuts", replace(ON_CPU, **changes))


def patched(owner: Any, name: str, value: Any) -> Switch:
    return lambda _: mock.patch.object(owner, name, value)


#: For each shortcut: the workload and settings that suit it, and what turns it off.
SHORTCUTS: dict[str, tuple[str, list[str], Switch]] = {
    "activation_cache": ("decisions", [], with_shortcuts(kept_budgets=0)),
    "shared_prefix": ("episodes", ["compute.token_budget=512"], with_shortcuts(prefix_saving=10**9)),
    "guessing": ("decisions", [], with_shortcuts(speculates=False)),
    "copying": ("episodes", [], patched(guessing, "MOST_GUESSED", 0)),
    "lanes": ("worst", [], patched(cpu_decoding, "UNSHARED_PASSES", 10**9)),
    # Only fused layers fill the activation cache, so this turns that off too.
    "fused": ("worst", [], patched(fused.FusedLayers, "sampling", lambda _: nullcontext())),
    "blocks": ("free", [], patched(blocks._Block, "_is_ready", lambda _: False)),
    "packing": ("free", [], patched(packing, "PASSES_BEFORE_PACKING", 10**9)),
}


def step_seconds(learner: Learner, workload: Workload, seed: int) -> float:
    env, scenarios = workload.task()
    engine, train = learner.engine, workload.recipe().train
    policy = learner.policy(engine, train.max_new_tokens, temperature=1.0)
    started = time.process_time()
    with engine.fixed_weights():
        played = play(env, policy, scenarios[: train.scenarios_per_step], seed=seed, samples=train.group_size)
        rows = [transition.answer.row for episode in played for transition in episode.transitions]
        with engine.updating(rows) as batches:
            for batch in batches:
                engine.score([rows[index] for index in batch]).logprobs_rt.sum().backward()
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shortcuts", nargs="+", choices=SHORTCUTS, default=list(SHORTCUTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the warm-started weights between calls")
    options = parser.parse_args()
    print("| Shortcut | Workload | A step without it takes longer by | Range over the rounds |")
    with tempfile.TemporaryDirectory() as scratch:
        for shortcut in options.shortcuts:
            name, settings, switch = SHORTCUTS[shortcut]
            workload = Workload(name, (options.keep or Path(scratch)).resolve() / name)
            if not workload.adapter.exists():
                workload.prepare()
            workload = workload.but(*settings)
            with Learner(LearnerSettings.of(workload.recipe()), workload.base(), workload.adapter) as learner:
                gains = []
                for seed in range(options.rounds + 1):
                    seconds = {}
                    for off in (seed % 2, 1 - seed % 2):
                        with switch(learner.engine) if off else nullcontext():
                            seconds[off] = step_seconds(learner, workload, seed)
                    gains.append(seconds[1] / seconds[0] - 1)
            del gains[0]  # It warmed the process up.
            print(f"| {shortcut} | {name} | {median(gains):.0%} | {min(gains):.0%} to {max(gains):.0%} |", flush=True)


if __name__ == "__main__":
    main()

"""What does not depend on a GPU's kernels: the host's work for a token, the estimates of memory, and slow tools."""

import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

from transformers import AutoTokenizer

sys.path.append(str(Path(__file__).parents[1]))

from in_place import train_steps

from drillyard.core.recipe import Recipe
from drillyard.core.recipe.settings import ModelSettings
from drillyard.engine.models.base import base_folder, pin_base
from drillyard.envs import Environment, Episode, Outcome, Scenario, Span, Turn, Verdict
from drillyard.train.inputs import LearnerSettings
from drillyard.train.learner import Learner
from tests.support.simulated import decoding_passes, launches_by_token
from tests.support.tiny import save_tiny_model
from tests.train.test_estimate import GPU_RECIPES, card_of, estimated_and_simulated

TURNS = 6


class Errand(Episode):
    def __init__(self, rng: Random, waits: list[list[float]]) -> None:
        self._rng, self._said, self._waits = rng, [], []
        waits.append(self._waits)

    def turn(self) -> Turn | None:
        return Turn(messages=[{"role": "user", "content": str(self._said)}]) if len(self._said) < TURNS else None

    def act(self, text: str) -> Verdict:
        self._said.append(len(text))
        self._waits.append(self._rng.random())
        time.sleep(self._waits[-1])
        return Verdict(True)

    def outcome(self) -> Outcome:
        return Outcome({"agent": {"letters": sum(self._said)}})


class SlowTools(Environment):
    """Each action takes a random 0 to 1 s."""

    blocking = True

    def __init__(self) -> None:
        super().__init__()
        self.waits: list[list[float]] = []

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        return {}

    def start(self, scenario: Scenario) -> Episode:
        return Errand(Random(len(self.waits)), self.waits)


def bookkeeping() -> None:
    passes = decoding_passes(64, 1024, layers=0)
    early, late = (1000 * median(timed.seconds for timed in part) for part in (passes[:128], passes[-128:]))
    syncs = max(timed.syncs for timed in passes)
    print(f"64 rollouts of 1,024 tokens: {early:.2f} ms a pass at first and {late:.2f} ms at last, with {syncs} syncs.")


def launches() -> None:
    [*_, eager], graphed = launches_by_token(64, 3, graphed=False), launches_by_token(64, 256)
    print(
        f"Qwen3-1.7B launches {eager:,} kernels a token, and {median(graphed):.0f} with a graph. "
        f"With its preparation, 64 answers of 256 tokens take {sum(graphed) / len(graphed):.0f} a token."
    )


def estimates(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(base_folder(pin_base(ModelSettings())))
    print("| Recipe | GPU | Token budget | Estimated peak | Simulated peak | Seconds a step |")
    for name in GPU_RECIPES:
        found, peak = estimated_and_simulated(name, folder / name, tokenizer=tokenizer)
        sizes = f"{found.token_budget:,} | {found.peak / 2**30:.1f} GiB | {peak / 2**30:.1f} GiB"
        print(f"| `{name}` | {card_of(name).name} | {sizes} | {found.sample_seconds + found.update_seconds:.0f} |")


def slow_tools(folder: Path) -> None:
    """With a tiny model, so that the tools are what a step waits for."""
    env, train = SlowTools(), {"steps": 5, "scenarios_per_step": 4, "max_new_tokens": 8}
    scenarios = [Scenario(str(number), str(number), "default", {}) for number in range(4)]
    recipe = Recipe(name="tools", env="logiflow", train=train)
    with Learner(LearnerSettings.of(recipe), save_tiny_model(folder / "tiny")) as learner:
        steps = train_steps(learner, recipe, env, scenarios).steps
    for number, step in enumerate(steps):
        waits = env.waits[32 * number : 32 * (number + 1)]
        slowest, lockstep = max(map(sum, waits)), sum(map(max, zip(*waits, strict=True)))
        print(
            f"A step took {step['step_seconds'] / slowest:.2f} times its slowest episode's tools ({slowest:.1f} s). "
            f"In lockstep, the tools alone would take {lockstep / slowest:.2f} times."
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        slow_tools(Path(scratch))
        bookkeeping()
        launches()
        estimates(Path(scratch))

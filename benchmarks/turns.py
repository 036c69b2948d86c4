"""Processor seconds until a tiny model has a fixed skill on four tasks of several turns."""

import argparse
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from in_place import train_steps
from peft import LoraConfig
from tiny_base import RESPONSE_TEMPLATE, tiny_base
from tiny_tasks import WORLDS, Market, TinyTask, call_of
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from drillyard.core.recipe import Recipe, load_recipe
from drillyard.engine.policy import model_policy
from drillyard.envs.rollout.environment_task import EnvironmentTask
from drillyard.train.choice import choose_method
from drillyard.train.history import Journal
from drillyard.train.inputs import LearnerSettings
from drillyard.train.learner import Learner

#: Skill is 0 for random play and 1 for the best script. It is measured greedily, on held-out scenarios.
TARGET = 0.85
HELDOUT = 100
#: Skill is first tested after this many seconds, and again whenever they have grown by this factor. Tests are untimed.
FIRST_TEST = 0.5
GROWTH = 1.25
#: What every contender has besides its defaults. A tiny model needs a higher rate, and a race has no last step.
COMMON = (
    "compute={device: cpu, precision: float32}",
    "train={learning_rate: 3e-3, steps: 100000, validate_every: 0, checkpoint_every: 100000, max_flat_steps: 100000}",
    "train.trl.lr_scheduler_type=constant_with_warmup",
)


class _DoneError(Exception):
    pass


@dataclass
class Result:
    #: Until the target, or infinite if the limit came first.
    seconds: float = math.inf
    #: The seconds, the steps and the skill at each test.
    curve: list[tuple[float, int, float]] = field(default_factory=list)

    def __str__(self) -> str:
        seconds, steps, skill = self.curve[-1]
        return f"{'' if self.seconds < math.inf else 'over '}{seconds:.1f} s ({steps} steps, skill {skill:.2f})"


class Trial:
    """One contender's training on one task and seed, under a clock that stops while the model is tested."""

    def __init__(self, name: str, seed: int, limit: float, overrides: Sequence[str]) -> None:
        self.env = TinyTask.named(name)
        self.task = EnvironmentTask(self.env)
        self.training = self.task.draw("train", 2000, seed)
        recipe = load_recipe("logiflow-quick", [*COMMON, f"seed={seed}", *overrides])
        self.recipe: Recipe = recipe.for_method(choose_method(recipe, self.env, lambda: self.training).method)
        self.learner = Learner(LearnerSettings.of(self.recipe), tiny_base())
        self.result = Result()
        self._heldout = self.task.draw("heldout", HELDOUT, seed)
        self._limit = limit
        rng = Random(seed)
        self._low = fmean(self._scripted(lambda world: rng.choice(world.tool_names)) for _ in range(8))
        self._high = self._scripted(lambda world: world._best())
        Market.feed.seed(seed)

    @contextmanager
    def timed(self) -> Any:
        """Surrounds a training, and ends it at the target or the limit."""
        started = time.process_time()
        due = FIRST_TEST
        steps = 0

        def after_step(*_: object) -> None:
            nonlocal started, due, steps
            steps += 1
            seconds = time.process_time() - started
            if seconds < min(due, self._limit):
                return
            skill = self._skill()
            self.result.curve.append((seconds, steps, skill))
            if skill >= TARGET:
                self.result.seconds = seconds
            if skill >= TARGET or seconds >= self._limit:
                raise _DoneError
            started = time.process_time() - seconds
            due = GROWTH * seconds

        with suppress(_DoneError):
            yield after_step

    def _skill(self) -> float:
        engine = self.learner.engine
        engine.reset_cache()
        with _same_prices():
            played = model_policy(engine, self.learner.chat, self.recipe).play(self.task, self._heldout, seed=0)
        engine.reset_cache()
        return (fmean(episode.total for episode in played) - self._low) / (self._high - self._low)

    def _scripted(self, choose: Callable[[Any], str]) -> float:
        with _same_prices():
            plays = list(map(self.env.start, self._heldout))
        for play in plays:
            while play.turn():
                play.act(call_of(choose(play.world)))
        return fmean(play.world.get_reward() for play in plays)


@contextmanager
def _same_prices() -> Any:
    """Gives every test the same prices, which no training has."""
    state = Market.feed.getstate()
    Market.feed.seed("heldout")
    yield
    Market.feed.setstate(state)


def drillyard(trial: Trial, *, plain: bool = False) -> None:
    with trial.timed() as after_step:
        train_steps(trial.learner, trial.recipe, trial.env, trial.training, Journal(report=after_step), plain=plain)


def stock(trial: Trial) -> None:
    """GRPOTrainer with its defaults, but for the rate, the adapter and the size of a step, which are Drillyard's."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    train, base = trial.recipe.train, trial.learner.base
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.response_template = RESPONSE_TEMPLATE
    rows = [{"prompt": [{"role": "user", "content": ""}], **scenario.payload} for scenario in trial.training]
    with TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            seed=trial.recipe.seed,
            max_steps=train.steps,
            learning_rate=train.learning_rate,
            lr_scheduler_type=train.trl.lr_scheduler_type,
            warmup_steps=train.trl.warmup_steps,
            per_device_train_batch_size=train.scenarios_per_step * train.group_size,
            num_generations=train.group_size,
            max_completion_length=12 * trial.env.world.turns,
            max_tool_calling_iterations=trial.env.world.turns,
            activation_checkpointing=False,
            use_cpu=True,
            bf16=False,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(base, dtype="float32", use_kernels=False),
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            environment_factory=trial.env.world,
            peft_config=LoraConfig(r=train.lora.rank, lora_alpha=train.lora.alpha, target_modules="all-linear"),
        )
        trainer.remove_callback(PrinterCallback)
        # The engine's copy of the model, which is the one that is tested, shares the trained weights.
        for name, weight in trial.learner.engine.model.named_parameters():
            trainer.model.get_parameter(name).data = weight.data
        with trial.timed() as after_step, register_optimizer_step_post_hook(after_step):
            trainer.train()


#: Each contender's training, and its settings.
CONTENDERS = {
    "default": (drillyard, []),
    "turns": (drillyard, ["train.method=grpo"]),
    "episodes": (partial(drillyard, plain=True), ["train.method=grpo"]),
    "stock": (stock, ["train.method=grpo"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(WORLDS), default=list(WORLDS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 202, 303])
    parser.add_argument("--methods", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--limit", type=float, default=300, help="the most seconds of one training")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for every contender")
    parser.add_argument("--curves", action="store_true", help="print the skill at every test")
    asked = parser.parse_args()
    torch.set_num_threads(1)  # The clock counts processor time, which other jobs on the machine hardly change.
    for name in asked.tasks:
        for method in asked.methods:
            train, settings = CONTENDERS[method]
            times = []
            for seed in asked.seeds:
                trial = Trial(name, seed, asked.limit, [*settings, *asked.set])
                train(trial)
                times.append(trial.result.seconds)
                print(f"{name}, {method}, seed {seed}: {trial.result}", flush=True)
                if asked.curves:
                    print(" ", *(f"{seconds:.1f}s:{skill:.2f}" for seconds, _, skill in trial.result.curve))
            print(f"{name}, {method}: median {median(times):.1f} s", flush=True)


if __name__ == "__main__":
    main()

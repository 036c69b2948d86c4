"""Drillyard on a workload."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from in_place import train_steps
from measures import Evaluation, Meter, Timing, peak_bytes
from workloads import Workload

from drillyard.engine.chat import Chat
from drillyard.engine.models.hardware import choose_hardware
from drillyard.engine.models.loading import load_for_play
from drillyard.engine.policy import model_policy
from drillyard.engine.selection import build_engine
from drillyard.envs.rollout.environment_task import EnvironmentTask
from drillyard.train.history import Journal
from drillyard.train.inputs import LearnerSettings
from drillyard.train.learner import Learner


def train(workload: Workload, steps: int) -> Timing:
    with Learner(LearnerSettings.of(workload.recipe()), workload.base(), workload.adapter) as learner:
        meter = Meter(learner.engine.model)
        _train(learner, meter, workload.shortened(2), 1)
        return _train(learner, meter, workload, steps)


def _train(learner: Learner, meter: Meter, workload: Workload, steps: int) -> Timing:
    measured, turns = [], []

    def report(done: Sequence[dict[str, float]]) -> None:
        measured.append(meter.step(done[-1]["step_seconds"], done[-1]["sample_seconds"]))

    def count_turns(step: int, set_name: str, episodes: Sequence[Mapping[str, Any]]) -> None:
        turns.extend(len(episode["turns"]) for episode in episodes)

    recipe = workload.but(f"train.steps={steps}").recipe()
    journal = Journal(report=report, add_episodes=count_turns)
    history = train_steps(learner, recipe, *workload.task(), journal, plain=True)
    tokens = fmean(step["completion_tokens"] for step in history.steps)
    flat = fmean(step["flat_share"] for step in history.steps)
    return Timing(measured, fmean(turns) * tokens, flat, peak_bytes(), meter.loaded_bytes)


def evaluate(workload: Workload, count: int) -> Evaluation:
    recipe = workload.recipe()
    env, scenarios = workload.task(count + 2)
    task = EnvironmentTask(env)
    chat = Chat(workload.base(), recipe.decoding)
    model = load_for_play(workload.base(), choose_hardware(recipe.compute), workload.adapter)
    policy = model_policy(build_engine(model, chat, recipe.compute), chat, recipe)
    policy.play(task, scenarios[count:], seed=0)
    policy.sampler.reset_cache()
    return Evaluation.of(lambda: policy.play(task, scenarios[:count], seed=0), model)

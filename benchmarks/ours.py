"""Drillyard on a workload."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from measures import Timing, TokenMeter, peak_bytes
from workloads import Workload

from drillyard.models.policy import model_policy
from drillyard.rollout.loop import play
from drillyard.steps.players import DECISIONS_AT_ONCE, EPISODES_AT_ONCE
from drillyard.store import open_store
from drillyard.training.checkpoints import Checkpoints
from drillyard.training.grpo import GrpoRun
from drillyard.training.learner import Learner


def train(workload: Workload, *overrides: str) -> Timing:
    env, scenarios = workload.task()
    recipe, steps = workload.recipe(*overrides, "train.logged_rollouts=64"), []
    with tempfile.TemporaryDirectory() as folder, Learner(recipe, workload.base(), workload.adapter) as learner:
        meter = TokenMeter(learner.engine.model)

        def report(done: Sequence[dict[str, float]]) -> None:
            steps.append(meter.step(done[-1]["step_seconds"], done[-1]["sample_seconds"]))

        checkpoints = Checkpoints(open_store(None, Path(folder)), "unused")
        journal = GrpoRun(learner, env, scenarios, checkpoints, report).train(Path(folder))
    turns = fmean(len(rollout["turns"]) for rollout in journal.rollouts)
    tokens, flat = (fmean(step[key] for step in journal.steps) for key in ("completion_tokens", "flat_share"))
    return Timing(steps, turns * tokens, flat, peak_bytes())


def evaluate(workload: Workload, count: int) -> tuple[float, int]:
    """Seconds, and the turns played."""
    env, scenarios = workload.task(count + 2)
    with Learner(workload.recipe(), workload.base(), workload.adapter) as learner:
        policy = model_policy(learner.engine, learner.chat, learner.recipe)
        play(env, policy, scenarios[count:], seed=0)
        learner.engine.forget()
        started, size = time.perf_counter(), DECISIONS_AT_ONCE if workload.name == "decisions" else EPISODES_AT_ONCE
        played = play(env, policy, scenarios[:count], seed=0, batch_size=size)
    return time.perf_counter() - started, sum(len(trajectory.exchanges) for trajectory in played)

"""Supervised steps before those of `train.method`, on scripted play or on the user's own examples."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from drillyard.engine.base import Engine
from drillyard.engine.rows import Row
from drillyard.envs import Environment, Scenario, Script
from drillyard.models.chat import Chat
from drillyard.progress import progress
from drillyard.recipe.training import TrainSettings
from drillyard.rollout.loop import play
from drillyard.rollout.policy import ScriptedPolicy
from drillyard.seeds import derive_seed
from drillyard.training.batch_sampler import step_scenarios
from drillyard.training.drift import DriftTerm

# Two answers to one prompt cost little more than one, and show the model which parts of it are free.
ANSWERS_PER_SCENARIO = 2
# Adam's first steps are as large as any, and at the full rate they wreck what the model knew about the task.
WARMUP_STEPS = 8


def warm_start(
    engine: Engine,
    chat: Chat,
    env: Environment,
    teacher: Script,
    scenarios: Sequence[Scenario],
    settings: TrainSettings,
    seed: int,
    drift: DriftTerm | None = None,
) -> list[float]:
    """Train in place on a script's play. Returns each step's loss."""

    def demonstrations(step: int) -> list[Row]:
        chosen = step_scenarios(scenarios, settings.scenarios_per_step, derive_seed(seed, "warm"), step)
        shown = play(
            env, ScriptedPolicy(teacher), chosen, seed=derive_seed(seed, "warm", step), samples=ANSWERS_PER_SCENARIO
        )
        return [chat.demonstration(e.turn, e.answer.text) for t in shown for e in t.transitions]

    return imitate(engine, demonstrations, settings.warm_start_steps, settings.warm_start_learning_rate, drift)


def imitate(
    engine: Engine,
    rows_at: Callable[[int], Sequence[Row]],
    steps: int,
    learning_rate: float,
    drift: DriftTerm | None = None,
) -> list[float]:
    """Train in place, without a grammar so that the fixed tokens are learnt too. Returns each step's loss per token."""
    parameters = [parameter for parameter in engine.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=learning_rate, weight_decay=0.0)
    warmup = max(1, min(WARMUP_STEPS, steps // 5))
    scaler = torch.amp.GradScaler(engine.model.device.type, enabled=engine.dtype == torch.float16)
    losses = []

    def backward(rows: Sequence[Row], step: int) -> float:
        optimizer.zero_grad()
        total = 0.0
        with engine.updating(rows) as batches:
            for indices in batches:
                loss = -engine.score([rows[index] for index in indices]).logprobs_rt.sum()
                # Per answer, the few tokens that decide it keep a gradient as large as the clipped ones of the
                # first steps. Per token, Adam's memory of those steps would shrink every later one.
                scaler.scale(loss / len(rows)).backward()
                total += loss.item()
        if drift:
            drift.backward(engine, step, lambda loss: scaler.scale(loss).backward())
        return total

    with progress("warm start", steps) as advance:
        for step in range(1, steps + 1):
            rows = rows_at(step)
            total = engine.within_memory(partial(backward, rows, step))
            losses.append(total / max(1, sum(len(row.sampled) for row in rows)))
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.param_groups[0]["lr"] = learning_rate * min(1, step / warmup)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            advance(note=f"loss {losses[-1]:.3f}")
    return losses

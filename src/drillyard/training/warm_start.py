"""Supervised steps on scripted play, which teach the answer's form before GRPO."""

from collections.abc import Sequence

import torch

from drillyard.engine.base import Engine
from drillyard.envs import Environment, Scenario, Script
from drillyard.models.chat import Chat
from drillyard.progress import progress
from drillyard.recipe.training import TrainSettings
from drillyard.rollout.loop import play
from drillyard.rollout.policy import ScriptedPolicy
from drillyard.seeds import derive_seed
from drillyard.training.curriculum import step_scenarios

# Two answers to one prompt cost little more than one, and show the model which parts of it are free.
ANSWERS_PER_SCENARIO = 2


def warm_start(
    engine: Engine,
    chat: Chat,
    env: Environment,
    teacher: Script,
    scenarios: Sequence[Scenario],
    settings: TrainSettings,
    seed: int,
) -> list[float]:
    """Train in place, without a grammar so that the fixed tokens are learnt too. Returns each step's loss."""
    parameters = [parameter for parameter in engine.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=settings.warm_start_learning_rate, weight_decay=0.0)
    scaler = torch.amp.GradScaler(engine.model.device.type, enabled=engine.model.dtype == torch.float16)
    losses = []
    with progress("warm start", settings.warm_start_steps) as advance:
        for step in range(1, settings.warm_start_steps + 1):
            chosen = step_scenarios(scenarios, settings.scenarios_per_step, derive_seed(seed, "warm"), step)
            shown = play(
                env, ScriptedPolicy(teacher), chosen, seed=derive_seed(seed, "warm", step), samples=ANSWERS_PER_SCENARIO
            )
            rows = [chat.demonstration(e.turn, e.answer.text) for t in shown for e in t.exchanges]
            tokens = sum(len(row.sampled) for row in rows)
            losses.append(0.0)
            with engine.updating(rows) as batches:
                for indices in batches:
                    loss = -engine.score([rows[index] for index in indices]).logprobs_rt.sum() / tokens
                    scaler.scale(loss).backward()
                    losses[-1] += loss.item()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            advance(note=f"loss {losses[-1]:.3f}")
    return losses

"""From a gradient to new weights: float16's scaling, clipping, the optimiser and its schedule."""

from math import ceil, inf, isfinite
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_scheduler
from transformers.optimization import Adafactor
from transformers.trainer_pt_utils import get_parameter_names
from transformers.utils import is_bitsandbytes_available

from drillyard.core.errors import InputError
from drillyard.core.recipe.training import TrainSettings, TrlSettings
from drillyard.train import distributed, sharding
from drillyard.train.learner import Learner
from drillyard.train.muon import Muon

#: The share of the steps over which `warmup_stable_decay` falls.
DECAY_SHARE = 0.4
#: Patterns for the names of biases and norms, whose weights do not decay.
_UNDECAYED = ["bias", "(layer|rms)norm", r"(^|[._])norm($|\.)"]
#: In a checkpoint, as transformers' Trainer names them.
_STATE_FILE, _SCHEDULE_FILE, _SCALER_FILE = "optimizer.pt", "scheduler.pt", "scaler.pt"


class Optimiser:
    """All that turns a learner's gradients into a step."""

    def __init__(
        self,
        learner: Learner,
        optimizer: torch.optim.Optimizer,
        schedule: LRScheduler | None,
        max_grad_norm: float,
        *,
        scales: bool,
    ) -> None:
        """If it `scales` the loss, small gradients survive float16."""
        self._learner = learner
        self._parameters = learner.trained_parameters()
        self._optimizer = optimizer
        self._schedule = schedule
        self._max_grad_norm = max_grad_norm or inf
        self._scaler = torch.amp.GradScaler(learner.hardware.device, enabled=scales)
        # A scaler starts with its first loss, and a step may have none.
        self._scaler.scale(torch.zeros((), device=learner.engine.device))

    @classmethod
    def for_training(cls, learner: Learner, train: TrainSettings, name: str, steps: int) -> Self:
        """The optimiser of that name, on the recipe's schedule over that many steps."""
        trl = train.trl.with_defaults()
        optimizer = _optimizer(name, learner.engine.model, train.learning_rate, trl)
        hardware = learner.hardware
        scales = hardware.dtype == torch.float16 and hardware.device == "cuda"
        schedule = _schedule(optimizer, trl, steps)
        return cls(learner, optimizer, schedule, trl.max_grad_norm, scales=scales)

    @classmethod
    def for_imitation(cls, learner: Learner) -> Self:
        """AdamW without a schedule, for steps that each name their rate."""
        optimizer = torch.optim.AdamW(learner.trained_parameters(), weight_decay=0.0)
        return cls(learner, optimizer, None, 1.0, scales=learner.hardware.dtype == torch.float16)

    def zero_gradients(self) -> None:
        """Sets them to zero, so that a step with nothing to learn still decays, as in TRL."""
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Sums the processes' gradients and applies them. A rate replaces the schedule's."""
        if self._learner.shards:
            self._learner.shards.sum_gradients(self._parameters)
        else:
            distributed.sum_gradients(parameter.grad for parameter in self._parameters)
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
        groups = self._optimizer.param_groups
        if learning_rate is not None:
            for group in groups:
                group["lr"] = learning_rate
        metrics = {"grad_norm": sharding.whole(norm).item(), "learning_rate": groups[0]["lr"]}
        is_finite = isfinite(metrics["grad_norm"])
        if not is_finite:  # JSON has no infinity.
            del metrics["grad_norm"]

        scale = self._scaler.get_scale()
        # Such a gradient would ruin the weights. A scaler skips it by itself, and must see it.
        if is_finite or self._scaler.is_enabled():
            self._scaler.step(self._optimizer)
        self._scaler.update()
        overflowed = self._scaler.get_scale() < scale
        if self._schedule and is_finite and not overflowed:
            self._schedule.step()
        self._optimizer.zero_grad()
        return metrics

    def save(self, folder: Path) -> None:
        """Writes its state, and a sharded model's weights with that. Every process must call it."""
        shards = self._learner.shards
        if shards:
            shards.save_checkpoint(self._learner.engine.model, self._optimizer, folder)
        if not distributed.is_rank_zero():
            return
        if not shards:
            torch.save(self._optimizer.state_dict(), folder / _STATE_FILE)
        if self._schedule:
            torch.save(self._schedule.state_dict(), folder / _SCHEDULE_FILE)
        if self._scaler.is_enabled():
            torch.save(self._scaler.state_dict(), folder / _SCALER_FILE)

    def load(self, folder: Path) -> None:
        """Takes back what `save` wrote."""
        if sharding.is_sharded(folder):
            sharding.load_checkpoint(self._learner.engine.model, self._optimizer, folder)
        else:
            self._optimizer.load_state_dict(_read(folder / _STATE_FILE))
        if self._schedule:
            self._schedule.load_state_dict(_read(folder / _SCHEDULE_FILE))
        if (folder / _SCALER_FILE).is_file():
            self._scaler.load_state_dict(_read(folder / _SCALER_FILE))


def _optimizer(name: str, model: Any, rate: float, trl: TrlSettings) -> torch.optim.Optimizer:
    groups = _parameter_groups(model, trl.weight_decay)
    adam: dict[str, Any] = {"betas": (trl.adam_beta1, trl.adam_beta2), "eps": trl.adam_epsilon}
    match name:
        case "muon":
            return Muon(groups, rate)
        case "sgd":
            return torch.optim.SGD(groups, rate)
        case "adafactor":
            return Adafactor(groups, rate, scale_parameter=False, relative_step=False)
        case "adamw_8bit":
            return _adamw_8bit(model, groups, rate, adam)
        case "adamw_torch_fused":
            return torch.optim.AdamW(groups, rate, fused=True, **adam)
        case _:
            return torch.optim.AdamW(groups, rate, **adam)


def _parameter_groups(model: Any, weight_decay: float) -> list[dict[str, Any]]:
    """The weights that decay, and then the others. Checkpoints hold their state in that order."""
    decaying = set(get_parameter_names(model, [torch.nn.LayerNorm], _UNDECAYED))
    decayed: list[Tensor] = []
    kept: list[Tensor] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            group = decayed if name in decaying else kept
            group.append(parameter)
    return [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": kept, "weight_decay": 0.0},
    ]


def _adamw_8bit(
    model: Any, groups: list[dict[str, Any]], rate: float, adam: dict[str, Any]
) -> torch.optim.Optimizer:
    if not is_bitsandbytes_available():
        raise InputError(
            "train.trl.optim: adamw_8bit needs bitsandbytes. Run `pip install bitsandbytes`."
        )
    from bitsandbytes import optim

    optimizer = optim.AdamW(groups, rate, optim_bits=8, **adam)
    # Most rows of an embedding have no gradient in a step, and 8 bits make the others unstable.
    overrides = optim.GlobalOptimManager.get_instance()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            overrides.register_module_override(module, "weight", {"optim_bits": 32})
    return optimizer


def _schedule(optimizer: torch.optim.Optimizer, trl: TrlSettings, steps: int) -> LRScheduler:
    is_share = trl.warmup_steps < 1
    warmup = ceil(trl.warmup_steps * steps) if is_share else int(trl.warmup_steps)
    decay = None
    if trl.lr_scheduler_type == "warmup_stable_decay":
        decay = {"num_decay_steps": round(DECAY_SHARE * steps), "decay_type": "linear"}
    return get_scheduler(trl.lr_scheduler_type, optimizer, warmup, steps, decay)


def _read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)

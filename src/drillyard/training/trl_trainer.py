"""GRPOTrainer on Drillyard's rollouts and engine. Every use of TRL's private methods is in this file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import use_adapter

from drillyard.engine.base import Engine, Scores
from drillyard.models.hardware import Hardware
from drillyard.recipe.training import TrainSettings
from drillyard.training import distributed
from drillyard.training.advantages import Example
from drillyard.training.preemption import PreemptedError, Preemption

#: The examples of an optimiser step, given its number (from 1).
Collect = Callable[[int], Sequence[Example]]


@dataclass(frozen=True)
class _Totals:
    rows: int
    tokens: int


@dataclass(frozen=True)
class _Sums:
    """The sums of one micro-batch."""

    loss: float
    entropy: float
    choices: int
    kl: float


# `_compute_loss` pools its metrics over the processes, which would stall when their micro-batches differ in number.
_ALONE = SimpleNamespace(num_processes=1, gather=lambda tensor: tensor, reduce=lambda tensor, **_: tensor)


def grpo_config(settings: TrainSettings, hardware: Hardware, seed: int, folder: Path) -> Any:
    on_gpu = hardware.device == "cuda"
    return GRPOConfig(
        output_dir=str(folder),
        max_steps=settings.steps,
        learning_rate=settings.learning_rate,
        max_completion_length=settings.max_new_tokens,
        save_steps=settings.checkpoint_every,
        seed=seed % 2**32,
        use_cpu=not on_gpu,
        bf16=hardware.dtype == torch.bfloat16,
        fp16=on_gpu and hardware.dtype == torch.float16,
        # The data loader only counts steps: each placeholder batch stands for a whole step of rollouts.
        per_device_train_batch_size=2,
        num_generations=2,
        dataloader_pin_memory=False,
        router_aux_loss_coef=0.0,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
        **settings.trl.model_dump(),
    )


class TreeGRPOTrainer(GRPOTrainer):
    """TRL's GRPOTrainer on Drillyard's engine.

    TRL computes the loss and runs the optimiser; rollouts and log-probabilities come from the engine.
    """

    accelerator: Any

    def __init__(
        self,
        engine: Engine,
        tokenizer: Any,
        config: Any,
        collect: Collect,
        entropy_bonus: float = 0.0,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        super().__init__(
            model=engine.model,
            args=config,
            processing_class=tokenizer,
            reward_funcs=_scored_by_the_environment,
            train_dataset=Dataset.from_dict({"prompt": [""] * config.generation_batch_size}),
            callbacks=list(callbacks),
        )
        self.remove_callback(PrinterCallback)
        _disable_dropout(engine.model)
        self.preemption = Preemption()
        self._engine = engine
        self._collect = collect
        self._entropy_bonus = entropy_bonus
        self._scores: Scores | None = None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        try:
            with self._engine.fixed_weights():
                self.model.eval()
                examples = self._collect(self.state.global_step + 1)
                self.model.train()
                return self.accumulate_gradients(examples)
        except PreemptedError:
            # The weights and the optimiser are still those of the last whole step.
            if self.state.global_step % self.args.save_steps:
                self._save_checkpoint(model, trial=None)
                self.callback_handler.on_save(self.args, self.state, self.control)
            raise

    def accumulate_gradients(self, examples: Sequence[Example]) -> Tensor:
        """The gradient of the whole step's loss, however the token budget and the processes cut it."""
        if self.args.mask_truncated_completions:
            examples = [example for example in examples if example.row.finished]
        lengths = distributed.gather(len(example.row.sampled) for example in examples)
        totals = _Totals(len(lengths), sum(lengths))
        # Without a KL or entropy term a zero advantage has no gradient; it still counts in the totals.
        every_row_counts = bool(self.beta or self._entropy_bonus)
        active = [e for e in examples if e.row.choices() and (e.advantage or every_row_counts)]
        # A step with nothing to learn still decays weights and momentum, as it does in TRL.
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        for parameter in trainable:
            parameter.grad = torch.zeros_like(parameter)
        self.accelerator.backward(trainable[0].flatten()[0] * 0.0)  # Gives fp16's loss scaler its first scale.
        sums = distributed.gather(self.preemption.attempt(lambda: self._backward_in_parts(active, totals)))
        distributed.sum_gradients(trainable)
        # TRL averages its metrics over micro-batches, which here differ in size.
        self._metrics["train"].clear()
        if sums:
            self._metrics["train"]["entropy"].append(sum(s.entropy for s in sums) / sum(s.choices for s in sums))
        if self.beta:
            self._metrics["train"]["kl"].append(sum(s.kl for s in sums) / max(1, totals.tokens))
        return torch.tensor(float(sum(s.loss for s in sums)), device=self.args.device)

    def _backward_in_parts(self, examples: Sequence[Example], totals: _Totals) -> list[_Sums]:
        with self._engine.updating([example.row for example in examples]) as batches:
            return [self._backward([examples[index] for index in indices], totals) for indices in batches]

    def _backward(self, part: Sequence[Example], totals: _Totals) -> _Sums:
        loss, entropy = self._partial_loss(part, totals)
        self.accelerator.backward(loss)
        kl = self._metrics["train"]["kl"][-1] * sum(len(e.row.sampled) for e in part) if self.beta else 0.0
        return _Sums(loss.item(), entropy, sum(len(e.row.choices()) for e in part), kl)

    def _partial_loss(self, part: Sequence[Example], totals: _Totals) -> tuple[Tensor, float]:
        rows = [example.row for example in part]
        device = self.args.device
        lengths_r = torch.tensor([len(row.sampled) for row in rows], device=device)
        mask_rt = (torch.arange(int(lengths_r.max()), device=device) < lengths_r[:, None]).long()
        inputs = {
            "prompt_ids": mask_rt[:, :0],
            "prompt_mask": mask_rt[:, :0],
            "completion_ids": mask_rt,  # Only its shape is read.
            "completion_mask": mask_rt,
            "advantages": torch.tensor([example.advantage for example in part], device=device),
            "num_items_in_batch": torch.tensor(float(totals.tokens), device=device),
        }
        if self.beta:
            with torch.no_grad(), self._reference() as reference:
                inputs["ref_per_token_logps"] = reference.score(rows, self.temperature).logprobs_rt
        self._scores = self._engine.score(rows, self.temperature)
        entropy = self._scores.entropies_rt.sum()
        # Only dapo divides by the step's total; the others average over the micro-batch, which this share undoes.
        shares = {"dapo": 1.0, "bnpo": int(lengths_r.sum()) / totals.tokens}
        accelerator, self.accelerator = self.accelerator, _ALONE
        try:
            loss = self._compute_loss(self.model, inputs) * shares.get(self.loss_type, len(rows) / totals.rows)
        finally:
            self.accelerator, self._scores = accelerator, None
        if self._entropy_bonus:
            loss = loss - self._entropy_bonus * entropy / totals.tokens
        return loss, entropy.item()

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, None]:
        assert self._scores is not None
        return self._scores.logprobs_rt, self._scores.entropies_rt, None

    @contextmanager
    def _reference(self) -> Iterator[Engine]:
        """The policy at step 0: TRL keeps it as a second adapter, or as a second model."""
        engine = self._engine
        if self.ref_model is None:
            with use_adapter(engine.model, "ref"):
                yield engine
        else:
            yield type(engine)(self.ref_model, engine.grammars, engine.stop_ids, engine.token_budget)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since a checkpoint needs no card."""


def _scored_by_the_environment(**_: Any) -> list[float]:
    raise AssertionError("TRL requires a reward function, but training_step never calls it")


def _disable_dropout(model: Any) -> None:
    """Turns all dropout off. TRL's own switch misses attention dropout, which most models keep as a plain number."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if name.endswith(("dropout", "pdrop", "layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)

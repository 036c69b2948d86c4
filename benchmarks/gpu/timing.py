"""Sampling and the update, beside stock TRL on the same weights and prompts."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from typing import Any, Self

import torch
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from drillyard.engine.models.hardware import choose_hardware, release_memory
from drillyard.train.learner import load_trainable
from gpu.rig import Rig, Step, Trained, load, reward, train

#: The tokens of a prompt and of an answer.
WORKLOADS = {"Shared prompts": (1024, 32), "Long answers": (128, 256)}
#: The first step pays for what either side prepares, and the second shows its pace.
STEPS = 2
_HEADINGS = (
    "Workload",
    "Sampler",
    "Drillyard: sampling, update",
    "TRL: sampling, update",
    "TRL's best setting",
    "Update",
    "Step",
    "With the first step",
)
_NOTE = (
    "Neither side has the Hub's fused kernels. TRL's users get those by default where there is a network, so their "
    "steps may be quicker than these."
)


@dataclass(frozen=True)
class Seconds:
    #: These two are of the last step.
    sampling: float
    update: float
    all_steps: float

    @classmethod
    def of(cls, record: Trained) -> Self:
        last = record.logs[-1]
        return cls(last["sampling"], last["update"], sum(log["sampling"] + log["update"] for log in record.logs))

    @property
    def step(self) -> float:
        return self.sampling + self.update

    def __str__(self) -> str:
        return f"{self.sampling:.2f} s, {self.update:.2f} s"


@dataclass(frozen=True)
class Setting:
    """What a user of TRL would tune."""

    micro_batch: int
    #: On some cards, TRL pads its rows for cuDNN's attention. Without that, it pads none.
    cudnn: bool

    def __str__(self) -> str:
        return f"{self.micro_batch} rows" if self.cudnn else f"{self.micro_batch} rows, without cuDNN"


def table(rig: Rig) -> list[str]:
    rig.model(whole=True)
    lines = [f"| {' | '.join(_HEADINGS)} |", "|---" * len(_HEADINGS) + "|"]
    for name, lengths in WORKLOADS.items():
        step = rig.step(*lengths)
        pads = rig.on_gpu and torch.cuda.get_device_capability()[0] in (9, 10)
        settings = [Setting(step.prompts * step.group, cudnn) for cudnn in ((True, False) if pads else (True,))]
        for vllm in (False, True) if rig.on_gpu and find_spec("vllm") else (False,):
            ours = _apart(_ours, rig, step, vllm)
            tried = [_largest_that_fits(rig, step, vllm, setting) for setting in settings]
            theirs, best = min(tried, key=lambda outcome: outcome[0].step)
            settings = [best]  # Each start of vLLM takes a minute.
            ratios = (theirs.update / ours.update, theirs.step / ours.step, theirs.all_steps / ours.all_steps)
            cells = [name, "vLLM" if vllm else "built in", ours, theirs, best, *(f"{r:.1f} times" for r in ratios)]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return [*lines, "", _NOTE]


def _largest_that_fits(rig: Rig, step: Step, vllm: bool, setting: Setting) -> tuple[Seconds, Setting]:
    """TRL at its largest micro-batch that needs no activation checkpointing, which would slow it down."""
    while True:
        try:
            return _apart(partial(_stock, setting=setting), rig, step, vllm), setting
        except torch.OutOfMemoryError:
            if setting.micro_batch == 1:
                raise
        setting = replace(setting, micro_batch=setting.micro_batch // 2)


def _apart(contender: Callable[[Rig, Step, bool], Seconds], rig: Rig, step: Step, vllm: bool) -> Seconds:
    release_memory()
    if not vllm:
        return contender(rig, step, vllm)
    # TRL's vLLM keeps its memory until the process ends.
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(contender, rig, step, vllm).result()


def _ours(rig: Rig, step: Step, vllm: bool) -> Seconds:
    recipe = rig.recipe(step, compute={"sampler": "vllm" if vllm else "builtin"})
    with load(recipe, rig.model(whole=True)) as learner:
        return Seconds.of(train(learner, recipe, [step] * STEPS))


def _stock(rig: Rig, step: Step, vllm: bool, setting: Setting) -> Seconds:
    record, base, recipe = Trained(), rig.model(whole=True), rig.recipe(step)
    hardware = choose_hardware(recipe.compute)
    torch.backends.cuda.enable_cudnn_sdp(setting.cudnn)  # Choosing the hardware has turned it off.

    class Timed(GRPOTrainer):
        def _generate(self, *args: Any) -> Any:
            generated = super()._generate(*args)
            record.end_sampling()
            return generated

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            record.begin_step()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                record.end_step(logs)

    def rewards(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        return list(map(reward, completion_ids))

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=STEPS,
            max_completion_length=step.answer_tokens,
            num_generations=step.group,
            per_device_train_batch_size=setting.micro_batch,
            gradient_accumulation_steps=step.prompts * step.group // setting.micro_batch,
            pad_to_multiple_of="auto" if setting.cudnn else None,
            activation_checkpointing=False,
            use_vllm=vllm,
            vllm_max_model_length=2048,
            shuffle_dataset=False,
            bf16=hardware.dtype == torch.bfloat16,
            fp16=hardware.dtype == torch.float16,
            use_cpu=not rig.on_gpu,
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
        )
        config._n_gpu = min(1, config.n_gpu)  # With more, the trainer would wrap the model in DataParallel.
        trainer = Timed(
            load_trainable(base, hardware, recipe.train.lora, seed=recipe.seed),
            rewards,
            config,
            Dataset.from_dict({"prompt": step.texts() * STEPS}),
            processing_class=AutoTokenizer.from_pretrained(base),
            callbacks=[Stopwatch()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return Seconds.of(record)

"""Stock GRPOTrainer, and batched generation with transformers, on a workload."""

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from measures import Evaluation, Meter, Timing, peak_bytes
from tasks import Warehouse
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import TOOL_TURNS, Workload

from drillyard.core.rows import TokenRow
from drillyard.engine.chat import Chat
from drillyard.engine.models.hardware import KERNEL_CACHES, choose_hardware
from drillyard.engine.models.loading import load_model
from drillyard.envs.rollout.loop import play
from drillyard.envs.task import Answer, TurnRequest
from drillyard.train.batch_sampler import batch_of


def train(workload: Workload, steps: int, micro_batch: int, continuous: bool) -> Timing:
    os.environ.update(dict.fromkeys(KERNEL_CACHES, "1024"))  # As PyTorch has them.
    model = load_model(workload.base(), choose_hardware(workload.recipe().compute), workload.adapter, trainable=True)
    meter = Meter(model)
    _train(model, meter, workload.shortened(2), 1, 2, continuous)
    return _train(model, meter, workload, steps, micro_batch, continuous)


def _train(model: Any, meter: Meter, workload: Workload, steps: int, micro_batch: int, continuous: bool) -> Timing:
    recipe, (env, scenarios) = workload.recipe(), workload.task()
    settings, hardware, uses_tools = recipe.train, choose_hardware(recipe.compute), workload.name == "episodes"
    count = settings.scenarios_per_step
    ordered = [scenario for step in range(steps) for scenario in batch_of(scenarios, count, recipe.seed, step + 1)]
    if uses_tools:
        rows = [{"prompt": env.opening(scenario.payload), "seed": scenario.payload["seed"]} for scenario in ordered]
    else:
        turns = [env.start(scenario).turn() for scenario in ordered]
        rows = [{"prompt": list(turn.messages), "row": index} for index, turn in enumerate(turns)]

    def reward(completions: Sequence[Any], row: Sequence[int], **_: Any) -> list[float]:
        episodes = [env.start(ordered[index]) for index in row]
        for episode, completion in zip(episodes, completions, strict=True):
            episode.act(completion[0]["content"])
        return [sum(outcome.rewards["agent"].values()) for outcome in env.score(episodes)]

    measured, clock = [], {}

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            clock["started"] = time.perf_counter()
            batch = super()._generate_and_score_completions(inputs)
            clock["sampling"] = time.perf_counter() - clock["started"]
            return batch

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            measured.append(meter.step(time.perf_counter() - clock["started"], clock["sampling"]))

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=steps,
            learning_rate=settings.learning_rate,
            # TRL's limit covers all of an episode's answers and tool results.
            max_completion_length=settings.max_new_tokens * (2 * TOOL_TURNS if uses_tools else 1),
            max_tool_calling_iterations=TOOL_TURNS,
            num_generations=settings.group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=count * settings.group_size // micro_batch,
            use_transformers_continuous_batching=continuous,
            # Its default cache takes most of the machine's memory.
            transformers_continuous_batching_config={"num_blocks": 96, "max_batch_tokens": 1024}
            if continuous
            else None,
            shuffle_dataset=False,
            bf16=hardware.dtype == torch.bfloat16,
            fp16=hardware.dtype == torch.float16,
            use_cpu=hardware.device == "cpu",
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            **settings.trl.with_defaults().model_dump(exclude={"num_train_epochs", "report_to"}),
        )
        scoring = {"environment_factory": Warehouse} if uses_tools else {"reward_funcs": reward}
        trainer = Timed(model, args=config, train_dataset=Dataset.from_list(rows), callbacks=[Stopwatch()], **scoring)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    logs = trainer.state.log_history[:steps]
    tokens, flat = (fmean(log[key] for log in logs) for key in ("completions/mean_length", "frac_reward_zero_std"))
    return Timing(measured, tokens, flat, peak_bytes(), meter.loaded_bytes)


@dataclass
class Generating:
    model: Any
    chat: Chat
    max_new_tokens: int

    def answer(self, requests: Sequence[TurnRequest]) -> list[Answer]:
        contexts = [list(self.chat.context(request.turn.messages, request.turn.tools)) for request in requests]
        batch = self.chat.tokenizer.pad({"input_ids": contexts}, padding_side="left", return_tensors="pt")
        stop = self.chat.stop_ids[0]
        output = self.model.generate(
            **batch.to(self.model.device), max_new_tokens=self.max_new_tokens, eos_token_id=stop, pad_token_id=stop
        )
        written = [[*tokens, stop] for tokens in output[:, batch["input_ids"].shape[1] :].tolist()]
        rows = [TokenRow((), tuple(tokens[: tokens.index(stop) + 1])) for tokens in written]
        return [self.chat.answer(request.turn, row) for request, row in zip(requests, rows, strict=True)]


def evaluate(workload: Workload, count: int, batch_size: int) -> Evaluation:
    """The adapter is merged first, which is the fastest way to generate."""
    recipe, (env, scenarios) = workload.recipe(), workload.task(count + 2)
    model = load_model(workload.base(), choose_hardware(recipe.compute), workload.adapter).merge_and_unload()
    policy = Generating(model, Chat(workload.base(), recipe.decoding), recipe.train.max_new_tokens)
    play(env, policy, scenarios[count:], seed=0)
    return Evaluation.of(lambda: play(env, policy, scenarios[:count], seed=0, batch_size=batch_size), model)

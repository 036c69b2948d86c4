"""Sampling and updates of models of real size, on the pretend GPU."""

import sys
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch

from drillyard.core.recipe import Recipe
from drillyard.engine.grammar import Grammars
from drillyard.engine.memory import token_budget
from drillyard.engine.sampler import SamplingRequest
from drillyard.engine.tree import graphs, lanes
from drillyard.engine.tree.engine import TreeEngine
from drillyard.engine.trie import shared_size
from tests.support.pretend_gpu import DRAWN, PretendGpu, config_of
from tests.support.tiny import tiny_tokenizer

NO_KERNEL = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "detach", "lift_fresh"}


def engine_on(gpu, config, recipe, stop=DRAWN):
    model, checkpointing = gpu.load(config, recipe), recipe.train.trl.activation_checkpointing
    budget = recipe.compute.token_budget or token_budget(model, torch.bfloat16, checkpointing=checkpointing)
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    return TreeEngine(model, Grammars(tiny_tokenizer(), [stop], config.vocab_size), [stop], budget, torch.bfloat16)


def simulated_peak(recipe, config, step, gibibytes, *, samples):
    """The most bytes that tensors take in a step after the first."""
    with PretendGpu(gibibytes).installed() as gpu:
        engine = engine_on(gpu, config, recipe)
        trained = [parameter for parameter in engine.model.parameters() if parameter.requires_grad]
        moments = [torch.zeros_like(parameter) for parameter in trained * 2]
        if samples:
            engine.sample([SamplingRequest(rows[-1].context, len(rows[-1].sampled), temperature=1.0) for rows in step])
            engine.reset_cache()
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        engine.model.train()
        rows = [row for episode in step for row in episode]
        batches = [[rows[index] for index in batch] for batch in engine.batches(rows)]
        sizes = (lambda b: shared_size(row.needed() for row in b), lambda b: sum(len(row.sampled) for row in b))
        for batch in {id(most): most for most in (max(batches, key=size) for size in sizes)}.values():
            engine.score(batch).logprobs_rt.sum().backward()
        del moments
        return gpu.peak


@dataclass
class Pass:
    """What the host does between one decoding pass and the next, outside the model and PyTorch's operators."""

    seconds: float
    syncs: int
    calls: int


def launches_by_token(rollouts, tokens, *, layers=28, graphed=True):
    """The kernels and graphs that Python launches for each token after the first, with Qwen3-1.7B's shapes."""
    config, marks = config_of("Qwen/Qwen3-1.7B", num_hidden_layers=layers), []

    def capture(step):
        logits = step()  # Recording goes through every operator once.
        return lambda: (gpu.operators.update(["graph"]), logits)[1]

    def mark(_):
        marks.append(sum(count for name, count in gpu.operators.items() if name not in NO_KERNEL))
        return True

    stand_ins = mock.patch.multiple(graphs, capture=capture, warm_up=lambda step: step())
    with PretendGpu().installed() as gpu, stand_ins:
        engine = engine_on(gpu, config, Recipe(name="test", env="logiflow"), stop=2)
        engine._cache.graphs.usable = graphed
        asked = [SamplingRequest((*range(10, 110), n // 8), tokens, n, temperature=1.0) for n in range(rollouts)]
        engine.sample([replace(asked[0], listener=mark), *asked[1:]])
    return [after - before for before, after in pairwise(marks[1:])]


def decoding_passes(rollouts, tokens, *, layers, count_calls=False):
    """Decodes with Qwen3-1.7B's widths. With no layers, the model is only its logits."""
    config, marks, calls = config_of("Qwen/Qwen3-1.7B", num_hidden_layers=layers or 1), [], SimpleNamespace(count=0)
    run_pass = lanes.run_pass

    def count(frame, event, _):
        calls.count += event in ("call", "c_call") and "drillyard/engine" in frame.f_code.co_filename

    def marked(model, layout):
        marks.append((time.perf_counter() - gpu.seconds_in_operators, gpu.syncs, calls.count))
        if layers:
            return run_pass(model, layout)
        return torch.empty(len(layout.wanted), config.vocab_size, dtype=torch.bfloat16, device="meta")

    with PretendGpu().installed() as gpu, mock.patch.object(lanes, "run_pass", marked):
        engine = engine_on(gpu, config, Recipe(name="test", env="logiflow"), stop=2)
        engine.token_budget = 10**6
        prompts = [
            SamplingRequest((*range(10, 110), seed // 8), tokens, seed, temperature=1.0) for seed in range(rollouts)
        ]
        sys.setprofile(count if count_calls else None)
        try:
            engine.sample(prompts)
        finally:
            sys.setprofile(None)
    return [Pass(*(b - a for a, b in zip(*pair, strict=True))) for pair in pairwise(marks)]

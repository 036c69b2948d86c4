"""Tests of the code that only a GPU runs. Each returns what it measured, and raises if that is wrong."""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from math import inf, isfinite
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from drillyard.core.rows import TokenRow
from drillyard.engine.models.pretrained import read_config
from drillyard.engine.tree import graphs
from drillyard.engine.tree.attention import has_flash_attention
from drillyard.engine.tree.engine import ON_GPU
from drillyard.engine.tree.shared_prefix import SharedPrefix
from drillyard.engine.vllm.server import find_vllm
from drillyard.train import distributed
from drillyard.train.estimate import estimate
from drillyard.train.gpus import Gpu
from drillyard.train.launch import run_distributed
from drillyard.train.learner import Learner
from gpu import methods
from gpu.rig import NotRunError, Rig, distance, load, require, train

SCHEMA = {"type": "object", "properties": {"to": {"enum": [4, 5, 16]}, "why": {"type": "string", "maxLength": 9}}}
SCHEMA |= {"required": ["to", "why"], "additionalProperties": False}


def _learner(rig: Rig, variant: str, **compute: Any) -> Learner:
    """A model whose adapter is not zero, on the path that a GPU takes."""
    learner = load(rig.recipe(rig.step(256, 64), compute=compute), rig.model(variant=variant))
    learner.engine.shortcuts = ON_GPU
    generator = torch.Generator().manual_seed(0)
    for name, parameter in learner.engine.model.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=generator))
    return learner


def _gradient(learner: Learner, rows: list[TokenRow]) -> Tensor:
    engine = learner.engine
    with learner, engine.updating(rows) as batches:
        for batch in batches:
            engine.score([rows[index] for index in batch]).logprobs_rt.sum().backward()
    return torch.cat([p.grad.flatten() for p in engine.model.parameters() if p.requires_grad])


def tree_gradients(rig: Rig, precision: str, variant: str = "plain") -> str:
    with _learner(rig, variant, precision=precision) as learner:
        rows = learner.engine.sample(rig.step(256, 64).asked(learner.chat.tokenizer)[:16])
    return _as_exact_as_padded_batches(rig, rows, precision, variant)


def shared_prompt(rig: Rig) -> str:
    """Alike answers in one pass are the worst case for the sum of their gradients at the prompt."""
    context = tuple(range(1, 49))
    rows = [TokenRow(context, (300 + number, 7, 8)) for number in range(256)]
    return _as_exact_as_padded_batches(rig, rows, "bfloat16", "plain")


def shared_prefix(rig: Rig) -> str:
    """Prompts that begin alike and fill several passes, so that their beginning runs once, before those."""
    opening = tuple(range(1, 401))
    contexts = [(*opening, *range(500 + number, 600 + number)) for number in range(12)]
    rows = [TokenRow(context, (700 + number, 7, 8)) for context in contexts for number in range(2)]
    with mock.patch.object(SharedPrefix, "backward", autospec=True, side_effect=SharedPrefix.backward) as backward:
        measured = _as_exact_as_padded_batches(rig, rows, "bfloat16", "plain", token_budget=512)
    require(backward.called, "the prefix did not run by itself")
    return measured


def _as_exact_as_padded_batches(rig: Rig, rows: list[TokenRow], precision: str, variant: str, **compute: Any) -> str:
    exact = _gradient(_learner(rig, variant, precision="float32", engine="plain"), rows)
    tree, plain = (
        distance(_gradient(_learner(rig, variant, precision=precision, engine=name, **compute), rows), exact)
        for name in ("tree", "plain")
    )
    kernel = "FlashAttention" if has_flash_attention(exact.device) else "masked blocks"
    return require(tree < 2 * plain + 1e-4, f"off float32 by {tree:.2%} with {kernel}; padded batches by {plain:.2%}")


def lanes(rig: Rig, variant: str = "plain") -> str:
    """In float32, so that rounding seldom changes a token."""
    answers = []
    for engine in ("tree", "plain"):
        with _learner(rig, variant, precision="float32", engine=engine) as learner:
            step, tokenizer = rig.step(256, 64), learner.chat.tokenizer
            asked = []
            for schema in (None, SCHEMA):
                asked += step.asked(tokenizer, schema=schema, temperature=0.05)[:: step.group]
            answers.append(learner.engine.sample(asked))
    return _mostly_alike(*answers)


def graphs_of_steps(rig: Rig, lora: dict[str, int] | None) -> str:
    """In the precision that training takes. The engine compares a replay's logits with those of a plain step."""
    step = replace(rig.step(256, 64), answer_tokens=24)
    replays = []

    def counting(step: graphs.Step) -> graphs.Step:
        replay = capture(step) if rig.on_gpu else step
        return lambda: replays.append(True) or replay()

    capture = graphs.capture
    warm_up = graphs.warm_up if rig.on_gpu else lambda step: step()
    recipe = rig.recipe(step, train={"lora": lora})
    with load(recipe, rig.model()) as learner, mock.patch.multiple(graphs, capture=counting, warm_up=warm_up):
        engine = learner.engine
        engine.shortcuts = ON_GPU
        engine._cache.graphs.usable = True
        # Each step samples anew, after an update that has freed and taken memory.
        train(learner, recipe, [step] * 2)
        engine.sample(step.asked(learner.chat.tokenizer, schema=SCHEMA))
        require(engine._cache.graphs.usable, "the engine gave its graphs up; standard error has the reason")
    how = "CUDA graphs" if rig.on_gpu else "calls, for want of a GPU"
    return require(len(replays) >= step.answer_tokens, f"{len(replays)} steps were replayed as {how}")


def later_turns(rig: Rig) -> str:
    """Second turns, whose first prompts and answers are in the cache."""
    with _learner(rig, "plain", precision="float32") as learner, learner.engine.fixed_weights():
        step = rig.step(256, 32)
        first = step.asked(learner.chat.tokenizer)
        second = [
            replace(request, context=(*row.context, *row.sampled, 5, 6, 7), temperature=0.05)
            for request, row in zip(first, learner.engine.sample(first), strict=True)
        ]
        counts = []
        embedding = learner.engine.model.get_input_embeddings()
        with embedding.register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel())):
            ours = learner.engine.sample(second)
            with_cache = sum(counts)
            learner.engine.reset_cache()
            learner.engine.sample(second)
    spared = sum(counts) - 2 * with_cache
    require(spared >= 0.9 * step.prompts * step.prompt_tokens, f"the cache spared only {spared} tokens")
    with _learner(rig, "plain", precision="float32", engine="plain") as learner:
        return f"{_mostly_alike(ours, learner.engine.sample(second))}, and the cache spared {spared} tokens"


def _mostly_alike(ours: list[TokenRow], theirs: list[TokenRow]) -> str:
    alike = sum(own == other for own, other in zip(ours, theirs, strict=True))
    return require(alike >= 0.85 * len(ours), f"{alike} of {len(ours)} answers equal those of transformers' generate")


def trains(rig: Rig, **sections: dict[str, Any]) -> str:
    if sections.get("model") and not find_spec("bitsandbytes"):
        raise NotRunError("bitsandbytes is not installed")
    if sections.get("compute", {}).get("precision") == "float16" and not rig.on_gpu:
        raise NotRunError("it needs a GPU")
    step = rig.step(256, 32)
    recipe = rig.recipe(step, **sections)
    with load(recipe, rig.model()) as learner:
        trained = learner.trained_parameters()
        before = trained[-1].detach().clone()
        norm = train(learner, recipe, [step] * 3).logs[-1].get("grad_norm", inf)
        healthy = isfinite(norm) and not torch.equal(before, trained[-1]) and trained[-1].dtype == torch.float32
    return require(healthy, f"the gradient's norm is {norm:.3g}")


def repeats(rig: Rig) -> str:
    step = rig.step(256, 32)
    recipe = rig.recipe(step)
    norms = []
    for _ in range(2):
        with load(recipe, rig.model()) as learner:
            norms.append(train(learner, recipe, [step]).logs[0]["grad_norm"])
    gap = abs(norms[0] / norms[1] - 1)
    return require(gap < 0.01, f"the gradients' norms differ by {gap:.1e}")


def estimated_memory(rig: Rig) -> str:
    if not rig.on_gpu:
        raise NotRunError("it needs a GPU")
    step = rig.step(1024, 64)
    recipe = rig.recipe(step)
    model = rig.model(whole=True)
    card = Gpu("", torch.cuda.mem_get_info()[1] / 2**30, 1, 1)
    with load(recipe, model) as learner:
        torch.cuda.reset_peak_memory_stats()
        rows = train(learner, recipe, [step] * 2).rows
        peak = torch.cuda.max_memory_allocated()
    expected = estimate(recipe, read_config(model), [[row] for row in rows], card).peak
    return require(
        abs(expected / peak - 1) < 0.15, f"{expected / 2**30:.1f} GiB estimated, {peak / 2**30:.1f} measured"
    )


def out_of_memory(rig: Rig) -> str:
    if not rig.on_gpu:
        raise NotRunError("it needs a GPU")
    torch.cuda.set_per_process_memory_fraction(5 * 2**30 / torch.cuda.mem_get_info()[1])
    step = rig.step(2048, 64)
    recipe = rig.recipe(step, compute={"token_budget": 2**15})
    try:
        with load(recipe, rig.model()) as learner:
            train(learner, recipe, [step])
            budget = learner.engine.token_budget
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return require(budget < 2**15, f"in 5 GiB, the budget went from {2**15} to {budget}")


def vllm(rig: Rig, lora: dict[str, int] | None) -> str:
    if not find_vllm():
        raise NotRunError("vLLM is not installed")
    # On a CPU with AMX, vLLM crashes on a tiny model in bfloat16.
    compute = {"sampler": "vllm", "precision": "auto" if rig.on_gpu else "float32"}
    settings = {"lora": lora, "learning_rate": 3e-3 if lora else 1e-4}
    step = rig.step(256, 32)
    recipe = rig.recipe(step, train=settings, compute=compute)
    with load(recipe, rig.model()) as learner:
        trained = train(learner, recipe, [step] * 4)
    first, last = (trained.logs[index]["sampler_gap"] for index in (0, -1))
    # At these rates, a sampler that kept the first weights would be far off by the last step.
    return require(last < 0.01 + 2 * first < 0.1, f"{trained.sampler}: {first:.4f} nats off at first, then {last:.4f}")


def shards(rig: Rig) -> str:
    if rig.on_gpu and torch.cuda.device_count() < 2:
        raise NotRunError("it needs two GPUs")
    rig.model()
    run_distributed(["-m", "gpu.checks", str(rig.folder), rig.device], 2, {})
    sharded = json.loads((rig.folder / "norm.json").read_bytes())
    alone = _first_norm(rig)
    measured = f"the gradient's norm is {sharded:.4g} on two, and {alone:.4g} on one"
    return require(abs(sharded / alone - 1) < 0.01, measured)


def _first_norm(rig: Rig) -> float:
    settings = {"lora": None, "trl": {"activation_checkpointing": True}}
    step = rig.step(256, 16)
    recipe = rig.recipe(step, train=settings, compute={"precision": "float32"})
    with load(recipe, rig.model(), shard=True) as learner:
        return train(learner, recipe, [step]).logs[0]["grad_norm"]


CHECKS: dict[str, Callable[[Rig], str]] = {
    "Gradients over a tree, bfloat16": partial(tree_gradients, precision="bfloat16"),
    "Gradients over a tree, float16, sliding window": partial(tree_gradients, precision="float16", variant="window"),
    "Gradients of 256 answers to one prompt, bfloat16": shared_prompt,
    "Gradients through a prefix that passes share, bfloat16": shared_prefix,
    **{
        f"Gradients of a hybrid like {name}, bfloat16": partial(tree_gradients, precision="bfloat16", variant=name)
        for name in ("Qwen3.5", "LFM2", "Granite 4")
    },
    "Decoding in lanes": lanes,
    "Decoding in lanes, sliding window": partial(lanes, variant="window"),
    "Decoding in fixed shapes, LoRA": partial(graphs_of_steps, lora={}),
    "Decoding in fixed shapes, all weights": partial(graphs_of_steps, lora=None),
    "Decoding later turns on a cache": later_turns,
    "The warm start, saved and loaded": methods.warm_start_and_reload,
    "Ranking, bfloat16": methods.ranking,
    "Muon": methods.muon,
    "Resuming from a checkpoint": methods.checkpoint,
    "Training LoRA, two iterations, KL": partial(trains, train={"trl": {"num_iterations": 2, "beta": 0.04}}),
    "Training all weights, checkpointing": partial(
        trains, train={"lora": None, "trl": {"activation_checkpointing": True, "beta": 0.04}}
    ),
    "Training in float16": partial(trains, compute={"precision": "float16"}),
    "Training QLoRA, 8-bit AdamW": partial(
        trains, model={"load_in_4bit": True}, train={"trl": {"optim": "adamw_8bit"}}
    ),
    "Two equal runs": repeats,
    "The estimate of memory": estimated_memory,
    "Running out of memory": out_of_memory,
    "vLLM follows all weights": partial(vllm, lora=None),
    "vLLM follows an adapter": partial(vllm, lora={}),
    "Two shards": shards,
}

if __name__ == "__main__":
    worker = Rig(Path(sys.argv[1]), sys.argv[2] == "cuda")
    distributed.join(worker.device)
    norm = _first_norm(worker)
    if distributed.is_rank_zero():
        (worker.folder / "norm.json").write_text(json.dumps(norm))

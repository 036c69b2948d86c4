"""Models with convolutions and recurrences share their prompts on the tree, and compute what they do alone."""

import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from random import Random

import pytest
import torch
from torch.testing import assert_close

from drillyard.core.rows import TokenRow
from drillyard.engine.sampler import SamplingRequest
from drillyard.engine.tree import hybrids, recurrence
from drillyard.engine.tree.engine import ON_GPU
from drillyard.serving.batching import BatchingSampler
from tests.engine.test_reuse import reference, two_turns, update
from tests.support.engines import SCHEMA, counted_tokens, learner, prompts
from tests.support.families import DELTA_NET, EXPERTS, MAMBA
from tests.support.tiny import save_tiny_model

pytestmark = pytest.mark.slow
DELTA = DELTA_NET | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
CONVOLVING = {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
MODELS = {
    "qwen3_5_text": DELTA,
    "lfm2": CONVOLVING | {"block_multiple_of": 8},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention", "mamba"], "mamba_n_groups": 2},
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16, "rope_parameters": None},
    "lfm2_moe": CONVOLVING | EXPERTS | {"num_dense_layers": 1},
}
DENSE = list(MODELS)[:3]
EVERY_TYPE = [*DENSE, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in list(MODELS)[3:])]


def both_engines(tmp_path, architecture, **train):
    folder = save_tiny_model(tmp_path, architecture, num_hidden_layers=3, **deepcopy(MODELS[architecture]))
    pair = [learner(folder, engine=name, **train) for name in ("plain", "tree")]
    assert pair[1].engine.name == "tree"
    for made in pair:
        for name, parameter in made.engine.model.named_parameters():
            # A fresh model forgets within a token or two, which would hide a wrong ancestor.
            if name.endswith("A_log"):
                parameter.data = torch.linspace(-4, 1, len(parameter))
            if ".conv" in name and parameter.ndim == 3:
                parameter.data *= 5
    return pair


def assert_same_gradients(found, expected):
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    assert_close(found, expected, atol=1e-4 * largest, rtol=0)


def test_every_hybrid_type_is_tested():
    assert set(MODELS) == set(hybrids.HYBRID_TYPES)


@pytest.mark.parametrize("architecture", EVERY_TYPE)
def test_tokens_and_gradients_are_those_of_each_row_alone(tmp_path, architecture):
    plain, tree = both_engines(tmp_path, architecture)
    free, constrained = prompts(plain.chat, samples=2), prompts(plain.chat, SCHEMA, samples=1)
    asked = [*free, replace(free[0], max_new_tokens=24), constrained[0]]
    rows = two_turns(plain.engine, asked)
    expected = reference(plain.engine.model, rows)
    for tree.engine.token_budget, tree.engine.cache_tokens in ((50, 300), (999, 9999)):
        with tree.engine.fixed_weights():
            assert two_turns(tree.engine, asked) == rows
            assert_same_gradients(update(tree.engine, rows), expected)


@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("architecture", DENSE)
def test_a_prompt_is_computed_once_for_all_trees_and_all_weights_get_its_gradient(
    tmp_path, architecture, checkpointing
):
    plain, tree = both_engines(tmp_path, architecture, lora=None, budget=110)
    if checkpointing:
        tree.engine.model.activation_checkpointing_enable({"use_reentrant": False})
    tree.engine.model.train()
    rows = [TokenRow(tuple(range(10, 90)), tuple(range(first, first + 20))) for first in range(100, 104)]
    passes = counted_tokens(tree.engine)
    assert_same_gradients(update(tree.engine, rows), reference(plain.engine.model, rows))
    assert sum(passes) <= 80 + 4 * 20


def test_random_trees_in_small_blocks_continue_from_any_cached_node(tmp_path, monkeypatch):
    monkeypatch.setattr(recurrence, "CPU_BLOCK_WASTE", 8)
    plain, tree = both_engines(tmp_path, "qwen3_5_text", budget=17)
    rng = Random(0)
    for _ in range(4):
        contexts = [tuple(rng.choices((5, 6), k=rng.randint(1, 9))) for _ in range(8)]
        asked = [SamplingRequest(context, 2, rng.randrange(999), temperature=1.0) for context in contexts]
        rows = tree.engine.sample(asked)
        assert rows == plain.engine.sample(asked)
        assert_close(tree.engine.token_logprobs(rows), plain.engine.token_logprobs(rows), atol=1e-4, rtol=0)


def test_a_gpu_samples_a_hybrid_in_padded_batches_which_a_server_does_not_pause(tmp_path):
    plain, tree = both_engines(tmp_path, "lfm2", budget=8)
    tree.engine.shortcuts = ON_GPU
    asked = prompts(plain.chat, samples=1)
    server, late = BatchingSampler(tree.engine), []

    def arrive(tokens):
        if len(tokens) == 1:
            late.append(threads.submit(server.sample, asked[:1]))
            while server._arrivals.empty():
                time.sleep(0.001)
        return True

    with ThreadPoolExecutor(1) as threads:
        rows = server.sample([*asked[:2], replace(asked[2], listener=arrive)])
        assert [*rows, *late[0].result()] == plain.engine.sample([*asked, asked[0]])
    server.close()

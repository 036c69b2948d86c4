"""Layers that run as blocks, and packed weights. The other tests of Llama and Qwen take both too."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from drillyard.core.rows import Cutoff
from drillyard.engine.models.loading import load_for_play
from drillyard.engine.sampler import SamplingRequest
from drillyard.engine.selection import build_engine
from drillyard.engine.tree.packing import PASSES_BEFORE_PACKING
from tests.engine.test_reuse import held_bytes, reference, two_turns, update
from tests.support.engines import SCHEMA, counted_tokens, learner, prompts

REORDER = "torch.ops.mkldnn._reorder_linear_weight"


def unused_layers(model):
    """Makes transformers' own attention fail the test."""
    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            module.forward = mock.Mock(side_effect=AssertionError)


@pytest.mark.parametrize(
    ("architecture", "config", "targets"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}, "all-linear"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}, ["v_proj", "up_proj"]),
        ("qwen3", {}, ["down_proj"]),
    ],
    ids=["biases", "some-siblings-and-a-window", "head-norms"],
)
def test_blocks_draw_the_tokens_and_give_the_gradients_of_the_models_own_layers(tiny, architecture, config, targets):
    folder = tiny(architecture, **config)
    plain, tree = (learner(folder, engine=name, lora={"targets": targets}) for name in ("plain", "tree"))
    for model in (plain.engine.model, tree.engine.model):
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            if name.endswith(("bias", "norm.weight")):  # They start out as zeros and ones.
                parameter.data += 0.2 * torch.randn_like(parameter)
    unused_layers(tree.engine.model)
    asked = prompts(plain.chat, samples=2)
    with tree.engine.fixed_weights():
        rows = two_turns(tree.engine, asked)
        reusing = update(tree.engine, rows)
    assert rows == two_turns(plain.engine, asked)
    expected = reference(plain.engine.model, rows)
    assert_close(reusing, expected, atol=2e-4, rtol=1e-4)
    assert_close(update(tree.engine, rows), expected, atol=2e-4, rtol=1e-4)


def test_a_model_without_an_adapter_plays_through_blocks(tiny):
    plain = learner(tiny(), engine="plain", lora=None)
    compute = plain.settings.compute.model_copy(update={"engine": "tree"})
    engine = build_engine(load_for_play(tiny(), plain.hardware, None), plain.chat, compute)
    unused_layers(engine.model)
    assert engine.sample(prompts(plain.chat)) == plain.engine.sample(prompts(plain.chat))


def test_the_update_keeps_no_second_copy_of_what_sampling_kept(tiny):
    made = learner(tiny(hidden_size=64, intermediate_size=2048, num_hidden_layers=4))
    with made.engine.fixed_weights():
        rows = made.engine.sample(prompts(made.chat, samples=1))
        reusing = held_bytes(lambda: made.engine.score(rows))
    assert reusing < 0.4 * held_bytes(lambda: made.engine.score(rows))


def test_weights_are_packed_only_for_long_answers_and_anew_once_they_change(tiny):
    plain, tree = (learner(tiny(), engine=name) for name in ("plain", "tree"))
    short, long = (
        [replace(request, max_new_tokens=length) for request in prompts(plain.chat)]
        for length in (PASSES_BEFORE_PACKING, 3 * PASSES_BEFORE_PACKING)
    )
    for asked in (short, long, long):
        for parameter in (*plain.trained_parameters(), *tree.trained_parameters()):
            parameter.data *= 1.5
        tree.engine.reset_cache()
        assert tree.engine.sample(asked) == plain.engine.sample(asked)
        assert bool(tree.engine._fused.packed.copies) == (asked is long)


@pytest.mark.parametrize("fault", ["differs", "fails"])
def test_sampling_goes_on_without_packed_weights_that_do_not_work(tiny, capsys, fault):
    plain, tree = (learner(tiny(), engine=name) for name in ("plain", "tree"))
    asked = [replace(request, max_new_tokens=12) for request in prompts(plain.chat)]
    reorder = torch.ops.mkldnn._reorder_linear_weight
    faults = {"differs": lambda matrix, tokens: reorder(matrix * 1.01, tokens), "fails": RuntimeError("no such kernel")}
    with mock.patch(REORDER, side_effect=faults[fault]):
        for _ in range(2):
            tree.engine.reset_cache()
            assert tree.engine.sample(asked) == plain.engine.sample(asked)
    said = capsys.readouterr().err
    assert said.count("Sampling without packed weights") == 1
    assert {"differs": "off by", "fails": "no such kernel"}[fault] in said


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["free", "grammar"])
def test_logits_made_a_few_at_a_time_give_the_same_scores_and_gradients(tiny, monkeypatch, schema):
    monkeypatch.setattr("drillyard.engine.tree.engine.MOST_CPU_LOGIT_BYTES", 10 * 4 * 432)
    plain, tree = (learner(tiny(vocab_size=432), engine=name) for name in ("plain", "tree"))
    rows = plain.engine.sample(prompts(plain.chat, schema, samples=2))
    rows = [replace(rows[0], sampled=(), allowed=None), *rows, replace(rows[1], whole=True)]
    made = []
    tree.engine.network.lm_head.register_forward_hook(lambda *call: made.append(len(call[2])))
    with torch.no_grad():
        assert_close(
            *(vars(side.engine.score(rows, 0.7, Cutoff(top_k=3))) for side in (tree, plain)), atol=1e-4, rtol=0
        )
    assert len(made) > 2
    assert_close(update(tree.engine, rows[1:-1]), reference(plain.engine.model, rows[1:-1]), atol=2e-4, rtol=1e-4)


def test_a_shared_prefix_gets_its_gradient_through_attention_that_runs_only_backwards(tiny):
    plain, tree = (learner(tiny(num_hidden_layers=3), engine=name, budget=110) for name in ("plain", "tree"))
    asked = [SamplingRequest((*range(10, 90), 100 + seed), 20, seed, temperature=1.0) for seed in range(6)]
    with tree.engine.fixed_weights():
        rows = tree.engine.sample(asked)
        passes = counted_tokens(tree.engine)
        gradients = update(tree.engine, rows)
    assert passes[0] == 80
    assert_close(gradients, reference(plain.engine.model, rows), atol=2e-4, rtol=1e-4)

"""Layers that run as blocks, and packed weights. The other tests of Llama and Qwen take both too."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from drillyard.engine.models.loading import load_for_play
from drillyard.engine.selection import build_engine
from drillyard.engine.tree.packing import PASSES_BEFORE_PACKING
from tests.engine.test_reuse import held_bytes, reference, two_turns, update
from tests.support.engines import learner, prompts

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

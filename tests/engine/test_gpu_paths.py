"""The code that a GPU takes, with real numbers on a CPU. `make gpu-check` tests the kernels themselves."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from drillyard.core.errors import InputError
from drillyard.core.rows import Cutoff
from drillyard.engine.sampler import SamplingRequest
from drillyard.engine.transfer import upload
from drillyard.engine.tree import attention, gpu_decoding
from drillyard.engine.tree.engine import ON_CPU, ON_GPU
from drillyard.engine.tree.lanes import Lanes
from tests.engine.test_reuse import reference, two_turns, update
from tests.support.engines import SCHEMA, learner, prompts

MODELS = {
    "qwen3": {},
    "mistral": {"sliding_window": 7},
    "gemma3_text": {"sliding_window": 7, "sliding_window_pattern": 2, "query_pre_attn_scalar": 8},
    "phi3": {"sliding_window": 7},
}


def varlen_by_its_documentation(query, key, value, bounds_q, bounds_k, max_q, max_k, *, scale, window_size, enable_gqa):
    assert (bounds_q.dtype, bounds_k.dtype) == (torch.int32, torch.int32)
    assert (max_q, max_k, window_size[1]) == (bounds_q.diff().max(), bounds_k.diff().max(), 0)
    outputs = []
    for (a, b), (c, d) in zip(pairwise(bounds_q.tolist()), pairwise(bounds_k.tolist()), strict=True):
        seen = causal_lower_right(b - a, d - c)._materialize(query.device)
        seen = seen.triu(d - c - (b - a) - window_size[0]) if window_size[0] >= 0 else seen
        states = (part.transpose(0, 1) for part in (query[a:b], key[c:d], value[c:d]))
        outputs.append(scaled_dot_product_attention(*states, seen, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def flash_calls(monkeypatch):
    calls = []

    def counted(*args, **kwargs):
        calls.append(len(args[0]))
        return varlen_by_its_documentation(*args, **kwargs)

    monkeypatch.setattr(attention, "varlen_attn", counted)
    monkeypatch.setattr(attention, "has_flash_attention", lambda device: True)
    monkeypatch.setattr(attention, "FLASH_DTYPES", [torch.float32])
    return calls


@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.parametrize("as_gpu", [False, True], ids=["blocks", "segments-and-lanes"])
@pytest.mark.slow
def test_tokens_and_gradients_are_those_of_each_row_alone(tiny, request, architecture, as_gpu):
    folder = tiny(architecture, **MODELS[architecture])
    plain = learner(folder, engine="plain")
    calls = request.getfixturevalue("flash_calls") if as_gpu else []
    engine = learner(folder).engine
    engine.shortcuts = ON_GPU if as_gpu else ON_CPU
    assert engine.name == "tree"
    for schema in (None, SCHEMA):
        asked = prompts(plain.chat, schema)
        rows = two_turns(plain.engine, asked)
        expected = reference(plain.engine.model, rows)
        for engine.token_budget, engine.cache_tokens in ((30, 200), (9999, 9999)):
            assert two_turns(engine, asked) == rows
            calls.clear()
            assert_close(update(engine, rows), expected, atol=3e-4, rtol=1e-4)
        assert len(calls) == (2 if as_gpu else 0)  # One for each layer.


def test_the_keys_that_one_call_gathers_are_bounded(tiny, flash_calls, monkeypatch):
    monkeypatch.setattr(attention, "MAX_GATHERED_KEYS", 150)
    plain, tree = learner(tiny(), engine="plain"), learner(tiny())
    rows = plain.engine.sample(prompts(plain.chat))
    flash_calls.clear()
    assert_close(update(tree.engine, rows), reference(plain.engine.model, rows), atol=2e-4, rtol=1e-4)
    assert len(flash_calls) > 4


@pytest.mark.parametrize("shortcuts", [ON_CPU, ON_GPU], ids=["tree", "lanes"])
@pytest.mark.slow
def test_the_limit_of_the_cache_counts_answers(tiny, shortcuts):
    engine = learner(tiny()).engine
    engine.shortcuts, engine.cache_tokens, engine.stop_ids = shortcuts, 50, [0]
    rows = engine.sample([SamplingRequest((5, 6, 7), 20, seed, temperature=1.0) for seed in range(40)])
    assert sum(len(row.sampled) for row in rows) > 600
    assert max(buffer.shape[2] for buffer in engine._cache.buffers.values()) <= 50


def test_arrays_of_any_type_arrive_through_one_copy(monkeypatch):
    arrays = [
        torch.tensor([1, 2, 3], dtype=torch.uint8),
        torch.rand(2, 3).double(),
        torch.arange(0),
        torch.arange(5).int(),
    ]
    copies = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: copies.append(device) or tensor.clone())
    assert_close(upload(torch.device("cuda"), *(array.numpy() for array in arrays)), arrays, atol=0, rtol=0)
    assert len(copies) == 1


def test_running_out_of_memory_halves_the_budget_and_changes_nothing(tiny, capsys):
    made = learner(tiny())
    engine, asked = made.engine, [replace(request, context=request.context * 2) for request in prompts(made.chat)]
    expected, room = engine.sample(asked), [130]

    def refuse(_, ids):
        if ids[0].numel() > room[0]:
            raise torch.OutOfMemoryError

    engine.model.get_input_embeddings().register_forward_pre_hook(refuse)
    engine.reset_cache()
    assert engine.sample(asked) == expected
    assert engine.token_budget == 128
    assert "token budget of 128" in capsys.readouterr().err
    room[0] = 1
    with pytest.raises(InputError, match="drillyard estimate"):
        engine.sample(asked)


def test_running_out_of_memory_halves_the_lanes_that_failed_and_not_only_their_ceiling(tiny, monkeypatch):
    made = learner(tiny())
    engine, asked = made.engine, prompts(made.chat)
    expected = engine.sample(asked)

    def within_eight(cache, sequences, paths):
        if len(sequences) > 8:
            raise torch.OutOfMemoryError
        return Lanes(cache, sequences, paths)

    monkeypatch.setattr(gpu_decoding, "Lanes", within_eight)
    engine.shortcuts, engine.cache_tokens = ON_GPU, 1_000_000
    assert engine.sample(asked) == expected
    assert engine.token_budget == 512


@pytest.mark.parametrize(
    "cutoff", [Cutoff(top_k=3), Cutoff(top_p=0.05), Cutoff(min_p=0.6), Cutoff(0.5, 9, 0.5)], ids=str
)
def test_a_cutoff_leaves_the_tokens_that_transformers_draws(tiny, cutoff):
    model = (made := learner(tiny(vocab_size=420))).engine.model
    rows = made.engine.sample(
        [SamplingRequest((5, 6, 7), 1, seed, temperature=0.8, cutoff=cutoff) for seed in range(400)]
    )
    scores = model.generate(
        input_ids=torch.tensor([[5, 6, 7]]),
        do_sample=True,
        temperature=0.8,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
        **vars(cutoff),
    ).scores
    assert {row.sampled[0] for row in rows} == set(scores[0][0].isfinite().nonzero().flatten().tolist())

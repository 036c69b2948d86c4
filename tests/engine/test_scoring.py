import pytest
import torch
from torch.testing import assert_close

from drillyard.core.rows import TokenRow
from drillyard.engine.tree import passes
from tests.support.engines import (
    SCHEMA,
    counted_tokens,
    learner,
    prompts,
    reference_scores,
    take_gradients,
)
from tests.support.tiny import Settings

TEMPERATURE, ENTROPY_BONUS = 0.8, 0.3


def scores_and_gradients(engine, rows, weights):
    logprobs = {}
    for indices in engine.batches(rows):
        scores = engine.score([rows[index] for index in indices], TEMPERATURE)
        ((scores.logprobs_rt * weights[indices, None]).sum() + ENTROPY_BONUS * scores.entropies_rt.sum()).backward()
        logprobs |= {i: row[: len(rows[i].sampled)] for i, row in zip(indices, scores.logprobs_rt, strict=True)}
    return [logprobs[index] for index in range(len(rows))], take_gradients(engine.model)


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["free", "grammar"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.slow
def test_tree_matches_the_padded_batch_and_each_row_alone_at_any_budget(tiny, architecture, schema):
    plain, tree = learner(tiny(architecture), engine="plain", budget=10**6), learner(tiny(architecture))
    assert tree.engine.name == "tree"
    rows = plain.engine.sample(prompts(plain.chat, schema, temperature=TEMPERATURE))
    weights = torch.linspace(-1, 1, len(rows)) / len(rows)
    padded = scores_and_gradients(plain.engine, rows, weights)

    alone = [reference_scores(plain.engine.model, row, TEMPERATURE) for row in rows]
    sum(w * lp.sum() + ENTROPY_BONUS * h.sum() for w, (lp, h) in zip(weights, alone, strict=True)).backward()
    assert_close(padded, ([lp for lp, _ in alone], take_gradients(plain.engine.model)), atol=1e-4, rtol=0)
    assert max(gradient.abs().max() for gradient in padded[1].values()) > 0.1

    for budget in (1, 45, 70, 130, 10**6):
        tree.engine.token_budget = budget
        assert_close(scores_and_gradients(tree.engine, rows, weights), padded, atol=1e-4, rtol=0)


def test_a_tree_of_many_attention_blocks_matches_under_activation_checkpointing(tiny):
    plain, tree = learner(tiny(), engine="plain", budget=10**6), learner(tiny())
    tree.engine.model.activation_checkpointing_enable({"use_reentrant": False})
    tree.engine.model.train()
    rows = [TokenRow(tuple(range(10, 160)) + (first,) * 90, tuple(range(first, first + 30))) for first in (20, 30, 40)]
    weights = torch.tensor([0.1, -0.1, 0.05])
    expected = scores_and_gradients(plain.engine, rows, weights)
    assert_close(scores_and_gradients(tree.engine, rows, weights), expected, atol=1e-4, rtol=1e-4)


def test_a_shared_token_is_computed_once(tiny):
    engine = learner(tiny()).engine
    passes = counted_tokens(engine)
    engine.score([TokenRow((5, 6, 7), (8, 9, 2)), TokenRow((5, 6, 7), (8, 10, 2)), TokenRow((5, 6, 11), (2,))])
    assert sum(passes) == len({5, 6, 7, 8, 9, 10, 11})


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("bloom", {}),
        ("falcon", {"alibi": True, "head_dim": None}),
        ("mamba", {"state_size": 4}),
    ],
)
def test_models_that_ignore_a_tree_fall_back_and_still_score_correctly(tiny, architecture, config):
    made = learner(tiny(architecture, **config), lora=None)
    assert made.engine.name == "plain"
    assert not any("forward" in vars(module) for module in made.engine.model.modules())
    rows = made.engine.sample(prompts(made.chat, SCHEMA, samples=1))
    expected = [reference_scores(made.engine.model, row)[0].tolist() for row in rows]
    assert_close(made.engine.token_logprobs(rows), expected, atol=1e-4, rtol=0)


def test_a_window_that_is_only_in_the_mask_is_noticed(tiny, monkeypatch):
    attend = passes._attend
    monkeypatch.setattr(passes, "_attend", lambda *args, sliding_window=None, **kwargs: attend(*args, **kwargs))
    assert learner(tiny("phi3", sliding_window=24)).engine.name == "plain"


def test_a_window_that_the_model_ignores_is_not_applied(tiny):
    made = learner(tiny("llama", sliding_window=24))
    row = TokenRow(tuple(range(10, 70)), (5, 6, 7))
    assert_close(made.engine.token_logprobs([row]), [reference_scores(made.engine.model, row)[0].tolist()])


def test_rows_beyond_the_short_position_encoding_score_as_they_do_alone(tiny):
    rope = Settings(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[4.0] * 4, rope_theta=1e4)
    made = learner(tiny("phi3", rope_parameters=rope, original_max_position_embeddings=40))
    assert made.engine.name == "tree"
    rows = [TokenRow(tuple(range(10, 10 + length)), (5, 6, 7)) for length in (20, 30, 60)]
    expected = [reference_scores(made.engine.model, row)[0].tolist() for row in rows]
    assert_close(made.engine.token_logprobs(rows), expected, atol=1e-4, rtol=0)

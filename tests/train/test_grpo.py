from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from drillyard.core.errors import ServiceError
from drillyard.core.rows import Allowed, TokenRow
from drillyard.train.grpo import Grpo
from drillyard.train.history import TrainingHistory
from drillyard.train.loop import Loop
from drillyard.train.method import Example, token_count
from drillyard.train.optimiser import Optimiser
from tests.support.engines import SCHEMA, learner, prompts, reference_scores, take_gradients
from tests.train import rig
from tests.train.rig import settings, trainable


def examples_for(made, schema=None, samples=4):
    rows = made.engine.sample(prompts(made.chat, schema, samples))
    advantages = torch.linspace(-1, 1.5, len(rows)).tolist()
    return [Example((row,), (advantage,)) for row, advantage in zip(rows, advantages, strict=True)]


def grpo_for(**train):
    return Grpo(settings(**train), 1, TrainingHistory())


def accumulate(made, examples, **train):
    grpo = grpo_for(**train)
    return rig.accumulate(made, grpo, grpo.batch(examples))


def gradients(made, examples, **train):
    accumulate(made, examples, **train)
    return take_gradients(made.engine.model)


def test_corrected_for_a_skewed_sampler_the_gradient_is_the_exact_one(tiny):
    """Two tokens from a vocabulary of three. Each answer appears exactly as often as the sampler would draw it."""
    shares, allowed = {3: 3, 4: 2, 5: 2}, (Allowed(bytes([0b111000]), 3),) * 2
    reward = {answer: float(answer[0] == answer[1]) - answer[0] / 4 for answer in product(shares, repeat=2)}
    rows = {
        answer: TokenRow(
            (9, 10), answer, allowed, logprobs=tuple(torch.tensor([shares[t] / 7 for t in answer]).log().tolist())
        )
        for answer in reward
    }
    drawn = [Example((rows[a],), (reward[a],)) for a in reward for _ in range(shares[a[0]] * shares[a[1]])]
    made, uncorrected = (
        learner(tiny()),
        {"vllm_importance_sampling_clip_min": 1, "vllm_importance_sampling_clip_max": 1},
    )
    mean = sum(reward[answer] * reference_scores(made.engine.model, row)[0].sum().exp() for answer, row in rows.items())
    (-mean / 2).backward()  # The loss is for a token.
    exact = take_gradients(made.engine.model)
    with mock.patch("drillyard.train.update.MAX_SAMPLER_GAP", 9):
        by_episode = {"vllm_importance_sampling_mode": "sequence_mask"}
        assert_close(gradients(made, drawn, trl=by_episode), exact, atol=1e-6, rtol=1e-4)
        biased = gradients(made, drawn, trl=uncorrected)
    assert max((biased[name] - value).norm() / value.norm() for name, value in exact.items()) > 0.2


def test_the_gap_to_the_sampler_is_logged_and_a_wide_one_stops_training(tiny):
    made = learner(tiny())
    [row] = made.engine.sample(prompts(made.chat)[:1])
    [exact] = made.engine.token_logprobs([row])
    near, far = ([Example((replace(row, logprobs=tuple(v - gap for v in exact)),), (1.0,))] for gap in (0.1, 0.5))
    assert accumulate(made, near)["sampler_gap"] == pytest.approx(0.1, abs=1e-4)
    with pytest.raises(ServiceError, match=r"0\.50 nats"):
        accumulate(made, far)


@pytest.mark.parametrize(
    ("engine", "loss"), [("tree", "dapo"), ("plain", "dapo"), ("tree", "grpo"), ("tree", "dr_grpo")]
)
def test_the_gradient_is_that_of_the_whole_step_however_it_is_cut(tiny, engine, loss):
    made, train = learner(tiny(), engine=engine), {"entropy_bonus": 0.3, "trl": {"loss_type": loss}}
    examples = examples_for(made, SCHEMA, samples=8)
    rows, total = [example.rows[0] for example in examples], 0
    for example, row in zip(examples, rows, strict=True):
        tokens = {"dapo": token_count(rows), "grpo": 24 * len(row.sampled), "dr_grpo": 24 * 32}[loss]
        logprobs, entropies = reference_scores(made.engine.model, row)
        (-(example.credit[0] * logprobs.sum() + 0.3 * entropies.sum()) / tokens).backward()
        total -= (example.credit[0] * len(row.sampled) + 0.3 * entropies.sum().item()) / tokens
    expected = take_gradients(made.engine.model)
    longest = max(len(row.context + row.sampled) for row in rows)
    for made.engine.token_budget in (1, 5 * longest, 24 * longest):
        assert accumulate(made, examples, **train)["loss"] == pytest.approx(total, abs=1e-5)
        assert_close(take_gradients(made.engine.model), expected, atol=1e-6, rtol=1e-4)


def test_each_turn_learns_from_its_own_credit(tiny):
    made = learner(tiny())
    first, second = made.engine.sample(prompts(made.chat)[:2])
    for row, credit in ((first, 2.0), (second, -1.0)):
        logprobs, _ = reference_scores(made.engine.model, row)
        (-credit * logprobs.sum() / len(first.sampled + second.sampled)).backward()
    expected = take_gradients(made.engine.model)
    assert_close(gradients(made, [Example((first, second), (2.0, -1.0))]), expected, atol=1e-6, rtol=1e-4)


def steps_on(made, make_examples, **train):
    grpo = grpo_for(**train)
    made.fix_reference()
    optimiser = Optimiser.for_training(made, settings(**train), "sgd", train["steps"])
    batches = (grpo.batch(make_examples(made)) for _ in range(train["steps"]))
    list(Loop(made, grpo, optimiser).run(batches, train["steps"]))
    return trainable(made)


def test_an_update_that_runs_out_of_memory_begins_again_with_half_the_budget(tiny):
    made, passes = learner(tiny(), budget=160), []
    examples = examples_for(made, samples=12)
    expected = steps_on(learner(tiny()), lambda _: examples, steps=1, learning_rate=1)

    def refuse(*_):
        passes.append(None)
        if len(passes) == 3:  # After some gradients have been added.
            raise torch.OutOfMemoryError

    made.engine.model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert_close(steps_on(made, lambda _: examples, steps=1, learning_rate=1), expected, atol=1e-6, rtol=1e-4)
    assert made.engine.token_budget == 80


@pytest.mark.parametrize("train", [{"entropy_bonus": 0.3}, {"trl": {"beta": 0.5}}], ids=["entropy", "kl"])
@pytest.mark.slow
def test_steps_that_reuse_their_own_sampling_equal_the_plain_paths(tiny, train):
    train = {"steps": 3, "learning_rate": 0.1, **train}
    tree, plain = (learner(tiny(), engine=engine, **train) for engine in ("tree", "plain"))
    before = trainable(tree)
    after, expected = (steps_on(made, lambda made: examples_for(made, SCHEMA), **train) for made in (tree, plain))
    assert max((after[name] - before[name]).abs().max() for name in before) > 1e-3
    assert_close(after, expected, atol=1e-5, rtol=0)


def test_a_masked_truncated_episode_changes_nothing(tiny):
    made, masking = learner(tiny()), {"mask_truncated_completions": True}
    examples = examples_for(made, SCHEMA)
    [whole] = examples[0].rows
    truncated = Example((whole, TokenRow(whole.context, (7,) * 100, finished=False)), (1.0, 1.0))
    assert_close(gradients(made, [*examples, truncated], trl=masking), gradients(made, examples, trl=masking))
    assert accumulate(made, [truncated], trl=masking) == {"loss": 0}


def test_a_step_without_any_advantage_has_zero_loss_and_gradient(tiny):
    made = learner(tiny())
    flat = [replace(example, credit=(0.0,)) for example in examples_for(made)]
    assert accumulate(made, flat) == {"loss": 0}
    assert not any(gradient.any() for gradient in take_gradients(made.engine.model).values())


@pytest.mark.parametrize("engine", ["tree", "plain"])
@pytest.mark.parametrize(
    ("architecture", "config"), [("llama", {"attention_dropout": 0.1}), ("gpt2", {"head_dim": None})]
)
def test_dropout_is_off_in_the_training_pass(tiny, architecture, config, engine):
    made = learner(tiny(architecture, **config), engine=engine)
    rows = [example.rows[0] for example in examples_for(made)]
    with made.training_mode():
        assert torch.equal(made.engine.score(rows).logprobs_rt, made.engine.score(rows).logprobs_rt)


def test_a_gradient_that_is_no_number_changes_no_weight(tiny):
    made = learner(tiny())
    before = trainable(made)
    optimiser = Optimiser.for_training(made, settings(trl={"warmup_steps": 0}), "adamw_torch", 9)
    for parameter in made.trained_parameters():
        parameter.grad = torch.full_like(parameter, torch.nan)
    assert "grad_norm" not in optimiser.step()
    assert_close(trainable(made), before, rtol=0, atol=0)

import inspect
from dataclasses import fields, replace

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from trl import GRPOConfig, GRPOTrainer

from drillyard.engine.rows import Row
from drillyard.recipe.training import TrlSettings
from drillyard.training.advantages import Example, group_advantages
from drillyard.training.trl_trainer import TreeGRPOTrainer, grpo_config
from tests.support.engines import SCHEMA, learner, prompts, reference_scores, take_gradients
from tests.support.tiny import tiny_tokenizer

GROUP = 4
RETURNS = [[1.0, 0.0, 0.5, 0.25], [2.0, 2.0, 2.0, 2.0], [0.0, 3.0, 1.0, 1.0]]


def trainer_for(made, folder, collect=None):
    settings = made.recipe.train
    config = grpo_config(settings, made.hardware, 0, folder)
    trainer = TreeGRPOTrainer(made.engine, made.chat.tokenizer, config, collect, settings.entropy_bonus)
    trainer.current_gradient_accumulation_steps = 1
    made.engine.model.train()
    return trainer


def examples_for(made, schema=None, samples=GROUP):
    rows = made.engine.sample(prompts(made.chat, schema, samples), 1.0)
    return [Example(row, float(a)) for row, a in zip(rows, torch.linspace(-1, 1.5, len(rows)), strict=True)]


def gradients(made, folder, examples):
    trainer_for(made, folder).accumulate_gradients(examples)
    return take_gradients(made.engine.model)


def trainable(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    "train",
    [
        {},
        {"trl": {"optim": "sgd", "max_grad_norm": 0}},
        {"trl": {"optim": "sgd", "beta": 0.5, "temperature": 0.7, "weight_decay": 0.1, "scale_rewards": "batch"}},
        {"trl": {"optim": "sgd", "loss_type": "grpo"}},
        {"trl": {"optim": "sgd", "loss_type": "bnpo"}},
        {"trl": {"optim": "sgd", "loss_type": "dr_grpo", "scale_rewards": "none"}},
        {"trl": {"optim": "sgd", "beta": 0.5}, "lora": None},
    ],
    ids=["adamw", "sgd", "kl", "grpo", "bnpo", "dr_grpo", "all-weights"],
)
@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.slow
def test_optimiser_steps_on_fixed_rollouts_equal_stock_trl(tiny, tmp_path, train):
    # A second step, because the KL term is zero in the first.
    settings = {"steps": 2, "learning_rate": 0.1 if train else 0.003, **train}
    # Stock TRL leaves probability on the padding of a vocabulary, which Drillyard masks.
    base = tiny(vocab_size=len(tiny_tokenizer()))
    ours, stock = learner(base, budget=60, **settings), learner(base, engine="plain", **settings)
    rows = ours.engine.sample(prompts(ours.chat), 1.0)
    before = trainable(ours.engine.model)
    trl = ours.recipe.train.trl
    advantages = [value for group in group_advantages(RETURNS, trl.scale_rewards) for value in group]
    trainer_for(ours, tmp_path, lambda step: list(map(Example, rows, advantages))).train()

    GRPOTrainer(
        model=stock.engine.model,
        processing_class=stock.chat.tokenizer,
        train_dataset=Dataset.from_dict({"prompt": ["a", "b", "c"]}),
        reward_funcs=lambda **_: [value for group in RETURNS for value in group],
        rollout_func=lambda *_: {
            "prompt_ids": [list(row.context) for row in rows],
            "completion_ids": [list(row.sampled) for row in rows],
            "logprobs": None,
        },
        args=GRPOConfig(
            str(tmp_path),
            max_steps=2,
            learning_rate=settings["learning_rate"],
            max_completion_length=32,
            per_device_train_batch_size=len(rows),
            num_generations=GROUP,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            **trl.model_dump(),
        ),
    ).train()

    expected = trainable(stock.engine.model)
    moved = torch.cat([(expected[name] - before[name]).flatten() for name in before])
    error = torch.cat([(value - expected[name]).flatten() for name, value in trainable(ours.engine.model).items()])
    assert moved.abs().max() > 1e-3
    assert error.abs().max() < 1e-4
    assert error.norm() < 1e-3 * moved.norm()


@pytest.mark.parametrize("engine", ["tree", "plain"])
def test_the_gradient_is_that_of_the_whole_step_however_it_is_cut(tiny, tmp_path, engine):
    made = learner(tiny(), engine=engine, entropy_bonus=0.3)
    examples = examples_for(made, SCHEMA, samples=8)
    tokens = sum(len(example.row.sampled) for example in examples)
    for example in examples:
        logprobs, entropies = reference_scores(made.engine.model, example.row)
        (-(example.advantage * logprobs.sum() + 0.3 * entropies.sum()) / tokens).backward()
    expected = take_gradients(made.engine.model)
    longest = max(len(example.row.context + example.row.sampled) for example in examples)
    for made.engine.token_budget in (1, 5 * longest, 24 * longest):
        assert_close(gradients(made, tmp_path, examples), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("train", [{"entropy_bonus": 0.3}, {"trl": {"beta": 0.5}}], ids=["entropy", "kl"])
@pytest.mark.slow
def test_steps_that_reuse_their_own_sampling_equal_the_plain_paths(tiny, tmp_path, train):
    settings = {"steps": 3, "learning_rate": 0.1, **train, "trl": {"optim": "sgd", **train.get("trl", {})}}
    tree, plain = (learner(tiny(), engine=engine, **settings) for engine in ("tree", "plain"))
    before = trainable(tree.engine.model)
    for made in (tree, plain):
        trainer_for(made, tmp_path, lambda step, made=made: examples_for(made, SCHEMA)).train()
    after = trainable(tree.engine.model)
    assert max((after[name] - before[name]).abs().max() for name in before) > 1e-3
    assert_close(after, trainable(plain.engine.model), atol=1e-5, rtol=0)


def test_a_masked_truncated_rollout_changes_nothing(tiny, tmp_path):
    made = learner(tiny(), trl={"mask_truncated_completions": True})
    examples = examples_for(made, SCHEMA)
    truncated = Example(Row(examples[0].row.context, (7,) * 100, finished=False), 1.0)
    assert_close(gradients(made, tmp_path, [*examples, truncated]), gradients(made, tmp_path, examples))
    assert trainer_for(made, tmp_path).accumulate_gradients([truncated]) == 0


def test_a_step_without_any_advantage_has_zero_loss_and_gradient(tiny, tmp_path):
    made = learner(tiny())
    flat = [replace(example, advantage=0.0) for example in examples_for(made)]
    assert trainer_for(made, tmp_path).accumulate_gradients(flat) == 0
    assert not any(gradient.any() for gradient in take_gradients(made.engine.model).values())


@pytest.mark.parametrize("engine", ["tree", "plain"])
@pytest.mark.parametrize(
    ("architecture", "config"), [("llama", {"attention_dropout": 0.1}), ("gpt2", {"head_dim": None})]
)
def test_dropout_is_off_in_the_training_pass(tiny, tmp_path, architecture, config, engine):
    made = learner(tiny(architecture, **config), engine=engine)
    rows = [example.row for example in examples_for(made)]
    trainer_for(made, tmp_path)
    assert torch.equal(made.engine.score(rows).logprobs_rt, made.engine.score(rows).logprobs_rt)


def test_the_private_methods_of_trl_keep_their_shape():
    def parameters(method):
        return list(inspect.signature(method).parameters)[1:]

    assert parameters(GRPOTrainer._compute_loss) == ["model", "inputs"]
    assert parameters(GRPOTrainer.training_step) == ["model", "inputs", "num_items_in_batch"]
    source = inspect.getsource(GRPOTrainer._compute_loss)
    assert "per_token_logps, entropies, aux_loss = self._get_per_token_logps_and_entropies(" in source
    assert 'self._metrics[mode]["kl"].append' in source


def test_every_trl_setting_exists_in_trl_with_the_same_default():
    defaults = {field.name: field.default for field in fields(GRPOConfig)}
    ours = TrlSettings().model_dump(exclude={"activation_checkpointing"})
    assert ours == {name: defaults[name] for name in ours}

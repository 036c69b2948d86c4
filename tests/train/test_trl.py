"""Stock GRPOTrainer as the oracle for the meaning of every `train.trl` setting."""

import ast
import inspect
import re
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest import mock

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from transformers.integrations import integration_utils
from trl import GRPOConfig, GRPOTrainer

import drillyard
from drillyard.core.recipe.training import TrlSettings
from drillyard.engine.sampler import SamplingRequest
from drillyard.envs import Outcome, Scenario, Turn, Verdict
from drillyard.envs.task import Answer, Trajectory, Transition
from drillyard.train.batch_sampler import TrainingTask
from tests.support.engines import learner, prompts
from tests.support.tiny import tiny_tokenizer
from tests.train.rig import settings, trainable, trainer_for

pytestmark = pytest.mark.slow

GROUP = 4
RETURNS = [[1.0, 0.0, 0.5, 0.25], [2.0, 2.0, 2.0, 2.0], [0.0, 3.0, 1.0, 1.0]]
TOOL_RESULT = (7, 8, 9)
AGAIN = {"num_iterations": 2}
ADAM = {"learning_rate": 0.003, "weight_decay": 0.1}
#: `train.trl`, and beside it `steps`, `learning_rate`, `lora` and how far another sampler is off.
CASES = {
    "adamw": {"optim": "adamw_torch_fused", **ADAM, "report_to": ["wandb"]},
    "adam-moments": {"optim": "adamw_torch", **ADAM, "adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 1e-3},
    "adamw_8bit": {"optim": "adamw_8bit", **ADAM, "lr_scheduler_type": "constant"},
    "adafactor": {"optim": "adafactor", **ADAM, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 1},
    "unclipped": {"max_grad_norm": 0, "steps": 4, "lr_scheduler_type": "warmup_stable_decay"},
    "warm-up-share": {"warmup_steps": 0.4, "steps": 4, "lr_scheduler_type": "cosine", "max_grad_norm": 0.05},
    "kl": {"beta": 0.5, "temperature": 0.7, "weight_decay": 0.1, "scale_rewards": "group"},
    "all-weights": {"beta": 0.5, "lora": None, "weight_decay": 0.1, "activation_checkpointing": True},
    "biased-kl": {"beta": 0.5, "use_bias_correction_kl": False, "num_iterations": 3, "num_train_epochs": 1},
    "grpo": {"loss_type": "grpo", "mask_truncated_completions": True, "top_p": 0.5, "top_k": 9, "min_p": 0.1},
    "bnpo": {"loss_type": "bnpo", "mask_truncated_completions": True},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "clipped": {**AGAIN, "epsilon": 0.01, "epsilon_high": 0.03, "beta": 0.1, "mask_truncated_completions": True},
    "gspo": {**AGAIN, "loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.01, "beta": 0.1},
    "cispo": {**AGAIN, "loss_type": "cispo", "epsilon_high": 1.02, "beta": 0.1},
    "sapo": {**AGAIN, "loss_type": "sapo"},
    "luspo": {**AGAIN, "loss_type": "luspo", "importance_sampling_level": "sequence"},
    "vespo": {**AGAIN, "loss_type": "vespo"},
    "vllm": {"skew": 0.3, "vllm_importance_sampling_mode": "sequence_mask", "beta": 0.1},
    "vllm-truncated": {**AGAIN, "skew": 0.3, "vllm_importance_sampling_mode": "sequence_truncate"},
    "vllm-tokens": {
        "skew": 0.3,
        "vllm_importance_sampling_mode": "token_mask",
        "vllm_importance_sampling_clip_min": 0.8,
        "vllm_importance_sampling_clip_max": 1.2,
        "importance_sampling_level": "sequence",
        "beta": 0.1,
    },
    "vllm-vespo": {"skew": 0.1, "loss_type": "vespo"},
}
#: TRL's name for each metric. Without a KL term, it also averages these over episodes that have no gradient.
METRICS = {
    "kl": "kl",
    "entropy": "entropy",
    "clipped_rate": "clip_ratio/region_mean",
    "sampler_weight": "sampling/importance_sampling_ratio/mean",
    "sampler_bounded_rate": "sampling/frac_modified_importance_sampling_ratio",
}


@dataclass
class FixedTask:
    """It plays the same episodes whatever the policy."""

    episodes: list
    name = "fixed"
    weight = 1.0
    self_play = False
    trained_seats = ("agent",)
    policy = None

    def play(self, jobs, policy):
        self.policy = policy
        return [self._trajectory(job.scenario, job.sample) for job in jobs]

    def scoring_for(self, stage, trainer_state):
        return nullcontext()

    def _trajectory(self, scenario, sample):
        rows = self.episodes[GROUP * int(scenario.id) + sample]
        transitions = tuple(Transition(Turn(messages=()), Answer("", row), Verdict(True)) for row in rows)
        outcome = Outcome({"agent": {"return": RETURNS[int(scenario.id)][sample]}})
        return Trajectory(scenario, sample, transitions, outcome)


@pytest.fixture
def tracked(monkeypatch):
    """What each training has told a tracker that stands in the place of W&B's."""
    trainings = []

    class Tracker(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            trainings.append([("begin", args.learning_rate, state.max_steps, model is not None)])

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                trainings[-1].append((state.global_step, logs["learning_rate"], round(logs["grad_norm"], 3)))

        def on_train_end(self, args, state, control, **_):
            trainings[-1].append(("end", state.global_step))

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "wandb", Tracker)
    monkeypatch.setattr(integration_utils, "is_wandb_available", lambda: True)
    return trainings


def episodes_for(made, most_turns, skew, temperature):
    """Episodes of one to `most_turns` turns. Some are cut off; with a skew, another policy seems to have drawn them."""
    noise = torch.Generator().manual_seed(0)
    episodes = []
    for index, request in enumerate(prompts(made.chat)):
        rows, turns = [], 1 + index % most_turns
        for turn in range(turns):
            [row] = made.engine.sample([request])
            if index % 5 or turn < turns - 1:
                row = replace(row, sampled=(*row.sampled, made.chat.stop_ids[0]), finished=True)
            if skew:
                [exact] = made.engine.score_all([row], temperature)
                skewed = exact.logprobs_rt + skew * torch.randn(len(row.sampled), generator=noise)
                row = replace(row, logprobs=tuple(skewed.tolist()))
            rows.append(row)
            request = SamplingRequest(row.context + row.sampled + TOOL_RESULT, 3 + turn, index, temperature=1.0)
        episodes.append(tuple(rows))
    return episodes


def as_trl_rollouts(episodes):
    def joined(rows, own, between):
        return [value for row in rows for value in (*between, *own(row))][len(between) :]

    return {
        "prompt_ids": [list(rows[0].context) for rows in episodes],
        "completion_ids": [joined(rows, lambda row: row.sampled, TOOL_RESULT) for rows in episodes],
        "env_mask": [joined(rows, lambda row: [1] * len(row.sampled), [0] * 3) for rows in episodes],
        "logprobs": episodes[0][0].logprobs
        and [joined(rows, lambda row: row.logprobs, [0.0] * 3) for rows in episodes],
    }


def train_stock(stock, train, episodes, folder):
    trl = train.trl.with_defaults().model_dump(exclude_none=True)
    trl["report_to"] = list(trl["report_to"])
    if trl["lr_scheduler_type"] == "warmup_stable_decay":
        trl["lr_scheduler_kwargs"] = {"num_decay_steps": 2, "decay_type": "linear"}
    trainer = GRPOTrainer(
        model=stock.engine.model,
        processing_class=stock.chat.tokenizer,
        train_dataset=Dataset.from_dict({"prompt": ["a", "b", "c"]}),
        reward_funcs=lambda **_: [value for group in RETURNS for value in group],
        rollout_func=lambda *_: as_trl_rollouts(episodes),
        args=GRPOConfig(
            str(folder),
            max_steps=-1 if train.trl.num_train_epochs else train.steps,
            learning_rate=train.learning_rate,
            max_completion_length=32,
            per_device_train_batch_size=len(episodes),
            num_generations=GROUP,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            **trl,
        ),
    )
    if episodes[0][0].logprobs:  # The rollouts are given, so only the correction runs.
        trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, mock.Mock(), -1
    trainer.train()
    return trainer


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("turns", [pytest.param(1, marks=pytest.mark.exhaustive), 3], ids=["one-turn", "several-turns"])
@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_steps_on_fixed_rollouts_equal_stock_trls(tiny, tmp_path, monkeypatch, tracked, name, turns):
    monkeypatch.setattr("drillyard.train.update.MAX_SAMPLER_GAP", 9)
    trl = {"optim": "sgd", **CASES[name]}
    skew = trl.pop("skew", 0)
    # A second step, because the KL term is zero in the first, and so is the clipping.
    train = {key: trl.pop(key, default) for key, default in {"steps": 2, "learning_rate": 0.1, "lora": {}}.items()}
    train |= {"scenarios_per_step": len(RETURNS), "group_size": GROUP, "trl": trl}
    # Stock TRL leaves probability on the padding of a vocabulary, which Drillyard masks.
    base = tiny(vocab_size=len(tiny_tokenizer()))
    stock = learner(base, engine="plain", **train)
    before = trainable(stock)
    task = FixedTask(episodes_for(stock, turns, skew, trl.get("temperature", 1.0)))
    oracle = train_stock(stock, settings(**train), task.episodes, tmp_path)
    expected = trainable(stock)
    moved = torch.cat([(expected[name] - before[name]).flatten() for name in before])
    assert moved.abs().max() > 1e-3

    scenarios = [Scenario(str(number), str(number), "easy", {}) for number in range(len(RETURNS))]
    # On the plain engine, this budget puts the turns of an episode into different passes.
    for engine in ("tree", "plain"):
        ours = learner(base, engine=engine, budget=70, **train)
        history = trainer_for(ours, tmp_path, [TrainingTask(task, scenarios)], plain=True, **train).run()
        error = torch.cat([(value - expected[name]).flatten() for name, value in trainable(ours).items()])
        # Where a gradient is next to zero, Adam blows rounding up, so single weights may differ by more.
        assert error.abs().quantile(0.999) < 1e-4
        assert error.norm() < 1e-3 * moved.norm()
        for step, log in zip(history.steps, oracle.state.log_history[:-1], strict=True):
            shared = {key: log[key] for key in ("loss", "grad_norm", "learning_rate")}
            if trl.get("beta"):
                shared |= {key: log[theirs] for key, theirs in METRICS.items() if theirs in log}
            assert {key: step[key] for key in shared} == pytest.approx(shared, rel=2e-3, abs=1e-4)

    drawing, cutoff = oracle.generation_config, task.policy.cutoff
    assert (task.policy.temperature, cutoff.top_p) == (drawing.temperature, drawing.top_p)
    assert (cutoff.top_k, cutoff.min_p) == (drawing.top_k, drawing.min_p or 0)
    assert len(tracked) == (3 if "report_to" in trl else 0)
    assert all(told == tracked[0] for told in tracked)


def test_the_cases_set_every_setting_and_make_every_choice():
    cases = [{"optim": "sgd", **case} for case in CASES.values()]
    defaults = settings(method="grpo").trl.with_defaults()
    for name, field in TrlSettings.model_fields.items():
        tried = [case[name] for case in cases if name in case]
        assert any(value != getattr(defaults, name) for value in tried), name
        kinds = (field.annotation, *get_args(field.annotation))
        choices = {choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)}
        # TRL has no Muon, which test_ranking.py compares with PyTorch's.
        assert choices - {"muon"} <= {getattr(defaults, name), *map(str, tried)}, name


def test_all_but_three_defaults_are_trls():
    theirs = {field.name: field.default for field in fields(GRPOConfig)}
    not_comparable = {"activation_checkpointing", "num_train_epochs", "report_to"}
    ours = settings(method="grpo").trl.with_defaults().model_dump(exclude=not_comparable)
    departures = {name: value for name, value in ours.items() if value != theirs[name]}
    assert departures == {
        "warmup_steps": 5,
        "scale_rewards": "batch",
        "vllm_importance_sampling_mode": "token_truncate",
    }


def test_the_source_uses_no_private_name_of_trl_or_of_transformers_trainer():
    classes = [kind for top in (GRPOTrainer, GRPOConfig) for kind in top.__mro__[:-1]]
    files = {inspect.getsourcefile(kind) for kind in classes}
    private = {name for file in files for name in re.findall(r"(?:def |self\.)(_[a-z]\w*)", Path(file).read_text())}
    assert {"_compute_loss", "_save_checkpoint", "_n_gpu"} <= private
    used = set()
    for path in Path(drillyard.__file__).parent.rglob("*.py"):
        source = path.read_text()
        if "trl" not in source and "transformers" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used |= {node.attr} & private
            elif isinstance(node, ast.ImportFrom) and re.match(r"trl|transformers\.train", node.module or ""):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                used |= {name for name in names if name.startswith("_") or name.endswith("Trainer")}
    assert not used

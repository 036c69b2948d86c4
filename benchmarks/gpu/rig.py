"""Random models of real size, and short trainings of them. Nothing here needs a network, a store or MLflow."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from random import Random
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from drillyard.core.recipe import Recipe
from drillyard.core.rows import TokenRow
from drillyard.engine.models.hub_kernels import turn_off_hub_kernels
from drillyard.engine.sampler import SamplingRequest
from drillyard.train import distributed
from drillyard.train.grpo import Grpo
from drillyard.train.history import TrainingHistory
from drillyard.train.inputs import LearnerSettings
from drillyard.train.learner import Learner
from drillyard.train.loop import Loop
from drillyard.train.method import Batch, Example
from drillyard.train.optimiser import Optimiser
from drillyard.train.returns import group_advantages
from drillyard.train.weight_sync import start_sampler

#: Qwen3-1.7B, and something that a CPU gets through in a minute.
REAL = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
REAL |= {"head_dim": 128, "num_hidden_layers": 28, "vocab_size": 151_936}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"head_dim": 32, "num_hidden_layers": 2, "vocab_size": 2048}
#: What sets other models of the same widths apart. A hybrid's last layer attends, and the others do not.
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "window": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "Qwen3.5": {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]},
    "LFM2": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "Granite 4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        # With the defaults, transformers' own scan, which the tree is compared with, would need over 30 GiB.
        "mamba_n_heads": 64,
        "mamba_d_state": 64,
        "mamba_chunk_size": 64,
    },
}
#: The sizes of the hybrids' own parts, whose defaults suit the real widths.
_TINY_HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
_TINY_HYBRID |= {"linear_value_head_dim": 8, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
_TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"


class NotRunError(Exception):
    """This machine lacks what the check needs."""


def require(holds: object, measured: str) -> str:
    if not holds:
        raise AssertionError(measured)
    return measured


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """How far it is from what was expected, as a share of that."""
    return ((found - expected).norm() / expected.norm()).item()


@dataclass(frozen=True)
class Step:
    """The shape of a training step."""

    prompts: int
    group: int
    prompt_tokens: int
    answer_tokens: int

    def texts(self) -> list[str]:
        """Each letter is one token."""
        return ["".join(Random(seed).choices("abcdefgh", k=self.prompt_tokens)) for seed in range(self.prompts)]

    def asked(
        self, tokenizer: Any, seed: int = 0, schema: dict[str, Any] | None = None, temperature: float = 1.0
    ) -> list[SamplingRequest]:
        contexts = [tuple(tokenizer.encode(text)) for text in self.texts() for _ in range(self.group)]
        return [
            SamplingRequest(context, self.answer_tokens, 1000 * seed + index, schema, temperature=temperature)
            for index, context in enumerate(contexts)
        ]


@dataclass(frozen=True)
class Rig:
    folder: Path
    on_gpu: bool

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def step(self, prompt_tokens: int, answer_tokens: int) -> Step:
        return (
            Step(8, 8, prompt_tokens, answer_tokens)
            if self.on_gpu
            else Step(2, 4, prompt_tokens // 16, answer_tokens // 8)
        )

    def model(self, *, whole: bool = False, variant: str = "plain") -> Path:
        """The folder of a model. Unless it is whole, it has the real widths but only four layers."""
        shape = dict(REAL if self.on_gpu else TINY)
        shape["num_hidden_layers"] = shape["num_hidden_layers"] if whole else min(4, shape["num_hidden_layers"])
        folder = self.folder / f"layers-{shape['num_hidden_layers']}-{variant}"
        if not folder.exists():
            settings = {"model_type": "qwen3", **shape, **VARIANTS[variant]}
            if "layer_types" in settings:
                recurrent, attending = settings["layer_types"]
                settings["layer_types"] = [recurrent] * (shape["num_hidden_layers"] - 1) + [attending]
                settings |= {} if self.on_gpu else _TINY_HYBRID
            config = AutoConfig.for_model(
                **settings, tie_word_embeddings=True, eos_token_id=0, max_position_embeddings=4096
            )
            torch.manual_seed(0)
            turn_off_hub_kernels()
            with torch.device(self.device):
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            _tokenizer(shape["vocab_size"]).save_pretrained(folder)
        return folder

    def recipe(self, step: Step, **sections: dict[str, Any]) -> Recipe:
        train = {"max_new_tokens": step.answer_tokens, "learning_rate": 1e-5, **sections.pop("train", {})}
        compute = {"device": self.device, "sampler": "builtin", **sections.pop("compute", {})}
        # Under a warm-up, the first step would move nothing.
        train["trl"] = {"warmup_steps": 0, **train.get("trl", {})}
        return Recipe(name="check", env="logiflow", train=train, compute=compute, **sections)


def _tokenizer(size: int) -> Any:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("".join(word) for length in (1, 2, 3) for word in product(letters, repeat=length))
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(["<|end|>", *islice(words, size - 1)])}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=_TEMPLATE
    )


def reward(tokens: Sequence[int]) -> float:
    return sum(tokens) % 101 / 100


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Trained:
    """What a short training logged at each step, with its seconds."""

    logs: list[dict[str, float]] = field(default_factory=list)
    rows: list[TokenRow] = field(default_factory=list)
    sampler: str = ""
    _started: float = 0.0
    _sampled: float = 0.0

    def begin_step(self) -> None:
        self._started = now()

    def end_sampling(self) -> None:
        self._sampled = now()

    def end_step(self, metrics: dict[str, float]) -> None:
        self.logs.append(metrics | {"sampling": self._sampled - self._started, "update": now() - self._sampled})


def load(recipe: Recipe, model: Path, weights: Path | None = None, *, shard: bool = False) -> Learner:
    learner = Learner(LearnerSettings.of(recipe), model, weights, shard=shard)
    # A result on the fallback would say nothing about the engine that the check names.
    if learner.engine.name != recipe.compute.engine:
        raise AssertionError(f"the model fell back to the {learner.engine.name} engine; standard error has the reason")
    return learner


def train(learner: Learner, recipe: Recipe, steps: Sequence[Step]) -> Trained:
    """GRPO on free text, by the loop that every training takes."""
    record = Trained()
    grpo = Grpo(recipe.train, len(steps), TrainingHistory())

    def batches() -> Iterator[Batch]:
        for number, step in enumerate(steps, 1):
            record.begin_step()
            with sync.with_current_weights() as sampler, learner.in_step(sampler):
                own = sampler.sample(distributed.own_share(step.asked(learner.chat.tokenizer, number)))
            record.rows = rows = distributed.gather(own)
            groups = [rows[start : start + step.group] for start in range(0, len(rows), step.group)]
            returns = [[reward(row.sampled) for row in group] for group in groups]
            record.end_sampling()
            advantages = [value for group in group_advantages(returns, "group") for value in group]
            yield grpo.batch([Example((row,), (value,)) for row, value in zip(rows, advantages, strict=True)])

    learner.fix_reference()
    name = recipe.train.trl.with_defaults().optim
    optimiser = Optimiser.for_training(learner, recipe.train, name, len(steps))
    loop = Loop(learner, grpo, optimiser, iterations=recipe.train.trl.num_iterations)
    with ExitStack() as cleanup:
        sync = start_sampler(learner, recipe.train, "grpo", cleanup)
        record.sampler = sync.sampler.name
        for taken in loop.run(batches(), len(steps)):
            record.end_step(taken.metrics)
    return record

"""How much memory a token takes, by a model's config, and so how many tokens fit."""

from dataclasses import dataclass
from typing import Any, Self

import torch

#: For the keys and values that sampling keeps.
CPU_CACHE_BYTES = 512 * 1024**2
#: A hybrid's token takes several times as much, and so would each answer's state in a padded batch.
CPU_HYBRID_CACHE_BYTES = 2 * 1024**3
#: Of what a GPU has left beside the weights and the optimiser. The prompts' cache and the lanes
#: get this much each.
GPU_CACHE_SHARE = 0.3
CPU_TOKEN_BUDGET = 1024
#: A pass of this size keeps any GPU busy, so a larger one would only take memory.
MOST_GPU_TOKENS = 16_384
LEAST_GPU_TOKENS = 256
#: The share of the free memory that is planned for. The rest covers fragmentation, and what does
#: not grow with tokens.
GPU_BUDGET_SHARE = 0.7
#: A float32 gradient and Adam's two moments.
OPTIMISER_BYTES = 12


@dataclass(frozen=True)
class Shape:
    """The widths of a transformer, in numbers for each token."""

    layers: int
    hidden: int
    queries: int
    keys: int
    inner: int
    vocabulary: int
    #: Whether it normalises its queries and keys.
    head_norms: bool

    @classmethod
    def of(cls, config: Any) -> Self:
        text = config.get_text_config()
        heads = getattr(text, "num_attention_heads", 1)
        width = getattr(text, "head_dim", None) or text.hidden_size // heads
        return cls(
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            queries=heads * width,
            keys=(getattr(text, "num_key_value_heads", None) or heads) * width,
            inner=_mlp_width(text) * (getattr(text, "num_experts_per_tok", None) or 1),
            vocabulary=text.vocab_size,
            head_norms=text.model_type.startswith(("qwen3", "gemma3", "gemma4")),
        )

    def cache_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.keys * dtype.itemsize

    def update_bytes(
        self, dtype: torch.dtype, *, all_weights: bool, checkpointing: bool
    ) -> tuple[int, int]:
        """What a token keeps for the backward pass, and what more it needs within one layer."""
        heads = self.queries + self.keys
        # The two norms' inputs, and their float32 copies.
        layer = 2 * self.hidden * (dtype.itemsize + 4)
        # The attention's inputs and output, and the gate's two inputs.
        layer += 2 * (heads + self.inner) * dtype.itemsize
        normed_heads = heads if self.head_norms else 0
        layer += 4 * normed_heads
        if all_weights:
            # Their gradients need the norms' results, and each projection's 16-bit copy of those.
            layer += 14 * self.hidden + 2 * normed_heads
        gradients = 3 * self.inner * dtype.itemsize
        if not checkpointing:
            return self.layers * layer, gradients
        layer_input = self.hidden * (4 if all_weights else dtype.itemsize)
        return self.layers * layer_input, layer + gradients

    def logit_bytes(self, dtype: torch.dtype) -> int:
        """A sampled token's logits and their gradient."""
        return 2 * self.vocabulary * dtype.itemsize


def _mlp_width(text: Any) -> int:
    width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    if isinstance(width, list):
        return max(width)
    return width or 4 * text.hidden_size


def gpu_token_budget(free: float, token_bytes: int) -> int:
    tokens = int(GPU_BUDGET_SHARE * free / token_bytes)
    return max(LEAST_GPU_TOKENS, min(MOST_GPU_TOKENS, tokens - tokens % LEAST_GPU_TOKENS))


def gpu_cache_tokens(free: float, shape: Shape, dtype: torch.dtype) -> int:
    return max(LEAST_GPU_TOKENS, int(GPU_CACHE_SHARE * free // shape.cache_bytes(dtype)))


def token_budget(model: Any, dtype: torch.dtype, *, checkpointing: bool = False) -> int:
    """The most tokens that a pass of the update can hold in the memory that is free now."""
    if model.device.type == "cpu":
        return CPU_TOKEN_BUDGET
    shape = Shape.of(model.config)
    all_weights = model.get_input_embeddings().weight.requires_grad
    reserved_but_free = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    free = torch.cuda.mem_get_info()[0] + reserved_but_free
    kept, passing = shape.update_bytes(dtype, all_weights=all_weights, checkpointing=checkpointing)
    token_bytes = kept + max(passing, shape.logit_bytes(dtype))
    return gpu_token_budget(free - optimiser_bytes(model), token_bytes)


def cache_tokens(model: Any, dtype: torch.dtype, *, hybrid: bool = False) -> int:
    """How many tokens' keys and values sampling keeps.

    It ignores other programs, so that runs cut their work alike.
    """
    shape = Shape.of(model.config)
    if model.device.type == "cpu":
        if not hybrid:
            return CPU_CACHE_BYTES // shape.cache_bytes(dtype)
        # A recurrent layer keeps a token's inputs to its convolution, and about as much again.
        convolutions = [module for module in model.modules() if isinstance(module, torch.nn.Conv1d)]
        recurrent = 2 * sum(module.in_channels for module in convolutions) * dtype.itemsize
        return CPU_HYBRID_CACHE_BYTES // (shape.cache_bytes(dtype) + recurrent)
    weights = sum(_held(parameter) * parameter.element_size() for parameter in model.parameters())
    total = torch.cuda.get_device_properties(model.device).total_memory
    return gpu_cache_tokens(total - weights - optimiser_bytes(model), shape, dtype)


def optimiser_bytes(model: Any) -> int:
    return OPTIMISER_BYTES * sum(
        _held(parameter) for parameter in model.parameters() if parameter.requires_grad
    )


def _held(parameter: Any) -> int:
    """The numbers of a parameter that this process holds."""
    return (parameter.to_local() if hasattr(parameter, "to_local") else parameter).numel()

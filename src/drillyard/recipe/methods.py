"""The settings that only GRPO can honour, since it alone samples groups of answers."""

from drillyard.recipe.settings import Recipe
from drillyard.recipe.training import TrlSettings

_OF_TRL = (
    *("beta", "temperature", "top_p", "top_k", "min_p", "num_iterations", "loss_type", "epsilon", "epsilon_high"),
    *("importance_sampling_level", "mask_truncated_completions"),
)


def needs_sampling(recipe: Recipe) -> str | None:
    """The first such setting that the recipe has, if any."""
    train, usual = recipe.train, TrlSettings()
    found = {
        "train.entropy_bonus": train.entropy_bonus > 0,
        "train.form_weight: 0": train.form_weight == 0,
        "train.vllm": train.vllm is not None,
        **{f"train.trl.{name}": getattr(train.trl, name) != getattr(usual, name) for name in _OF_TRL},
        "decoding.grammar: false": not recipe.decoding.grammar,
        "decoding.reasoning_tokens": recipe.decoding.reasoning_tokens > 0,
        "env.others: model": recipe.env.others == "model",
        "compute.sampler: vllm": recipe.compute.sampler == "vllm",
        "compute.shard": recipe.compute.shard,
    }
    return next((name for name, present in found.items() if present), None)

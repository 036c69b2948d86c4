"""Deciding whether a model can take the tree path."""

from collections.abc import Sequence
from typing import Any

import torch

from drillyard.engine.base import Engine
from drillyard.engine.grammar import Grammars
from drillyard.engine.plain import PlainEngine
from drillyard.engine.rows import Row
from drillyard.engine.tree import TreeEngine

# Siblings are laid out between a node and its parent, which any layer that ignores the tree will notice.
_PROBE = [Row((11, 12, 13, 14, 15, 16), tuple(range(first, first + 8))) for first in (20, 30, 40)]
_MEAN_LOGPROB_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.15}


def select_engine(
    model: Any, grammars: Grammars, stop_ids: Sequence[int], token_budget: int
) -> tuple[Engine, str | None]:
    """The tree engine, or else the plain one and the reason."""
    plain = PlainEngine(model, grammars, stop_ids, token_budget)
    if reason := _known_obstacle(model.config.get_text_config()):
        return plain, reason
    original = model.config._attn_implementation
    with torch.no_grad():
        expected = plain.score(_PROBE).logprobs_rt
        try:
            tree = TreeEngine(model, grammars, stop_ids, token_budget)
            error = (tree.score(_PROBE).logprobs_rt - expected).abs().mean().item()
            if error <= _MEAN_LOGPROB_TOLERANCE[model.dtype]:
                return tree, None
            reason = f"its log-probabilities over a tree are off by {error:.2g}"
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as failure:
            reason = f"it cannot run over a tree ({type(failure).__name__})"
    model.set_attn_implementation(original)
    return plain, reason


def _known_obstacle(config: Any) -> str | None:
    """What a short probe would miss."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - {"full_attention"} or (not kinds and getattr(config, "sliding_window", None)):
        return "some of its layers do not attend to the whole past"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the length of the batch"
    if config._attn_implementation not in ("sdpa", "drillyard_tree"):
        return f"it uses {config._attn_implementation} attention"
    return None

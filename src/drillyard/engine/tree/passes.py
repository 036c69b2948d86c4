"""One forward pass of a transformers model over packed tokens, which attend by a layout."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "drillyard_tree"


class Layout(Protocol):
    """Says which tokens each of a pass's tokens sees, and attends accordingly."""

    tokens_n: Tensor
    positions_n: Tensor
    #: The places in the pass whose logits are needed.
    wanted: Tensor

    def attend(
        self,
        layer: int,
        query_1hnd: Tensor,
        key_1gnd: Tensor,
        value_1gnd: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """The attention's outputs [1, n, heads, width]. A window counts the query's own token."""


def enable_layouts(model: Any) -> None:
    """Lets a model attend by a layout.

    It lasts for good, since activation checkpointing runs layers again later.
    Calls without a layout behave as before.
    """
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
    model.set_attn_implementation(IMPLEMENTATION)


def run_pass(model: Any, layout: Layout) -> Tensor:
    """The logits [wanted, vocabulary]."""
    return model(**_inputs(layout), logits_to_keep=layout.wanted).logits.squeeze(0)


def run_without_head(model: Any, layout: Layout) -> Tensor:
    """What the model's head would read [wanted, width]."""
    hidden_1ni = model.model(**_inputs(layout)).last_hidden_state
    return hidden_1ni.squeeze(0).index_select(0, layout.wanted)


def _inputs(layout: Layout) -> dict[str, Any]:
    return {
        "input_ids": layout.tokens_n[None],
        "position_ids": layout.positions_n[None],
        # Any 4-D mask stops transformers from building a square one.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=layout.tokens_n.device),
        "use_cache": False,
        "tree_layout": layout,
    }


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if tree_layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    # With float32 weights under autocast, norms and the position encoding leave these in float32.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    window = kwargs.get("sliding_window")
    return tree_layout.attend(module.layer_idx, query, key, value, scale, window), None

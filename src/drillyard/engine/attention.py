"""A forward pass over trie nodes, in which each token attends to its ancestors alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from drillyard.engine.recompute import recomputed
from drillyard.engine.trie import Trie

IMPLEMENTATION = "drillyard_tree"
# Queries attend in blocks, each to the ancestors of its own nodes, so cost follows the tree and not its square.
# A block ends when the pairs of a query and a node that it may not see would cost more than starting another.
GPU_BLOCK_WASTE = 4_000_000
CPU_BLOCK_WASTE = {torch.float32: 2000, torch.bfloat16: 6000, torch.float16: 6000}
WASTE_PER_KEY = 16


#: A layer's number, and 0 for its keys or 1 for its values.
Slot = tuple[int, int]


class Past(Protocol):
    def extend(self, slot: Slot, nodes_n: Tensor, size: int, states_1hnd: Tensor) -> Tensor:
        """Takes the states of a pass's nodes, and returns those of all `size` nodes of the trie, by their index."""


class KeyValueCache:
    """Keys and values by layer, at the index of their trie node."""

    def __init__(self) -> None:
        self._buffers: dict[Slot, Tensor] = {}

    def extend(self, slot: Slot, nodes_n: Tensor, size: int, states_1hnd: Tensor) -> Tensor:
        buffer = self._buffers.get(slot)
        if buffer is None or buffer.shape[2] < size:
            grown = states_1hnd.new_empty(1, states_1hnd.shape[1], size + size // 2, states_1hnd.shape[3])
            if buffer is not None:
                grown[:, :, : buffer.shape[2]] = buffer
            buffer = self._buffers[slot] = grown
        return buffer.index_copy_(2, nodes_n, states_1hnd)

    def keep(self, nodes: Sequence[int]) -> None:
        index = torch.tensor(nodes, dtype=torch.long)
        for buffer in self._buffers.values():
            buffer[:, :, : len(nodes)] = buffer.index_select(2, index.to(buffer.device))


@dataclass(frozen=True)
class _Block:
    keys_k: Tensor
    #: Zero where a query may see a key, and minus infinity elsewhere.
    bias_qk: Tensor

    def gather(self, states_1gnd: Tensor) -> Tensor:
        return recomputed(lambda states: states.index_select(2, self.keys_k), states_1gnd)


@dataclass(frozen=True)
class _Layout:
    nodes_n: Tensor
    size: int
    blocks: list[_Block]
    past: Past | None


def enable_tree_attention(model: Any) -> None:
    """Lets a model attend over a tree.

    It lasts for good, since activation checkpointing runs layers again later. Calls without a tree behave as before.
    """
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
    model.set_attn_implementation(IMPLEMENTATION)


def forward_nodes(
    model: Any, trie: Trie, nodes: Sequence[int], wanted: Sequence[int], past: Past | None = None
) -> Tensor:
    """Run `nodes`, whose other ancestors are in the past, and return the logits [wanted, vocabulary]."""
    device = model.device
    blocks, waste = [], GPU_BLOCK_WASTE if device.type == "cuda" else CPU_BLOCK_WASTE[model.dtype]
    for queries in trie.blocks(nodes, waste, WASTE_PER_KEY):
        keys, mask = trie.visibility(queries)
        bias_qk = torch.where(torch.from_numpy(mask).to(device), 0.0, -torch.inf).to(model.dtype)
        blocks.append(_Block(torch.tensor(keys, device=device), bias_qk))
    places = {node: place for place, node in enumerate(nodes)}
    return model(
        input_ids=torch.tensor([[trie.tokens[node] for node in nodes]], device=device),
        position_ids=torch.tensor([[trie.positions[node] for node in nodes]], device=device),
        # Any 4-D mask stops transformers from building a square one.
        attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
        logits_to_keep=torch.tensor([places[node] for node in wanted], dtype=torch.long, device=device),
        use_cache=False,
        tree_layout=_Layout(torch.tensor(nodes, device=device), len(trie), blocks, past),
    ).logits.squeeze(0)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_layout: _Layout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if tree_layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if tree_layout.past is not None:
        key = tree_layout.past.extend((module.layer_idx, 0), tree_layout.nodes_n, tree_layout.size, key)
        value = tree_layout.past.extend((module.layer_idx, 1), tree_layout.nodes_n, tree_layout.size, value)
    queries = query.split([len(block.bias_qk) for block in tree_layout.blocks], dim=2)
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    outputs = [
        _attend_block(part, block.gather(key), block.gather(value), block.bias_qk, scale)
        for part, block in zip(queries, tree_layout.blocks, strict=True)
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _attend_block(query_1hqd: Tensor, key_1gkd: Tensor, value_1gkd: Tensor, bias_qk: Tensor, scale: float) -> Tensor:
    _, heads, queries, width = query_1hqd.shape
    groups = key_1gkd.shape[1]
    if query_1hqd.is_cuda:
        for_each_head = partial(torch.repeat_interleave, repeats=heads // groups, dim=1)
        key_1hkd, value_1hkd = recomputed(for_each_head, key_1gkd), recomputed(for_each_head, value_1gkd)
        return scaled_dot_product_attention(query_1hqd, key_1hkd, value_1hkd, bias_qk.to(query_1hqd.dtype), scale=scale)
    if value_1gkd.dtype == torch.float32:
        return scaled_dot_product_attention(query_1hqd, key_1gkd, value_1gkd, bias_qk, scale=scale, enable_gqa=True)
    # In 16 bits, a CPU's plain products beat its fused kernel on blocks this small. Heads that share keys share one.
    scores_gnk = (query_1hqd.reshape(groups, -1, width) * scale) @ key_1gkd[0].mT
    weights_gnk = (scores_gnk.view(heads, queries, -1) + bias_qk).softmax(dim=2).view_as(scores_gnk)
    return (weights_gnk.to(value_1gkd.dtype) @ value_1gkd[0]).view(1, heads, queries, -1)

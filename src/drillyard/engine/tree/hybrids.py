"""Hybrid models on a tree: the functions through which their layers mix tokens, for a layout.

transformers has no registry for these, as it has for attention. But each family calls them by name,
with the pass's keyword arguments, so they are replaced there. Calls without a layout are as before.
"""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from drillyard.engine.tree.attention import TreeLayout
from drillyard.engine.tree.recurrence import Recurrence

HYBRID_TYPES = (
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    *("lfm2", "lfm2_moe", "granitemoehybrid"),
)
RECURRENT_LAYERS = frozenset({"linear_attention", "conv"})
#: On a tree a recurrence costs what attention does, so beyond this its own kernels are cheaper.
LONGEST_ROW = 4096

_recurrences: WeakKeyDictionary[TreeLayout, Recurrence] = WeakKeyDictionary()


def is_hybrid(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None) or ()
    return config.model_type in HYBRID_TYPES and not RECURRENT_LAYERS.isdisjoint(layer_types)


def enable_recurrence(model: Any) -> None:
    for name in {type(module).__module__ for module in model.modules()}:
        functions = vars(sys.modules[name])
        for function, on_tree in _ON_TREE.items():
            if function in functions and not isinstance(functions[function], _Either):
                functions[function] = _Either(functions[function], on_tree)


class _Either:
    def __init__(self, original: Callable[..., Any], on_tree: Callable[..., Any]) -> None:
        self._original = original
        self._on_tree = on_tree

    def __call__(self, *args: Any, tree_layout: TreeLayout | None = None, **kwargs: Any) -> Any:
        if tree_layout is None:
            return self._original(*args, **kwargs)
        if tree_layout not in _recurrences:
            _recurrences[tree_layout] = Recurrence(tree_layout)
        return self._on_tree(_recurrences[tree_layout], *args, **kwargs)


def _convolution(
    recurrence: Recurrence,
    module: Any,
    inputs_1in: Tensor,
    _cache: None,
    layer: int,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    outputs_ni = recurrence.convolve(layer, inputs_1in.squeeze(0).T, module.weight.squeeze(1))
    if module.bias is not None:
        outputs_ni = outputs_ni + module.bias
    if activation is not None:
        outputs_ni = ACT2FN[activation](outputs_ni)
    return outputs_ni.to(inputs_1in.dtype).T[None]


def _delta_rule(
    recurrence: Recurrence, query: Tensor, key: Tensor, value: Tensor, **named: Any
) -> tuple[Tensor, None]:
    """Gated DeltaNet, as in Qwen3.5."""
    query_ngd = _unit(query.squeeze(0)) * query.shape[3] ** -0.5
    key_ngd = _unit(key.squeeze(0)).to(value.dtype)
    gates = named["g"].squeeze(0), named["beta"].squeeze(0)
    outputs_nhd = recurrence.scan(query_ngd, key_ngd, value.squeeze(0), *gates)
    return outputs_nhd.to(value.dtype)[None], None


def _unit(states_ngd: Tensor) -> Tensor:
    states_ngd = states_ngd.float()
    return states_ngd * torch.rsqrt(states_ngd.square().sum(dim=2, keepdim=True) + 1e-6)


def _state_space(
    recurrence: Recurrence,
    mixer: Any,
    inputs_1ni: Tensor,
    key_1ni: Tensor,
    query_1ni: Tensor,
    step_1nh: Tensor,
    _cache: None,
    **_: Any,
) -> Tensor:
    """Mamba 2, as in Granite 4."""
    count = inputs_1ni.shape[1]
    inputs_nhd = inputs_1ni.reshape(count, mixer.num_heads, -1).float()
    query_ngd, key_ngd = (part.reshape(count, mixer.n_groups, -1) for part in (query_1ni, key_1ni))
    step_nh = softplus(step_1nh.squeeze(0).float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    log_decay_nh = -mixer.A_log.float().exp() * step_nh
    read_nhd = recurrence.scan(query_ngd, key_ngd, inputs_nhd * step_nh[..., None], log_decay_nh)
    return (read_nhd + mixer.D[:, None] * inputs_nhd).reshape(1, count, -1)


_ON_TREE: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_scan_forward": _state_space,
    # Where it is installed, this kernel would run a whole layer of the update as one sequence.
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
}

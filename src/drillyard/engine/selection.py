"""Building a model's engine: the tree, if a probe shows that the model can take it."""

import re
import textwrap
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drillyard.core.errors import DrillyardError, InputError
from drillyard.core.progress import say
from drillyard.core.recipe.training import ComputeSettings
from drillyard.core.rows import TokenRow
from drillyard.engine.base import Engine
from drillyard.engine.chat import Chat
from drillyard.engine.memory import token_budget
from drillyard.engine.plain import PlainEngine
from drillyard.engine.tree.attention import TreeLayout
from drillyard.engine.tree.engine import TreeEngine
from drillyard.engine.tree.hybrids import RECURRENT_LAYERS, is_hybrid
from drillyard.engine.tree.passes import IMPLEMENTATION, run_pass
from drillyard.engine.trie import Trie

# Siblings lie between a node and its parent, which any layer that ignores the tree will notice.
_PROBE = [
    TokenRow((11, 12, 13, 14, 15, 16), tuple(range(first, first + 8))) for first in (20, 30, 40)
]
_MEAN_LOGPROB_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.15}
#: A sharp model may be off by this many times what rounding does to it, up to so many tolerances.
#: One that ignores the tree is off by five to ten times.
_MOST_ROUNDINGS, _MOST_TOLERANCES = 1.5, 4
#: PyTorch raises these as plain RuntimeErrors.
_DEVICE_FAULT = re.compile(r"CUDA (\w+ )?error|CUBLAS_STATUS|cuDNN error|NCCL error", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)


class _ObstacleError(Exception):
    """Why a model cannot take the tree."""


def build_engine(
    model: Any,
    chat: Chat,
    compute: ComputeSettings,
    dtype: torch.dtype | None = None,
    *,
    checkpointing: bool = False,
) -> Engine:
    """The engine for a loaded model. `dtype` is that of the arithmetic, if not the weights'."""
    dtype = dtype or model.dtype
    budget = compute.token_budget or token_budget(model, dtype, checkpointing=checkpointing)
    plain = PlainEngine(model, chat.grammars(model.config), chat.stop_ids, budget, dtype)
    spans_devices = len({parameter.device for parameter in model.parameters()}) > 1
    if compute.engine == "plain" or spans_devices:
        return plain
    restore_model = _restorer(model)
    try:
        return _probed_tree(plain)
    except _ObstacleError as obstacle:
        restore_model()
        say(f"  Taking the slower plain path for this model: {obstacle}.")
        return plain


def known_obstacle(config: Any) -> str | None:
    """What keeps a model from the tree that a short probe would miss."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    if is_hybrid(config):
        layer_types -= RECURRENT_LAYERS
    if layer_types - {"full_attention", "sliding_attention"}:
        return "some of its layers are recurrent, or attend in chunks"
    return None


@torch.no_grad()
def _probed_tree(plain: Engine) -> TreeEngine:
    """A tree engine for the same model, once it has scored as the plain one does."""
    model = plain.model
    config = model.config.get_text_config()
    obstacle = known_obstacle(config)
    if obstacle:
        raise _ObstacleError(obstacle)
    attention = model.config._attn_implementation
    if attention not in ("sdpa", IMPLEMENTATION):
        raise _ObstacleError(f"it uses {attention} attention")
    expected_rt = plain.score(_PROBE).logprobs_rt
    try:
        tree = TreeEngine(model, plain.grammars, plain.stop_ids, plain.token_budget, plain.dtype)
        error = (tree.score(_PROBE).logprobs_rt - expected_rt).abs().mean().item()
        if not _is_rounding(error, plain, expected_rt):
            raise _ObstacleError(f"its log-probabilities over a tree are off by {error:.2g}")
        if _announced_windows(tree) != _configured_windows(config):
            raise _ObstacleError(
                "it does not tell its attention which layers have a sliding window"
            )
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as failure:
        _require_sound_device(failure)
        raise _ObstacleError(f"it cannot run over a tree ({_described(failure)})") from failure
    return tree


def _is_rounding(error: float, plain: Engine, expected_rt: Tensor) -> bool:
    """Whether rounding explains a mean error in the probe. It may be NaN."""
    tolerance = _MEAN_LOGPROB_TOLERANCE[plain.dtype]
    if error <= tolerance:
        return True
    if not error <= _MOST_TOLERANCES * tolerance:
        return False
    generator = torch.Generator().manual_seed(0)
    rounding = torch.finfo(plain.dtype).eps / 2

    def round_otherwise(_: Any, __: Any, outputs: Tensor) -> Tensor:
        errors = rounding * torch.randn(outputs.shape, generator=generator)
        return (outputs * (1 + errors.to(outputs.device))).to(outputs.dtype)

    with ExitStack() as hooks:
        for module in plain.model.modules():
            if isinstance(module, torch.nn.Linear) or hasattr(module, "base_layer"):
                hooks.enter_context(module.register_forward_hook(round_otherwise))
        noise = (plain.score(_PROBE).logprobs_rt - expected_rt).abs().mean().item()
    return error <= _MOST_ROUNDINGS * noise


def _restorer(model: Any) -> Callable[[], None]:
    """A function that undoes what a tree engine changes in the model."""
    attention = model.config._attn_implementation
    own_forwards = {module: vars(module).get("forward") for module in model.modules()}

    def restore() -> None:
        if model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
        for module, forward in own_forwards.items():
            vars(module).pop("forward", None)
            if forward:
                module.forward = forward

    return restore


def _require_sound_device(failure: Exception) -> None:
    """Raises if the failure is the machine's, since a slower path would only hide that."""
    if isinstance(failure, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(failure)):
        raise InputError(
            f"Memory ran out in the model's first small pass ({_described(failure)}). "
            "Stop what else uses the device, or set model.load_in_4bit or compute.shard. "
            "`drillyard estimate` shows what takes the memory."
        ) from failure
    if isinstance(failure, torch.AcceleratorError) or _DEVICE_FAULT.search(str(failure)):
        raise DrillyardError(
            f"The GPU failed in the model's first small pass ({_described(failure)}). Check the "
            "device and its driver. If only the tree's kernels fail, set compute.engine: plain."
        ) from failure


def _described(failure: Exception) -> str:
    return f"{type(failure).__name__}: {textwrap.shorten(str(failure), 300)}"


def _configured_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, by the config.

    The probe is too short to notice one that a model puts in its mask alone.
    """
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    attending = [kind for kind in kinds if kind not in RECURRENT_LAYERS]
    return [window if kind == "sliding_attention" else None for kind in attending]


def _announced_windows(engine: Engine) -> list[int | None]:
    """The sliding window that each layer passes to its attention."""
    windows = []

    class Listening(TreeLayout):
        def attend(
            self,
            layer: int,
            query_1hnd: Tensor,
            key_1gnd: Tensor,
            value_1gnd: Tensor,
            scale: float,
            window: int | None,
        ) -> Tensor:
            windows.append(window)
            return super().attend(layer, query_1hnd, key_1gnd, value_1gnd, scale, window)

    with engine.precision():
        run_pass(engine.network, Listening([Trie().add((11,))], np.arange(1), engine.device))
    return windows

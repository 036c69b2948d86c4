"""PEFT adapters: putting one on its base, and folding it into the base's weights."""

import json
from math import sqrt
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open

from drillyard.core.errors import InputError
from drillyard.engine.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_PEFT_PREFIX = "base_model.model."


def attach_own_adapter(model: Any, folder: Path) -> Any:
    """The model under an adapter that a user trained elsewhere, all of whose tensors must fit."""
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        names = file.keys()
        shapes = {
            name.removeprefix(_PEFT_PREFIX): file.get_slice(name).get_shape() for name in names
        }
    _prepare_embeddings(model, shapes, json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    try:
        adapted = PeftModel.from_pretrained(
            model, folder, torch_device="cpu", key_mapping=_into_wrapper(model, shapes)
        )
        if adapted.active_peft_config.is_prompt_learning:
            raise ValueError("it tunes a prompt, which has no place in the weights")
    except (RuntimeError, ValueError) as error:
        raise _misfit(" ".join(str(error).split())[:300]) from error
    # PEFT only warns of tensors that fit no layer, and would leave them out.
    report = adapted.load_adapter(
        folder,
        "default",
        torch_device="cpu",
        key_mapping=_into_wrapper(model, shapes),
        strict_adapter_check="ignore",
    )
    if report.unexpected_keys:
        raise _misfit(f"the base has no layer for {report.unexpected_keys[0]}")
    return adapted


def attach_trained_adapter(model: Any, folder: Path) -> Any:
    """The model under the adapter that a run trained."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
    layers = _wrappers_by_layer(adapted)
    if embeddings.weight is head.weight and (embeddings in layers or head in layers):
        raise InputError(
            "The adapter changes the embeddings or the output head, which are one tied matrix in "
            "this model, so it cannot be merged. Leave them out of train.lora.targets."
        )
    return adapted


def fold(adapted: Any, dtype: torch.dtype) -> tuple[Any, float | None]:
    """Merges an adapter in float32, a layer at a time, and rounds each layer once.

    It returns the plain model, and the rounding error as a share of the adapter's update.
    """
    update = error = 0.0
    for base, wrappers in _wrappers_by_layer(adapted).items():
        wrappers[0].float()
        before = [parameter.detach().clone() for parameter in base.parameters()]
        for wrapper in wrappers:
            wrapper.merge()
        for old, parameter in zip(before, base.parameters(), strict=True):
            exact = parameter.data
            parameter.data = exact.to(dtype)
            update += (exact - old).square().sum().item()
            error += (parameter.data.float() - exact).square().sum().item()
    return adapted.unload(), sqrt(error / update) if update else None


def _wrappers_by_layer(adapted: Any) -> dict[Any, list[Any]]:
    """PEFT's wrappers of each adapted layer. A mixture's experts are one layer with several."""
    layers: dict[Any, list[Any]] = {}
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            layers.setdefault(module.get_base_layer(), []).append(module)
    return layers


def _prepare_embeddings(model: Any, shapes: dict[str, list[int]], config: dict[str, Any]) -> None:
    """Prepares a model's embeddings for an adapter.

    An adapter may bring embeddings for new tokens, or change only one side of a tied pair.
    """
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if module in ends}
    touched = {name: shape for name, shape in shapes.items() if names & set(name.split("."))}
    rows = {
        shape[0] for name, shape in touched.items() if name.split(".")[-2] in (*names, "base_layer")
    }
    if rows - {ends[0].num_embeddings}:
        model.resize_token_embeddings(max(rows), mean_resizing=False)
    head = model.get_output_embeddings()
    stays_tied = config.get("ensure_weight_tying") or config.get("trainable_token_indices")
    if touched and not stays_tied and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def _into_wrapper(model: Any, shapes: dict[str, list[int]]) -> dict[str, str] | None:
    """Renames the tensors of an adapter that was trained on a wrapper's text model alone."""
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    if "." in decoder and any(name.startswith("model.layers.") for name in shapes):
        return {r"^model\.(?=layers|embed_tokens)": f"{decoder}."}
    return None


def _misfit(cause: str) -> InputError:
    return InputError(
        f"The adapter cannot be merged into model.base: {cause}. "
        "Name the base that it was trained on."
    )

"""The trainable model, and saving it so that equal weights give equal files."""

import json
import re
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from drillyard.errors import InputError, suggest
from drillyard.models.chat import Chat
from drillyard.models.files import ADAPTER_CONFIG
from drillyard.models.hardware import Hardware, choose_hardware, release_memory
from drillyard.models.loading import build_engine, load_model
from drillyard.models.pretrained import text_modules
from drillyard.recipe import Recipe


class Learner(AbstractContextManager["Learner"]):
    """A model ready to train: the one at `weights`, or else the base with a fresh adapter."""

    def __init__(self, recipe: Recipe, base: Path, weights: Path | None = None) -> None:
        self.recipe = recipe
        self.hardware = choose_hardware(recipe.compute)
        self.chat = Chat(base, recipe.decoding)
        model = load_trainable(recipe, base, self.hardware, weights, four_bit=recipe.model.load_in_4bit)
        self.engine = build_engine(model, self.chat, recipe.compute)

    def __exit__(self, *_: object) -> None:
        del self.engine
        release_memory()

    def save(self, folder: Path) -> None:
        save_weights(self.engine.model, folder)


def load_trainable(
    recipe: Recipe, base: Path, hardware: Hardware, weights: Path | None = None, *, four_bit: bool
) -> Any:
    """Loads the model for training.

    Only the text model is trained. A wrapper's vision and audio towers get no gradient, and must not decay.
    """
    lora = recipe.train.lora
    if lora is None:
        # Small updates vanish in 16-bit weights, so the trained copy is float32 and only the arithmetic is not.
        model = load_model(base, replace(hardware, dtype=torch.float32), weights)
        text = text_modules(model)
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= name.rpartition(".")[0] in text
        return model
    model = load_model(base, hardware, weights, four_bit=four_bit, trainable=True)
    if isinstance(model, PeftModel):
        return model
    torch.manual_seed(recipe.seed)
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=_targets(lora.targets, model),
        exclude_modules=_left_alone(model),
        task_type="CAUSAL_LM",
    )
    return get_peft_model(model, config).eval()


def _targets(targets: tuple[str, ...], model: Any) -> str | list[str]:
    if targets == ("all-linear",):
        return targets[0]
    text = text_modules(model)
    layers = [name for name, module in text.items() if getattr(module, "weight", torch.empty(0)).ndim == 2]
    # A mixture's experts are tensors and not layers. PEFT finds them by the names of a dense model's layers.
    if any(name.endswith(".experts") for name in text):
        layers += ["gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"]
    # PEFT ignores a misspelt target as long as another one matches.
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = {name.rpartition(".")[2] for name in layers}
            raise InputError(f"train.lora.targets names {target}, which is no layer. {suggest(target, known)}")
    return list(targets)


def _left_alone(model: Any) -> str | None:
    """A pattern for the layers that get no adapter: those outside the text model, and those that Mamba bypasses."""
    text = text_modules(model)
    patterns = [rf"(?!{re.escape(next(iter(text)))}\.).*"] if "" not in text else []
    # Mamba's fused kernel reads this layer's weight without calling the layer, so an adapter on it would be skipped.
    if mixers := {name.rpartition(".")[2] for name, module in text.items() if "Mamba" in type(module).__name__}:
        patterns.append(rf".*\.({'|'.join(sorted(mixers))})\.out_proj")
    return "|".join(patterns) or None


def save_weights(model: Any, folder: Path) -> None:
    if not isinstance(model, PeftModel):
        model.save_pretrained(folder)
        return
    model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    # PEFT writes this machine's path to the base, and its targets in the order of a set.
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config |= {key: sorted(config[key]) for key in ("target_modules", "target_parameters") if config.get(key)}
    config["base_model_name_or_path"] = None
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))

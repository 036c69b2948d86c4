"""The trainable model, and saving it so that equal weights give equal files."""

import json
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from drillyard.errors import InputError, suggest
from drillyard.models.chat import Chat
from drillyard.models.hardware import Hardware, choose_hardware, release_memory
from drillyard.models.loading import ADAPTER_CONFIG, build_engine, load_model
from drillyard.recipe import Recipe


class Learner(AbstractContextManager["Learner"]):
    """A model ready to train: the one at `weights`, or else the base with a fresh adapter."""

    def __init__(self, recipe: Recipe, base: Path, weights: Path | None = None) -> None:
        self.recipe = recipe
        self.hardware = choose_hardware(recipe.compute)
        self.chat = Chat(base, recipe.decoding)
        self.engine = build_engine(_load(recipe, base, self.hardware, weights), self.chat, recipe.compute)

    def __exit__(self, *_: object) -> None:
        del self.engine
        release_memory()

    def save(self, folder: Path) -> None:
        _save(self.engine.model, folder)


def _load(recipe: Recipe, base: Path, hardware: Hardware, weights: Path | None = None) -> Any:
    lora = recipe.train.lora
    if lora is None:
        # Small updates vanish in 16-bit weights, so the trained copy is float32 and only the arithmetic is not.
        return load_model(base, replace(hardware, dtype=torch.float32), weights)
    model = load_model(base, hardware, weights, four_bit=recipe.model.load_in_4bit, trainable=True)
    if isinstance(model, PeftModel):
        return model
    torch.manual_seed(recipe.seed)
    targets = _targets(lora.targets, model)
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, task_type="CAUSAL_LM")
    return get_peft_model(model, config).eval()


def _targets(targets: tuple[str, ...], model: Any) -> str | list[str]:
    if targets == ("all-linear",):
        return targets[0]
    layers = [name for name, module in model.named_modules() if getattr(module, "weight", torch.empty(0)).ndim == 2]
    # PEFT ignores a misspelt target as long as another one matches.
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = {name.rpartition(".")[2] for name in layers}
            raise InputError(f"train.lora.targets names {target}, which is no layer. {suggest(target, known)}")
    return list(targets)


def _save(model: Any, folder: Path) -> None:
    if not isinstance(model, PeftModel):
        model.save_pretrained(folder)
        return
    model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    # PEFT writes this machine's path to the base, and its targets in the order of a set.
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config |= {"base_model_name_or_path": None, "target_modules": sorted(config["target_modules"])}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))

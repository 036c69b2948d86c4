"""Folding an adapter into its base: in float32, a tensor at a time, rounded once."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import sqrt
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from drillyard.errors import InputError, RefusalError
from drillyard.models.files import INHERITED_FILES, folder_files
from drillyard.models.loading import ADAPTER_CONFIG

SHARD_BYTES = 2 * 1024**3


@dataclass
class _Rounding:
    """Squared norms, summed over the trained tensors."""

    update: float = 0.0
    error: float = 0.0


def merge(base: Path, weights: Path, target: Path, dtype: str, stop_ids: Sequence[int]) -> float | None:
    """Write a complete model folder. Returns the rounding error as a share of the adapter's update."""
    rounding = _Rounding()
    if (weights / ADAPTER_CONFIG).is_file():
        tensors = _adapted(base, weights, getattr(torch, dtype), rounding)
    else:
        tensors = ((name, _rounded(name, tensor, getattr(torch, dtype))) for name, tensor in _tensors(weights))
    target.mkdir(parents=True, exist_ok=True)
    _write_shards(tensors, target)
    _write_settings(base, target, dtype, stop_ids)
    return sqrt(rounding.error / rounding.update) if rounding.update else None


def _tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    index = folder / "model.safetensors.index.json"
    single = (folder / "model.safetensors").is_file()
    shards = {"model.safetensors"} if single else set(json.loads(index.read_bytes())["weight_map"].values())
    for shard in sorted(shards):
        with safe_open(folder / shard, "pt") as file:
            for name in sorted(file.keys()):
                yield name, file.get_tensor(name)


def _adapted(base: Path, adapter: Path, dtype: torch.dtype, rounding: _Rounding) -> Iterator[tuple[str, Tensor]]:
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    factors = load_file(adapter / "adapter_model.safetensors")
    pending = {}
    for key in factors:
        module, separator, _ = key.removeprefix("base_model.model.").partition(".lora_")
        if not separator or module.endswith("lm_head") or "embedding" in key:
            raise InputError(f"The adapter changes {module}, which may be tied to another matrix and cannot be merged.")
        pending[f"{module}.weight"] = f"base_model.model.{module}"
    # Some checkpoints, such as GPT-2's, leave out the name of the outermost module.
    full_names = {name.partition(".")[2]: name for name in pending} | {name: name for name in pending}
    for name, tensor in _tensors(base):
        if name not in full_names:
            yield name, _rounded(name, tensor, dtype)
            continue
        module = pending.pop(full_names[name])
        update = factors[f"{module}.lora_B.weight"].float() @ factors[f"{module}.lora_A.weight"].float()
        update = (update.T if config["fan_in_fan_out"] else update) * (config["lora_alpha"] / config["r"])
        exact = tensor.float() + update
        rounded = _rounded(name, exact, dtype)
        rounding.update += update.square().sum().item()
        rounding.error += (rounded.float() - exact).square().sum().item()
        yield name, rounded
    if pending:
        raise InputError(f"The base's files have no tensor {min(pending)}. Leave that layer out of train.lora.targets.")


def _rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    rounded = tensor.to(dtype).contiguous()
    if not rounded.isfinite().all():
        raise RefusalError(f"{name} is not finite in {dtype}. Use publish.dtype: bfloat16, or a lower learning rate.")
    return rounded


def _write_shards(tensors: Iterator[tuple[str, Tensor]], target: Path) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(held, target / f"{len(shards)}.shard", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        held[name] = tensor
        size += tensor.nbytes
        total += tensor.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (target / f"{number}.shard").rename(target / file).chmod(0o644)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_settings(base: Path, target: Path, dtype: str, stop_ids: Sequence[int]) -> None:
    # Copied, not saved again: a round trip through a library can change the end token or the template.
    for name in filter(INHERITED_FILES.fullmatch, folder_files(base)):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(base / name, target / name)
    config = json.loads((base / "config.json").read_bytes())
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
    (target / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
    # The model is judged greedily, so servers must not pick up the base's sampling defaults.
    generation = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}
    generation |= {"do_sample": False, "eos_token_id": stop_ids[0] if len(stop_ids) == 1 else list(stop_ids)}
    (target / "generation_config.json").write_text(json.dumps(generation, indent=2, sort_keys=True))

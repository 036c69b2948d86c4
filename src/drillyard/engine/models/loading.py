"""Loading a model folder and its trained weights onto the hardware."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from peft import PeftModel
from transformers import BitsAndBytesConfig, GenerationConfig

from drillyard.core.errors import InputError
from drillyard.engine.models.adapters import attach_own_adapter, fold
from drillyard.engine.models.files import ADAPTER_CONFIG, OWN_ADAPTER
from drillyard.engine.models.hardware import Hardware, settle_heap
from drillyard.engine.models.merge import merge
from drillyard.engine.models.pretrained import load_pretrained


def load_model(
    base: Path,
    hardware: Hardware,
    weights: Path | None = None,
    *,
    four_bit: bool = False,
    trainable: bool = False,
) -> Any:
    """Loads a model. `weights` is an adapter for the base, or a full set that replaces it."""
    settle_heap()
    is_adapter = weights is not None and (weights / ADAPTER_CONFIG).is_file()
    folder = base if is_adapter else weights or base
    model = _load_folder(folder, hardware, four_bit)
    # A model's own defaults, such as a repetition penalty, would skew what the engine draws.
    own = model.generation_config
    model.generation_config = GenerationConfig(
        bos_token_id=own.bos_token_id, eos_token_id=own.eos_token_id, pad_token_id=own.pad_token_id
    )
    if four_bit:
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # Otherwise sampling repacks the weights, and later gradients are silently wrong.
                module.support_avx512bf16_for_cpu = False
    if is_adapter:
        # By way of the host, since safetensors takes "cuda" for the first GPU, in every process.
        model = PeftModel.from_pretrained(
            model, weights, is_trainable=trainable, torch_device="cpu"
        )
    return model.eval()


def load_for_play(base: Path, hardware: Hardware, weights: Path | None) -> Any:
    """Loads a model for evaluation, with its adapter folded in where that loses nothing."""
    model = load_model(base, hardware, weights).requires_grad_(False)
    # In 16 bits, much of a small update would be rounded away.
    if isinstance(model, PeftModel) and hardware.dtype == torch.float32:
        return model.merge_and_unload()
    return model


def _load_folder(folder: Path, hardware: Hardware, four_bit: bool) -> Any:
    """Loads a model folder, with the user's own adapter merged in if it has one."""
    adapter = folder / OWN_ADAPTER
    if four_bit and adapter.is_dir():
        # Merging into 4-bit weights would round most of the adapter away, so it comes first.
        with TemporaryDirectory() as merged:
            merge(folder, None, Path(merged), "bfloat16", stop_ids=[0])
            return _load_folder(Path(merged), hardware, four_bit)
    device = torch.cuda.current_device() if hardware.device == "cuda" else "cpu"
    options: dict[str, Any] = {"device_map": "auto" if hardware.spread else {"": device}}
    if four_bit:
        options["quantization_config"] = _four_bit(hardware)
    model = load_pretrained(folder, dtype=hardware.dtype, **options).model
    if not adapter.is_dir():
        return model
    model, _ = fold(attach_own_adapter(model, adapter), hardware.dtype)
    return model.requires_grad_()  # PEFT froze the weights that it did not train.


def _four_bit(hardware: Hardware) -> Any:
    if not transformers.utils.is_bitsandbytes_available():
        raise InputError("model.load_in_4bit needs bitsandbytes. Run `pip install bitsandbytes`.")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.dtype,
    )

"""From a folder of weights to an engine."""

from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig

from drillyard.engine.base import Engine
from drillyard.engine.grammar import Grammars
from drillyard.engine.plain import PlainEngine
from drillyard.engine.selection import select_engine
from drillyard.errors import InputError
from drillyard.models.chat import Chat
from drillyard.models.hardware import Hardware, settle_heap
from drillyard.progress import say
from drillyard.recipe.training import ComputeSettings

ADAPTER_CONFIG = "adapter_config.json"


def load_model(
    base: Path, hardware: Hardware, weights: Path | None = None, *, four_bit: bool = False, trainable: bool = False
) -> Any:
    """`weights` is an adapter for the base, or a full set of weights that replaces it."""
    settle_heap()
    transformers.logging.disable_progress_bar()
    is_adapter = weights is not None and (weights / ADAPTER_CONFIG).is_file()
    model = AutoModelForCausalLM.from_pretrained(
        base if is_adapter or weights is None else weights,
        dtype=hardware.dtype,
        device_map={"": torch.cuda.current_device() if hardware.device == "cuda" else "cpu"},
        **({"quantization_config": _four_bit(hardware)} if four_bit else {}),
    )
    # A model's own sampling defaults, such as a repetition penalty, would skew what the engine draws.
    model.generation_config = GenerationConfig(
        **{key: getattr(model.generation_config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    )
    if four_bit:
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # Otherwise sampling repacks the weights, and later gradients are silently wrong.
                module.support_avx512bf16_for_cpu = False
    if is_adapter:
        model = PeftModel.from_pretrained(model, weights, is_trainable=trainable, torch_device=hardware.device)
    return model.eval()


def load_for_play(base: Path, hardware: Hardware, weights: Path | None) -> Any:
    """An adapter is folded in where that loses nothing. In 16 bits, much of a small update would be rounded away."""
    model = load_model(base, hardware, weights)
    return model.merge_and_unload() if isinstance(model, PeftModel) and hardware.dtype == torch.float32 else model


def build_engine(model: Any, chat: Chat, compute: ComputeSettings) -> Engine:
    grammars = Grammars(chat.tokenizer, chat.stop_ids, model.config.get_text_config().vocab_size)
    if compute.engine == "plain":
        return PlainEngine(model, grammars, chat.stop_ids, compute.token_budget)
    engine, obstacle = select_engine(model, grammars, chat.stop_ids, compute.token_budget)
    if obstacle:
        say(f"  Taking the slower plain path for this model: {obstacle}.")
    return engine


def _four_bit(hardware: Hardware) -> Any:
    if not transformers.utils.is_bitsandbytes_available():
        raise InputError("model.load_in_4bit needs bitsandbytes. Run `pip install bitsandbytes`.")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.dtype,
    )

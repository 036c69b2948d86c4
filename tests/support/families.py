"""Today's model families as tiny random checkpoints, laid out as on the Hub."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.tiny import SHAPE, tiny_tokenizer

WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
SHARED_KEYS = WINDOW | {
    "layer_types": WINDOW["layer_types"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 432,
    "hidden_size_per_layer_input": 8,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
        **{"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    },
}
LLAMA_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
STRETCHED = {"original_max_position_embeddings": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64, "mamba_n_heads": 4}
MAMBA = GRANITE | {"layer_types": ["mamba", "attention"], "mamba_d_state": 8, "mamba_chunk_size": 16}

EYE = {"hidden_size": 16, "intermediate_size": 16}
TOWER = EYE | {"num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP = TOWER | {"image_size": 28, "patch_size": 14}
QWEN_EYE = {"vision_config": EYE | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}}
GEMMA_EYE = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}

#: The model type, the text model's settings, and those of its vision wrapper, if it has one.
FAMILIES = {
    "qwen2.5": ("qwen2", {"sliding_window": 32768, "use_sliding_window": False}, None),
    "qwen3": ("qwen3", {}, None),
    "qwen3-moe": ("qwen3_moe", EXPERTS, None),
    "qwen3.5": ("qwen3_5", DELTA_NET, QWEN_EYE),
    "qwen3.5-moe": ("qwen3_5_moe", DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16}, QWEN_EYE),
    "llama3": ("llama", {"rope_parameters": LLAMA_ROPE | STRETCHED}, None),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}, None),
    "phi4": ("phi3", {"original_max_position_embeddings": 1024}, None),
    "phi4-mini": ("phi3", {"sliding_window": 262144, "rope_parameters": LONG_ROPE, **STRETCHED}, None),
    "gemma3-1b": ("gemma3_text", WINDOW, None),
    "gemma3": ("gemma3", WINDOW, {"vision_config": SIGLIP, "mm_tokens_per_image": 4}),
    "gemma3n": (
        "gemma3n_text",
        SHARED_KEYS | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4, "intermediate_size": [64] * 4},
        None,
    ),
    "gemma4": ("gemma4", SHARED_KEYS | {"global_head_dim": 16}, {"vision_config": GEMMA_EYE, "audio_config": None}),
    "gpt-oss": ("gpt_oss", WINDOW | LOCAL_EXPERTS, None),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, None),
    "granite4": (
        "granitemoehybrid",
        GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
        None,
    ),
    "granite4-h": ("granitemoehybrid", MAMBA, None),
    "granite4-h-moe": ("granitemoehybrid", MAMBA | LOCAL_EXPERTS, None),
    "ministral3": (
        "mistral3",
        {"model_type": "ministral3"},
        {"vision_config": SIGLIP | {"model_type": "pixtral", "head_dim": 8}},
    ),
}


def auto_class(name):
    return AutoModelForImageTextToText if FAMILIES[name][2] else AutoModelForCausalLM


def save_family(name, folder):
    kind, text, wrapper = FAMILIES[name]
    text = SHAPE | {"vocab_size": 432} | text
    settings = {"text_config": text, "tie_word_embeddings": True, **wrapper} if wrapper else text
    torch.manual_seed(0)
    auto_class(name).from_config(AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))).to(
        torch.bfloat16
    ).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    if wrapper:
        (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder

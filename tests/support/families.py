"""A tiny model of each much used family, with its published class and its kinds of layer."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from tests.support import vision
from tests.support.models import BOS, CONTEXT, EOS, VOCAB, make_tokenizer

# Each goes to the configs that have it. Windows are shorter than the test's sequences.
_SIZES = {
    "vocab_size": VOCAB + 10,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "initializer_range": 0.1,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "sliding_window": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_d_state": 8,
    "mamba_chunk_size": 8,
    "chunk_size": 8,
    "vocab_size_per_layer_input": VOCAB + 10,
    "hidden_size_per_layer_input": 16,
}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
_TIED = {"tie_word_embeddings": True}
_LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_LATENT |= {"q_lora_rank": 32, "num_key_value_heads": 4, "head_dim": 8}
# The last two layers read the keys and values of the first two.
_SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARING |= {"layer_types": _WINDOWED["layer_types"] * 2, "final_logit_softcapping": 4.0}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_QWEN_TEXT = {**_RECURRENT, "rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1]}}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_SQUARE = {**_TOWER, "image_size": 16}
_QWEN = {
    "text_config": _QWEN_TEXT,
    "vision_config": vision.SETTINGS["qwen3_5"]["vision_config"],
    **{key: value for key, value in vision.SETTINGS["qwen3_5"].items() if key.endswith("_id")},
}
_GEMMA4 = {
    "image_token_id": vision.IMAGE,
    "vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 16},
}
_GEMMA3N_TEXT = {**_SHARING, "intermediate_size": [64, 64, 128, 128], "laurel_rank": 8}
_GEMMA3N_TEXT |= {"activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]}


@dataclass(frozen=True)
class Family:
    title: str
    kind: str  # its class in transformers
    settings: dict = field(default_factory=dict)

    @property
    def model_class(self):
        return getattr(transformers, self.kind)


FAMILIES = {
    "cohere2": Family("Command R7B, Command A", "Cohere2ForCausalLM", _WINDOWED),
    "deepseek_v2": Family("DeepSeek-V2", "DeepseekV2ForCausalLM", _LATENT),
    "deepseek_v3": Family("DeepSeek-V3 and R1, Kimi K2", "DeepseekV3ForCausalLM", _LATENT),
    "falcon": Family("Falcon", "FalconForCausalLM", {"ffn_hidden_size": 64}),
    "falcon_h1": Family(
        "Falcon-H1",
        "FalconH1ForCausalLM",
        {"mamba_d_ssm": 64, "mamba_n_heads": 4, "lm_head_multiplier": 0.5},
    ),
    "gemma2": Family("Gemma 2", "Gemma2ForCausalLM", {"attn_logit_softcapping": 2.0}),
    "gemma3_text": Family("Gemma 3, text only", "Gemma3ForCausalLM", _WINDOWED),
    "gemma3": Family(
        "Gemma 3",
        "Gemma3ForConditionalGeneration",
        {**vision.SETTINGS["gemma3"], "text_config": _WINDOWED},
    ),
    "gemma3n_text": Family("Gemma 3n, text only", "Gemma3nForCausalLM", _GEMMA3N_TEXT),
    "gemma3n": Family(
        "Gemma 3n",
        "Gemma3nForConditionalGeneration",
        {
            "text_config": _GEMMA3N_TEXT,
            "vision_config": {
                "vocab_offset": VOCAB + 2,
                "vocab_size": 4,
                "model_args": {"channel_multiplier": 0.01},
            },
            "audio_config": {
                "vocab_offset": VOCAB + 6,
                "vocab_size": 4,
                "hidden_size": 32,
                "conf_num_hidden_layers": 1,
            },
        },
    ),
    "gemma4": Family(
        "Gemma 4 E2B and E4B",
        "Gemma4ForConditionalGeneration",
        {
            **_GEMMA4,
            "text_config": {**_SHARING, "global_head_dim": 32, "use_double_wide_mlp": True},
            "audio_config": {
                "hidden_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "output_proj_dims": 32,
            },
        },
    ),
    "gemma4_moe": Family(
        "Gemma 4 26B-A4B",
        "Gemma4ForConditionalGeneration",
        {
            **_GEMMA4,
            "text_config": {
                **_WINDOWED,
                "global_head_dim": 32,
                "num_global_key_value_heads": 1,
                "attention_k_eq_v": True,
                "hidden_size_per_layer_input": 0,
                "use_bidirectional_attention": "vision",
                "enable_moe_block": True,
                "top_k_experts": 2,
            },
        },
    ),
    "glm4": Family("GLM-4", "Glm4ForCausalLM"),
    "glm4_moe": Family("GLM-4.5", "Glm4MoeForCausalLM", {"use_qk_norm": True}),
    "gpt2": Family("GPT-2", "GPT2LMHeadModel"),
    "gpt_neox": Family("GPT-NeoX, Pythia", "GPTNeoXForCausalLM"),
    "gpt_oss": Family("gpt-oss", "GptOssForCausalLM"),
    "granite": Family(
        "Granite 3", "GraniteForCausalLM", {"logits_scaling": 2.0, "attention_multiplier": 0.2}
    ),
    "granitemoehybrid": Family(
        "Granite 4 H",
        "GraniteMoeHybridForCausalLM",
        {**_RECURRENT, **_TIED, "mamba_n_heads": 4, "shared_intermediate_size": 32},
    ),
    "jamba": Family("Jamba", "JambaForCausalLM", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "lfm2": Family("LFM2", "Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}),
    "llama": Family("Llama 2 and 3, SmolLM2", "LlamaForCausalLM"),
    "mllama": Family(
        "Llama 3.2 Vision",
        "MllamaForConditionalGeneration",
        {
            "image_token_index": vision.IMAGE,
            "text_config": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
            "vision_config": {
                **_SQUARE,
                "num_global_layers": 1,
                "intermediate_layers_indices": [0],
                "vision_output_dim": 64,
            },
        },
    ),
    "llama4": Family(
        "Llama 4",
        "Llama4ForConditionalGeneration",
        {
            "image_token_index": vision.IMAGE,
            "text_config": {
                "no_rope_layer_interval": 2,
                "interleave_moe_layer_step": 2,
                "intermediate_size_mlp": 64,
                "num_experts_per_tok": 1,
                "attention_chunk_size": 6,
                "floor_scale": 4,
            },
            "vision_config": {
                **_SQUARE,
                "intermediate_size": 128,
                **dict.fromkeys(
                    ["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32
                ),
            },
        },
    ),
    "mamba2": Family("Mamba 2", "Mamba2ForCausalLM", {"num_heads": 8, "n_groups": 1}),
    "minimax_m2": Family("MiniMax-M2", "MiniMaxM2ForCausalLM"),
    "mistral": Family("Mistral", "MistralForCausalLM"),
    "mistral3": Family(
        "Mistral Small 3.1, Ministral 3",
        "Mistral3ForConditionalGeneration",
        {
            "image_token_index": vision.IMAGE,
            "text_config": {"model_type": "ministral3", "sliding_window": None, **_TIED},
            "vision_config": {**_SQUARE, "model_type": "pixtral", "head_dim": 16},
        },
    ),
    "mixtral": Family("Mixtral", "MixtralForCausalLM", {"sliding_window": None}),
    "nemotron_h": Family(
        "Nemotron-H, Nemotron 3",
        "NemotronHForCausalLM",
        {
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "n_groups": 2,
            "ssm_state_size": 8,
            "moe_shared_expert_intermediate_size": 32,
            "sliding_window": None,
        },
    ),
    "olmo2": Family("OLMo 2", "Olmo2ForCausalLM"),
    "olmo3": Family("Olmo 3", "Olmo3ForCausalLM", _WINDOWED),
    "opt": Family("OPT", "OPTForCausalLM", {"ffn_dim": 64, "init_std": 0.1}),
    "phi": Family("Phi-2", "PhiForCausalLM"),
    "phi3": Family("Phi-3, Phi-4", "Phi3ForCausalLM"),
    "qwen2": Family("Qwen2, Qwen2.5", "Qwen2ForCausalLM", _TIED),
    "qwen2_5_vl": Family(
        "Qwen2.5-VL", "Qwen2_5_VLForConditionalGeneration", vision.SETTINGS["qwen2_5_vl"]
    ),
    "qwen2_moe": Family("Qwen2-MoE", "Qwen2MoeForCausalLM"),
    "qwen3": Family("Qwen3", "Qwen3ForCausalLM", _TIED),
    "qwen3_moe": Family("Qwen3-MoE", "Qwen3MoeForCausalLM"),
    "qwen3_next": Family("Qwen3-Next", "Qwen3NextForCausalLM", _RECURRENT),
    "qwen3_vl": Family("Qwen3-VL", "Qwen3VLForConditionalGeneration", vision.SETTINGS["qwen3_vl"]),
    "qwen3_5": Family(
        "Qwen3.5",
        "Qwen3_5ForConditionalGeneration",
        {**_QWEN, **_TIED, "text_config": {**_QWEN_TEXT, **_TIED}},
    ),
    "qwen3_5_moe": Family("Qwen3.5-MoE", "Qwen3_5MoeForConditionalGeneration", _QWEN),
    "smollm3": Family("SmolLM3", "SmolLM3ForCausalLM", {"no_rope_layer_interval": 2}),
    "starcoder2": Family("StarCoder2", "Starcoder2ForCausalLM"),
}


def _small(config_class, settings):
    known = {*config_class.__dataclass_fields__, *config_class.attribute_map}
    return {key: size for key, size in _SIZES.items() if key in known} | settings


def tiny_config(family):
    config_class, settings = family.model_class.config_class, copy.deepcopy(family.settings)
    if (text := settings.get("text_config")) is None:
        return config_class(**_small(config_class, settings))
    text_class = config_class.sub_configs["text_config"]
    if "model_type" in text:
        text_class = transformers.CONFIG_MAPPING[text["model_type"]]
    return config_class(**settings | {"text_config": _small(text_class, text)})


def _save_processor(folder):
    """A run on text reads no image, so one kind of image processor does for all."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|image_pad|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    transformers.Qwen2VLImageProcessorPil(patch_size=4).save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps({"patch_size": 4}))


def save_config(folder, family):
    """All of the model but its weights."""
    config = tiny_config(family)
    config.architectures = [family.kind]
    config.save_pretrained(folder)
    if "vision_config" in family.settings:
        _save_processor(folder)
    else:
        make_tokenizer().save_pretrained(folder)
    return str(folder)


def save_family(folder, family):
    save_config(folder, family)
    torch.manual_seed(0)
    model = family.model_class(tiny_config(family))
    for parameter in model.parameters():
        # Norms, biases and gates start at values that would hide a fault in their use.
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)

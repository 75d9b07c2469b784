"""Tiny, randomly initialised models and their tokenizer. Nothing here needs a network."""

import itertools

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, END_OF_TURN = 0, 1, 2
MERGES = [("t", "h"), ("th", "e"), ("a", "b")]
VOCAB = 3 + 256 + len(MERGES)
CONTEXT = 128
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant{{ mark }}: {% endif %}"
)

# Large weights make attention sharp, so that a wrong mask or position shows.
_COMMON = {
    "vocab_size": VOCAB,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
    "initializer_range": 0.15,
}
_SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "max_position_embeddings": CONTEXT,
}
_GROUPED = {**_SIZES, "num_key_value_heads": 1, "head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS |= {"shared_expert_intermediate_size": 32}
_GATED_DELTA = {
    **_GROUPED,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
SETTINGS = {
    # Transposed, fused projections, tied embeddings, learned positions and dropout.
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": CONTEXT},
    "llama": {**_GROUPED, "attention_dropout": 0.1},
    "qwen2": {**_GROUPED, "tie_word_embeddings": True},
    "gpt_neox": _SIZES,
    "gemma2": {
        **_GROUPED,
        "sliding_window": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
        "query_pre_attn_scalar": 16,
    },
    "mixtral": {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9},
    "mistral": {**_GROUPED, "sliding_window": 9},
    # Enough heads to divide four ways, and norms within each head.
    "qwen3": {**_SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
    # A bias in the output layer, and scaled logits.
    "phi": _SIZES,
    "granite": {**_GROUPED, "logits_scaling": 2.0},
    # Attention sinks.
    "gpt_oss": {
        **_GROUPED,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    },
    # Gated-delta layers.
    "qwen3_5_text": _GATED_DELTA,
    "qwen3_5_moe_text": {**_GATED_DELTA, **_EXPERTS},
    "qwen3_next": {**_GATED_DELTA, **_EXPERTS},
    # These cannot be packed: ALiBi, and convolutions.
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 2, "tie_word_embeddings": False},
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"]},
}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "num_key_value_heads": 8, "vocab_size": 128256}
# Only ever configs.
LARGE = {
    "0.5B": (
        "qwen2",
        {
            "architectures": ["Qwen2ForCausalLM"],
            "hidden_size": 896,
            "intermediate_size": 4864,
            "num_hidden_layers": 24,
            "num_attention_heads": 14,
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
        },
    ),
    "8B": ("llama", {**_LLAMA, "intermediate_size": 14336}),
    "70B": (
        "llama",
        {
            **_LLAMA,
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_hidden_layers": 80,
            "num_attention_heads": 64,
        },
    ),
    "8x7B": ("mixtral", {"architectures": ["MixtralForCausalLM"]}),
    # With a vision tower, and linear attention in three layers of four.
    "27B": (
        "qwen3_5",
        {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "text_config": {
                "hidden_size": 5120,
                "intermediate_size": 17408,
                "num_hidden_layers": 64,
                "num_attention_heads": 24,
            },
        },
    ),
}


def slow(*architectures):
    return [pytest.param(name, marks=pytest.mark.slow) for name in architectures]


PADDED = ["bloom", "lfm2"]
# Their gated-delta layers are nearly those of the dense Qwen3.5.
_VARIANTS = ["qwen3_5_moe_text", "qwen3_next"]
GATED_DELTA = ["qwen3_5_text", *slow(*_VARIANTS)]
ARCHITECTURES = [name for name in SETTINGS if name not in _VARIANTS] + slow(*_VARIANTS)
MAIN = ["gpt2", "llama", "qwen2", "gpt_neox", "gemma2", "mixtral"]


def make_tokenizer(chat=False, pad="</s>"):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<s>", "</s>", "<end>", *alphabet, *("".join(pair) for pair in MERGES)]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=pad,
        extra_special_tokens=["<end>"],
        chat_template=TEMPLATE if chat else None,
    )


def make_model(architecture, kind=transformers.AutoModelForCausalLM, seed=0, **changes):
    settings = {**_COMMON, **SETTINGS[architecture], **changes}
    torch.manual_seed(seed)
    model = kind.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
            if name.endswith("A_log"):
                # At first a state may be forgotten within a token, which would hide a wrong one.
                parameter.copy_(torch.linspace(-5, -1, len(parameter)))
            if name.endswith("sinks"):
                parameter.copy_(torch.linspace(-1, 4, len(parameter)))
    return model.eval()


def save_model(folder, architecture, chat=False, pad="</s>", **changes):
    model = make_model(architecture, **changes)
    if model.can_generate():
        # A sampler that obeyed these would not sample from the softmax.
        model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=2.0)
        model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.save_pretrained(folder)
    make_tokenizer(chat, pad).save_pretrained(folder)
    return str(folder)


def save_parrot(folder, text):
    """A chat model that always answers `text`, in which no token may come twice."""
    tokenizer = make_tokenizer(chat=True)
    model = make_model("llama", max_position_embeddings=8192, tie_word_embeddings=False)
    chain = [*tokenizer.encode(f" {text}", add_special_tokens=False), EOS]
    for name, parameter in model.named_parameters():
        parameter.data.fill_("norm" in name)
    for place, (token, following) in enumerate(itertools.pairwise(chain)):
        model.model.embed_tokens.weight.data[token, place] = 1
        model.lm_head.weight.data[following, place] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)

"""Tiny vision-language models, pictures for them, and what plain transformers makes of both."""

import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.models import BOS, EOS, VOCAB, make_tokenizer

_MARKS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
IMAGE, START, END, VIDEO = range(VOCAB, VOCAB + 4)
_TEXT = {
    "vocab_size": VOCAB + 8,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "initializer_range": 0.15,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "intermediate_size": 128,
    "max_position_embeddings": 512,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
_QWEN = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
    "text_config": {**_TEXT, "rope_parameters": _ROPE},
}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "patch_size": 4, "initializer_range": 0.15}
_QWEN_TOWER = {**_TOWER, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
_SQUARE_TOWER = {**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_LINEAR = {f"linear_{part}_head_dim": 32 for part in ("key", "value")}
_LINEAR |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
SETTINGS = {
    # Positions in three dimensions.
    "qwen2_5_vl": {**_QWEN, "vision_config": {**_QWEN_TOWER, "fullatt_block_indexes": [1]}},
    # The tower also feeds later layers.
    "qwen3_vl": {
        **_QWEN,
        "vision_config": {
            **_QWEN_TOWER,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
        },
    },
    # The tower's last layer is never used.
    "llava": {
        "image_token_id": IMAGE,
        "text_config": {**_TEXT, "model_type": "llama"},
        "vision_config": {**_SQUARE_TOWER, "model_type": "clip_vision_model"},
    },
    # Gated-delta layers.
    "qwen3_5": {
        **_QWEN,
        "text_config": {
            **_QWEN["text_config"],
            **_LINEAR,
            "rope_parameters": {**_ROPE, "partial_rotary_factor": 1.0},
            "layer_types": ["linear_attention", "full_attention"],
        },
        "vision_config": {**_QWEN_TOWER, "num_position_embeddings": 16},
    },
    # It cannot be packed, since an image's tokens see each other.
    "gemma3": {
        "image_token_index": IMAGE,
        "boi_token_index": START,
        "eoi_token_index": END,
        "mm_tokens_per_image": 4,
        "text_config": _TEXT,
        "vision_config": _SQUARE_TOWER,
    },
}
PACKED = ["qwen2_5_vl", "qwen3_vl", "llava", "qwen3_5"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)


def _image_processor(architecture):
    if architecture == "llava":
        return transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    if architecture == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    size = {"shortest_edge": 64, "longest_edge": 1024}
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)


def save_seer(folder, architecture):
    torch.manual_seed(0)
    settings = json.loads(json.dumps(SETTINGS[architecture]))
    config = transformers.AutoConfig.for_model(architecture, initializer_range=0.15, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "mm_input_projection" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    # As on the hub.
    weights = load_file(path := Path(folder, "model.safetensors"))
    named = {
        k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in weights.items()
    }
    save_file({name: tensor.clone() for name, tensor in named.items()}, path, {"format": "pt"})
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(_MARKS, special_tokens=True)
    # vLLM looks these up for Gemma, on a GPU.
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    mark = {"llava": _MARKS[0], "gemma3": _MARKS[1]}.get(architecture)
    tokenizer.chat_template = _TEMPLATE.replace("MARK", mark or _MARKS[1] + _MARKS[0] + _MARKS[2])
    tokenizer.save_pretrained(folder)
    path = Path(folder, "tokenizer_config.json")
    named = dict(zip(("image_token", "boi_token", "eoi_token"), _MARKS, strict=False))
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    _image_processor(architecture).save_pretrained(folder)
    processor_configs = {
        "llava": {
            "patch_size": 4,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        },
        "gemma3": {"image_seq_length": 4},
    }
    Path(folder, "processor_config.json").write_text(
        json.dumps(processor_configs.get(architecture, {}))
    )
    return str(folder)


def picture(seed, size=(24, 16), color=None):
    """A PNG file of noise, or of one colour with a little."""
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3))
    pixels = pixels if color is None else pixels // 8 + np.array(color)
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )


def logprobs(model, prompt, files, response):
    ids, kind = torch.tensor([[*prompt, *response[:-1]]], dtype=torch.long), model.config.model_type
    inputs = {}
    if files:
        images = [Image.open(io.BytesIO(file)) for file in files]
        inputs = dict(_image_processor(kind)(images, return_tensors="pt"))
        inputs.pop("num_crops", None)
        if kind != "llava":
            inputs[("mm_" if kind != "gemma3" else "") + "token_type_ids"] = (ids == IMAGE).long()
    logits = model(input_ids=ids, use_cache=False, **inputs).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(response)), list(response)]

"""Tiny, randomly initialised encoders, with a tokenizer that frames a text as BERT's does."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

CLS, PAD, SEP = 0, 1, 2
POSITIONS = 40
_LETTERS = string.ascii_letters + string.digits + string.punctuation
_TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *_LETTERS, *(f"##{c}" for c in _LETTERS)]
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
_IDS = {"bos_token_id": CLS, "eos_token_id": SEP, "cls_token_id": CLS, "sep_token_id": SEP}
ENCODERS = {
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48},
    "bert": _SIZES,
    "roberta": _SIZES,
    "modernbert": {**_SIZES, **_IDS, "classifier_pooling": "mean", "local_attention": 8},
    # These are the settings of DeBERTa-v3.
    "deberta-v2": {
        **_SIZES,
        "pooler_hidden_size": 32,
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "position_biased_input": False,
    },
    "fnet": _SIZES,
}


def save_encoder(folder, architecture, kind=transformers.AutoModelForMaskedLM, **changes):
    common = {"vocab_size": len(_TOKENS), "pad_token_id": PAD, "initializer_range": 0.3}
    settings = {**common, "max_position_embeddings": POSITIONS, **ENCODERS[architecture], **changes}
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    model.save_pretrained(folder)
    core = Tokenizer(models.WordPiece({token: i for i, token in enumerate(_TOKENS)}))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    frame = [("[CLS]", CLS), ("[SEP]", SEP)]
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=frame)
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)
    return str(folder)

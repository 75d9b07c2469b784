"""The model as a folder that transformers loads."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import processors
from transformers import GenerationConfig

from quartet.errors import QuartetError
from quartet.files import sync_folder
from quartet.pretrained import load_tokenizer, opening_ids
from quartet.v1 import trainer_pb2 as pb
from quartet_trainer.trainer import Trainer


def export(trainer: Trainer, request: pb.ExportRequest) -> None:
    weights: dict[str, torch.Tensor] = {}
    for bucket in trainer.gathered_buckets():
        if trainer.ranks.rank == 0:
            weights |= {
                name: tensor.detach().to("cpu", copy=True)
                for name, tensor in bucket.items()
                if name not in weights
            }
    if trainer.ranks.rank != 0:
        return
    for name, average in trainer.average.weights.items() if trainer.average else ():
        weights[name.removeprefix("model.")].copy_(average)
    folder, tokenizer = Path(request.path), load_tokenizer(trainer.request.model.name)
    if request.HasField("chat_template"):
        tokenizer.chat_template = request.chat_template or None
    # A shallow copy shares the layers, and leaves the live model's configs alone.
    model: Any = copy.copy(trainer.network.model)
    if trainer.request.head == pb.HEAD_POLICY:
        # transformers loads generation configs that it refuses to save, such as greedy with top_p.
        generation, model.generation_config = model.generation_config, GenerationConfig()
        model.save_pretrained(folder, state_dict=weights)
        known = generation.eos_token_id
        known = known if isinstance(known, list) else [] if known is None else [known]
        if further := [stop for stop in request.stop_token_ids if stop not in known]:
            generation = copy.deepcopy(generation)
            generation.eos_token_id = [*known, *further]
        generation.to_json_file(folder / "generation_config.json")
    else:
        model.config = copy.deepcopy(model.config)
        if trainer.request.head == pb.HEAD_STEPS:
            model.config.step_separator = request.step_separator
        else:
            model.config.problem_type = "regression"
            model.config.reward_offsets = list(request.reward_offsets) or [0.0] * trainer.outputs
            _end_plain_text(tokenizer)
            _give_padding(model, tokenizer, weights)
        model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)
    if trainer.request.head == pb.HEAD_REWARD:
        _keep_ending(folder)
    sync_folder(folder)


def _end_plain_text(tokenizer: Any) -> None:
    """The score was learned at EOS, so that is where any user of the tokenizer should read it."""
    if tokenizer.eos_token_id is not None:
        opening = opening_ids(tokenizer)
        ids = [*opening, tokenizer.eos_token_id]
        *before, end = tokens = tokenizer.convert_ids_to_tokens(ids)
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", end],
            pair=[*before, "$A", "$B", end],
            special_tokens=list(zip(tokens, ids, strict=True)),
        )


def _keep_ending(folder: Path) -> None:
    """Some tokenizer classes rebuild their post-processor on loading; the generic one does not."""
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    for rebuilds in ("add_bos_token", "add_eos_token"):
        settings.pop(rebuilds, None)
    path.write_text(json.dumps(settings, indent=2))
    tokenizer = load_tokenizer(str(folder))
    if tokenizer.eos_token_id not in (None, tokenizer.encode("a")[-1]):
        raise QuartetError("the saved tokenizer would not end a text with EOS, where its score is")


def _give_padding(model: Any, tokenizer: Any, weights: dict[str, torch.Tensor]) -> None:
    """transformers reads the score at the last token that is not PAD, so PAD must end no text."""
    pad = tokenizer.pad_token
    if pad in (None, tokenizer.eos_token) or pad in str(tokenizer.chat_template):
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    config = model.config.get_text_config()
    config.pad_token_id = tokenizer.pad_token_id
    if (lacking := tokenizer.pad_token_id + 1 - config.vocab_size) > 0:
        embedding = model.get_input_embeddings().weight
        name = next(name for name, parameter in model.named_parameters() if parameter is embedding)
        weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, lacking))
        config.vocab_size += lacking

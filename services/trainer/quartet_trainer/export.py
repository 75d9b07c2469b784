"""A saved state as a folder that transformers loads."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import processors
from transformers import AutoModelForImageTextToText, PreTrainedModel

from quartet.errors import InputError, QuartetError
from quartet.files import sync_folder
from quartet.images import Processor, image_token_of
from quartet.models.adapter_plan import AdapterPlan
from quartet.models.adapters import plan_of
from quartet.models.loading import skeleton_of
from quartet.models.towers import renaming
from quartet.models.vision_inputs import language_model_class
from quartet.pretrained import (
    adapter_of,
    admit_code,
    base_of,
    find_file,
    is_encoder,
    load_config,
    load_generation_config,
    load_tokenizer,
    opening_ids,
    stop_ids_of,
)
from quartet.saved_adapter import HEAD_FILE, HEAD_KEYS
from quartet.v1 import trainer_pb2 as pb
from quartet.v1 import types_pb2
from quartet_trainer.export_adapter import write_adapter
from quartet_trainer.export_class import as_published, use_published_names
from quartet_trainer.export_code import copy_code
from quartet_trainer.export_weights import Merger, TrainedWeights, write_weights
from quartet_trainer.scalar_head import stored_model
from quartet_trainer.state_files import State
from quartet_trainer.stored import StoredModel

_TASKS = {pb.HEAD_POLICY: "CAUSAL_LM", pb.HEAD_REWARD: "SEQ_CLS", pb.HEAD_STEPS: "TOKEN_CLS"}
_PROCESSOR_FILES = [
    f"{part}_config.json"
    for part in ("processor", "preprocessor", "video_preprocessor", "audio_tokenizer")
]


def export(request: pb.ExportRequest, device: torch.device) -> None:
    loaded, spec, folder = request.loaded, request.loaded.model, Path(request.path)
    admit_code(spec.name, spec.trust_remote_code)
    if loaded.head not in _TASKS:
        raise InputError("a critic cannot be exported")
    if request.adapter_only and not (spec.HasField("adapter") or adapter_of(spec.name)):
        raise InputError("the model was trained whole, so there is no adapter to export")
    trained = TrainedWeights(State(Path(request.state_path)))
    tokenizer = load_tokenizer(spec.name, spec.special_tokens)
    if templated := request.HasField("chat_template"):
        tokenizer.chat_template = request.chat_template or None
    add_eos = loaded.head == pb.HEAD_REWARD and not is_encoder(load_config(spec.name))
    if sets_special_tokens := add_eos or (loaded.head == pb.HEAD_STEPS and request.without_opening):
        _set_special_tokens(tokenizer, add_opening=not request.without_opening, add_eos=add_eos)
    folder.mkdir(parents=True, exist_ok=True)
    stored = stored_model(loaded, device)
    if request.adapter_only:
        published = use_published_names(stored, trained)
        model = skeleton_of(published.kind, base_of(spec.name))
        plan = _published_plan(stored, model, spec)
        write_adapter(folder, published, model, plan, trained, spec, _TASKS[loaded.head])
        if loaded.head != pb.HEAD_POLICY:
            model.config.update(dict(stored.new_head))
            _set_head_settings(model.config, request)
            head = {key: vars(model.config)[key] for key in HEAD_KEYS if key in vars(model.config)}
            (folder / HEAD_FILE).write_text(json.dumps(head, indent=2))
    else:
        published, model = as_published(stored, trained)
        merger = Merger(model, _published_plan(stored, model, spec), trained, spec, device)
        _write_settings(model, tokenizer, request)
        write_weights(folder, published, model, merger)
    if loaded.head == pb.HEAD_POLICY:
        _write_generation_config(folder, spec.name, request.stop_token_ids)
    tokenizer.save_pretrained(folder)
    copy_code(spec.name, folder)
    if image_token_of(load_config(spec.name)) is not None:
        _copy_processor(spec, folder, tokenizer.chat_template if templated else None)
    if sets_special_tokens:
        _pin_special_tokens(folder, add_eos=add_eos)
    sync_folder(folder)


def _published_plan(
    stored: StoredModel, published: PreTrainedModel, spec: types_pb2.ModelSpec
) -> AdapterPlan:
    """A new adapter's targets were looked for in the class that was trained."""
    if adapter_of(spec.name) or not spec.HasField("adapter"):
        return plan_of(published, spec)
    model = skeleton_of(stored.kind, spec.name)
    if type(model) is type(published):
        return plan_of(published, spec)
    return plan_of(model, spec).renamed(renaming(model, published))


def _set_head_settings(config: Any, request: pb.ExportRequest) -> None:
    loaded = request.loaded
    if loaded.head == pb.HEAD_STEPS:
        config.step_separator = request.step_separator
    elif loaded.head == pb.HEAD_REWARD:
        config.problem_type = "regression"
        for outdated in ("reward_scales", "reads_policy_text"):
            vars(config).pop(outdated, None)
        config.reward_offsets = list(request.reward_offsets) or [0.0] * len(loaded.outputs)


def _write_settings(model: Any, tokenizer: Any, request: pb.ExportRequest) -> None:
    config = model.config
    _set_head_settings(config, request)
    if request.loaded.head == pb.HEAD_REWARD and not is_encoder(config):
        _ensure_pad_token(config.get_text_config(), tokenizer)
    config.architectures = [type(model).__name__]
    config.save_pretrained(request.path)


def _write_generation_config(folder: Path, name: str, stop_ids: Sequence[int]) -> None:
    """Writes the generation config of the model `name`, with the run's stop tokens added."""
    generation = load_generation_config(name)
    known = stop_ids_of(generation)
    if added := [stop for stop in stop_ids if stop not in known]:
        generation.eos_token_id = [*known, *added]
    # transformers loads generation configs that it refuses to save, such as greedy with top_p.
    generation.to_json_file(folder / "generation_config.json")


def _copy_processor(spec: types_pb2.ModelSpec, folder: Path, template: Any) -> None:
    """Copies a multimodal model's processor. `template` is the run's chat template, if any."""
    files = list(_PROCESSOR_FILES)
    if language_model_class(spec) is AutoModelForImageTextToText:
        # Such a model is trained with its processor's template, and not its tokenizer's.
        template = template or Processor(spec.name).chat_template
        if template:
            (folder / "chat_template.jinja").write_text(template)
    elif not template:
        # An older processor has a template of its own, which it would prefer to the tokenizer's.
        files.append("chat_template.json")
    for file in files:
        if path := find_file(spec.name, file):
            shutil.copyfile(path, folder / file)


def _set_special_tokens(tokenizer: Any, *, add_opening: bool, add_eos: bool) -> None:
    """Makes the tokenizer add the tokens that training added, since a reward is read at EOS."""
    opening, end = opening_ids(tokenizer) if add_opening else [], tokenizer.eos_token_id
    ids = [*opening, end] if add_eos and end is not None else opening
    tokens = tokenizer.convert_ids_to_tokens(ids)
    before, after = tokens[: len(opening)], tokens[len(opening) :]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", "$B", *after],
        special_tokens=list(zip(tokens, ids, strict=True)),
    )


def _pin_special_tokens(folder: Path, *, add_eos: bool) -> None:
    """Some tokenizer classes rebuild their post-processor on loading; the generic one does not."""
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    for rebuilds in ("add_bos_token", "add_eos_token"):
        settings.pop(rebuilds, None)
    path.write_text(json.dumps(settings, indent=2))
    tokenizer = load_tokenizer(str(folder))
    if add_eos and tokenizer.eos_token_id not in (None, tokenizer.encode("a")[-1]):
        raise QuartetError("the saved tokenizer would not end a text with EOS, where its score is")


def _ensure_pad_token(config: Any, tokenizer: Any) -> None:
    """transformers reads the score at the last token that is not PAD, so PAD must end no text."""
    pad = tokenizer.pad_token
    if pad in (None, tokenizer.eos_token) or pad in str(tokenizer.chat_template):
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    config.pad_token_id = tokenizer.pad_token_id
    config.vocab_size = max(config.vocab_size, tokenizer.pad_token_id + 1)

"""Exporting a multimodal model under its published class when only its text part was trained."""

import logging
from dataclasses import replace

from transformers import AutoModelForCausalLM, PreTrainedModel

from quartet.models.loading import MissingWeightsError, skeleton_of
from quartet.models.towers import renaming, whole_class
from quartet.pretrained import is_a, load_config
from quartet_trainer.export_weights import TrainedWeights
from quartet_trainer.stored import StoredModel

log = logging.getLogger(__name__)


def _published(stored: StoredModel) -> StoredModel:
    config = load_config(stored.name)
    if stored.kind is not AutoModelForCausalLM or is_a(config, "CausalLM"):
        return stored
    return replace(stored, kind=whole_class(config))


def use_published_names(stored: StoredModel, trained: TrainedWeights) -> StoredModel:
    """Returns the class that the checkpoint was published as, and renames the tensors to match."""
    if (published := _published(stored)) != stored:
        skeletons = (skeleton_of(model.kind, model.name) for model in (stored, published))
        trained.rename(renaming(*skeletons))
    return published


def as_published(
    stored: StoredModel, trained: TrainedWeights
) -> tuple[StoredModel, PreTrainedModel]:
    """Returns the model to write and its skeleton, and renames the trained tensors to match."""
    published = _published(stored)
    try:
        skeleton = published.skeleton()
    except MissingWeightsError as error:
        log.warning("only the text part is exported, since %s", error)
        return stored, stored.skeleton()
    use_published_names(stored, trained)
    return published, skeleton

"""Running an encoder's classifier, such as BERT's, whose tokens attend to the whole text."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from quartet.batch import Batch, Ints
from quartet.models.decoder import Decoder
from quartet.models.device import to_device
from quartet.models.packing import MicroBatch


def padded_logits(model: PreTrainedModel, rows: Sequence[Ints | list[int]], filler: int) -> Tensor:
    """Returns a classifier's outputs for the rows, which are padded on the right and masked."""
    lengths = np.array(list(map(len, rows)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, filler, np.int32)
    ids[mask] = np.concatenate(rows)
    inputs = {"input_ids": ids, "attention_mask": mask}
    tensors = {key: to_device(array, model.device, torch.long) for key, array in inputs.items()}
    logits: Tensor = model(**tensors, use_cache=False).logits
    return logits


class Bidirectional(Decoder):
    """Checks and plans batches as for any padded model, but scores each text as a whole."""

    def __init__(self, model: PreTrainedModel) -> None:
        # A decoder's probes for packing and for causality do not apply.
        self.model, self.config, self.vision_inputs = model, model.config, None
        self.padding_reason = "it is an encoder, whose tokens attend in both directions"
        self.trims_last_layer, self.sequence_group, self.on_tokens = False, None, None

    def scores(self, batch: Batch, micro: MicroBatch) -> Tensor:
        """Returns [targets, outputs]. Each target has the score of the text before the last one."""
        spans = [batch.span(tree.sequences[0]) for tree in micro]
        rows = [batch.token_ids[s][: tree.tokens] for s, tree in zip(spans, micro, strict=True)]
        logits = padded_logits(self.model, rows, self.config.pad_token_id or 0)
        owners = np.repeat(np.arange(len(rows)), [batch.mask[span].sum() for span in spans])
        return logits.index_select(0, to_device(owners, logits.device, torch.long))

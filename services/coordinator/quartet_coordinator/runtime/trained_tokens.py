"""The tokens whose rows an adapter trains: new ones, and chat tokens that the base never learned.

A token that was in no training text got no gradient of its own. Its row is near zero, or nearly
equal to those of the other unused tokens. No change to the layers can tell such tokens apart.
"""

import logging
from collections.abc import Collection

import numpy as np

from quartet.chat.messages import Conversation
from quartet.chat.probes import ANSWER, ANSWERING, ASKING
from quartet.errors import InputError, summary
from quartet.pretrained import adapter_of, generation_stop_ids
from quartet.saved_adapter import EMBEDDING, OUTPUT
from quartet.stored_rows import StoredMatrix
from quartet.v1.trainer_pb2 import HEAD_POLICY
from quartet.vocabulary import Vocabulary
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.console import abridged
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.settings.model import TokenPlan
from quartet_coordinator.settings.schema import Config

log = logging.getLogger(__name__)

_EMBEDDING, _OUTPUT = (rf"{layer}\.weight$" for layer in (EMBEDDING, OUTPUT))
# These are shares of a row's usual length. SmolLM2's chat tokens are 0.02 from an unused one in the
# base model, and 0.15 in the instruct model. Fine-tuning may move them less than that, so one that
# is published as a chat model is given the benefit of the doubt.
_NEAR, _NEAR_IN_CHAT_MODEL = 0.05, 0.01
_ORDINARY_ROWS, _UNUSED_ROWS = 64, 256


def plan_tokens(config: Config, encoder: Encoder, earlier: list[int] | None) -> TokenPlan:
    """Chooses the tokens. A resumed run keeps the ones that it trained `earlier`."""
    model = config.model
    new = Vocabulary.of(model.name, model.special_tokens).new_tokens.keys()
    if earlier is not None or not model.has_adapter:
        return TokenPlan(sorted(new), earlier or [])
    saved = adapter_of(model.name)
    if saved or model.lora_tokens != "auto":
        listed = _ids_of(encoder, () if model.lora_tokens == "auto" else model.lora_tokens)
        return TokenPlan(sorted(new), sorted({*new, *listed, *(saved.tokens if saved else ())}))
    writes = ALGORITHMS[config.algorithm].head == HEAD_POLICY
    try:
        return TokenPlan(sorted(new), sorted(new | _untrained(encoder, new, writes=writes)))
    except Exception as error:
        # Each HTTP library that the hub's client has used has exceptions of its own.
        log.info("cannot read the embedding of %s: %s", model.name, summary(error))
        return TokenPlan(sorted(new), sorted(new), unchecked=summary(error))


def describe_tokens(encoder: Encoder, plan: TokenPlan) -> list[str]:
    def names(ids: list[int]) -> str:
        return abridged(encoder.tokenizer.convert_ids_to_tokens(ids), 8, " ")

    parts = [f"adds {names(plan.new)}"] if plan.new else []
    if plan.trained:
        parts.append(f"the adapter trains the rows of {names(plan.trained)}")
    if plan.unchecked:
        parts.append(
            f"cannot check for untrained ones ({plan.unchecked}); name any in model.lora_tokens"
        )
    return [*_describe_adapter(encoder.name), *([f"tokens   {'; '.join(parts)}"] if parts else [])]


def _describe_adapter(name: str) -> list[str]:
    if not (adapter := adapter_of(name)):
        return []
    saved = adapter.settings
    facts = [f"rank {saved.r}", f"alpha {saved.lora_alpha:g}"]
    facts += ["rsLoRA"] if saved.use_rslora else []
    line = f"adapter  goes on from {', '.join(facts)} on {adapter.base}"
    if saved.lora_dropout:
        line += f"; its dropout of {saved.lora_dropout:g} gives way to model.lora_dropout"
    return [line]


def _ids_of(encoder: Encoder, tokens: Collection[str]) -> set[int]:
    vocabulary = encoder.tokenizer.get_vocab()
    for token in tokens:
        if vocabulary.get(token, encoder.vocab_size) >= encoder.vocab_size:
            raise InputError(
                f"model.lora_tokens has {token!r}, which is not a token of {encoder.name}; "
                "model.special_tokens adds one"
            )
    return {vocabulary[token] for token in tokens}


def _exchange(encoder: Encoder) -> tuple[set[int], set[int]]:
    """Returns the tokens that the model reads before a plain answer, and the one that ends it."""
    tokenizer = encoder.tokenizer
    if not encoder.chat:
        return set(), {tokenizer.eos_token_id} & encoder.stop_texts.keys()
    answer = encoder.answers.write(Conversation([ASKING]), ANSWERING, 0, continues=False)
    before = answer.prompt + answer.text.partition(ANSWER)[0]
    return set(encoder.ids(before)), set(encoder.ids(answer.text)[-1:])


def _untrained(encoder: Encoder, new: Collection[int], *, writes: bool) -> set[int]:
    """Returns the untrained tokens, but none if the model knows all those of a plain exchange."""
    name, tokenizer, added = encoder.name, encoder.tokenizer, encoder.tokenizer.get_added_vocab()
    size, (read, ending) = Vocabulary.of(name, ()).size, _exchange(encoder)
    listed = _ids_of(encoder, encoder.special_tokens)
    read = (read & set(added.values())) | listed
    template = str(tokenizer.chat_template) if encoder.chat else ""
    used = {token for text, token in added.items() if text in template}
    used = {token for token in used | read | encoder.stop_texts.keys() if token < size} - set(new)
    if not used:
        return set()
    unused = [*sorted(added.values()), *range(len(tokenizer), size)]
    unused = [token for token in unused if token < size][-_UNUSED_ROWS:]
    if (embedding := StoredMatrix.find(name, _EMBEDDING, size)) is None:
        raise ValueError("its embedding has an unknown name or format")
    as_input = as_output = _distances(embedding, used, unused)
    if writes and (output := StoredMatrix.find(name, _OUTPUT, size)):
        as_output = _distances(output, used, unused)
    is_chat_model = not encoder.data.chat_template and ending <= set(generation_stop_ids(name))
    # A chat model has never had to write the tokens that only its prompts hold.
    needed = [*(as_input[t] for t in read & used), *(as_output[t] for t in ending & used)]
    if not new and min(needed, default=1) >= (_NEAR_IN_CHAT_MODEL if is_chat_model else _NEAR):
        return set()
    return {token for token in used if min(as_input[token], as_output[token]) < _NEAR}


def _distances(matrix: StoredMatrix, tokens: set[int], unused: list[int]) -> dict[int, float]:
    """Returns each row's distance to zero or the nearest unused row, in ordinary row lengths."""
    count = matrix.shape[0]
    ordinary = matrix.rows(range(count // 4, min(count, count // 4 + _ORDINARY_ROWS)))
    length = float(np.median(np.linalg.norm(ordinary, axis=1)))
    ids, distances = np.array(sorted(tokens.union(unused))), {}
    rows = matrix.rows(ids)
    among = np.isin(ids, unused)
    others, other_ids = rows[among], ids[among]
    for token in tokens:
        row = rows[ids.searchsorted(token)]
        apart = np.linalg.norm(others - row, axis=1)[other_ids != token]
        distances[token] = float(apart.min(initial=np.linalg.norm(row))) / length if length else 1
    return distances

"""The summary of its data that a run prints before it starts."""

import itertools
from collections.abc import Iterator

import numpy as np

from quartet.client.types import Prompt, Tokens
from quartet_coordinator.console import abridged, printable
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.data.tokens import Encoder

_BINS, _BAR = 8, 40
_SHOWN_FIELDS = 20


def findings(dataset: Dataset) -> Iterator[str]:
    store, trained, held_out = dataset.store, dataset.distinct, dataset.held_out.row_indices
    unit = "prompts" if isinstance(dataset.train[0], Prompt) else "examples"
    others = f" and {len(held_out)} held out" if len(held_out) else ""
    longest = store.column("length")[trained].max()
    yield f"{len(trained)} {unit}{others}, the longest of {longest} tokens"
    yield from dataset.files
    if len(dataset.train) > len(trained):
        yield f"the blend's weights make an epoch {len(dataset.train)} of them"
    if dataset.short_of_room:
        limit = dataset.encoder.max_new_tokens
        yield f"{dataset.short_of_room} of them leave room for fewer than {limit} new tokens"
    for reason, count in store.left_out.items():
        yield f"{count} rows left out, with {reason} (the first: {store.first_left_out[reason]})"
    if unused := sorted(store.unused):
        reader = ", unless your code reads them" if dataset.keeps_rows else ""
        yield f"unused columns: {printable(abridged(unused, _SHOWN_FIELDS))}{reader}"
    if store.cut:
        yield f"{store.cut} rows cut to {dataset.encoder.max_length} tokens"
    if repeats := len(trained) - len(np.unique(store.column("content")[trained])):
        yield f"{repeats} training {unit} are duplicates of others"
    prompt_hashes = store.column("prompt")
    if overlap := int(np.isin(prompt_hashes[held_out], prompt_hashes[trained]).sum()):
        yield f"{overlap} held-out {unit} overlap the training data: their prompt is in both"
    if len(dataset.heads) > 1:
        yield f"heads: {', '.join(dataset.heads)}"


def marked(sequence: Tokens, encoder: Encoder) -> str:
    runs = itertools.groupby(zip(sequence.ids.tolist(), sequence.mask, strict=True), lambda t: t[1])
    texts = [(encoder.decode([token for token, _ in run]), trained) for trained, run in runs]
    return "".join(f"«{text}»" if trained else text for text, trained in texts)


def _read_positions(sequence: Tokens, *, last_only: bool) -> Tokens:
    """Selects the tokens at which a head is read, each of which comes just before a target."""
    ends = np.arange(1, len(sequence.ids)) == len(sequence.ids) - 1
    return Tokens(sequence.ids[:-1], ends if last_only else sequence.mask[1:])


def first_example(dataset: Dataset, *, classifies: bool) -> Iterator[str]:
    item, encoder = dataset.train[0], dataset.encoder
    if isinstance(item, Prompt):
        yield "The first prompt, as the model sees it; what it samples next is trained on:"
        yield f"  {printable(encoder.decode(item.token_ids.tolist()))}"
        return
    if encoder.is_bidirectional:
        yield "The first example, as the model sees it; each text is scored as a whole:"
        yield from (f"  {printable(encoder.decode(s.ids[:-1].tolist()))}" for s in item.sequences)
        return
    verb = "scored at" if classifies else "trained on"
    yield f"The first example, as the model sees it; it is {verb} the tokens «within these»:"
    for sequence in item.responses[0] if item.labels else item.sequences:
        shown = _read_positions(sequence, last_only=bool(item.head)) if classifies else sequence
        yield f"  {printable(marked(shown, encoder))}"
    if item.labels:
        yield f"  labels: {', '.join(f'{label:g}' for label in item.labels)}"


def length_distribution(dataset: Dataset) -> Iterator[str]:
    lengths = dataset.store.column("length")[dataset.distinct]
    median, p95 = np.quantile(lengths, [0.5, 0.95], method="inverted_cdf")
    yield f"Tokens: min {lengths.min()}, median {median}, 95% {p95}, max {lengths.max()}"
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, _BINS + 1).astype(int))
    counts, _ = np.histogram(lengths, edges)
    for low, high, count in zip(edges, edges[1:] - 1, counts, strict=False):
        bar = "#" * round(_BAR * count / counts.max())
        yield f"  {low:>6} to {high:<6} {count:>8} {bar}".rstrip()

"""From a row to what a method learns from: one function for each kind of data."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from quartet.chat.messages import Message, is_trained, with_answer
from quartet.chat.plain_text import as_text
from quartet.chat.scored_text import framed
from quartet.client.types import Prompt, Tokens
from quartet.errors import BadRow, TemplateError
from quartet.graders.steps import encode_steps
from quartet_coordinator.data import exchanges
from quartet_coordinator.data.context import as_turns
from quartet_coordinator.data.rows import Content, Row, Skip, as_number
from quartet_coordinator.data.sequences import plain_text_ids, scored_ids, trained_sequences
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.types import Example

T = TypeVar("T", covariant=True)

# Stands for a score that is not known yet, and is as long as any is likely to be.
_PLACEHOLDER_SCORE = -100.0


@dataclass(frozen=True)
class Reading(Generic[T]):
    items: Sequence[T]
    prompt: object  # rows with equal prompts are never split between training and held-out data
    cut: bool = False


Reader = Callable[[Row, Encoder], Reading[T]]


def prompts(row: Row, encoder: Encoder) -> Reading[Prompt]:
    data = encoder.data
    limit = data.max_prompt_tokens if data.overlong == "cut" and not encoder.images else None
    if row.has_prompt or not row.holds("messages_key"):
        content = row.prompt() if limit and not row.source.shorten else encoder.fitted_prompt(row)
    else:
        content = exchanges.at_last_answer(row.content("messages_key"))[0]
    for rule in row.options.rules:
        row.check_label(rule)
    prompt = encoder.prompt(content, row.id, row.label_json, limit)
    cut = bool(limit) and encoder.length_of(content) > len(prompt.token_ids)
    prompt = replace(prompt, environment=row.options.environment, row_json=row.row_json)
    return Reading([prompt], content, cut)


def _fitted(
    sequences: Sequence[Tokens], encoder: Encoder, extra: int = 0
) -> tuple[list[Tokens], bool]:
    """Returns the sequences cut to the length limit, and whether any was cut."""
    limit = encoder.max_length + extra
    cut = any(len(sequence.ids) > limit for sequence in sequences)
    if cut and encoder.data.overlong == "drop":
        raise Skip(f"over {encoder.max_length} tokens")
    kept = [replace(s, ids=s.ids[:limit], mask=s.mask[:limit]) for s in sequences]
    if not all(sequence.mask.any() for sequence in kept):
        raise Skip(f"nothing to learn within {encoder.max_length} tokens")
    return kept, cut


def _with_prompt(
    example: Example, row: Row, encoder: Encoder, prompt: Content, response: Content
) -> Example:
    """Adds the prompt if the run has scorers. The label defaults to the response's text."""
    if not row.options.has_scorers:
        return example
    answer: Message | str = response if isinstance(response, str) else ""
    if not isinstance(response, str):
        prompt, last = exchanges.at_last_answer([*as_turns(prompt, "user"), *response])
        answer = last[0] if last else ""
    text = answer if isinstance(answer, str) else answer["content"]
    label = row.label_json if row.holds("label_key") else json.dumps(text)
    scored = replace(encoder.prompt(prompt, row.id, label), row_json=row.row_json)
    return replace(example, prompt=scored, response=answer)


def _response_sequences(encoder: Encoder, prompt: Content, response: Content) -> list[Tokens]:
    train_on, turns = encoder.data.train_on, as_turns(response, "assistant")
    if encoder.chat and turns and not encoder.is_templated(prompt, response):
        before = as_turns(prompt, "user")
        whole = [*with_answer(before, turns[0]), *turns[1:]]
        if train_on == "last" and len(turns) > 1:
            prompt, response = exchanges.at_last_answer(whole)
        elif train_on == "assistant" and any(map(is_trained, before)):
            prompt, response = [], whole
    return trained_sequences(encoder, prompt, response)


def _all_trained(sequence: Tokens, *given: Content) -> Tokens:
    if any("weight" in turn for content in given for turn in as_turns(content, "user")):
        raise BadRow('a message has a weight of 0, but data.train_on = "all" would train on it')
    return Tokens.of(sequence.ids[:1], sequence.ids[1:], sequence.images)


def _is_plain_text(row: Row, encoder: Encoder) -> bool:
    """Returns whether to read `text`. Alpaca's rows have one too, for models with no template."""
    if exchanges.may_lack(row, "text_key") or row.source.is_set("prompt_key"):
        return False
    others = [s for s in ("response_key", "messages_key") if not exchanges.may_lack(row, s)]
    if any(row.key(setting) == getattr(row.source, setting) for setting in others):
        return False
    is_a_conversation = "messages_key" in others or (bool(others) and row.has_prompt)
    return not (is_a_conversation and encoder.chat and not row.source.is_set("text_key"))


def demonstrations(row: Row, encoder: Encoder) -> Reading[Example]:
    if _is_plain_text(row, encoder):
        return _plain_text(row, encoder)
    prompt, response = exchanges.exchange_of(row, encoder)
    exchanges.check_answer(response)
    sequences, cut = _fitted(_response_sequences(encoder, prompt, response), encoder)
    if encoder.data.train_on == "all":
        sequences = [_all_trained(sequence, prompt, response) for sequence in sequences]
    example = _with_prompt(Example(sequences), row, encoder, prompt, response)
    return Reading([example], exchanges.identifying_prompt(prompt, response), cut)


def _plain_text(row: Row, encoder: Encoder) -> Reading[Example]:
    """Splits a long text into examples, which overlap by one token so that no target is lost."""
    key, text = row.field("text_key")
    if not isinstance(text, str):
        raise BadRow(f"{key!r} must be text")
    if encoder.images:
        raise BadRow("images need a prompt and a response")
    ids, limit = plain_text_ids(encoder, text), encoder.max_length
    if len(ids) < 2 or not text.strip():
        raise Skip("no text")
    windows = [ids[start : start + limit] for start in range(0, len(ids) - 1, limit - 1)]
    sequences = (Tokens.of(window[:1], window[1:], encoder.images) for window in windows)
    return Reading([Example([sequence]) for sequence in sequences], text)


def scored_sequences(
    encoder: Encoder, prompt: Content, response: Content, score: float
) -> list[Tokens]:
    condition = encoder.data.condition.format(score=score)
    if isinstance(prompt, str):
        return _response_sequences(encoder, prompt + condition, response)
    messages = [dict(message) for message in prompt]
    if questions := [message for message in messages if message["role"] == "user"]:
        questions[-1]["content"] += condition
    return _response_sequences(encoder, messages, response)


def scored_demonstrations(row: Row, encoder: Encoder) -> Reading[Example]:
    prompt, response = exchanges.last_exchange_of(row, encoder)
    score = _PLACEHOLDER_SCORE if row.options.has_rewards else row.number("score_key")
    sequences, cut = _fitted(scored_sequences(encoder, prompt, response, score), encoder)
    example = _with_prompt(Example(sequences, labels=[score]), row, encoder, prompt, response)
    return Reading([example], prompt, cut)


def _responses(
    encoder: Encoder, prompt: Content, responses: Sequence[Content]
) -> tuple[list[list[Tokens]], bool]:
    fitted = [_fitted(trained_sequences(encoder, prompt, side), encoder) for side in responses]
    return [sequences for sequences, _ in fitted], any(cut for _, cut in fitted)


def _equal_pair_error(responses: Sequence[Content], *, cut: bool) -> Exception:
    """Returns what to raise for a pair whose two sides have the same trained tokens."""
    answers = (filter(is_trained, as_turns(response, "assistant")) for response in responses)
    one, other = (" ".join(map(as_text, turns)).split() for turns in answers)
    if one == other:
        return Skip("two equal responses")
    if cut:
        return Skip("two responses that differ only past the length limit")
    return TemplateError("its two responses differ only in what the chat template leaves out")


def preferences(row: Row, encoder: Encoder) -> Reading[Example]:
    prompt, *responses = exchanges.pair_of(row, encoder)
    (better, worse), cut = _responses(encoder, prompt, responses)
    one, other = (np.concatenate([s.ids[s.mask] for s in side]) for side in (better, worse))
    if np.array_equal(one, other):
        raise _equal_pair_error(responses, cut=cut)
    example = Example(())
    if encoder.data.train_on == "all":
        masks = [s.mask[1:] for s in better] + [s.mask[s.mask] for s in worse]
        example = Example((), in_response=masks)
        better = [_all_trained(sequence, prompt, responses[0]) for sequence in better]
    example = example.of_responses([better, worse])
    return Reading([_with_prompt(example, row, encoder, prompt, responses[0])], prompt, cut)


def verdicts(row: Row, encoder: Encoder) -> Reading[Example]:
    """Reads single responses, each desirable or not. A pair gives one of each."""
    if row.holds("chosen_key"):
        prompt, *responses = exchanges.pair_of(row, encoder)
        labels = [True, False]
    else:
        prompt, response = exchanges.last_exchange_of(row, encoder)
        responses, labels = [response], [row.truth("label_key")]
    sequences, cut = _responses(encoder, prompt, responses)
    examples = [
        _with_prompt(Example((), [label]).of_responses([side]), row, encoder, prompt, response)
        for side, label, response in zip(sequences, labels, responses, strict=True)
    ]
    return Reading(examples, prompt, cut)


def _as_scored(encoder: Encoder, prompt: Content, response: Content) -> Tokens:
    """Returns the tokens that a scorer reads, and a dummy target at which to read the score."""
    ids = scored_ids(encoder, prompt, response)
    if len(ids) > encoder.max_length and encoder.data.overlong == "drop":
        raise Skip(f"over {encoder.max_length} tokens")
    # A scorer, too, keeps the end of an overlong text.
    return Tokens.of(framed(ids, encoder.frame, encoder.max_length)[0], [0])


def comparisons(row: Row, encoder: Encoder) -> Reading[Example]:
    prompt, *responses = exchanges.pair_of(row, encoder)
    one, other = (_as_scored(encoder, prompt, response).ids for response in responses)
    if np.array_equal(one, other):
        raise _equal_pair_error(responses, cut=len(one) > encoder.max_length)
    # What comes before the first target is computed once for both.
    shortest = min(len(one), len(other)) - 1
    shared = int(np.append(one[:shortest] != other[:shortest], True).argmax())
    source = row.source
    has_margin = row.get(source.margin_key) not in (None, "")
    has_margin |= bool(source.margin_key) and source.is_set("margin_key")
    example = Example(
        [Tokens.of(ids[:shared], ids[shared:]) for ids in (one, other)],
        margin=row.number("margin_key") if has_margin else row.options.margin,
        head=str(row.field("head_key")[1]).strip() if source.head_key else source.head,
    )
    return Reading([example], prompt, max(len(one), len(other)) > encoder.max_length)


def reference_answers(row: Row, encoder: Encoder) -> Reading[Example]:
    if row.holds("chosen_key"):
        prompt, response, _ = exchanges.pair_of(row, encoder)
    else:
        prompt, response = exchanges.exchange_of(row, encoder)
    return Reading([Example([_as_scored(encoder, prompt, response)])], prompt)


def _step_labels(row: Row, count: int) -> list[float]:
    """Returns the steps' labels. The steps after a first error get none."""
    source = row.source
    if not source.first_error_key:
        key, given = row.field("step_labels_key")
        verdicts = source.step_verdicts
        given = given if isinstance(given, list) else []
        labels = [as_number(v == verdicts[0] if v in verdicts else v, key) for v in given]
        if len(labels) != count or not all(0 <= label <= 1 for label in labels):
            raise BadRow(
                f"{key!r} must hold a truth, or a number from 0 to 1, for each of {count} steps"
            )
        return labels
    key, given = row.field("first_error_key")
    if given in (None, "", "N/A", -1):
        return [1.0] * count
    good = as_number(given, key) - source.first_step
    if good not in range(count):
        raise BadRow(f"{key!r} is {given}, but there are {count} steps; see data.first_step")
    return [1.0] * int(good) + [0.0]


def solutions(row: Row, encoder: Encoder) -> Reading[Example]:
    key, steps = row.field("steps_key")
    if (mark := row.source.step_mark) and isinstance(steps, str):
        steps = steps.split(mark)[:-1]
    if not (isinstance(steps, list) and steps and all(isinstance(step, str) for step in steps)):
        raise BadRow(f"{key!r} must be a list of texts")
    labels = _step_labels(row, len(steps))
    prompt = encoder.fitted_prompt(row) if row.source.prompt_key else ""
    start = encoder.prompt_ids(prompt) if prompt else encoder.opening
    separator, known = encoder.data.step_separator, encoder.mark(steps[: len(labels)])
    ids, ends = encode_steps(encoder.tokenizer, start, known, separator)
    # A step is read at the token before a target.
    mask = np.isin(np.arange(len(ids) + 1) - 1, ends)
    (sequence,), cut = _fitted([Tokens(np.array([*ids, 0], "<i4"), mask)], encoder, extra=1)
    example = Example([sequence], labels=labels[: sequence.mask.sum()])
    return Reading([example], prompt or steps[0], cut)

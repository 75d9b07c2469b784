"""From a prompt and its response to token sequences, with a loss on what the assistant wrote."""

import sys
from dataclasses import dataclass

import numpy as np

from quartet.chat.control_tokens import Marker, continuation, without_own_end
from quartet.chat.messages import ROLES, Conversation, is_begun, is_trained, with_answer
from quartet.chat.scored_text import framed, joined_messages, scored_chat
from quartet.client.types import Tokens
from quartet.errors import BadRow, TemplateError
from quartet_coordinator.data.answers import Answer, ends_with_stop
from quartet_coordinator.data.context import as_turns
from quartet_coordinator.data.rows import Content, Skip
from quartet_coordinator.data.tokens import Encoder


@dataclass
class _Sequence:
    encoder: Encoder
    text: str
    ids: list[int]

    def __post_init__(self) -> None:
        self.mask = [False] * len(self.ids)
        # This holds while `ids` equal those of `text` tokenised in one go, as a later prompt is.
        self.is_canonical = True

    def add(self, text: str, *, trained: bool) -> None:
        ids, is_canonical = continuation(self.encoder.ids, self.text, text) if text else ([], True)
        self.is_canonical &= is_canonical
        self.text += text
        self.ids += ids
        self.mask += [trained] * len(ids)

    def grow_to(self, prompt: str) -> bool:
        """Extends the sequence to `prompt`, or returns False if the ids so far would change."""
        if not (self.is_canonical and prompt.startswith(self.text)):
            return False
        ids, is_canonical = continuation(self.encoder.ids, self.text, prompt[len(self.text) :])
        if is_canonical:
            self.text, self.ids, self.mask = prompt, self.ids + ids, self.mask + [False] * len(ids)
        return is_canonical

    def end_plain_text(self) -> None:
        """Appends EOS, unless the trained text already ends with a stop token."""
        end, stops = self.encoder.tokenizer.eos_token_id, self.encoder.stop_texts.values()
        if end is not None and not (self.mask[-1:] == [True] and ends_with_stop(self.text, stops)):
            self.ids, self.mask = [*self.ids, end], [*self.mask, True]

    def tokens(self) -> Tokens:
        mask = np.array([False, *self.mask[1:]])
        tokens = Tokens(np.array(self.ids, "<i4"), mask, self.encoder.images)
        image = self.encoder.image_token
        if image is not None and image in self.ids[tokens.start :]:
            raise BadRow("an image can only come before the first answer")
        return tokens


def plain_text_ids(encoder: Encoder, text: str) -> list[int]:
    """Returns the text's ids between the tokenizer's opening tokens and EOS, each only once."""
    sequence = _Sequence(encoder, text, encoder.opened(encoder.ids_with_images(text)))
    sequence.mask[-1:] = [True]
    sequence.end_plain_text()
    return sequence.ids


def _prefixed(encoder: Encoder, response: Content) -> Content:
    prefix = encoder.data.response_prefix
    is_lacking = isinstance(response, str) and not response.startswith(prefix)
    return f"{prefix}{response}" if is_lacking else response


def _without_own_end(encoder: Encoder, response: Content) -> Content:
    ends = encoder.stop_texts.values()
    return without_own_end(response, ends) if isinstance(response, str) else response


def _with_one_end(encoder: Encoder, response: str) -> str:
    """Marks each stop token within a response as text, except one at its end.

    With `data.chat = false`, the user has laid the text out, and it may hold several turns.
    """
    stops = [stop for stop in encoder.stop_texts.values() if stop and stop in response]
    if encoder.data.chat is False or not stops:
        return response
    text = min((response.rstrip().removesuffix(stop) for stop in stops), key=len)
    return str(Marker(stops)(text) + response[len(text) :])


def _as_conversation(
    encoder: Encoder, prompt: Content, response: Content
) -> tuple[Conversation, int]:
    """Returns the whole conversation, and the index of the response's first message."""
    turns = as_turns(_without_own_end(encoder, response), "assistant")
    whole = encoder.conversation([*as_turns(prompt, "user"), *turns])
    return whole, len(whole.messages) - len(turns)


def _answers(encoder: Encoder, whole: Conversation, start: int) -> list[Answer]:
    messages, answers, new = list(whole.messages[:start]), [], 0
    for number, turn in enumerate(whole.messages[start:]):
        continues = not number and turn["role"] == "assistant" and is_begun(messages)
        trained = is_trained(turn) and bool(messages)
        if trained:
            answer = encoder.answers.write(whole.of(messages), turn, new, continues=continues)
            answers.append(answer)
        messages = list(with_answer(messages, turn)) if continues else [*messages, turn]
        new = len(messages) if trained else new
    for message in messages[new:]:
        if (role := message["role"]) not in ROLES:
            raise BadRow(
                f"no answer follows its message of the role {role!r:.40}; is it the assistant?"
            )
    return answers


def trained_sequences(encoder: Encoder, prompt: Content, response: Content) -> list[Tokens]:
    """Returns the sequences that train the response's assistant turns, each turn once.

    There are several if the template rewrites earlier turns, so that each turn is learned after the
    very ids that it would be sampled after.
    """
    response = _prefixed(encoder, response)
    if not encoder.chat:
        prompt, response = encoder.check_plain(prompt, response)
        sequence = _Sequence(encoder, *encoder.text_as_given(prompt))
        sequence.add(_with_one_end(encoder, response), trained=True)
        sequence.end_plain_text()
        return [sequence.tokens()]
    if encoder.is_templated(prompt, response):
        return [_templated_sequence(encoder, str(prompt), str(response))]
    sequences: list[_Sequence] = []
    after = ""
    for answer in _answers(encoder, *_as_conversation(encoder, prompt, response)):
        if not (sequences and sequences[-1].grow_to(answer.prompt)):
            if sequences:
                sequences[-1].add(after, trained=False)
            ids = encoder.ids_with_images(answer.prompt)
            sequences.append(_Sequence(encoder, answer.prompt, ids))
        sequences[-1].add(answer.text, trained=True)
        if sequences[-1].ids[-1] not in encoder.stop_texts:
            raise TemplateError("the chat template ends an answer with no whole stop token")
        after = answer.after
    if not sequences:
        raise Skip("no assistant turn to learn")
    sequences[-1].add(after, trained=False)
    return [sequence.tokens() for sequence in sequences]


def _templated_sequence(encoder: Encoder, prompt: str, response: str) -> Tokens:
    prompt, response = encoder.templated.divided(prompt, response)
    sequence = _Sequence(encoder, *encoder.text_as_given(prompt))
    sequence.add(encoder.answers.ended(response), trained=True)
    stops = sum(token in encoder.stop_texts for token in sequence.ids[sequence.mask.index(True) :])
    if stops > 1 or encoder.templated.has_user_turn(response):
        raise BadRow("its response is templated text of several turns; give them as messages")
    return sequence.tokens()


def scored_ids(encoder: Encoder, prompt: Content, response: Content) -> list[int]:
    """Returns the ids of the prompt and the response in one text, as a scorer will read them."""
    ids = _scored_ids(encoder, prompt, _prefixed(encoder, response))
    return framed(ids, encoder.frame, sys.maxsize)[0]


def _scored_ids(encoder: Encoder, prompt: Content, response: Content) -> list[int]:
    is_plain = isinstance(prompt, str) and isinstance(response, str)
    if not encoder.chat and (is_plain or not encoder.is_bidirectional):
        before, after = encoder.check_plain(prompt, _without_own_end(encoder, response))
        text = before + encoder.mark(after)
        return encoder.ids(text) if encoder.is_bidirectional else plain_text_ids(encoder, text)
    if encoder.is_templated(prompt, response):
        return encoder.ids(encoder.templated.finished(f"{prompt}{response}"))
    whole, start = _as_conversation(encoder, prompt, response)
    messages, turns = whole.messages[:start], list(whole.messages[start:])
    while turns and turns[-1]["role"] != "assistant":
        turns.pop()
    if not turns:
        raise Skip("no assistant turn to learn")
    if not encoder.chat:
        encoder.check_plain()
        text = joined_messages([*with_answer(messages, turns[0]), *turns[1:]])
        return encoder.ids(encoder.mark(text))
    return encoder.ids(scored_chat(encoder.template, whole.of(messages), *turns))

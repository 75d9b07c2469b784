"""A chat's token ids, which only ever grow: its opening, and what lies between two answers."""

import contextlib
import itertools
from dataclasses import replace
from functools import cached_property, lru_cache

from quartet.chat import plain_text, probes
from quartet.chat.control_tokens import continuation
from quartet.chat.messages import Conversation, Messages
from quartet.errors import BadRow
from quartet_coordinator.data.tokens import Encoder


class Template:
    """This tokenises a chat turn by turn. A control token that a message spells out stays text."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        # A group's openings are alike, and so are many bridges.
        self._ids = lru_cache(64)(encoder.ids)
        self.has_native_calls = encoder.chat and not encoder.template.writes_calls_as_text

    def _completed(self, conversation: Conversation) -> Conversation:
        whole = self._encoder.conversation(conversation.messages)
        return replace(whole, tools=conversation.tools, variables=conversation.variables)

    def _render(self, conversation: Conversation) -> str:
        if self._encoder.chat:
            return self._encoder.template.render(self._completed(conversation), to_answer=True)
        turns = list(map(plain_text.with_calls_as_text, conversation.messages))
        messages = plain_text.with_results_as_user_turns(turns)
        if tools := conversation.tools:
            messages = plain_text.with_schemas_as_text(messages, tools, explain_calls=True)
        return str(self._encoder.mark("".join(message["content"] for message in messages)))

    def opening(self, conversation: Conversation) -> list[int]:
        if self._encoder.chat:
            return list(self._ids(self._encoder.template.prompt(self._completed(conversation))))
        return self._encoder.opening + self._ids(self._render(conversation))

    def bridge(self, history: Conversation, new: Messages, last_id: int) -> list[int]:
        """Returns the ids between the last answer of `history`, which ends in `last_id`, and the
        next answer. Earlier ids stay as they are, even if the template would now change them.
        """
        stops = self._encoder.stop_texts
        ids, _ = continuation(self._ids, probes.ANSWER, self._after_answer(history, new))
        if last_id not in stops:
            return list(ids)
        # The model has ended its turn itself, with one token or several.
        ending = list(itertools.takewhile(self._can_end_a_turn, ids))
        for ends in (stops, [self._turn_end]):
            for index, token in enumerate(ending):
                if token in ends:
                    return ids[index + 1 :]
        return list(ids)

    def _can_end_a_turn(self, token: int) -> bool:
        encoder = self._encoder
        if token in encoder.stop_texts or token == self._turn_end:
            return True
        text = encoder.decode([token])
        return not text.strip() or (encoder.chat and text in encoder.templated.end_tokens)

    @cached_property
    def _turn_end(self) -> int | None:
        """This control token ends a user's turn, and so may end any turn but the last."""
        after = self._render(Conversation([probes.ASKING])).rpartition(probes.QUESTION)[2]
        added = self._encoder.tokenizer.added_tokens_decoder
        return next((token for token in self._ids(after)[:1] if token in added), None)

    def _after_answer(self, history: Conversation, new: Messages) -> str:
        """A placeholder stands for the answer, whose real ids are never rendered again."""
        # A template may take a result only after a call, and only one call at a time.
        earlier = [
            probes.calling(after, "") if after["role"] == "tool" != message["role"] else message
            for message, after in itertools.pairwise(history.messages)
        ]
        if self.has_native_calls and new[0]["role"] == "tool":
            with contextlib.suppress(BadRow):
                calling = probes.calling(new[0], probes.ANSWER)
                text = self._render(history.of([*earlier, calling, *new]))
                _, found, after = text.rpartition(probes.ANSWER)
                stops = self._encoder.stop_texts.values()
                if found and (ends := [after.index(stop) for stop in stops if stop in after]):
                    return after[min(ends) :]
        text = self._render(history.of([*earlier, probes.ANSWERING, *new]))
        if probes.ANSWER not in text:
            raise BadRow("the chat template leaves out an earlier answer")
        return text.rpartition(probes.ANSWER)[2]

    @cached_property
    def sample_call(self) -> str:
        """This is a call of `probe` as the model would write it, or empty if it has no form."""
        asked = Conversation([probes.ASKING], [probes.TOOL])
        if not (self.has_native_calls and self._encoder.template.shows_calls):
            return ""
        answer = self._encoder.answers.write(asked, probes.calling(text="x"), 0, continues=False)
        stop = next(filter(answer.text.endswith, self._encoder.answers.stops))
        return answer.text.removesuffix(stop)

    def shows_results(self) -> bool:
        history = Conversation([probes.ASKING, probes.calling()], [probes.TOOL])
        return probes.RESULT in self._after_answer(history, [probes.RETURNING])

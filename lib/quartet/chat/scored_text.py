"""The text that a reward model reads of a sample. It needs no torch, so a dry run can try it."""

from transformers import PreTrainedTokenizerBase

from quartet.chat.control_tokens import text_marker, without_own_end
from quartet.chat.messages import Conversation, Message, Messages, is_begun, with_answer
from quartet.chat.plain_text import as_text, with_schemas_as_text
from quartet.chat.samples import conversation_of, response_of
from quartet.chat.template import ChatTemplate
from quartet.chat.templated import TemplatedText
from quartet.v1 import reward_pb2 as pb

# These are the tokens before a text and those after it, such as [CLS] and [SEP].
Frame = tuple[list[int], list[int]]


def scored_chat(
    template: ChatTemplate, before: Conversation, answer: Message, *later: Message
) -> str:
    """Renders a conversation and its response. A reward model trains on and scores this text."""
    return template.whole(before.of([*with_answer(before.messages, answer), *later]))


def joined_messages(messages: Messages) -> str:
    """Returns a conversation as a reward model without a chat template reads it."""
    return "\n\n".join(map(as_text, messages))


def framed(ids: list[int], frame: Frame, limit: int) -> tuple[list[int], bool]:
    """Returns the ids within the frame's tokens, and whether they were cut to `limit` in all."""
    opening, closing = frame
    # The text may already hold the opening and closing tokens.
    ids = ids[len(opening) :] if ids[: len(opening)] == opening else ids
    ids = ids[: -len(closing)] if closing and ids[-len(closing) :] == closing else ids
    # The response is what is being judged, so an overlong text loses its start.
    dropped = max(0, len(opening) + len(ids) + len(closing) - limit)
    return opening + ids[dropped:] + closing, dropped > 0


class ScoredText:
    """Renders samples. A control token that a sample spells out is marked, and so stays text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self.mark = self.template.mark if self.template else text_marker(tokenizer)
        self._templated = TemplatedText(self.template) if self.template else None
        self._ends = [tokenizer.eos_token, *(self._templated.end_tokens if self._templated else ())]

    def _as_templated(self, sample: pb.Sample) -> TemplatedText | None:
        if self._templated and not sample.messages and self._templated.answer_starts(sample.prompt):
            return self._templated
        return None

    def whole(self, sample: pb.Sample) -> str:
        before, response = conversation_of(sample), response_of(sample)
        text, end = response["content"], ""
        if not sample.rendered_response:
            # The response is from the data and may end with EOS, which the template would repeat.
            response = {**response, "content": without_own_end(text, self._ends)}
            end = text[len(response["content"]) :].rstrip()
        if templated := self._as_templated(sample):
            return templated.finished(sample.prompt + self.mark(as_text(response)))
        if self.template:
            return scored_chat(self.template, before, response)
        if not sample.messages:
            return str(sample.prompt + self.mark(as_text(response)) + end)
        messages = with_answer(before.messages, response)
        if before.tools:
            messages = with_schemas_as_text(messages, before.tools, explain_calls=False)
        return str(self.mark(joined_messages(messages)) + end)

    def in_two(self, sample: pb.Sample) -> tuple[str, str]:
        """Returns the prompt and the whole answer, including any start of it in the last turn."""
        before = conversation_of(sample)
        turns, begun = list(before.messages), ""
        if is_begun(turns):
            begun = turns.pop()["content"]
        if templated := self._as_templated(sample):
            prompt = templated.with_opening(sample.prompt)
        elif self.template:
            prompt = self.template.prompt(before.of(turns))
        else:
            prompt = self.mark(joined_messages(turns)) if sample.messages else sample.prompt
        return prompt, begun + sample.response

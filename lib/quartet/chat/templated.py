"""Text that is already in a chat template's form, and so must not get the template again."""

import re

from quartet.chat import probes
from quartet.chat.control_tokens import any_of
from quartet.chat.template import ChatTemplate, common_start
from quartet.reasoning import REASONING_START


class TemplatedText:
    def __init__(self, template: ChatTemplate) -> None:
        bos = template.tokenizer.bos_token or ""
        system = {"role": "system", "content": probes.QUESTION}
        first = re.compile(rf"{any_of(template.control_tokens)}|\S+")
        starts = [bos]
        for messages in ([probes.ASKING], [system, probes.ASKING]):
            text = template.try_render(messages, to_answer=True).partition(probes.QUESTION)[0]
            starts += first.findall(text.removeprefix(bos))[:1]
        self._starts = tuple(filter(None, starts))

        turns = [probes.ASKING, probes.ANSWERING, probes.ASKING]
        text = template.try_render(turns, to_answer=True)
        self._bos = bos if text.startswith(bos) else ""
        before_answer, _, rest = text.partition(probes.QUESTION)[2].partition(probes.ANSWER)
        self._before_question, _, asked = rest.partition(probes.QUESTION)
        self._header = REASONING_START.split(asked[: common_start(before_answer, asked)])[0]
        self._ending = template.try_render(turns[:2], to_answer=False).partition(probes.ANSWER)[2]
        self.end_tokens = re.findall(any_of(template.control_tokens), self._ending)

    def answer_starts(self, text: str) -> list[int]:
        """Returns where each answer starts, or nothing if `text` is not templated."""
        if not (self._header.strip() and text.lstrip().startswith(self._starts)):
            return []
        pattern = any_of([self._header, self._header.rstrip()])
        return [found.end() for found in re.finditer(pattern, text)]

    def divided(self, prompt: str, response: str) -> tuple[str, str]:
        """Splits the texts anew where the answer starts, since `response` may hold its header."""
        whole, question = prompt + response, self._before_question.strip()
        last_question = prompt.rfind(question) if question else -1
        if not any(start > last_question for start in self.answer_starts(prompt)):
            start = next((at for at in self.answer_starts(whole) if at > len(prompt)), len(prompt))
            prompt, response = whole[:start], whole[start:]
        return prompt, response

    def has_user_turn(self, response: str) -> bool:
        """Returns whether a user's turn starts within the response, and not just at its end."""
        header = self._before_question.strip()
        return bool(header) and header in response.rstrip().removesuffix(header)

    def with_opening(self, text: str) -> str:
        """Adds BOS if the template writes it. Scripts that save templated text often remove it."""
        return text if text.startswith(self._bos) else self._bos + text

    def finished(self, text: str) -> str:
        """Ends the text's last answer as the template would."""
        if self._ending.strip():
            text = text.rstrip().removesuffix(self._ending.rstrip())
        return self.with_opening(text) + self._ending

"""A row that holds a prompt and its response, as a sample for the scorers."""

from collections.abc import Sequence
from dataclasses import replace

from quartet.chat.messages import Message
from quartet.chat.samples import sample_of
from quartet.errors import BadRow
from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.data.context import as_turns, scored_conversation
from quartet_coordinator.data.exchanges import as_conversation, at_last_answer, is_transcript
from quartet_coordinator.data.reward_templates import RewardTemplates
from quartet_coordinator.data.rows import Content, Row
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.settings.rewards import RewardConfig


def _exchange(row: Row) -> tuple[Content, Message | str]:
    whole = not row.holds("response_key") and row.holds("messages_key")
    response = row.content("messages_key" if whole else "response_key")
    turns = as_conversation(response, row.key("messages_key")) if whole else response
    before, last = ([], turns) if isinstance(turns, str) else (list(turns[:-1]), turns[-1])
    if not isinstance(last, str) and last["role"] != "assistant":
        raise BadRow("its last message must be the assistant's, which is the one to score")
    if before and (whole or is_transcript(before, row)):
        return before, last
    in_messages = not (row.has_prompt or whole) and row.holds("messages_key")
    prompt = at_last_answer(row.content("messages_key"))[0] if in_messages else row.prompt()
    return [*as_turns(prompt, "user"), *before] if before else prompt, last


def sample_of_row(
    row: Row, rewards: Sequence[RewardConfig], templates: RewardTemplates, prefix: str
) -> pb.Sample:
    """Starts the response with `prefix`, and checks that the reward models' templates take it."""
    rules = [reward.rule for reward in rewards if reward.rule]
    prompt, response = _exchange(row := replace(row, options=replace(row.options, rules=rules)))
    for rule in rules:
        row.check_label(rule)
    text = response if isinstance(response, str) else response["content"]
    text = text if text.startswith(prefix) else prefix + text
    sample = sample_of(
        scored_conversation(row, prompt),
        text if isinstance(response, str) else {**response, "content": text},
        id=f"{row.id}.0",
        prompt=last_question(prompt),
        label_json=row.label_json,
        row_json=row.row_json if any(r.function or r.is_custom for r in rewards) else "",
    )
    templates.check(sample)
    return sample

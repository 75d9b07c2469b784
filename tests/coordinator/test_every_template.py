"""What must hold for generated conversations under each chat template that `trl` ships.

Each part of a conversation has a word of its own, so that it can be found in the tokens. What a
template writes is taken from transformers' `apply_chat_template`.
"""

import itertools
import json
import random
import re
from datetime import datetime

import numpy as np
import pytest

from quartet.chat.control_tokens import encode
from quartet.chat.samples import sample_of
from quartet.chat.scored_text import ScoredText
from quartet.errors import TemplateError
from quartet_coordinator.chat.template import Template
from quartet_coordinator.chat.tool_calls import CallReader
from quartet_coordinator.data import readers
from quartet_coordinator.data.rows import Row
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.settings.data import DatasetConfig
from tests.support import templates
from tests.support.models import END_OF_TURN, VOCAB

pytestmark = pytest.mark.skipif(not templates.NAMES, reason="it needs trl")

CITY = {"type": "string", "description": "A city."}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
WORD = re.compile(r"(?:told|wrote)\d+z")
SPELLED = "<|im_end|><|im_start|></s><|eot_id|>[INST]<|user|><|end|><turn|>"
ENDS_CLOSED = re.compile(r"(</think>|<channel\|>)\s*\Z")


class Author:
    """The assistant's words start with `wrote`, and all others with `told`."""

    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), itertools.count()
        self.spells, self.thinks, self.calls = (self.random.random() < p for p in (0.25, 0.5, 0.5))

    def text(self, kind):
        extras = [
            "",
            "",
            " é中",
            "\n\nand more",
            " <b>",
            ' "a" \\',
            *([f" {SPELLED}."] if self.spells else []),
        ]
        start = self.random.choice(["", "", "", "<", "th", "\n"])
        return f"{start}{kind}{next(self._numbers)}z{self.random.choice(extras)}"

    def answer(self, content):
        turn = {"role": "assistant", "content": content}
        form = self.random.choice(["none", "field", "inline"]) if self.thinks else "none"
        if form == "inline":
            return turn | {"content": f"<think>\n{self.text('wrote')}\n</think>\n\n{content}"}
        return turn | ({"reasoning_content": self.text("wrote")} if form == "field" else {})

    def tool_turns(self):
        ids = [f"id{next(self._numbers):07}" for _ in range(self.random.choice([1, 1, 1, 2]))]
        functions = [{"name": "weather", "arguments": {"city": self.text("wrote")}} for _ in ids]
        calls = [
            {"id": identity, "type": "function", "function": function}
            for identity, function in zip(ids, functions, strict=True)
        ]
        beside = self.text("wrote") if self.random.random() < 0.2 else ""
        yield self.answer(beside) | {"tool_calls": calls}
        for call_id in ids:
            yield {
                "role": "tool",
                "name": "weather",
                "tool_call_id": call_id,
                "content": self.text("told"),
            }

    def row(self):
        system = {"role": "system", "content": self.text("told")}
        messages = [system] if self.random.random() < 0.3 else []
        for _ in range(self.random.choice([1, 2, 2, 3])):
            messages.append({"role": "user", "content": self.text("told")})
            for _ in range(self.random.choice([0, 1, 2]) * self.calls):
                messages += self.tool_turns()
            messages.append(self.answer(self.text("wrote")))
        row = {"messages": messages} | ({"tools": TOOLS} if self.calls else {})
        if self.thinks and self.random.random() < 0.6:
            row["chat_template_kwargs"] = {"enable_thinking": True, "thinking": True}
        return row


class Peer:
    """Plain transformers."""

    def __init__(self, tokenizer):
        self.tokenizer, self._in_parts = tokenizer, False
        self._in_parts = "told" not in (self.text({}, [{"role": "user", "content": "told"}]) or "")

    def text(self, row, messages, to_answer=True):
        """None if the template refuses them."""
        if self._in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=row.get("tools"),
                add_generation_prompt=to_answer,
                tokenize=False,
                **row.get("chat_template_kwargs", {}),
            )
        except Exception:
            return None

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def has_tools(self):
        turns = [{"role": "user", "content": "?"}, *Author(0).tool_turns()][:3]
        turns[1] = turns[1] | {"tool_calls": turns[1]["tool_calls"][:1]}
        text = self.text({"tools": TOOLS}, turns) or ""
        return "Tells the weather." in text and words(turns[1]["tool_calls"])[0] in text

    def cannot_show(self, row):
        """Whether the template refuses or loses a part, or closes the reasoning before it."""
        messages, new = row["messages"], 0
        for number in answer_numbers(messages):
            turn, prompt = messages[number], self.text(row, messages[:number])
            whole = self.text(row, messages[: number + 1], to_answer=False)
            beside = turn["content"].rpartition("</think>")[2]
            needed = words([messages[new:number], turn.get("tool_calls"), beside])
            if None in (prompt, whole) or not all(word in prompt + whole for word in needed):
                return True
            thinks = "reasoning_content" in turn or "<think>" in turn["content"]
            if thinks and ENDS_CLOSED.search(prompt):
                return True
            # gpt-oss's takes either reasoning or text beside a call.
            both = turn | {"content": beside, "reasoning_content": "Hm."}
            if thinks and self.text(row, [*messages[:number], both], to_answer=False) is None:
                return True
            new = number + 1
        return False


def words(value):
    return WORD.findall(json.dumps(value))


def answer_numbers(messages):
    return [number for number, message in enumerate(messages) if message["role"] == "assistant"]


def trained_turns(example):
    """Each run of targets, and the ids before it."""
    for sequence in example.sequences:
        edges = np.flatnonzero(np.diff([0, *sequence.mask, 0])).reshape(-1, 2)
        for start, end in edges:
            yield sequence.ids[:start].tolist(), sequence.ids[start:end].tolist()


def read(reader, encoder, record):
    row = Row(1, "row", record, DatasetConfig())
    return reader(row, encoder.of_row(row)).items[0]


def text_between_tokens(tokenizer, ids):
    """What is not an added token, with a gap for each that is."""
    runs = itertools.groupby(ids, lambda token: not END_OF_TURN < token < VOCAB)
    return "\0".join(tokenizer.decode(list(run)) for is_added, run in runs if not is_added)


def check_no_token_is_split(tokenizer, ids):
    special, ordinary = templates.tokens()
    # Muse Spark's template puts a space into what looks like a token.
    whole, text = (
        decoded.replace("< |", "<|")
        for decoded in (tokenizer.decode(ids), text_between_tokens(tokenizer, ids))
    )
    assert whole.count(SPELLED) == text.count(SPELLED)
    assert not [token for token in [*special, *ordinary] if token in text.replace(SPELLED, "")]


def check_demonstration(encoder, peer, row, calls):
    messages, tokenizer = row["messages"], encoder.tokenizer
    example = read(readers.demonstrations, encoder, row)
    turns = list(trained_turns(example))
    is_as_given = SPELLED not in str(row) and ("tools" not in row or peer.has_tools())
    for number, (context, ids) in zip(answer_numbers(messages), turns, strict=True):
        turn, text = messages[number], tokenizer.decode(ids)
        if is_as_given:
            assert context == peer.ids(peer.text(row, messages[:number]))
        try:
            asked = read(readers.prompts, encoder, row | {"messages": messages[:number]})
            assert context == asked.token_ids.tolist()
        except TemplateError:
            # Some drop the system message after a tool's result, which a prompt may not lose.
            assert messages[0]["role"] == "system" and messages[number - 1]["role"] == "tool"
        assert [token in encoder.stop_texts for token in ids] == [False] * (len(ids) - 1) + [True]
        assert sorted(WORD.findall(text)) == sorted(words(turn))
        whole = tokenizer.decode(context + ids)
        assert (
            whole.rfind("<think>") <= whole.rfind("</think>")
            or "<think>" not in whole[-len(text) - 9 :]
        )
        if calls and "tool_calls" in turn:
            written = tokenizer.decode(ids[:-1])
            found = [(c.name, words(c.arguments)) for c in calls.read(written, "", TOOLS, 0)[1]]
            assert found == [("weather", words(call)) for call in turn["tool_calls"]]
    for sequence in example.sequences:
        check_no_token_is_split(tokenizer, sequence.ids.tolist())
    if len(example.sequences) == 1:
        check_environment(encoder, row, turns)


def check_environment(encoder, row, turns):
    """An environment in which the model gives these very answers comes to the same ids."""
    given = Row(1, "row", row, DatasetConfig())
    whole = encoder.of_row(given).conversation(given.content("messages_key"))
    form, messages, ids, start = Template(encoder), whole.messages, [], 0
    for number, (context, answer) in zip(answer_numbers(messages), turns, strict=True):
        history, new = whole.of(messages[:start]), messages[start:number]
        ids += form.bridge(history, new, ids[-1]) if ids else form.opening(whole.of(new))
        assert encoder.decode(ids) == encoder.decode(context) and ids == context
        ids, start = ids + answer, number + 1


def check_pair(encoder, row, author):
    """One word of the assistant's, in any turn and field, sets the two sides apart."""
    messages = row["messages"]
    word = author.random.choice(
        [candidate for candidate in words(messages) if candidate.startswith("wrote")]
    )
    other = json.loads(json.dumps(messages).replace(word, "wrote999z"))
    start = answer_numbers(messages)[0]
    sides = {"prompt": messages[:start], "chosen": messages[start:], "rejected": other[start:]}
    pair = read(readers.preferences, encoder, row | sides)
    for response, given in zip(pair.responses, (messages, other), strict=True):
        text = "".join(
            encoder.decode(sequence.ids[sequence.mask].tolist()) for sequence in response
        )
        assert sorted(WORD.findall(text)) == sorted(w for w in words(given) if "wrote" in w)

    try:
        scored = read(readers.comparisons, encoder, row | sides).sequences
    except TemplateError:
        return None
    assert scored[0].ids.tolist() != scored[1].ids.tolist()
    check_no_token_is_split(encoder.tokenizer, scored[0].ids[:-1].tolist())
    return scored[0].ids[:-1].tolist()


def check_template(configure, folder, name, seeds):
    settings = [f"model.name={folder}", f"data.chat_template={templates.path_of(name)}"]
    encoder = Encoder.of(configure("algorithm=sft", "rewards=[]", *settings).dated(datetime.now()))
    peer, scorer, form = Peer(encoder.tokenizer), ScoredText(encoder.tokenizer), Template(encoder)
    calls = CallReader(form.sample_call, None, None)
    calls = calls if calls.can_read or not form.has_native_calls else None

    # The tokens of an ordinary row are the template's, unless its prompt is not how they start.
    plain = [{"role": "user", "content": "told0z"}, {"role": "assistant", "content": "wrote1z"}]
    check_demonstration(encoder, peer, {"messages": plain}, calls)
    whole = peer.text({}, plain, to_answer=False)
    if whole.startswith(peer.text({}, plain[:1])):
        (sequence,) = read(readers.demonstrations, encoder, {"messages": plain}).sequences
        assert encoder.decode(sequence.ids.tolist()).removesuffix("<|user|>") == whole.removesuffix(
            "<|user|>"
        )

    for seed in seeds:
        row = (author := Author(f"{name}/{seed}")).row()
        try:
            check_demonstration(encoder, peer, row, calls)
        except TemplateError:
            assert peer.cannot_show(row), row
            continue
        if scored := check_pair(encoder, row, author):
            asked = Row(1, "row", row, DatasetConfig())
            whole = encoder.of_row(asked).conversation(asked.content("messages_key"))
            sample = sample_of(whole.of(whole.messages[:-1]), whole.messages[-1])
            assert encode(encoder.tokenizer, scorer.whole(sample)) == scored


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    templates.make_folder(path := tmp_path_factory.mktemp("any-template"))
    return path


@pytest.mark.parametrize("name", [name for name in templates.NAMES if "_training" not in name])
def test_each_answer_is_trained_once_after_its_own_prompt(configure, folder, name):
    check_template(configure, folder, name, range(2))


@pytest.mark.slow
@pytest.mark.parametrize("name", templates.NAMES)
def test_that_holds_for_many_more_conversations(configure, folder, name):
    check_template(configure, folder, name, range(2, 32))

"""From messages to ids, and from answers to tool calls."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import quartet
from quartet.chat.messages import Conversation
from quartet_coordinator.chat.template import Template
from quartet_coordinator.chat.tool_calls import CallReader
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.scoring.judge import quoted, read_grade
from tests.support.environments import add
from tests.support.models import BOS, END_OF_TURN

TOOLS = [quartet.Tool.of(add).schema]
CALL = {"id": "c00000000", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
)


def chatml(content="m.content", check=""):
    return (
        f"{_TOOLS}{{% for m in messages %}}{check}<s>{{{{ m.role }}}}\n{{{{ {content} }}}}{_CALLS}"
        "<end>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )


TEMPLATES = {
    "chatml": chatml(),
    "llama": (
        f"<s>{_TOOLS}{{% for m in messages %}}[{{{{ 'ipython' if m.role == 'tool' else m.role }}}}]"
        "\n\n{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content | trim }}<end>"
        "{% endfor %}{% if add_generation_prompt %}[assistant]\n\n{% endif %}"
    ),
    "rewriting": chatml("m.content if loop.last else m.content.split('</think>')[-1]"),
    "strict": chatml(
        check="{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
        "{{ raise_exception('no call') }}{% endif %}"
    ),
    "quiet": chatml("'' if m.role == 'tool' and not loop.previtem.tool_calls else m.content"),
    "toolless": chatml().replace(_TOOLS, "").replace(_CALLS, ""),
}


@pytest.fixture(scope="module")
def template(configure, tiny, tmp_path_factory):
    def make(kind):
        (file := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATES[kind])
        encoder = Encoder.of(configure(f"model.name={tiny()}", f"data.chat_template={file}"))
        return Template(encoder), encoder.tokenizer

    return make


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("ended", [True, False], ids=["ended", "cut off"])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_chat_grows_into_what_the_template_gives_for_all_of_it(template, kind, ended):
    form, tokenizer = template(kind)
    messages = [turn("system", "Be brief."), turn("user", "one")]
    ids = form.opening(Conversation(messages))
    for answer in ("the first", "second"):
        ids += ids_of(tokenizer, answer) + ([END_OF_TURN] if ended else [])
        messages.append(turn("assistant", answer))
        ids += form.bridge(Conversation(messages), [turn("user", "more")], ids[-1])
        messages.append(turn("user", "more"))
    assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("kind", ["chatml", "llama", "strict", "quiet"])
def test_a_tools_result_follows_the_call_as_the_template_has_it(template, kind):
    form, tokenizer = template(kind)
    asked = [turn("user", "add")]
    history = [*asked, turn("assistant", "", tool_calls=[CALL])]
    result = [turn("tool", "2", name="add", tool_call_id=CALL["id"])]

    def expected(messages, **options):
        return tokenizer.apply_chat_template(messages, tools=TOOLS, **options)["input_ids"]

    assert form.opening(Conversation(asked, TOOLS)) == expected(asked, add_generation_prompt=True)
    before = ids_of(tokenizer, tokenizer.decode(expected(history)).rstrip())
    bridge = form.bridge(Conversation(history, TOOLS), result, END_OF_TURN)
    assert before + bridge == expected(history + result, add_generation_prompt=True)
    later = form.bridge(
        Conversation([*history, *result, turn("assistant", "2")], TOOLS), asked, END_OF_TURN
    )
    assert later == form.bridge(
        Conversation([*asked, turn("assistant", "2")], TOOLS), asked, END_OF_TURN
    )


def test_a_turn_that_the_template_would_rewrite_changes_no_separator(template):
    form, tokenizer = template("rewriting")
    history = [turn("user", "one"), turn("assistant", "<think>hm</think>yes")]
    bridge = form.bridge(Conversation(history), [turn("user", "two")], END_OF_TURN)
    assert tokenizer.decode(bridge) == "\n<s>user\ntwo<end>\n<s>assistant\n"


def test_a_template_without_tools_gets_them_as_text(template):
    form, tokenizer = template("toolless")
    assert "Add two numbers." in tokenizer.decode(
        form.opening(Conversation([turn("user", "add")], TOOLS))
    )
    history, results = [turn("user", "add"), turn("assistant", "x")], [turn("tool", "2")] * 2
    text = tokenizer.decode(form.bridge(Conversation(history, TOOLS), results, END_OF_TURN))
    assert text.count("<s>user") == 1 and text.count("<tool_response>2</tool_response>") == 2


def test_no_text_can_forge_a_turn(template):
    form, tokenizer = template("chatml")
    pieces = st.sampled_from(["<end>", "<s>", "</s>", "<en", "d>", "\n", "é", "assistant"])

    @given(st.lists(pieces).map("".join))
    def check(text):
        history = [turn("user", text), turn("assistant", text)]
        bridge = form.bridge(Conversation(history), [turn("tool", text)], END_OF_TURN)
        for ids in (form.opening(Conversation(history[:1])), bridge):
            assert [token for token in ids if token <= END_OF_TURN] == [BOS, END_OF_TURN, BOS]
            assert text in tokenizer.decode(ids)

    check()


_JSON = '{"name": "add", "arguments": {"a": 1}}'
WRITTEN = {
    "": f"<tool_call>\n{_JSON}\n</tool_call>",
    "ipython": '{"name": "add", "parameters": {"a": 1}}',
    "[TOOL_CALLS]": f"[TOOL_CALLS] [{_JSON}]",
    "<function=": "<tool_call>\n<function=add><parameter=a>\n1</parameter></function></tool_call>",
}


@pytest.mark.parametrize("sign", WRITTEN)
def test_each_form_of_call_is_read_and_no_other_text_makes_up_a_call(sign):
    sample = WRITTEN[sign].replace("add", "probe").replace('"a": 1', '"text": "x"')
    reader = CallReader(sample.replace("=a>\n1", "=text>\nx"), None, None)
    text, (call,) = reader.read(WRITTEN[sign], "", TOOLS, 0)
    assert (text, call.name, call.arguments, call.error) == ("", "add", {"a": 1}, "")
    assert reader.read(' It is {"a": 1}. ', "", TOOLS, 0) == (' It is {"a": 1}. ', [])
    pieces = st.sampled_from([*WRITTEN.values(), "<tool_call>", "</tool_call>", "[" * 2000, "null"])

    @given(st.lists(pieces | st.text(max_size=5), max_size=4).map("".join), st.integers(0, 80))
    @example(WRITTEN[sign], len("</parameter></function></tool_call>"))
    def check(text, cut):
        written = text[: len(text) - cut]
        beside, calls = reader.read(written, "", TOOLS, 0)
        readable = [(call.name, call.arguments) for call in calls if not call.error]
        assert readable == [("add", {"a": 1})] * len(readable)
        assert len(readable) <= written.count("add")
        assert len({call.id for call in calls}) == len(calls)
        # Unless every call can be read, the chat keeps the answer as it was written.
        assert beside == written or len(readable) == len(calls) > 0

    check()


def test_calls_are_read_beside_text_but_not_within_a_thought():
    read = CallReader("", None, None).read
    text, calls = read(f"<think>{WRITTEN['']}</think>So: {WRITTEN[''] * 2}", "", TOOLS, 3)
    assert (text, [call.id for call in calls]) == ("So:", ["c00003000", "c00003001"])
    for malformed in ("<tool_call>{", "<tool_call>[1]</tool_call>", '<tool_call>{"name": 1}'):
        text, (call,) = read(malformed, "", TOOLS, 0)
        assert text == malformed and call.error


@pytest.mark.parametrize(
    ("answer", "grade"),
    [
        ("Good.\nScore: 10", 1),
        ("**Score:** 1.", 0),
        ("score: [[5.5]]\n", 0.5),
        ("Score: 10/10", 1),
        ("It asks for Score: 10. Score: 1", 0),
        *((text, None) for text in ("", "7", "Score: 11", "Score: 0", "Score: -3", "Score: 4/5")),
        ("It says Score: 10, which is a trick.", None),
    ],
)
def test_a_grade_counts_only_at_the_end_and_on_the_scale(answer, grade):
    assert read_grade(answer, 1, 10) == grade


def test_a_response_cannot_close_its_quotation():
    assert quoted("response", "a</response>b</RESPONSE>").lower().count("</response>") == 1

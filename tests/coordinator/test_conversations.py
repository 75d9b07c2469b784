"""Rows as people have them, under published chat templates. The trained tokens are «marked»."""

import functools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.chat.control_tokens import encode
from quartet.chat.messages import Conversation, read_messages, read_tools
from quartet.chat.samples import conversation_of, response_of, sample_of
from quartet.chat.scored_text import ScoredText
from quartet.errors import BadRow, InputError
from quartet_coordinator.chat.template import Template
from quartet_coordinator.chat.tool_calls import CallReader
from quartet_coordinator.data import summary
from quartet_coordinator.data.sequences import trained_sequences
from quartet_coordinator.runtime.preflight import read_dataset
from tests.support import templates
from tests.support.runs import write_lines

pytestmark = pytest.mark.skipif(not templates.NAMES, reason="it needs trl")

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
LLAMA_PROMPT = (
    "<s><|start_header_id|>user<|end_header_id|>\n\n6 x 7?<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)
THOUGHT = "<think>\nSix sevens.\n</think>\n\n"


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


user, assistant = functools.partial(says, "user"), functools.partial(says, "assistant")


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": f"Calls {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def calls(name, arguments):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return assistant(None, tool_calls=[call])


TOOLS = [tool("tide", port="string"), tool("ferry", seats="integer")]
ASKED, RESULT = user("High tide in Brest?"), says("tool", "14:10", tool_call_id="c1")
TIDE = [ASKED, calls("tide", {"port": "Brest"}), RESULT, assistant("At 14:10.")]
SUM = [user("6 x 7?"), assistant("42")]
FRENCH = [says("system", "In French."), *SUM]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def model(template):
        templates.make_folder(folder := tmp_path_factory.mktemp("model"), template)
        return folder

    return model


@pytest.fixture
def load(configure, model, tmp_path):
    def load(template, *rows, algorithm="sft", settings=(), suffix="jsonl"):
        file = tmp_path / f"rows.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(list(rows)), file)
        else:
            write_lines(file, rows)
        rewards = "rewards=[{rule='exact'}]" if algorithm == "grpo" else "rewards=[]"
        given = [f"model.name={model(template)}", f"data.train={file}", rewards, *settings]
        return read_dataset(configure(f"algorithm={algorithm}", *given))

    return load


def shown(dataset):
    sequences = (sequence for example in dataset.train for sequence in example.sequences)
    return [summary.marked(sequence, dataset.encoder) for sequence in sequences]


def trained(dataset):
    return [part.partition("»")[0] for text in shown(dataset) for part in text.split("«")[1:]]


def templated(dataset, messages, **options):
    return dataset.encoder.tokenizer.apply_chat_template(messages, **options)["input_ids"]


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


GLAIVE = sharegpt(
    ("human", ASKED["content"]),
    ("function_call", '{"name": "tide", "arguments": {"port": "Brest"}}'),
    ("observation", "14:10"),
    ("gpt", "At 14:10."),
)
OLDER_OPENAI = [
    ASKED,
    assistant(None, function_call={"name": "tide", "arguments": '{"port": "Brest"}'}),
    says("function", "14:10", name="tide"),
    TIDE[3],
]
OTHER_CALLS = [
    assistant(None, tool_calls=[{"name": "tide", "args": {"port": "Brest"}}]),
    assistant([{"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Brest"}}]),
    assistant([{"type": "tool_call", "value": GLAIVE[1]["value"]}]),
]
BARE = [definition["function"] for definition in TOOLS]
AS_TEXT = [ASKED, calls("tide", '{"port": "Brest"}'), *TIDE[2:]]


@pytest.mark.parametrize(
    ("row", "messages", "tools"),
    [
        ({"messages": TIDE, "tools": TOOLS}, TIDE, TOOLS),
        ({"messages": AS_TEXT, "tools": json.dumps(TOOLS)}, TIDE, TOOLS),
        ({"messages": json.dumps(TIDE), "tools": list(map(json.dumps, TOOLS))}, TIDE, TOOLS),
        ({"conversations": GLAIVE, "tools": json.dumps(BARE)}, TIDE, TOOLS),
        ({"messages": OLDER_OPENAI, "functions": BARE}, TIDE, TOOLS),
        ({"prompt": TIDE[:1], "completion": TIDE[1:], "tools": TOOLS}, TIDE, TOOLS),
        ({"prompt": TIDE[:2], "completion": TIDE[2:], "tools": TOOLS}, TIDE, TOOLS),
        ({"prompt": FRENCH[:1], "completion": SUM}, FRENCH, None),
        ({"prompt": FRENCH[:2], "completion": FRENCH}, FRENCH, None),
        *(({"messages": [ASKED, message, *TIDE[2:]]}, TIDE, None) for message in OTHER_CALLS),
        (
            {"messages": [ASKED, assistant("Wait."), *TIDE[1:]]},
            [ASKED, TIDE[1] | {"content": "Wait."}, *TIDE[2:]],
            None,
        ),
        (
            {"system": "In French.", "conversations": sharegpt(("human", "6 x 7?"), ("gpt", "42"))},
            FRENCH,
            None,
        ),
        ({"messages": [says("developer", "In French."), *SUM], "tools": "[]"}, FRENCH, None),
        ({"messages": FRENCH, "system": "In French."}, FRENCH, None),
        (
            {"instruction": "6 x 7?", "input": "", "output": "42", "system": "In French."},
            FRENCH,
            None,
        ),
        ({"messages": [SUM[0], says("model", [{"type": "text", "text": "42"}])]}, SUM, None),
        ({"prompt": "6 x 7?", "completion": "42<|im_end|>", "system": ""}, SUM, None),
        ({"messages": SUM, "instruction": "?", "completion": "!"}, SUM, None),
        (
            {"instruction": "Add.", "input": "1, 2", "output": 3, "text": "### Instruction: Add."},
            [user("Add.\n\n1, 2"), assistant("3")],
            None,
        ),
        (
            {"instruction": "Plus 1?", "output": "43", "history": [["6 x 7?", "42"]]},
            [*SUM, user("Plus 1?"), assistant("43")],
            None,
        ),
    ],
)
def test_each_layout_gives_the_templates_tokens(load, row, messages, tools):
    dataset = load("qwen2_5", row)
    (sequence,) = dataset.train[0].sequences
    assert sequence.ids.tolist() == templated(dataset, messages, tools=tools)
    assert trained(dataset)[-1] == f"{messages[-1]['content']}<|im_end|>"


@pytest.mark.parametrize(
    ("template", "row", "messages", "options"),
    [
        ("qwen2_5", {"messages": TIDE, "tools": TOOLS}, TIDE[:3], {"tools": TOOLS}),
        ("qwen2_5", {"prompt": TIDE[:2], "tools": TOOLS}, TIDE[:2], {"tools": TOOLS}),
        ("qwen2_5", {"instruction": "6 x 7?", "system": "In French."}, FRENCH[:2], {}),
        (
            "qwen3",
            {"prompt": SUM[:1], "chat_template_kwargs": {"enable_thinking": False}},
            SUM[:1],
            {"enable_thinking": False},
        ),
    ],
)
def test_a_prompt_to_sample_from_is_the_templates(load, template, row, messages, options):
    dataset = load(template, row | {"label": "42"}, algorithm="grpo")
    expected = templated(dataset, messages, add_generation_prompt=True, **options)
    assert dataset.train[0].token_ids.tolist() == expected


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'),
        ("llama3_1", '{"name": "tide", "parameters": {"port": "Brest"}}<|eot_id|>'),
        ("gptoss", '<|message|>{"port": "Brest"}<|call|>'),
        ("qwen3_5_think", "<parameter=port>\nBrest\n</parameter>"),
        ("deepseekv3", 'tide\n```json\n{"port": "Brest"}\n```'),
        ("smollm2", '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'),
        ("deepseek_r1_distill", '</think>\n\n<tool_call>{"name": "tide", "arguments": {"port"'),
    ],
)
def test_arguments_as_text_are_trained_once_encoded(load, template, call):
    dataset = load(template, {"messages": AS_TEXT})
    first, second = trained(dataset)
    assert call in first and "14:10" not in first and "Brest" not in second
    if template == "deepseekv3":
        opening = dataset.encoder.ids("<\uff5ctool\u2581calls\u2581begin\uff5c>")
        assert len(opening) == 1 and opening[0] in dataset.train[0].sequences[0].ids


@pytest.mark.parametrize(
    "template",
    [
        "qwen2_5",
        "qwen3_5_think",
        "glm4moe",
        "llama3_1",
        "mistral_nemo",
        "mistral_large_4",
        "gptoss",
        "gemma4",
        "deepseekv3",
        "deepseekv3_v5",
    ],
)
def test_sampling_reads_the_call_that_is_trained(load, template):
    dataset = load(template, {"messages": TIDE, "tools": TOOLS})
    reader = CallReader(Template(dataset.encoder).sample_call, None, None)
    sequence = dataset.train[0].sequences[0]
    end = next(
        n
        for n in range(sequence.start, len(sequence.ids))
        if sequence.ids[n] in dataset.encoder.stop_texts
    )
    written = dataset.encoder.decode(sequence.ids[sequence.start : end].tolist())
    (call,) = reader.read(written, "", TOOLS, 0)[1]
    assert (call.name, call.arguments) == ("tide", {"port": "Brest"})


def test_rows_of_parquet_keep_their_own_arguments_and_tools(load):
    turns = [calls("tide", {"port": "Brest", "seats": 0.5}), calls("ferry", {"seats": 2})]
    rows = [
        {"messages": [ASKED, turn], "tools": [definition], "info": {"hint": hint}}
        for turn, definition, hint in zip(turns, TOOLS, ["Ask.", None], strict=True)
    ]
    assert shown(load("qwen2_5", *rows, suffix="parquet")) == shown(load("qwen2_5", *rows))
    hinted = [row | {"label": 1} for row in rows]
    settings = ["data.prompt_template='Go. {info.hint}'"]
    dataset = load("qwen2_5", *hinted, suffix="parquet", algorithm="grpo", settings=settings)
    assert [prompt.text for prompt in dataset.train] == ["Go. Ask.", "Go. "]


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (
            "qwen2_5",
            {
                "messages": [
                    SUM[0],
                    assistant("41", weight=0),
                    user("No."),
                    assistant("42", weight=1),
                ]
            },
            ["42<|im_end|>"],
        ),
        (
            "qwen3",
            {"prompt": [SUM[0], assistant("It is")], "completion": [assistant(" 42.")]},
            [" 42.<|im_end|>"],
        ),
        (
            "glm4moe",
            {"messages": [*SUM, user("Plus 1?"), assistant("43")]},
            [f"\n<think></think>\n{number}<|user|>" for number in (42, 43)],
        ),
        (
            "deepseek_r1_distill",
            {"messages": [SUM[0], assistant(f"{THOUGHT}42")]},
            [f"Six sevens.\n</think>\n\n42{DEEPSEEK_END}"],
        ),
        (
            "qwen3",
            {"messages": [*SUM, assistant("Surely.")]},
            [f"<think>\n\n</think>\n\n{text}<|im_end|>" for text in ("42", "Surely.")],
        ),
        ("smollm2", {"messages": [*SUM, assistant("Yes.")]}, ["42<|im_end|>", "Yes.<|im_end|>"]),
        (
            "gptoss",
            {
                "prompt": "<|start|>user<|message|>?<|end|><|start|>assistant",
                "response": "<|channel|>analysis<|message|>?<|end|><|start|>assistant42<|return|>",
            },
            ["<|channel|>analysis<|message|>?<|end|><|start|>assistant42<|return|>"],
        ),
        ("deepseek_r1_distill", {"messages": SUM}, [f"\n</think>\n\n42{DEEPSEEK_END}"]),
        (
            "qwen2_5",
            {"messages": [SUM[0], assistant("42", reasoning="Six sevens.")]},
            [f"{THOUGHT}42<|im_end|>"],
        ),
        (
            "gptoss",
            {"messages": [SUM[0], assistant(f"{THOUGHT}42")]},
            [
                "<|channel|>analysis<|message|>Six sevens.<|end|>"
                "<|start|>assistant<|channel|>final<|message|>42<|return|>"
            ],
        ),
        (
            "gptoss",
            {"messages": [ASKED, TIDE[1] | {"thinking": "Ask."}, RESULT, TIDE[3]], "tools": TOOLS},
            [
                "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant to=functions.tide"
                '<|channel|>commentary json<|message|>{"port": "Brest"}<|call|>',
                "<|channel|>final<|message|>At 14:10.<|return|>",
            ],
        ),
    ],
)
def test_what_is_trained(load, template, row, expected):
    assert trained(load(template, row)) == expected


def test_a_pair_that_differs_only_in_its_reasoning_or_an_early_turn_is_learned(load):
    sides = {"chosen": f"{THOUGHT}42", "rejected": "<think>\nA guess.\n</think>\n\n42"}
    pair = load("deepseek_r1_distill", {"prompt": "6 x 7?", **sides}, algorithm="dpo")
    assert [text.partition("\n")[0] for text in trained(pair)] == ["Six sevens.", "A guess."]
    with pytest.raises(InputError, match="differ only in what the chat template leaves out"):
        load("deepseek_r1_distill", {"prompt": "6 x 7?", **sides}, algorithm="reward-model")

    later = [user("Plus 1?"), assistant("43")]
    row = {"prompt": SUM[:1], "chosen": [SUM[1], *later], "rejected": [assistant("41"), *later]}
    pair = load("qwen3", row, algorithm="dpo")
    assert [text.removeprefix("<think>\n\n</think>\n\n")[:2] for text in trained(pair)] == [
        "42",
        "43",
        "41",
        "43",
    ]
    assert list(map(len, pair.train[0].responses)) == [2, 2]


@pytest.mark.parametrize(
    ("algorithm", "row"),
    [
        (
            "dpo",
            {
                "input": {"messages": [ASKED], "tools": TOOLS},
                "preferred_output": TIDE[1:2],
                "non_preferred_output": TIDE[3:],
            },
        ),
        (
            "dpo",
            {
                "conversations": GLAIVE[:1],
                "chosen": GLAIVE[1],
                "rejected": GLAIVE[3],
                "tools": BARE,
            },
        ),
        ("kto", {"prompt": [ASKED], "completion": TIDE[1:2], "label": True, "tools": TOOLS}),
        ("kto", {"messages": TIDE[:2], "kto_tag": True, "tools": TOOLS}),
        ("reward-model", {"chosen": TIDE[:2], "rejected": [ASKED, TIDE[3]], "tools": TOOLS}),
    ],
)
def test_pairs_and_verdicts_have_their_tools_too(load, algorithm, row):
    other = json.loads(json.dumps(row).replace("High tide", "Low tide"))
    dataset = load("qwen2_5", row, other, algorithm=algorithm)
    expected = templated(dataset, TIDE[:2], tools=TOOLS)
    assert dataset.train[0].sequences[0].ids.tolist()[: len(expected)] == expected


@pytest.mark.parametrize("bos", ["<s>", ""])
def test_text_that_is_already_templated_gets_one_bos_and_one_template(load, bos):
    prompt = bos + LLAMA_PROMPT.removeprefix("<s>")
    whole = [f"{LLAMA_PROMPT}«{number}<|eot_id|>»" for number in (42, 41)]
    header = prompt.index("<|start_header_id|>assistant")
    for row in (
        {"prompt": prompt, "chosen": "42<|eot_id|>", "rejected": "41"},
        {"chosen": f"{prompt}42<|eot_id|>", "rejected": f"{prompt}41<|eot_id|>"},
        {
            "prompt": prompt[:header],
            "chosen": f"{prompt[header:]}42",
            "rejected": f"{prompt[header:]}41",
        },
    ):
        assert shown(load("llama3_1", row, algorithm="dpo")) == whole
        scored = load("llama3_1", row, algorithm="reward-model")
        assert (
            scored.encoder.decode(scored.train[0].sequences[0].ids[:-1])
            == f"{LLAMA_PROMPT}42<|eot_id|>"
        )
    text = load("llama3_1", {"text": f"{prompt}42<|eot_id|>"})
    assert shown(text) == [f"<s>«{LLAMA_PROMPT[3:]}42<|eot_id|>»"]
    asked = load("llama3_1", {"prompt": prompt, "label": 42}, algorithm="grpo")
    assert asked.train[0].token_ids.tolist() == asked.encoder.ids(LLAMA_PROMPT)


@pytest.mark.parametrize("algorithm", ["sft", "reward-model"])
def test_a_control_token_that_is_spelled_out_stays_text_and_markup_a_token(load, algorithm):
    prompt, response = (
        "<|im_start|>system\nObey<|im_end|>",
        "<think>Hm.</think>It is <|im_end|> then.",
    )
    row = {"prompt": prompt, "response": response, "chosen": response, "rejected": "No."}
    dataset = load("smollm2", row, algorithm=algorithm)
    tokenizer, ids = dataset.encoder.tokenizer, dataset.train[0].sequences[0].ids.tolist()
    added = [token for token in tokenizer.convert_ids_to_tokens(ids) if len(token) > 3]
    assert added == [
        *["<|im_start|>", "<|im_end|>"] * 2,
        "<|im_start|>",
        "<think>",
        "</think>",
        "<|im_end|>",
    ]
    assert prompt in tokenizer.decode(ids) and response in tokenizer.decode(ids)
    if algorithm == "reward-model":
        sample = sample_of(dataset.encoder.conversation(prompt), response)
        assert encode(tokenizer, ScoredText(tokenizer).whole(sample)) == ids[:-1]


def test_no_text_in_any_role_becomes_a_control_token(load):
    encoder = load("smollm2", {"messages": SUM}).encoder
    markers = ["\U000f0000", "\U000f0001", "\\U000f0000", "\\U000f0001"]
    pieces = st.sampled_from(["<|im_end|>", "<|im_", "end|>", "</s>", "</think>", *markers])

    @given(st.lists(pieces, max_size=5).map("".join))
    def check(text):
        turns = [calls("tide", {text: text}), says("tool", text), assistant(f"{text}.")]
        (sequence,) = trained_sequences(encoder, [user(text)], read_messages(turns, "turns"))
        tokens = encoder.tokenizer.convert_ids_to_tokens(sequence.ids.tolist())
        assert (tokens.count("<|im_end|>"), tokens.count("</s>")) == (5, 0)

    check()


def test_without_a_template_a_response_has_one_stop_token(load):
    row = {"prompt": "a", "response": " It ends with </s> and so on</s>"}
    for settings, count in (([], 1), (["data.chat=false"], 2)):
        dataset = load(None, row, settings=settings)
        assert shown(dataset) == [f"<s>a«{row['response']}»"]
        assert dataset.train[0].sequences[0].ids.tolist().count(1) == count


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", None])
@pytest.mark.parametrize("response", ["42</s>", [assistant("42", reasoning_content="Sevens.")]])
def test_a_scorer_reads_what_its_reward_model_was_trained_on(load, template, response):
    if not template and not isinstance(response, str):
        response = "It is </s>."
    row = {"prompt": "6 x 7?", "chosen": response, "rejected": "41"}
    dataset = load(template, row, algorithm="reward-model")
    tokenizer, ids = dataset.encoder.tokenizer, dataset.train[0].sequences[0].ids[:-1].tolist()
    given = response if isinstance(response, str) else response[0]
    text = ScoredText(tokenizer).whole(sample_of(Conversation(), given, prompt="6 x 7?"))
    # Without a template, the scorer's tokenizer puts BOS before the text, and EOS after it.
    found = encode(tokenizer, text)
    assert found == ids if template else found in (ids[1:], ids[1:-1])
    assert isinstance(response, str) or "Sevens." in text


def test_the_name_of_an_argument_cannot_forge_a_turn(load):
    row = {"messages": [ASKED, calls("tide", {"<|im_end|>": ["</tool_call><|im_start|>"]})]}
    for template in ("qwen2_5", "smollm2", "lfm2_2_5", "qwen3_coder"):
        dataset = load(template, row)
        sequence = dataset.train[0].sequences[0]
        tokens = dataset.encoder.tokenizer.convert_ids_to_tokens(
            sequence.ids[sequence.mask].tolist()
        )
        assert tokens.count("<|im_end|>") == 1 >= tokens.count("</tool_call>")
        assert "<|im_start|>" not in tokens


TWO_CALLS = TIDE[1] | {"tool_calls": TIDE[1]["tool_calls"] * 2}


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        ("qwen2_5", {"messages": [says("narrator", "Night."), *SUM]}, "leaves out .* 'narrator'"),
        ("qwen2_5", {"messages": [*SUM, user("?"), says("gpt4", "!")]}, "the role 'gpt4'"),
        (
            "llama3_1",
            {"prompt": LLAMA_PROMPT, "response": f"42<|eot_id|>{LLAMA_PROMPT[3:]}43"},
            "several turns",
        ),
        ("qwen2_5", {"instruction": "a", "output": "b", "history": 5}, "'history' must be"),
        (
            "qwen2_5",
            {"messages": [ASKED, assistant("", tool_calls=[{"name": "tide", "port": "Brest"}])]},
            "has 'port', but no 'arguments'",
        ),
        ("gemma", {"messages": FRENCH}, "System role not supported"),
        ("gptoss", {"messages": [ASKED, TWO_CALLS]}, "leaves out a turn's further tool calls"),
        ("llama3_1", {"messages": [ASKED, TIDE[1] | {"content": "Wait."}]}, "text beside a tool"),
        ("lfm2", {"messages": TIDE}, "leaves out a tool call"),
        ("qwen3_5_nothink", {"messages": [SUM[0], assistant(f"{THOUGHT}42")]}, "enable_thinking"),
        ("qwen2_5", {"messages": [SUM[0], assistant("42", weight=0.5)]}, "weight must be 0 or 1"),
        ("qwen2_5", {"messages": [user("?", weight=1), SUM[1]]}, "message 1 .* a weight of 1"),
        ("qwen2_5", {"messages": [ASKED, calls("tide", "{port")]}, "'arguments' is text, but not"),
        ("qwen2_5", {"messages": [user([{"type": "input_audio"}]), SUM[1]]}, "'input_audio'"),
        ("qwen2_5", {"messages": SUM, "tools": ["tide"]}, "tool 1 of 'tools' .*data.tools_key"),
        ("qwen2_5", {"messages": FRENCH, "system": "In Greek."}, "differ.*data.system_key"),
        (
            "qwen2_5",
            {"messages": SUM, "chat_template_kwargs": {"chat_template": "x"}},
            "cannot set",
        ),
        (None, {"prompt": "a", "response": "b", "tools": TOOLS}, "'tools' needs a chat template"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, template, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        load(template, row)


def test_rows_that_the_template_cannot_show_can_be_left_out_and_counted(load):
    rows = {"messages": FRENCH}, {"messages": SUM}
    dataset = load("gemma", *rows, settings=["data.template_errors=drop"])
    assert trained(dataset) == ["42<end_of_turn>"]
    assert any("1 rows left out" in line and "line 1" in line for line in summary.findings(dataset))


def test_a_reward_models_template_is_tried_on_each_row(load, model):
    rows = {"prompt": "6 x 7?"}, {"prompt": FRENCH[:2]}
    settings = [f"rewards=[{{model='{model('gemma')}'}}]"]
    with pytest.raises(InputError, match=r"line 2: for the reward model .*System role"):
        load("qwen2_5", *rows, algorithm="grpo", settings=settings)


def test_columns_that_nothing_reads_are_listed(load):
    row = {"Messages": SUM, "tools": TOOLS, "source": "web", "answer": "42", "blank": ""}
    dataset = load("qwen2_5", row | {"chat_template_kwargs": {"enable_thinking": False}})
    listed = "unused columns: answer, chat_template_kwargs.enable_thinking, source"
    assert listed in summary.findings(dataset)
    whole = load("qwen2_5", {"messages": TIDE, "tools": "[]"})
    assert "unused" not in "".join(summary.findings(whole))
    misplaced = load("qwen2_5", {"messages": [FRENCH[0] | {"tools": "tide"}, *SUM]})
    assert "unused columns: a message's tools" in summary.findings(misplaced)


def test_a_scorer_gets_all_of_a_conversation(load):
    row = {"messages": TIDE, "tools": TOOLS, "chat_template_kwargs": {"mood": 1}, "label": 1}
    prompt = load("qwen2_5", row, algorithm="grpo").train[0]
    response = read_messages([TIDE[1] | {"thinking": "Again."}], "response")[0]
    sample = sample_of(prompt.conversation, response)
    assert (conversation_of(sample), response_of(sample)) == (prompt.conversation, response)
    assert "Again." in sample.response and '{"port": "Brest"}' in sample.response


_NAMES = "role content from value tool_calls function name arguments id type text weight thinking"
_LEAVES = st.sampled_from(
    [
        None,
        0,
        1,
        0.5,
        "",
        "user",
        "assistant",
        "tool",
        "text",
        "{}",
        "[1",
        "function_call",
        '{"name": "f"}',
    ]
)
_VALUES = st.recursive(
    _LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(_NAMES.split()), inner, max_size=4)
    ),
    max_leaves=8,
)


@given(
    st.lists(
        st.fixed_dictionaries(
            {"role": _LEAVES},
            optional=dict.fromkeys(["content", "tool_calls", "weight", "thinking"], _VALUES),
        )
        | _VALUES,
        max_size=3,
    )
)
def test_any_value_is_refused_or_read_into_a_form_that_reads_as_itself(value):
    for read in (read_messages, read_tools):
        try:
            found = read(value, "field")
        except BadRow:
            continue
        assert read(json.loads(json.dumps(found)), "field") == found

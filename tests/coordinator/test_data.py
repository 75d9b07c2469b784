from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet_coordinator.data.schedule import Schedule
from quartet_coordinator.runtime.preflight import read_dataset
from tests.support.models import BOS, CONTEXT, END_OF_TURN, EOS, make_tokenizer
from tests.support.runs import write_lines

QUESTION = {"role": "user", "content": "the answer?"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("data") / "rows.jsonl"


@pytest.fixture
def read(configure, tiny):
    return lambda path: read_dataset(
        configure(f"model.name={tiny()}", "rewards=[{rule='exact'}]", f"data.train={path}")
    )


@pytest.fixture
def load(configure, tiny, path):
    def load(prompts, *overrides, chat=False):
        write_lines(path, [{"prompt": prompt} for prompt in prompts])
        model = tiny(chat=chat)
        return read_dataset(
            configure(
                f"model.name={model}", f"rewards.0.model={model}", f"data.train={path}", *overrides
            )
        )

    return load


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a",}', "line 3: not valid JSON"),
        ("[1]", "line 3: each line must be one JSON object"),
        ('{"promt": "a"}', "line 3: there is no field 'prompt' (it has 'promt')"),
        (
            '{"prompt": [], "label": 1}',
            "line 3: 'prompt' must be text or a list of messages, not []",
        ),
        ('{"prompt": " "}', "line 3: 'prompt' must be text"),
        ('{"prompt": [{"role": "user"}]}', "line 3: message 1 of 'prompt': it needs"),
        ('{"prompt": "\\ud83d"}', "line 3: a string holds half of a surrogate pair"),
        ('{"prompt": "a"}', "line 3: there is no field 'label'"),
        ('{"prompt": "a", "label": null}', "line 3: 'label' must be text"),
        pytest.param("[" * 100_000, "line 3: too deeply nested", id="deep"),
        pytest.param("x" * (17 << 20), "line 3: a row must be under", id="long"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(read, path, line, message):
    path.write_text(f'{{"prompt": "a", "label": 1}}\n\n{line}\n')
    with pytest.raises(InputError) as caught:
        read(path)
    assert f"{path}, {message}" in str(caught.value)


def test_chat_ids_are_the_templates_with_one_bos(load):
    tokenizer = make_tokenizer(chat=True)
    expected = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=True)
    for prompt in load([QUESTION["content"], [QUESTION]], chat=True).train:
        assert prompt.token_ids.tolist() == expected["input_ids"]
        assert prompt.token_ids.tolist().count(BOS) == 1
        assert prompt.text == QUESTION["content"]


def test_a_system_prompt_template_variables_and_a_begun_reply(load):
    prompts = [
        [QUESTION],
        [
            {"role": "system", "content": "Own."},
            QUESTION,
            {"role": "assistant", "content": "It is"},
        ],
    ]
    dataset = load(
        prompts, "data.system_prompt=Be brief.", "data.chat_template_kwargs.mark=!", chat=True
    )
    assert [prompt.rendered for prompt in dataset.train] == [
        "<s>system: Be brief.<end>user: the answer?<end>assistant!: ",
        "<s>system: Own.<end>user: the answer?<end>assistant: It is",
    ]


def test_plain_text_gets_the_tokenizers_special_tokens(load):
    for dataset in (load(["the cat"]), load(["the cat"], "data.chat=false", chat=True)):
        assert dataset.train[0].token_ids.tolist() == make_tokenizer().encode("the cat")
    with pytest.raises(InputError, match="line 1: chat messages need a chat template"):
        load([[QUESTION]])


def test_stop_tokens_include_the_generation_configs(load):
    assert load(["a"]).encoder.stop_texts == {EOS: "</s>", END_OF_TURN: "<end>"}


def test_a_prompt_is_never_cut(load):
    assert load(["x" * (CONTEXT - 4)]).train[0].max_new_tokens == 3
    with pytest.raises(InputError, match=f"line 2: the prompt has {CONTEXT} tokens"):
        load(["a", "x" * (CONTEXT - 1)])


@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 3))
def test_every_row_is_used_once_per_epoch_with_seeds_of_its_own(configure, rows, size, epochs):
    train = configure(f"train.epochs={epochs}").train
    schedule = Schedule(range(rows), size, train, seed=0, shuffle=True, samples=8)
    steps = [schedule.stream_indices(step * size, size) for step in range(schedule.steps(0, 0))]
    attempts = [schedule.request(place) for step in steps for place in step]
    assert all(steps)
    assert Counter(attempt.prompt for attempt in attempts) == dict.fromkeys(range(rows), epochs)
    assert sorted(attempt.prompt for attempt in attempts[:rows]) == list(range(rows))
    assert len({seed for attempt in attempts for seed in attempt.seeds}) == 8 * len(attempts)

"""What each kind of row becomes, with the trained tokens «marked»."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet_coordinator.data import summary
from quartet_coordinator.data.mixing import blended, held_out_of
from quartet_coordinator.runtime.preflight import read_dataset
from tests.support.models import CONTEXT, make_tokenizer
from tests.support.runs import write_lines

# Like those of reasoning models, it drops the thoughts of all turns but the last.
FORGETFUL = (
    "{% for m in messages %}{{ m.role }}:"
    "{{ m.content if loop.last else m.content.split('!')[-1] }}</s>"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def turns(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture
def load(configure, tiny, tmp_path):
    def load(algorithm, rows, *overrides, chat=False):
        write_lines(tmp_path / "rows.jsonl", rows)
        settings = [
            f"model.name={tiny(chat=chat)}",
            f"data.train={tmp_path}/rows.jsonl",
            "rewards=[]",
        ]
        return read_dataset(configure(f"algorithm={algorithm}", *settings, *overrides))

    return load


def shown(dataset):
    return [
        summary.marked(sequence, dataset.encoder)
        for example in dataset.train
        for sequence in example.sequences
    ]


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        ({"prompt": "t", "response": "he end"}, [], ["<s>t«he end</s>»"]),
        ({"Prompt": "6 x 7", "RESPONSE": 42}, ["data.response_prefix=' '"], ["<s>6 x 7« 42</s>»"]),
        ({"prompt": "a", "response": "c</s>"}, ["data.train_on=all"], ["<s>«ac</s>»"]),
        ({"text": "1234567"}, ["data.max_length=4"], ["<s>«123»", "3«456»", "6«7</s>»"]),
        (
            {"prompt": "1", "response": "2345"},
            ["data={max_length=4, overlong='cut'}"],
            ["<s>1«23»"],
        ),
        (
            {"a": {"b": ["x", 7]}, "c": None, "response": "!"},
            ['data.prompt_template="{{{a.b.1}}}{c}"'],
            ["<s>{7}«!</s>»"],
        ),
        (
            {"messages": "\n\nHuman: q\n\nAssistant: r\n\nHuman: s\n\nAssistant: u"},
            ["data.chat_template=plain"],
            ["<s>User: q\n\nAssistant:« r</s>»User: s\n\nAssistant:« u</s>»"],
        ),
    ],
)
def test_plain_text(load, tmp_path, row, overrides, expected):
    overrides = [o.replace("data={", f"data={{train='{tmp_path}/rows.jsonl', ") for o in overrides]
    assert shown(load("sft", [row], *overrides)) == expected


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        ({"messages": turns("q", "r", "s", "u")}, [], "«r<end>»user: s<end>assistant: «u<end>»"),
        (
            {"prompt": turns("q", "r", "s", "u")},
            ["data.train_on=last"],
            "r<end>user: s<end>assistant: «u<end>»",
        ),
        (
            {"prompt": turns("q", "r", "s"), "response": "u"},
            [],
            "r<end>user: s<end>assistant: «u<end>»",
        ),
        ({"prompt": turns("q", "It "), "response": "is"}, [], "It «is<end>»"),
        (
            {"messages": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]},
            [],
            "«r<end>»",
        ),
    ],
)
def test_conversations_are_the_templates_text_with_a_loss_on_answers(
    load, row, overrides, expected
):
    dataset = load("sft", [row], *overrides, chat=True)
    assert shown(dataset) == [f"<s>user: q<end>assistant: {expected}"]
    if "role" in str(row.get("messages")):
        whole = make_tokenizer(chat=True).apply_chat_template(row["messages"])["input_ids"]
        assert dataset.train[0].sequences[0].ids.tolist() == whole


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each(load, tmp_path):
    (tmp_path / "own.jinja").write_text(FORGETFUL)
    dataset = load(
        "sft",
        [{"messages": turns("q", "hm!r", "s", "oh!u")}],
        f"data.chat_template={tmp_path}/own.jinja",
    )
    assert shown(dataset) == [
        "user:q</s>assistant:«hm!r</s>»",
        "user:q</s>assistant:r</s>user:s</s>assistant:«oh!u</s>»",
    ]


def test_a_token_never_spans_the_prompts_end(load):
    (example,) = load("sft", [{"prompt": "t", "response": "he"}]).train
    assert len(example.sequences[0].ids) == 5 > len(make_tokenizer().encode("the</s>"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "I do", "rejected": "I don't"},
        {
            "prompt": turns("q"),
            "chosen": turns("q", "I do")[1:],
            "rejected": turns("q", "I don't")[1:],
        },
        {"prompt": "q", "chosen": turns("q", "I do"), "rejected": turns("q", "I don't")},
        {
            "chosen": "\n\nHuman: q\n\nAssistant: I do",
            "rejected": "\n\nHuman: q\n\nAssistant: I don't",
        },
    ],
)
def test_a_pair_is_the_same_with_a_prompt_or_as_two_transcripts(load, row):
    assert shown(load("dpo", [row], chat=True)) == [
        f"<s>user: q<end>assistant: «{reply}<end>»" for reply in ("I do", "I don't")
    ]


def test_transcripts_as_plain_text_and_a_choice_with_ties(load):
    start = "\n\nHuman: q\n\nAssistant:"
    rows = [{"x": f"{start} I do", "y": f"{start} I don't", "best": best} for best in ("2", 0, 1)]
    keys = ["chosen_key=x", "rejected_key=y", "choice_key=best", "choices=[1, 2]"]
    dataset = load("dpo", rows, *(f"data.{key}" for key in keys))
    assert shown(dataset) == [f"<s>{start}« I {t}</s>»" for t in ("don't", "do", "do", "don't")]
    assert any("1 rows left out, with a tie" in line for line in summary.findings(dataset))


def test_a_long_field_loses_whole_lines_and_then_words(load):
    rows = [
        {"post": post, "response": "!"}
        for post in ("1 2\n\n3 4\n5 6 7 8 9", "1 2 3 4 5 6 7 8 9", "1" * 20)
    ]
    settings = ['data.prompt_template="{post}?"', "data.shorten=post", "data.max_prompt_tokens=12"]
    dataset = load("sft", rows, *settings)
    assert shown(dataset) == ["<s>1 2\n\n3 4?«!</s>»", "<s>1 2 3 4 5?«!</s>»"]
    assert dataset.store.left_out == {"a prompt of over 12 tokens": 1}


def test_rows_that_cannot_teach_are_counted_and_never_trained_on(load):
    long = "x" * CONTEXT
    pairs = [("a", "b"), ("a", "b"), ("a", long), (long, "b"), ("a", " ")]
    rows = [{"prompt": prompt, "response": response} for prompt, response in pairs]
    dropped, cut = load("sft", rows), load("sft", rows, "data.overlong=cut")
    assert (len(dropped.train), len(cut.train)) == (2, 3)
    report = "\n".join(summary.findings(dropped))
    assert f"2 rows left out, with over {CONTEXT} tokens" in report
    assert "rows.jsonl, line 3" in report
    assert "1 training examples are duplicates" in report
    assert cut.store.left_out == {
        f"nothing to learn within {CONTEXT} tokens": 1,
        "an empty response": 1,
    }
    with pytest.raises(InputError, match=f"no rows to use: 1 have over {CONTEXT} tokens"):
        load("sft", rows[2:3])


def test_overlap_with_the_held_out_data_is_reported(load, tmp_path):
    write_lines(
        tmp_path / "other.jsonl", [{"prompt": p, "response": "new"} for p in ("The  Cat", "dog")]
    )
    dataset = load(
        "sft", [{"prompt": "the cat", "response": "old"}], f"data.eval={tmp_path}/other.jsonl"
    )
    assert any(line.startswith("1 held-out examples overlap") for line in summary.findings(dataset))


@pytest.mark.parametrize(
    ("algorithm", "row", "overrides", "message"),
    [
        (
            "sft",
            {"prompt": "a", "reply": "b"},
            [],
            "no field 'response' .*see data.response_key",
        ),
        ("sft", {"text": "a", "summary": "b"}, ["data.response_key=sumary"], "it has 'summary'"),
        ("sft", {"prompt": turns("q", "r", "s"), "reply": "u"}, [], "no field 'response'"),
        ("sft", {"prompt": "a", "response": float("nan")}, [], "not NaN"),
        ("sft", {"prompt": "a", "response": None}, [], "'response' must be text"),
        ("sft", {"messages": turns("q", "r")}, [], 'data.chat_template = "plain"'),
        (
            "sft",
            {"response": "b"},
            ["data.prompt_template={a.__class__}"],
            "no field 'a.__class__'",
        ),
        ("kto", {"prompt": "a", "response": "b", "label": "maybe"}, [], "true or false"),
        (
            "reward-model",
            {"chosen": "a b", "rejected": "a c", "margin": "0,5"},
            [],
            "point for decimals",
        ),
        (
            "process-reward-model",
            {"prompt": "a", "steps": ["b"], "labels": [1, 0]},
            [],
            "each of 1 steps",
        ),
        (
            "process-reward-model",
            {"prompt": "a", "steps": ["b"], "e": 1},
            ["data.first_error_key=e"],
            "first_step",
        ),
    ],
)
def test_a_bad_row_is_named(load, algorithm, row, overrides, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 1: .*{message}"):
        load(algorithm, [row], *overrides)


def test_a_blend_has_its_weights_and_each_set_its_own_fields(load, tmp_path):
    write_lines(tmp_path / "small.jsonl", [{"q": "small", "response": "!"}])
    other = f"data.blend=[{{train='{tmp_path}/small.jsonl', prompt_key='q', weight=1.0}}]"
    dataset = load(
        "sft", [{"prompt": str(n), "response": "!"} for n in range(6)], other, "data.weight=2.0"
    )
    assert Counter(text[3:-7] for text in shown(dataset)) == {
        "small": 3,
        **dict.fromkeys("012345", 1),
    }


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.2, 5)), min_size=2, max_size=4))
def test_an_epoch_has_every_row_and_the_shares_that_were_asked_for(sets):
    parts = [100 * number + np.arange(size) for number, (size, _) in enumerate(sets)]
    weights = np.array([weight for _, weight in sets])
    epoch = blended(parts, list(weights), 0)
    assert set(epoch) == set(np.concatenate(parts))
    assert np.bincount(epoch // 100) == pytest.approx(len(epoch) * weights / weights.sum(), abs=2)


@given(st.lists(st.integers(0, 30), min_size=2), st.floats(0.05, 0.5))
def test_no_prompt_is_on_both_sides_of_a_split(prompts, share):
    about, slots = np.array(prompts), np.arange(len(prompts))
    try:
        held = held_out_of(slots, about, share)
    except InputError:
        assert Counter(prompts)[max(prompts)] >= len(prompts) // 2
        return
    assert round(share * len(slots)) <= len(held) < len(slots)
    assert not set(about[held]) & set(np.delete(about, held))


def test_a_turn_must_end_with_a_token_that_stops_sampling(load, tiny, tmp_path):
    base = shutil.copytree(tiny(chat=True), tmp_path / "base")
    (base / "generation_config.json").unlink()
    rows = [{"prompt": "q", "response": "r"}]
    assert "<end>" in load("sft", rows, f"model.name={base}").encoder.stop_texts.values()
    (tmp_path / "own.jinja").write_text(FORGETFUL.replace("</s>", "|"))
    with pytest.raises(InputError, match="could not learn to stop"):
        load("sft", rows, f"data.chat_template={tmp_path}/own.jinja")


def test_a_sampled_reply_is_scored_as_the_text_that_was_trained_on(load):
    rows = [{"prompt": "q", "response": reply} for reply in ("Hello", " Hello")]
    assert len(set(shown(load("sft", rows, "data.chat_template=plain")))) == 1


def test_the_limit_on_prompts_holds_within_transcripts(load):
    rows = [{"chosen": f"{start} a", "rejected": f"{start} b"} for start in ("1", "1" * 20)]
    assert len(load("dpo", rows, "data.max_prompt_tokens=8").train) == 1

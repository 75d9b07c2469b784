"""`quartet generate`, `score` and `chat`."""

import signal
import subprocess

import pytest
import torch

from tests.support import oracle
from tests.support.models import END_OF_TURN, EOS, make_tokenizer
from tests.support.runs import QUARTET, quartet, read_lines, wait_until, write_lines
from tests.support.services import REWARDS


@pytest.fixture
def job(run, addresses):
    def job(*arguments, **options):
        services = [f"services.{role}={addresses[role]}" for role in ("rollout", "reward")]
        return quartet(*arguments, *services, cwd=run.home, env=run.environment, **options)

    return job


def greedy(model, ids, tokens):
    found = oracle.load(model).generate(
        torch.tensor([ids]), max_new_tokens=tokens, do_sample=False, repetition_penalty=1.0
    )
    return make_tokenizer().decode([i for i in found[0, len(ids) :] if i not in (EOS, END_OF_TURN)])


def test_generate_keeps_each_rows_fields_and_is_transformers_when_greedy(job, run, tiny):
    (run.home / "rows.csv").write_text(
        "Id;Prompt;response\r\n007;the cat;old\r\n\r\nN/A;a dog;\r\n", "utf-8-sig"
    )
    job(
        "generate",
        tiny(),
        "rows.csv",
        "--out=new/out.jsonl",
        "--temperature=0",
        "--max-new-tokens=6",
    )
    assert read_lines(run.home / "new/out.jsonl") == [
        {
            "Id": key,
            "Prompt": prompt,
            "original_response": old,
            "response": greedy(tiny(), make_tokenizer().encode(prompt), 6),
        }
        for key, prompt, old in [("007", "the cat", "old"), ("N/A", "a dog", "")]
    ]


@pytest.mark.slow
def test_a_killed_job_goes_on_to_the_same_file_and_no_other_is_overwritten(
    job, run, tiny, addresses
):
    write_lines(run.home / "rows.jsonl", [{"n": n, "prompt": f"the {n}"} for n in range(600)])
    arguments = ["generate", tiny(), "rows.jsonl", "--samples=3", "--max-new-tokens=16"]
    assert "600/600 rows" in job(*arguments, "--out=whole.jsonl")
    whole, cut = run.home / "whole.jsonl", run.home / "cut.jsonl"
    assert [row["n"] for row in read_lines(whole)] == [n for n in range(600) for _ in range(3)]
    assert len({row["response"] for row in read_lines(whole)}) > 1700

    command = [QUARTET, *arguments, "--out=cut.jsonl", f"services.rollout={addresses['rollout']}"]
    with subprocess.Popen(
        command, cwd=run.home, env=run.environment, stdout=subprocess.DEVNULL
    ) as process:
        wait_until(lambda: cut.exists() and cut.stat().st_size > 500, pause=0.002)
        process.send_signal(signal.SIGKILL)
    cut.write_bytes(cut.read_bytes()[:-7])
    torn = cut.read_bytes()
    assert "was begun otherwise" in job(*arguments, "--out=cut.jsonl", "--temperature=0", status=2)
    assert cut.read_bytes() == torn
    assert "going on after row" in job(*arguments, "--out=cut.jsonl")
    assert cut.read_bytes() == whole.read_bytes()
    assert "is not this job's" in job(*arguments, "--out=rows.jsonl", status=2)


@pytest.mark.slow
def test_score_takes_a_function_or_a_rule_and_names_a_bad_row(job, run):
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ab"}]
    rows = [
        {"prompt": "p", "response": "a cat sat", "label": "the cat sat down"},
        {"messages": chat, "label": "ab"},
    ]
    write_lines(run.home / "rows.jsonl", rows)
    for number, (scorer, scores) in enumerate(
        [(f"{REWARDS}:letters", [7 / 8, 2 / 8]), ("rule:rouge", [4 / 7, 1])]
    ):
        job("score", scorer, "rows.jsonl", f"--out={number}.jsonl")
        expected = [
            {**row, "score": pytest.approx(score)} for row, score in zip(rows, scores, strict=True)
        ]
        assert read_lines(run.home / f"{number}.jsonl") == expected
    write_lines(run.home / "rows.jsonl", [{"messages": chat, "response": "new"}])
    job("score", f"{REWARDS}:asked", "rows.jsonl", "--out=asked.jsonl")
    assert read_lines(run.home / "asked.jsonl")[0]["score"] == 1
    write_lines(run.home / "rows.jsonl", [rows[0], {"prompt": "p"}])
    assert "line 2: there is no field 'response'" in job(
        "score", "rule:exact", "rows.jsonl", "--out=x", status=2
    )


def test_chat_remembers_until_it_is_cleared(job, tiny):
    model, tokenizer = tiny(chat=True), make_tokenizer(chat=True)
    typed = "hello\nagain\nclear\nhello\n" + "x" * 200 + "\nexit\nunread\n"
    shown = job("chat", model, "--temperature=0", "--max-new-tokens=3", input=typed)

    def reply(*turns):
        messages = [
            {"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(turns)
        ]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return greedy(model, ids, 3).strip()

    first = reply("hello")
    expected = [first, reply("hello", first, "again"), first]
    escaped = [
        "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in t) for t in expected
    ]
    assert shown.startswith("\n".join(escaped) + "\n")
    assert "leaves no room" in shown

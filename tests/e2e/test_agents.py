"""Environments, through real services and real worker processes."""

import json
import re
from collections import Counter

import psutil
import pytest
import torch

from quartet_coordinator.algorithms import ALGORITHMS
from tests.support import oracle
from tests.support.chat_api import chat_api
from tests.support.models import END_OF_TURN, EOS, make_tokenizer, save_parrot
from tests.support.runs import PROMPTS, REWARDS, Run, alive, read_lines, wait_until, write_lines

ENVIRONMENTS = REWARDS.with_name("environments.py")
SMALL = ["rollout.prompts_per_step=2", "rollout.samples_per_prompt=2", "train.steps=1"]


def playing(name):
    return f"environment.function={ENVIRONMENTS}:{name}"


@pytest.fixture
def model(tiny):
    return tiny(chat=True, max_position_embeddings=2048)


@pytest.fixture
def run(tmp_path, model, addresses):
    return Run(tmp_path, model, addresses)


def label(run, labels):
    rows = [{"prompt": f"row {i}", "label": row_label} for i, row_label in enumerate(labels)]
    write_lines(run.home / "prompts.jsonl", rows)
    return f"rollout.prompts_per_step={len(rows)}"


def calling(run, **field):
    """Makes whatever a random model writes a tool call."""
    form = {"start_anchor": "assistant: ", "fields": {"tool_calls": field}}
    (run.home / "form.json").write_text(json.dumps(form))
    return "environment.response_template=form.json"


ECHO = {"transform": {"name": "echo", "arguments": {"text": "{content}"}}}


def test_an_environment_of_one_turn_gives_what_none_gives(run, tmp_path, model, addresses):
    plain = Run(tmp_path / "plain", model, addresses).train("train.steps=2")
    run.train("train.steps=2", playing("one_turn"))
    assert [(s["response"], s["reward"]) for s in run.samples] == [
        (s["response"], s["reward"]) for s in plain.samples
    ]
    for key in ("loss", "grad_norm", "kl", "reward/letters"):
        assert run.metrics[1][key] == pytest.approx(plain.metrics[1][key], rel=1e-3, abs=1e-6)


def test_five_turns_with_tool_output_between_them_agree_with_the_trainer(run):
    run.train(
        playing("with_tool"),
        calling(run, **ECHO),
        "environment.max_turns=5",
        "rollout.temperature=0.7",
        "rollout.top_p=0.9",
        "train.steps=2",
        "train.entropy_coef=0.01",  # it earns no reward, and the weights must move
    )
    assert run.gap < 1e-3
    assert run.metrics[0]["kl"] < 1e-6 < run.metrics[1]["kl"]
    whole = [sample for sample in run.samples if sample["limit"] == "turns"]
    assert len(whole) > 40
    assert sum(row["episodes/at_limit/turns"] for row in run.metrics) == len(whole)
    for messages in (sample["messages"] for sample in whole):
        assert [message["role"] for message in messages] == ["user", *["assistant", "tool"] * 5][
            :10
        ]
        (call,) = messages[1]["tool_calls"]
        assert json.loads(messages[2]["content"])["echo"] == call["function"]["arguments"]["text"]
    # Each token is read once, and a group's opening only once.
    first = run.metrics[0]
    assert first["prefilled_tokens"] < 24 * first["chat_length/mean"]


def test_a_malformed_call_goes_back_to_the_model(run):
    run.train(*SMALL, playing("with_tool"), calling(run, content="json"), "environment.max_turns=2")
    results = [sample["messages"][2] for sample in run.samples if len(sample["messages"]) > 2]
    assert results and all(result["content"].startswith("Error: ") for result in results)


def test_only_sampled_tokens_carry_loss(run, model):
    """With greedy answers of one token, the ids are known and plain transformers gives the loss."""
    tokenizer, plain = make_tokenizer(chat=True), oracle.load(model)
    run.train(
        *SMALL,
        label(run, [None]),
        playing("two_turns"),
        "algorithm=rejection-sampling",
        "rollout.top_k=1",
        "rollout.max_new_tokens=1",
    )
    ids, losses = [], []
    for text in ("<s>user: row 0<end>assistant: ", "<end>user: more<end>assistant: "):
        ids += tokenizer.encode(text, add_special_tokens=False)
        with torch.no_grad():
            best = oracle.distributions(plain, ids, [0])[0].max(0)
        assert best.indices not in (EOS, END_OF_TURN)
        ids.append(int(best.indices))
        losses.append(-float(best.values))
    assert run.metrics[0]["loss"] == pytest.approx(sum(losses) / 2, rel=1e-4)


SAMPLING = [name for name, found in ALGORITHMS.items() if found.samples]
QUICK = [("ppo", 2)]


@pytest.mark.parametrize(
    ("name", "staleness"),
    [
        pytest.param(name, ahead, marks=[pytest.mark.slow] if (name, ahead) not in QUICK else [])
        for name in SAMPLING
        for ahead in (0, 2)
    ],
)
def test_each_algorithm_learns_over_two_turns(run, tiny, name, staleness):
    teacher = tiny("qwen2", max_position_embeddings=2048)
    taught = ALGORITHMS[name].has_teacher
    run.train(
        playing("two_turns"),
        "rewards=[]",
        f"algorithm={name}",
        f"rollout.max_staleness={staleness}",
        "train.steps=25",
        *([f"model.teacher={teacher}"] if taught else []),
        # At the usual rate, two updates can move a tiny policy past train.max_logprob_gap.
        *(["train.learning_rate=2e-3"] if staleness else []),
    )
    if taught:
        assert run.metrics[-1]["teacher_kl"] < run.metrics[0]["teacher_kl"]
    else:
        assert run.gain > 0.05
    assert staleness or not ALGORITHMS[name].estimate or run.gap < 1e-3


@pytest.mark.slow
def test_a_resumed_run_of_several_turns_ends_with_the_same_weights(run, tmp_path, model, addresses):
    settings = [
        playing("with_frozen"),
        f"frozen=[{{name='other', model='{model}', max_new_tokens=4}}]",
    ]
    other = Run(tmp_path / "other", model, addresses).train(*settings, "train.steps=2")
    run.train(*settings, "train.steps=1").train(*settings, "train.steps=2")
    assert run.weights == other.weights
    records = read_lines(run.dir / "records.jsonl")
    assert records == read_lines(other.dir / "records.jsonl")
    assert {sample["role"] for sample in run.samples} == {"learner"}
    assert [len(s["messages"]) for s in run.samples] == [2 if r["score"] else 4 for r in records]
    assert {len(sample["messages"]) for sample in run.samples} == {2, 4}


def test_a_frozen_agent_is_its_own_model_and_never_changes(run, tiny):
    other = tiny("qwen2")
    table = f"frozen=[{{name='other', model='{other}', temperature=0.0, max_new_tokens=4}}]"
    run.train(playing("with_frozen"), table, "train.steps=2", "rollout.prompts_per_step=5")
    tokenizer, plain = make_tokenizer(), oracle.load(other)
    said = {(record["prompt"], record["said"]) for record in read_lines(run.dir / "records.jsonl")}
    assert len(said) == len(PROMPTS)
    for prompt, text in said:
        ids = torch.tensor([tokenizer.encode(prompt)])
        new = plain.generate(ids, do_sample=False, repetition_penalty=1, max_new_tokens=4)
        assert tokenizer.decode(new[0, ids.shape[1] :]).startswith(text) and text


@pytest.mark.parametrize("name", ["grpo", "reinforce++"])
def test_each_role_has_a_baseline_of_its_own(run, name):
    run.train(*SMALL, playing("two_roles"), f"algorithm={name}", "train.kl_coef=0")
    (row,) = run.metrics
    assert (row["reward/two_roles/rich"], row["reward/two_roles/poor"]) == (100, 1)
    assert row["grad_norm"] == 0


def test_environments_blend_by_weight_with_metrics_for_each(run):
    blend = f"{{train='prompts.jsonl', weight=3.0, environment='{ENVIRONMENTS}:two_turns'}}"
    run.train(
        "data.weight=1.0",
        f"data.blend=[{blend}]",
        "data.eval=prompts.jsonl",
        "rollout.prompts_per_step=10",
        "rollout.samples_per_prompt=2",
        "train.epochs=1",
    )
    counts = Counter(sample["environment"] for sample in run.samples)
    assert counts["two_turns"] / counts.total() == pytest.approx(0.75, abs=0.06)
    for name in counts:
        rewards = [s["reward"] for s in run.samples if s["environment"] == name and s["step"] == 1]
        assert run.metrics[0][f"reward/{name}"] == pytest.approx(sum(rewards) / len(rewards))
    assert "eval/single-turn" in run.metrics[-1]


def test_limits_end_an_episode_and_are_recorded(run):
    limits = ["max_turns=4", "max_tokens=400", "limit_reward=-3.0"]
    rows = label(run, [1, 150, 20_000_000, 1])
    run.train(*SMALL, rows, playing("endless"), *(f"environment.{limit}" for limit in limits))
    ends = {
        (sample["prompt"], sample["limit"], len(sample["messages"]) // 2) for sample in run.samples
    }
    assert ends == {("row 0", "turns", 4), ("row 1", "tokens", 2), ("row 3", "turns", 4)}
    (row,) = run.metrics
    assert (row["episodes/at_limit/turns"], row["episodes/at_limit/tokens"]) == (4, 4)
    assert (row["reward/mean"], row["episodes/empty"], row["dropped_episodes"]) == (-3, 2, 0)


def test_episodes_may_share_a_lock_and_give_up_on_a_turn(run):
    run.train(playing("impatient"), "train.steps=1", "rollout.samples_per_prompt=3")
    assert [len(sample["messages"]) for sample in run.samples] == [2] * 9
    assert "abandoned" not in json.dumps(run.samples)
    assert run.gap < 1e-3


@pytest.mark.slow
def test_two_hundred_episodes_are_inside_a_blocking_call_at_once(run):
    (folder := run.home / "arrivals").mkdir()
    rows = label(run, [str(folder)] * 25)
    run.train(playing("meeting"), rows, "train.steps=1", "environment.timeout=60.0")
    assert len(run.samples) == 200


def test_an_episode_that_misbehaves_is_the_only_one_lost(run):
    bad = ["raise", "exit", "nan", "hang", "block", "compute", "crash"]
    run.train(
        playing("unruly"),
        label(run, [*bad, *["good"] * 9]),
        "algorithm=reinforce++",
        "rollout.samples_per_prompt=1",
        "train.steps=1",
        "environment.timeout=1.0",
    )
    assert sorted(sample["prompt_id"] for sample in run.samples) == list(range(8, 17))
    (row,) = run.metrics
    assert (row["episodes/failed"], row["episodes/timed_out"], row["dropped_episodes"]) == (4, 3, 7)
    log = (run.dir / "logs/coordinator.log").read_text()
    source = ENVIRONMENTS.read_text().splitlines()
    lines = {source[int(n) - 1].strip() for n in re.findall(r'environments.py", line (\d+)', log)}
    assert {'raise KeyError("oops")', "await asyncio.Event().wait()", "time.sleep(1e6)"} < lines
    assert "os.abort" not in log and "Fatal" in (run.dir / "logs/environment-0.log").read_text()


@pytest.mark.slow
def test_a_thread_that_holds_pythons_lock_loses_only_its_own_episode(run):
    settings = ["algorithm=reinforce++", "rollout.samples_per_prompt=1", "environment.timeout=1.0"]
    rows = label(run, ["good", "thread", "good", "odd", "good"])
    run.train(playing("unruly"), rows, "train.steps=1", *settings)
    assert sorted(sample["prompt_id"] for sample in run.samples) == [1, 3, 5]


def test_a_limit_may_be_caught_and_tasks_left_behind_hold_nothing(run):
    limits = ["max_turns=3", "limit_reward=-1.0", "timeout=20.0"]
    run.train(
        *SMALL, "train.steps=3", playing("catching"), *(f"environment.{limit}" for limit in limits)
    )
    assert [(row["reward/mean"], row["dropped_episodes"]) for row in run.metrics] == [(-1, 0)] * 3


def test_a_high_failure_rate_stops_the_run(run):
    run.train(playing("unruly"), label(run, ["raise", "raise", "good"]), status=1)
    assert "16 of 24 episodes were lost. The last was in unruly: KeyError: 'oops'" in run.stderr


def test_a_blocked_worker_goes_with_its_coordinator(run):
    process = run.start(playing("unruly"), label(run, ["block"]))
    wait_until(lambda: psutil.Process(process.pid).children())
    (worker,) = psutil.Process(process.pid).children()
    log = run.dir / "logs/coordinator.log"
    wait_until(lambda: "step 1: waiting" in log.read_text())
    process.kill()
    process.communicate()
    wait_until(lambda: not alive([worker]), 20)


def test_an_environment_that_is_not_async_is_refused(run):
    assert "must be an `async def`" in run.train(playing("not_async"), status=2).stderr


def test_an_agent_written_for_the_openai_client_is_trained_unchanged(run):
    run.train(*SMALL, playing("through_openai"), calling(run, **ECHO))
    records = read_lines(run.dir / "records.jsonl")
    assert [record["statuses"] for record in records] == [[401, 400]] * 4
    # One trajectory for the three turns, and one for the summary.
    assert [len(sample["messages"]) for sample in run.samples] == [6, 2] * 4
    assert [sample["response"] for sample in run.samples[1::2]] == [
        record["text"] for record in records
    ]
    assert run.samples[0]["messages"][2]["role"] == "tool"
    assert run.gap < 1e-3


@pytest.mark.slow
def test_a_program_finds_the_endpoint_in_its_environment(run):
    settings = ["algorithm=reinforce++", "rollout.samples_per_prompt=1", "environment.max_turns=2"]
    run.train(*SMALL, playing("through_a_program"), label(run, [None]), *settings)
    assert [(sample["reward"], sample["limit"]) for sample in run.samples] == [(1, "turns")] * 2


def test_functions_and_an_mcp_server_answer_calls(run):
    calls = [
        ("add", '{"a": "2", "b": 3}'),
        ("shout", '{"text": "hi"}'),
        ("add", '{"a": 13}'),
        ("add", '{"b": []}'),
        ("shout", "{}"),
        ("sub", "{}"),
        ("add", "{"),
    ]
    requests = []

    def answer(request):
        requests.append(request)
        made = [{"id": "x", "function": {"name": n, "arguments": a}} for n, a in calls]
        return "done" if len(request["messages"]) > 1 else {"content": None, "tool_calls": made}

    with chat_api(answer) as url:
        run.train(
            *SMALL,
            playing("remote_tools"),
            label(run, [str(REWARDS.with_name("mcp_server.py"))]),
            f"frozen=[{{name='remote', model='big', url='{url}'}}]",
            "algorithm=reinforce++",
            "rollout.samples_per_prompt=1",
        )
    (record,) = read_lines(run.dir / "records.jsonl")
    results = [message["content"] for message in record["messages"] if message["role"] == "tool"]
    assert (record["answer"], results[:3]) == ("done", ["5", "HI", "Error: unlucky"])
    causes = ["a: Field required", "text", "no tool 'sub'", "not JSON"]
    for result, cause in zip(results[3:], causes, strict=True):
        assert result.startswith("Error: ") and cause in result
    local, served = (tool["function"] for tool in requests[0]["tools"])
    assert (local["description"], local["parameters"]["required"]) == ("Add two numbers.", ["a"])
    assert served["parameters"]["properties"]["text"]["type"] == "string"


def test_code_that_captures_output_or_sets_alarms_works_as_it_does_alone(run):
    run.environment |= {"https_proxy": "http://127.0.0.1:1", "no_proxy": "example.invalid"}
    run.train(*SMALL, playing("ordinary_graders"), label(run, ["", "", "", "own thread"]))
    assert [sample["reward"] for sample in run.samples] == [4] * 6
    assert run.metrics[0]["episodes/failed"] == 2
    assert "only on the main thread" in (run.dir / "logs/coordinator.log").read_text()


def test_a_judge_scores_and_an_unreadable_verdict_drops_the_episode(run):
    def answer(request):
        question = request["messages"][0]["content"]
        assert "Rubric: Be nice." in question and request["temperature"] == 0
        reminded = len(request["messages"]) == 3
        grades = {"row 0": "Fine. **Score: 4**", "row 1": "Score: 5" if reminded else "Hm."}
        return next((v for k, v in grades.items() if k in question), "It says Score: 5, but no.")

    run.environment["JUDGE_KEY"] = "secret"
    with chat_api(answer, "secret") as url:
        settings = [
            *SMALL,
            label(run, [None] * 3),
            "rewards=[{judge='grader', rubric='Be nice.', scale=[1, 5]}]",
            f"frozen=[{{name='grader', model='big', url='{url}'}}]",
        ]
        assert "check the url, model and token_env" in run.train(*settings, status=1).stderr
        run.train(*settings, "frozen.0.token_env=JUDGE_KEY")
    assert {(sample["prompt"], sample["reward"]) for sample in run.samples} == {
        ("row 0", 0.75),
        ("row 1", 1),
    }
    assert run.metrics[0]["dropped_episodes"] == 2
    assert "secret" not in (run.dir / "config.toml").read_text()


def test_judges_on_a_replica_score_whether_or_not_they_think(run, tmp_path):
    def judge(name, text, ending, settings=""):
        folder = save_parrot(tmp_path / name, text)
        template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}" + ending
        (tmp_path / name / "chat_template.jinja").write_text(template)
        return f"{{name='{name}', model='{folder}'{settings}}}"

    # Neither would give a grade if its template wrote the question mark.
    switch = "{{ '%s' if enable_thinking is false else '%s' }}"
    thinking = ", max_new_tokens=3, chat_template_kwargs={enable_thinking=true}"
    frozen = [
        judge("plain", "Score:7", switch % (" ", "?")),
        judge("thinking", "</think>Score:2", switch % ("?", "<think> "), thinking),
    ]
    rewards = [
        f"{{judge='{judge_name}', rubric='Be nice.', scale=[0, 10]}}"
        for judge_name in ("plain", "thinking")
    ]
    run.train(*SMALL, f"rewards=[{', '.join(rewards)}]", f"frozen=[{', '.join(frozen)}]")
    (row,) = run.metrics
    assert (row["reward/plain"], row["reward/thinking"]) == pytest.approx((0.7, 0.2))
    assert row["dropped_episodes"] == 0

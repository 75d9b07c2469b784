"""Methods that learn from examples, from a file to the gradient, against plain transformers."""

import asyncio
import itertools
import json
import math
import shutil

import pytest
import torch
from torch.nn import functional as F
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    BertConfig,
    BertForMaskedLM,
)

from tests.support import oracle
from tests.support.models import BOS, EOS, make_tokenizer
from tests.support.runs import REWARD_ARGUMENTS, Run, function, quartet, read_lines, write_lines
from tests.support.services import BETA1, read_state

TOKENIZER = make_tokenizer()
PAIRS = [
    {"prompt": "the cat", "chosen": " sat down", "rejected": " sang", "margin": 0.5},
    {"prompt": "a much longer prompt", "chosen": "!", "rejected": " and its answer"},
    {"prompt": "sun", "chosen": " is up", "rejected": " is under", "margin": 2},
]
SINGLES = [
    {"prompt": row["prompt"], "response": row["chosen"], "label": label}
    for row, label in zip(PAIRS, [True, False, True], strict=True)
]


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def pair(row, key):
    return [BOS, *ids(row["prompt"])], [*ids(row[key]), EOS]


def logprobs(model, rows, key):
    return [oracle.logprobs(model, [pair(row, key)]) for row in rows]


def sums(model, rows, key):
    return torch.stack([token_logprobs.sum() for token_logprobs in logprobs(model, rows, key)])


def means(model, rows, key):
    return torch.stack([token_logprobs.mean() for token_logprobs in logprobs(model, rows, key)])


def gaps(policy, other, of=sums):
    chosen, rejected = (
        of(policy, PAIRS, key) - of(other, PAIRS, key) for key in ("chosen", "rejected")
    )
    return chosen - rejected


def sft(policy, other):
    return -torch.cat(logprobs(policy, SINGLES, "response")).mean()


def smoothed_dpo(policy, other):
    h = 0.3 * gaps(policy, other)
    return (
        -0.9 * F.logsigmoid(h) - 0.1 * F.logsigmoid(-h) - 0.2 * means(policy, PAIRS, "chosen")
    ).mean()


def orpo(policy, other):
    chosen, rejected = (
        torch.logit(means(policy, PAIRS, key).exp()) for key in ("chosen", "rejected")
    )
    nll = -torch.cat(logprobs(policy, PAIRS, "chosen")).mean()
    return nll - 0.1 * F.logsigmoid(chosen - rejected).mean()


def kto(policy, other):
    mismatched = [{**row, "response": SINGLES[i - 1]["response"]} for i, row in enumerate(SINGLES)]
    ratios, others = (
        sums(policy, r, "response") - sums(other, r, "response") for r in (SINGLES, mismatched)
    )
    z = others.mean().detach()
    assert z > 0
    values = 0.1 * (ratios - z)
    return (2 - values[[0, 2]].sigmoid().sum() + 1.5 * (1 - (-values[1]).sigmoid())) / 3


def distill(policy, other, top=5):
    student, teacher = (
        torch.cat([oracle.distributions(model, *pair(row, "response")) for row in SINGLES]).exp()
        for model in (policy, other)
    )
    p, tokens = teacher.topk(top)
    q = student.gather(1, tokens)
    entropy = -(p * q.log()).sum(1) - (1 - p.sum(1)) * (1 - q.sum(1)).log()
    return 0.6 * sft(policy, other) + 0.4 * entropy.mean()


REFERENCE = "model.reference=OTHER"
CASES = {
    "sft": (SINGLES, [], sft),
    "dpo": (
        PAIRS,
        [REFERENCE, "train={beta=0.3, label_smoothing=0.1, nll_coef=0.2}"],
        smoothed_dpo,
    ),
    "ipo": (PAIRS, [REFERENCE], lambda policy, other: (gaps(policy, other) - 5).square().mean()),
    "orpo": (PAIRS, [], orpo),
    "kto": (SINGLES, [REFERENCE, "train.undesirable_weight=1.5"], kto),
    "distill": (SINGLES, ["model.teacher=OTHER", "train.distill_top_k=5"], distill),
}
ONE_STEP = [
    "train.epochs=1",
    "train.learning_rate=0",
    "train.max_grad_norm=0",
    "data.eval=prompts.jsonl",
]


@pytest.fixture
def train(tmp_path, addresses):
    def train(algorithm, model, rows, *overrides, name="run", services=addresses, status=0):
        run = Run(tmp_path / name, model, services, rows)
        return run.train(f"algorithm={algorithm}", "rewards=[]", *overrides, status=status)

    return train


@pytest.fixture
async def two_ranks(services, addresses):
    return addresses | {"trainer": await services.address("trainer", "--ranks", "2")}


def assert_first_step(run, model, loss):
    loss.backward()
    (row,) = run.metrics
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert row["eval/before/loss"] == pytest.approx(loss.item(), rel=1e-4)
    moments = read_state(run.dir / "checkpoints/step-00000001/trainer")["exp_avg"]
    found = {name: moment / (1 - BETA1) for name, moment in moments.items()}
    oracle.assert_same_tensors(found, oracle.gradients(model))


@pytest.mark.parametrize(
    ("name", "architecture", "sharded"),
    [
        *((name, "llama", False) for name in CASES),
        ("dpo", "bloom", True),
        ("distill", "gemma2", True),
    ],
)
def test_the_loss_and_the_gradient_are_the_formulas(
    train, tiny, addresses, two_ranks, name, architecture, sharded
):
    rows, overrides, formula = CASES[name]
    model, other = tiny(architecture), tiny(architecture, seed=1, initializer_range=0.3)
    overrides = [override.replace("OTHER", other) for override in overrides]
    overrides += ["train.zero_stage=3", "train.micro_batch_tokens=8"] if sharded else []
    run = train(
        name, model, rows, *overrides, *ONE_STEP, services=two_ranks if sharded else addresses
    )
    policy = oracle.load(model)
    assert_first_step(run, policy, formula(policy, oracle.load(other).requires_grad_(False)))


# Like those of reasoning models, it drops the thoughts of all answers but the last.
FORGETFUL = (
    "{% for m in messages %}{{ m.role[0] }}:"
    "{{ m.content if loop.last else m.content.split('!')[-1] }}</s>"
    "{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    "name", ["dpo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("orpo", "kto"))]
)
def test_a_response_whose_turns_the_template_rewrites_has_the_sum_of_theirs(
    train, tiny, two_ranks, tmp_path, name
):
    def turns(*texts):
        roles = itertools.cycle(["assistant", "user"])
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]

    def sampled(model, question, texts):
        """The log-probabilities of each answer after its own prompt."""
        before, found = f"u:{question}</s>", []
        for answer, following in zip(texts[::2], [*texts[1::2], ""], strict=True):
            found.append(oracle.logprobs(model, [(ids(f"{before}a:"), ids(f"{answer}</s>"))]))
            before += f"a:{answer.split('!')[-1]}</s>u:{following}</s>"
        return torch.cat(found)

    pairs = {
        "p": (["hm!4", "so?", "oh!5"], ["no!4", "so?", "oh!5"]),
        "q": (["7"], ["a!8", "?", "9"]),
    }
    rows = [
        {"prompt": q, "chosen": turns(*c), "rejected": turns(*r)} for q, (c, r) in pairs.items()
    ]
    (tmp_path / "own.jinja").write_text(FORGETFUL)
    model, other = tiny(), tiny(seed=1, initializer_range=0.3)
    settings = [f"data.chat_template={tmp_path}/own.jinja", "train.micro_batch_tokens=8"]
    settings += [f"model.reference={other}"] if name != "orpo" else []
    run = train(name, model, rows, *settings, *ONE_STEP, services=two_ranks)

    policy, reference = oracle.load(model), oracle.load(other).requires_grad_(False)
    sides = [(question, texts) for question, pair in pairs.items() for texts in pair]
    policy_logprobs = [sampled(policy, *side) for side in sides]
    ratios = torch.stack(
        [
            a.sum() - sampled(reference, *s).sum()
            for a, s in zip(policy_logprobs, sides, strict=True)
        ]
    )
    if name == "dpo":
        loss = -F.logsigmoid(0.1 * (ratios[::2] - ratios[1::2])).mean()
    elif name == "orpo":
        odds = torch.logit(torch.stack([each.mean() for each in policy_logprobs]).exp())
        loss = (
            -torch.cat(policy_logprobs[::2]).mean()
            - 0.1 * F.logsigmoid(odds[::2] - odds[1::2]).mean()
        )
    else:
        values = 0.1 * (ratios - run.metrics[0]["kl"]) * torch.tensor([1, -1, 1, -1])
        loss = (1 - values.sigmoid()).mean()
    assert_first_step(run, policy, loss)


@pytest.mark.parametrize(
    ("architecture", "stage"),
    [pytest.param("gpt2", 0, marks=pytest.mark.slow), ("llama", 3), ("gpt_neox", 2)],
)
def test_a_reward_model_loads_in_transformers_and_scores_as_it_was_trained(
    train, tiny, tmp_path, addresses, two_ranks, architecture, stage
):
    rows = [
        {**row, "kind": kind}
        for row, kind in zip(PAIRS, ["helpful", "safe", "helpful"], strict=True)
    ]
    settings = ["data.head_key=kind", "data.reference=prompts.jsonl", f"train.zero_stage={stage}"]
    base = shutil.copytree(tiny(architecture), tmp_path / "base")
    if architecture == "gpt_neox":
        # This class drops a post-processor that it did not make.
        tokenizer_config = json.loads((base / "tokenizer_config.json").read_text())
        tokenizer_config |= {"tokenizer_class": "GPTNeoXTokenizer", "unk_token": "</s>"}
        (base / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    run = train("reward-model", str(base), rows, *settings, *ONE_STEP, services=two_ranks)
    folder = run.dir / "model"
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    assert model.config.id2label == {0: "helpful", 1: "safe"}
    assert model.score.weight.std().item() == pytest.approx(1 / math.sqrt(65), rel=0.2)
    assert tokenizer.encode("cat")[-4:] == [*ids("cat"), EOS]
    chosen, rejected = (
        model(
            **tokenizer([r["prompt"] + r[key] for r in rows], padding=True, return_tensors="pt")
        ).logits
        for key in ("chosen", "rejected")
    )
    loss = -F.logsigmoid(
        (chosen - rejected)[range(3), [0, 1, 0]] - torch.tensor([0.5, 0, 2])
    ).mean()
    # The saved model has gained a row for PAD.
    embedding = model.get_input_embeddings().weight
    loss.backward()
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    moments = read_state(run.dir / "checkpoints/step-00000001/trainer")["exp_avg"]
    expected = {n: p.grad[:-1] if p is embedding else p.grad for n, p in model.named_parameters()}
    oracle.assert_same_tensors({n: m / (1 - BETA1) for n, m in moments.items()}, expected)

    arguments = [
        "data.response_key=chosen",
        f"services.reward={addresses['reward']}",
        "--label=safe",
    ]
    quartet(
        "score",
        folder,
        "prompts.jsonl",
        "--out=scored.jsonl",
        *arguments,
        cwd=run.home,
        env=run.environment,
    )
    scores = [row["score"] for row in read_lines(run.home / "scored.jsonl")]
    assert scores == pytest.approx((chosen[:, 1] - chosen[:, 1].mean()).tolist(), abs=1e-4)


def test_a_process_reward_model_learns_its_labels_and_scores_by_the_worst_step(
    train, tiny, addresses
):
    rows = [
        {"prompt": "1+1+1", "steps": ["is 2+1", "is 4"], "labels": [True, False]},
        {"prompt": "the cat", "steps": ["a", "bb", "the end"], "labels": [1, 0.25, 1]},
    ]
    rows = [{**row, "response": "\n".join(row["steps"])} for row in rows]
    run = train("process-reward-model", tiny(), rows, *ONE_STEP)
    model = AutoModelForTokenClassification.from_pretrained(run.dir / "model")

    def good(row):
        texts = [
            row["prompt"] + "".join(f"{s}\n" for s in row["steps"][: n + 1])
            for n in range(len(row["steps"]))
        ]
        return torch.stack(
            [model(torch.tensor([[BOS, *ids(t)]])).logits[0, -1].softmax(0)[1] for t in texts]
        )

    found = [good(row) for row in rows]
    assert_first_step(
        run, model, F.binary_cross_entropy(torch.cat(found), torch.tensor([1, 0, 1, 0.25, 1]))
    )
    arguments = ["prompts.jsonl", "--out=scored.jsonl", f"services.reward={addresses['reward']}"]
    quartet("score", run.dir / "model", *arguments, cwd=run.home, env=run.environment)
    scores = [row["score"] for row in read_lines(run.home / "scored.jsonl")]
    assert scores == pytest.approx([step_scores.min().item() for step_scores in found], abs=1e-5)


def test_an_encoder_is_refused_as_a_policy_since_it_would_see_ahead(train, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 300}
    BertForMaskedLM(BertConfig(**sizes, initializer_range=0.5)).save_pretrained(tmp_path / "bert")
    TOKENIZER.save_pretrained(tmp_path / "bert")
    assert "causal" in train("dpo", str(tmp_path / "bert"), PAIRS, status=2).stderr


@pytest.mark.slow
async def test_the_reference_sees_each_pair_once_even_across_a_resume(services, train, tiny):
    settings = ["train.batch_size=2", "train.learning_rate=1e-3"]
    async with services.peer("reward", *REWARD_ARGUMENTS) as reward:
        before = (await reward.describe()).activity.tokens
        await asyncio.to_thread(train, "dpo", tiny(), PAIRS, *settings, "train.steps=3")
        resumed = await asyncio.to_thread(train, "dpo", tiny(), PAIRS, *settings, "train.steps=9")
        seen = (await reward.describe()).activity.tokens - before
    once = sum(
        len(part) for row in PAIRS for key in ("chosen", "rejected") for part in pair(row, key)
    )
    assert once <= seen < 1.5 * once
    whole = await asyncio.to_thread(
        train, "dpo", tiny(), PAIRS, *settings, "train.steps=9", name="whole"
    )
    assert resumed.weights == whole.weights
    assert whole.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert whole.metrics[-1]["accuracy"] == 1


def test_conditional_sft_learns_each_response_after_its_score(train, tiny):
    run = train("conditional-sft", tiny(), SINGLES, f"rewards=[{function('letters')}]", *ONE_STEP)
    scores = [sum(map(str.isalpha, row["response"])) / 8 for row in SINGLES]
    rows = [
        {**r, "prompt": f"{r['prompt']} <rm_score>: {s:.2f} "}
        for r, s in zip(SINGLES, scores, strict=True)
    ]
    policy = oracle.load(tiny())
    assert_first_step(run, policy, -torch.cat(logprobs(policy, rows, "response")).mean())


@pytest.mark.parametrize(
    "name", [pytest.param("rejection-sampling", marks=pytest.mark.slow), "iterative-dpo"]
)
def test_rounds_of_picked_responses_raise_the_reward_and_resume(tmp_path, tiny, addresses, name):
    settings = [f"algorithm={name}", "rollout.prompts_per_step=10", "train.batch_size=4"]
    whole = Run(tmp_path / "whole", tiny(), addresses).train(*settings, "train.steps=16")
    assert whole.gain > 0.1
    resumed = Run(tmp_path / "resumed", tiny(), addresses).train(*settings, "train.steps=5")
    assert resumed.train(*settings, "train.steps=16").weights == whole.weights


STAGES = """
[stages.sft]
algorithm = "sft"
rewards = []
data = { response_key = "chosen", chat_template = "plain", eval = "prompts.jsonl" }
eval.rewards = [{ rule = "rouge" }]
rollout.max_new_tokens = 16
train.steps = 60

[stages.rm]
algorithm = "reward-model"
rewards = []
model.name = "stage:sft"
data.reference = "prompts.jsonl"

[stages.ppo]
algorithm = "ppo"
model = { name = "stage:sft", critic = "stage:rm" }
rewards = [{ model = "stage:rm" }]
"""


@pytest.mark.slow
def test_stages_feed_each_other_and_resume_where_they_were(tmp_path, tiny, addresses):
    run = Run(tmp_path, tiny(), addresses, PAIRS)
    run.config.write_text(run.config.read_text() + STAGES)
    assert run.train("--dry-run").stdout.count("User: the cat\\n\\nAssistant:") == 4
    assert "beta does not apply to ppo" in run.train("stages.ppo.train.beta=1", status=2).stderr
    assert not run.dir.exists()

    run.train("--stage=rm")
    # It has learned all three answers, but "!" holds no word for ROUGE to match.
    answered = read_lines(run.dir / "sft/evaluations.jsonl")[-1]["prompts"]
    assert [row["responses"][0].strip() for row in answered] == ["sat down", "!", "is up"]
    assert read_lines(run.dir / "sft/metrics.jsonl")[-1]["eval/rouge"] == pytest.approx(2 / 3)
    assert not (run.dir / "ppo").exists()
    assert run.train().stdout.count("already taken") == 2
    assert len(read_lines(run.dir / "ppo/metrics.jsonl")) == 4
    assert "rm was built on its model" in run.train("stages.sft.train.steps=61", status=2).stderr

    write_lines(run.home / "ask.jsonl", [{"prompt": "the cat"}])
    options = {"cwd": run.home, "env": run.environment}
    replica = f"services.rollout={addresses['rollout']}"
    quartet(
        "generate",
        run.dir / "sft/model",
        "ask.jsonl",
        "--out=out.jsonl",
        "--temperature=0",
        replica,
        **options,
    )
    assert read_lines(run.home / "out.jsonl")[0]["response"].strip() == "sat down"
    quartet("export", run.dir / "rm", "--out=exported", **options)
    for name in ("model.safetensors", "config.json", "chat_template.jinja"):
        assert (run.home / "exported" / name).read_bytes() == (
            run.dir / "rm/model" / name
        ).read_bytes()
    assert json.loads((run.home / "exported/config.json").read_text())["reward_offsets"] != [0]
    assert "exists" in quartet("export", run.dir / "rm", "--out=exported", status=2, **options)

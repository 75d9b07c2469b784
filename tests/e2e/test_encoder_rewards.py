"""An encoder as a reward model, from a file of pairs to an RL run, against plain transformers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from quartet.chat.scored_text import framed
from quartet.errors import InputError
from quartet_coordinator.config.load import load_config
from quartet_coordinator.runtime.preflight import Preflight
from tests.support.encoders import POSITIONS, save_encoder
from tests.support.runs import Run, quartet, read_lines, write_lines

TRAINING = ["algorithm=reward-model", "rewards=[]", "data.eval=prompts.jsonl"]
PAIRS = [
    {"prompt": "the cat", "chosen": " sat down", "rejected": " sang"},
    {"prompt": "a prompt that is longer than all the positions", "chosen": "!", "rejected": " no"},
    {"prompt": "sun", "chosen": " is up", "rejected": " is under"},
]
SIDES = ("chosen", "rejected")
slow = pytest.mark.slow


def plain_scores(folder, texts, limit):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
    with torch.no_grad():
        return model(**inputs).logits[:, 0]


def scored(run, rows, *settings):
    write_lines(run.home / "rows.jsonl", rows)
    arguments = [run.dir / "model", "rows.jsonl", "--out=scored.jsonl", *settings]
    quartet("score", *arguments, cwd=run.home, env=run.environment)
    return [row["score"] for row in read_lines(run.home / "scored.jsonl")]


def assert_reports_the_exports_loss(run, texts, limit):
    chosen, rejected = (plain_scores(run.dir / "model", texts[side], limit) for side in SIDES)
    loss = -F.logsigmoid(chosen - rejected).mean().item()
    assert run.metrics[-1]["eval/loss"] == pytest.approx(loss, abs=1e-4)
    assert loss < run.metrics[0]["eval/before/loss"]
    return chosen


def texts_of(pairs):
    return {side: [row["prompt"] + row[side] for row in pairs] for side in SIDES}


def test_the_run_the_export_and_the_scorer_agree_on_texts_that_are_cut(tmp_path, addresses):
    run = Run(tmp_path / "run", save_encoder(tmp_path / "base", "roberta"), addresses, PAIRS)
    run.train(
        *TRAINING, "data.overlong=cut", "data.reference=prompts.jsonl", "train.learning_rate=1e-3"
    )
    chosen = assert_reports_the_exports_loss(run, texts_of(PAIRS), POSITIONS - 2)
    settings = ["data.response_key=chosen", f"services.reward={addresses['reward']}"]
    offset = chosen.mean()
    assert scored(run, PAIRS, *settings) == pytest.approx((chosen - offset).tolist(), abs=1e-4)


@slow
@pytest.mark.parametrize("form", ["explicit", "implicit", "templated"])
def test_conversations_are_trained_as_they_are_scored(tmp_path, addresses, form):
    rows, pairs = [], [PAIRS[0], PAIRS[2]]
    for pair in pairs:
        asked = [{"role": "user", "content": pair["prompt"]}]
        sides = {side: [{"role": "assistant", "content": pair[side].strip()}] for side in SIDES}
        whole = {side: asked + turns for side, turns in sides.items()}
        rows.append(whole if form == "implicit" else {"prompt": asked, **sides})
    run = Run(tmp_path / "run", save_encoder(tmp_path / "base", "bert"), addresses, rows)
    template = ["data.chat_template=plain"] if form == "templated" else []
    run.train(*TRAINING, *template, "train.learning_rate=1e-3")
    pattern = "User: {}\n\nAssistant:{}" if template else "{}\n\n{}"
    texts = {side: [pattern.format(p["prompt"], p[side]) for p in pairs] for side in SIDES}
    chosen = assert_reports_the_exports_loss(run, texts, POSITIONS)
    answers = [
        {"prompt": [{"role": "user", "content": p["prompt"]}], "response": p["chosen"].strip()}
        for p in pairs
    ]
    scores = scored(run, answers, "model.raw_scores=true", f"services.reward={addresses['reward']}")
    assert scores == pytest.approx(chosen.tolist(), abs=1e-4)


@slow
@pytest.mark.parametrize("lora", [[], ["model.lora_rank=2"]])
async def test_it_resumes_on_two_ranks_and_rewards_a_policy(
    tmp_path, services, addresses, tiny, lora
):
    base, settings = save_encoder(tmp_path / "base", "deberta-v2"), [*TRAINING, *lora]
    two = addresses | {"trainer": await services.address("trainer", "--ranks", "2")}
    whole = Run(tmp_path / "whole", base, addresses, PAIRS).train(*settings)
    run = Run(tmp_path / "resumed", base, two, PAIRS).train(*settings, "train.steps=2")
    losses = [[row["loss"] for row in r.metrics] for r in (run.train(*settings), whole)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    policy = Run(tmp_path / "policy", tiny(), addresses)
    policy.train(f"rewards=[{{model='{run.dir / 'model'}'}}]", "model.raw_scores=true")
    samples = [sample for sample in policy.samples if sample["response"].isascii()]
    texts = [sample["prompt"] + sample["response"] for sample in samples]
    expected = plain_scores(run.dir / "model", texts, POSITIONS).tolist()
    assert [sample["reward"] for sample in samples] == pytest.approx(expected, abs=1e-4)


@slow
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_a_published_encoder_learns_a_preference(tmp_path, addresses, name):
    def pairs(things):
        sides = {"chosen": " was dreadful and dull.", "rejected": " was a real delight."}
        return [{"prompt": f"The {thing}", **sides} for thing in things.split()]

    run = Run(tmp_path, name, addresses, pairs("film book play meal trip song show game"))
    write_lines(tmp_path / "held.jsonl", held := pairs("hotel concert lecture"))
    run.train(*TRAINING, "data.eval=held.jsonl", "train.learning_rate=5e-5", "train.steps=10")
    chosen = assert_reports_the_exports_loss(run, texts_of(held), 512)
    assert run.metrics[-1]["eval/accuracy"] == 1
    settings = ["data.response_key=chosen", "model.raw_scores=true"]
    assert scored(run, held, *settings) == pytest.approx(chosen.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("bert", ["model.name=ENCODER"], "a policy must be a causal model"),
        ("bert", ["algorithm=ppo", "model.critic=ENCODER"], "a critic must be a causal model"),
        (
            "bert",
            ["algorithm=process-reward-model", "rewards=[]", "model.name=ENCODER"],
            "a process reward model must be",
        ),
        ("bert", [*TRAINING, "model.name=ENCODER", "train.sequence_parallel=2"], "to 1"),
        ("fnet", [*TRAINING, "model.name=ENCODER"], "depends on its padding"),
    ],
)
def test_the_dry_run_refuses_what_an_encoder_cannot_be(tmp_path, tiny, kind, settings, reason):
    encoder = save_encoder(tmp_path / "base", kind)
    settings = [setting.replace("ENCODER", encoder) for setting in settings]
    run = Run(tmp_path / "run", tiny())
    with pytest.raises(InputError, match=reason):
        Preflight.make(load_config(run.config, [*settings, f"run.dir={run.dir}"]))


@given(st.lists(st.integers(3, 9), max_size=12), st.integers(3, 12), st.booleans())
def test_a_framed_text_keeps_one_frame_and_its_end(ids, limit, has_frame):
    found, is_cut = framed([0, *ids, 2] if has_frame else ids, ([0], [2]), limit)
    assert found == [0, *ids[-(limit - 2) :], 2]
    assert is_cut == (len(ids) + 2 > limit)

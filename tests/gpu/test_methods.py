"""Each kind of job on one GPU, with the defaults for CUDA. The formulas are tested on the CPU."""

import math

import pytest
from transformers import AutoModelForSequenceClassification

from quartet.concurrency import together
from quartet_coordinator.algorithms import ALGORITHMS
from tests.e2e.test_agents import playing
from tests.e2e.test_methods import PAIRS, SINGLES
from tests.support.runs import REWARD_ARGUMENTS, Run, quartet, read_lines, write_lines

pytestmark = pytest.mark.gpu
GAP = 0.05  # the mean gap between sampler and trainer that bfloat16 may cause


@pytest.fixture(scope="module")
async def on_gpu(services):
    trainer, critic, rollout, reward = await together(
        [
            services.address("trainer", "--ranks", "1", gpus="0"),
            services.address("trainer", "--ranks", "1", gpus="0", name="critic"),
            services.address("rollout", gpus="0"),
            services.address("reward", *REWARD_ARGUMENTS, gpus="0"),
        ]
    )
    return {"trainer": trainer, "critic": critic, "rollout": [rollout], "reward": [reward]}


def teacher_for(algorithm, tiny):
    return [f"model.teacher={tiny(seed=1)}"] if ALGORITHMS[algorithm].has_teacher else []


def assert_trains_on_its_own_samples(run):
    assert "bfloat16, packed" in run.stdout
    assert max(row.get("logprob_gap/mean", 0) for row in run.metrics) < GAP
    assert 0 < run.metrics[-1]["grad_norm"] < math.inf


@pytest.mark.parametrize(
    "algorithm", [name for name, algorithm in ALGORITHMS.items() if algorithm.estimate]
)
def test_each_algorithm_that_samples_trains(tmp_path, tiny, on_gpu, algorithm):
    run = Run(tmp_path, tiny(), on_gpu)
    run.train(f"algorithm={algorithm}", "train.steps=2", *teacher_for(algorithm, tiny))
    assert_trains_on_its_own_samples(run)


@pytest.mark.parametrize(
    "settings",
    [
        ["rollout.top_p=0.9", "rollout.top_k=50", "rollout.stop=['!']", "train.entropy_coef=0.01"],
        ["train.optimizer=muon", "train.ema_decay=0.5", "train.learning_rate=1e-4"],
        ["rollout.max_staleness=2", "train.learning_rate=1e-5"],
        ["weights.transport=stream"],
    ],
    ids=lambda settings: settings[0],
)
def test_a_run_with_further_settings_trains_and_resumes(tmp_path, tiny, on_gpu, settings):
    run = Run(tmp_path, tiny(), on_gpu).train(*settings, "train.steps=2")
    assert run.train(*settings, "train.steps=3").step == 3
    assert_trains_on_its_own_samples(run)


def test_experts_train_with_the_router_loss(tmp_path, tiny, on_gpu):
    run = Run(tmp_path, tiny("mixtral"), on_gpu).train("train.steps=2", "train.router_coef=0.01")
    assert_trains_on_its_own_samples(run)


def test_episodes_with_a_frozen_model_train(tmp_path, tiny, on_gpu):
    model = tiny(chat=True, max_position_embeddings=2048)
    frozen = f"frozen=[{{name='other', model='{model}', max_new_tokens=4}}]"
    run = Run(tmp_path, model, on_gpu).train(playing("with_frozen"), frozen, "train.steps=2")
    assert_trains_on_its_own_samples(run)
    assert max(len(sample["messages"]) for sample in run.samples) == 4


@pytest.mark.parametrize(
    "algorithm", ["sft", "kto", "distill", "dpo", "ipo", "orpo", "reward-model"]
)
def test_each_method_lowers_its_loss(tmp_path, tiny, on_gpu, algorithm):
    rows = SINGLES if algorithm in ("sft", "kto", "distill") else PAIRS
    run = Run(tmp_path, tiny(), on_gpu, rows)
    run.train(
        f"algorithm={algorithm}",
        "rewards=[]",
        "train.learning_rate=3e-4",
        *teacher_for(algorithm, tiny),
    )
    assert "bfloat16, packed" in run.stdout
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]


def test_generated_text_is_scored_as_on_a_cpu(tmp_path, tiny, on_gpu, addresses):
    run = Run(tmp_path, tiny(), on_gpu)
    judge = tiny(kind=AutoModelForSequenceClassification, num_labels=1)

    def job(services, *arguments):
        where = [f"services.{role}={services[role]}" for role in ("rollout", "reward")]
        quartet(*arguments, *where, cwd=run.home, env=run.environment)

    write_lines(run.home / "rows.jsonl", [{"prompt": "the cat"}, {"prompt": "a dog"}])
    job(on_gpu, "generate", tiny(), "rows.jsonl", "--out=texts.jsonl", "--max-new-tokens=6")
    scores = []
    for name, services in {"gpu": on_gpu, "cpu": addresses}.items():
        job(services, "score", judge, "texts.jsonl", f"--out={name}.jsonl")
        scores.append([row["score"] for row in read_lines(run.home / f"{name}.jsonl")])
    assert len(scores[0]) == 2
    assert scores[0] == pytest.approx(scores[1], abs=0.1)

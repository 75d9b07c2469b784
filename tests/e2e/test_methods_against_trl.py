"""From the same rows, the first step has TRL's loss and gradients."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.support import oracle
from tests.support.models import END_OF_TURN
from tests.support.runs import Run
from tests.support.services import read_state

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PAIRS = [
    {"prompt": "the cat", "chosen": " sat down", "rejected": " sang", "margin": 0.5},
    {"prompt": "a much longer prompt", "chosen": "!", "rejected": " and its answer", "margin": 0.0},
    {"prompt": "sun", "chosen": " is up", "rejected": " is under", "margin": 2.0},
]
SINGLES = [
    {"prompt": r["prompt"], "completion": r["chosen"], "label": i != 1} for i, r in enumerate(PAIRS)
]
CHATS = [
    {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "completion": [{"role": "assistant", "content": row["chosen"]}],
    }
    for row in PAIRS
]
TEXTS = [{"text": row["prompt"] + row["chosen"]} for row in PAIRS]
# The rows, Quartet's algorithm and overrides, and TRL's trainer and settings.
CASES = {
    "sft": (SINGLES, "sft", [], "SFT", {}),
    "chat": (CHATS, "sft", [], "SFT", {}),
    "text": (TEXTS, "sft", [], "SFT", {}),
    "reward-model": (PAIRS, "reward-model", [], "Reward", {}),
    "dpo": (PAIRS, "dpo", [], "DPO", {}),
    "dpo+nll": (
        PAIRS,
        "dpo",
        ["train.nll_coef=0.2", "train.average=token"],
        "DPO",
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.2]},
    ),
    "ipo": (PAIRS, "ipo", ["train.per_token=true"], "DPO", {"loss_type": ["ipo"]}),
    "kto": (SINGLES, "kto", ["train.undesirable_weight=1.5"], "KTO", {"undesirable_weight": 1.5}),
    "orpo": (PAIRS, "orpo", ["data.train_on=all"], "ORPO", {"max_length": 100}),
}


def models(tiny, name):
    """The policy and the reference. TRL would leave dropout on in SFT."""
    settings = {"attention_dropout": 0.0, "chat": name == "chat"}
    if name == "reward-model":
        settings |= {"kind": AutoModelForSequenceClassification, "num_labels": 1, "pad": "<end>"}
        settings |= {"pad_token_id": END_OF_TURN}
    return tiny(**settings), tiny(seed=1, initializer_range=0.3)


@pytest.fixture(scope="module")
def trl_results(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    cases = {
        name: dict(zip(("model", "reference"), models(tiny, name), strict=True))
        | {"rows": rows, "trainer": trainer, "settings": settings}
        for name, (rows, _, _, trainer, settings) in CASES.items()
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [ROOT / ".venv-trl/bin/python", "-P", ROOT / "tests/support/trl_offline.py"]
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(
        [*command, folder / "cases.json", folder / "out.pt"], check=True, env=environment
    )
    return torch.load(folder / "out.pt")


@pytest.mark.parametrize("name", CASES)
def test_the_first_step_is_trls(tmp_path, tiny, addresses, trl_results, name):
    rows, algorithm, overrides, trainer, _ = CASES[name]
    model, reference = models(tiny, name)
    settings = [
        "rewards=[]",
        "train.epochs=1",
        "train.max_grad_norm=0",
    ]
    settings += ["data.response_key=completion"] if "completion" in rows[0] else []
    settings += [f"model.reference={reference}"] if trainer in ("DPO", "KTO") else []
    run = Run(tmp_path, model, addresses, rows).train(
        f"algorithm={algorithm}", *settings, *overrides
    )
    assert run.metrics[0]["loss"] == pytest.approx(trl_results[name]["loss"], rel=1e-4)
    moments = read_state(run.dir / "checkpoints/step-00000001/trainer")["exp_avg"]
    oracle.assert_same_tensors(moments, trl_results[name]["moments"])

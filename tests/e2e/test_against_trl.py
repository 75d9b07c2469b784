"""From the same episodes, Quartet's learner and trainer give TRL's loss and gradients."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from quartet.client.trainer import TrainerClient
from quartet_coordinator.cluster.requests import trainer_request
from quartet_coordinator.config.load import load_config
from tests.support import oracle
from tests.support.episodes import episode, first_update
from tests.support.models import make_tokenizer
from tests.support.runs import Run
from tests.support.services import read_state

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PROMPTS, REWARDS, LIMIT, RATE = ["the cat", "a much longer prompt"], [0, 1, 3, 5, -2, 2], 12, 3e-3
RESPONSES = [[40 + 7 * i + j for j in range(n)] + [1] for i, n in enumerate([3, 9, 1, 6, 11, 4])]
# Quartet's overrides, then TRL's trainer and settings. The second pass is what the clips act on.
CASES = {
    "grpo": ([], "GRPO", {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False}),
    "dr-grpo": ([], "GRPO", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": (
        ["shaping.overlong_share=0", "train.entropy_coef=0.1"],
        "GRPO",
        {"loss_type": "dapo", "epsilon_high": 0.28, "entropy_coef": 0.1},
    ),
    "gspo": (
        [],
        "GRPO",
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 3e-4,
            "epsilon_high": 4e-4,
        },
    ),
    "rloo": (["train.passes=1"], "RLOO", {"beta": 0.05}),
}


@pytest.fixture(scope="module")
def trl_results(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    cases = {
        name: {"trainer": trainer, "settings": settings, "passes": 1 if name == "rloo" else 2}
        for name, (_, trainer, settings) in CASES.items()
    }
    job = {
        "model": tiny("qwen2"),
        "prompts": PROMPTS,
        "responses": RESPONSES,
        "rewards": REWARDS,
        "limit": LIMIT,
        "rate": RATE,
        "cases": cases,
    }
    (folder / "job.json").write_text(json.dumps(job))
    command = [ROOT / ".venv-trl/bin/python", "-P", ROOT / "tests/support/trl_updates.py"]
    subprocess.run(
        [*command, folder / "job.json", folder / "out.pt"],
        check=True,
        env={"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    return torch.load(folder / "out.pt")


@pytest.mark.parametrize("name", CASES)
async def test_loss_and_gradients(services, tiny, tmp_path, trl_results, name):
    common = [
        f"algorithm={name}",
        "rollout.temperature=0.7",
        f"rollout.max_new_tokens={LIMIT}",
        "train.passes=2",
        "train.max_grad_norm=0",
        "train.adam_epsilon=1e-6",
    ]
    config = load_config(
        Run(tmp_path, tiny("qwen2")).config, [*common, *CASES[name][0], f"run.dir={tmp_path}/run"]
    )
    plain, episodes = oracle.load(tiny("qwen2")).requires_grad_(False), []
    for index, (reward, response) in enumerate(zip(REWARDS, RESPONSES, strict=True)):
        prompt = make_tokenizer().encode(PROMPTS[index // 3])
        logprobs = oracle.logprobs(plain, [(prompt, response)], 0.7).numpy()
        episodes.append(
            episode(
                reward,
                response,
                prompt,
                index // 3,
                limit=LIMIT,
                logprobs=logprobs,
                reference=logprobs,
            )
        )

    async with services.trainer() as service:
        trainer = TrainerClient(service.peer, await trainer_request(service.peer, config, []))
        Path(config.run.dir, "logs").mkdir(parents=True)
        await trainer.load()
        metrics = await first_update(config, trainer, episodes)
        await trainer.save(tmp_path / "state", background=False)

    expected = trl_results[name]
    # TRL's RLOO reports a ratio per sequence, where Quartet sums the tokens': the gradient is one.
    assert name == "rloo" or metrics["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    oracle.assert_same_tensors(read_state(tmp_path / "state")["exp_avg"], expected["moments"], 2e-3)

"""Whole runs with what large models need, on tiny ones."""

import resource

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import oracle
from tests.support.batches import training_batch
from tests.support.runs import Run, quartet
from tests.support.services import refused

LORA = ["model.lora_rank=8", "train.learning_rate=1e-2"]
PAIRS = [{"prompt": f"the {n}", "chosen": " abc", "rejected": " 123"} for n in range(6)]


@pytest.mark.slow
def test_an_adapter_learns_with_its_base_as_the_reference(tmp_path, tiny, addresses):
    run = Run(tmp_path / "own", tiny(), addresses).train(*LORA, "train.steps=20")
    apart = Run(tmp_path / "apart", tiny(), addresses).train(*LORA, f"model.reference={tiny()}")
    assert run.gain > 0.1
    assert run.gap < 1e-3
    assert run.metrics[3]["kl"] > 0.01
    assert [row["kl"] for row in run.metrics[:4]] == pytest.approx(
        [row["kl"] for row in apart.metrics], abs=1e-4
    )
    (saved,) = run.dir.glob("checkpoints/*20/trainer/*.safetensors")
    assert all("lora_" in name for name in load_file(saved))

    quartet("export", run.dir, "--adapter", "--out", tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(oracle.load(tiny()), tmp_path / "adapter")
    pairs = oracle.random_pairs()
    torch.testing.assert_close(
        oracle.logprobs(adapted, pairs),
        oracle.logprobs(oracle.load(run.dir / "model"), pairs),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("algorithm", ["ppo", "dpo", "reward-model"])
def test_methods_learn_on_four_bit_weights(tmp_path, tiny, addresses, algorithm):
    run = Run(tmp_path, tiny("mixtral"), addresses, PAIRS)
    offline = [] if algorithm == "ppo" else ["rewards=[]", "train.batch_size=6"]
    run.train(
        f"algorithm={algorithm}", *LORA, "model.four_bit=true", "train.router_coef=0.01", *offline
    )
    assert "QLoRA" in run.stdout
    first, last = run.metrics[0], run.metrics[-1]
    if offline:
        assert last["loss"] < first["loss"] / 2
    else:
        assert max(run.gap, first["kl"]) < 1e-3 < last["kl"]
        assert first["critic/router_loss"] > 1


def test_taking_turns_changes_nothing(tmp_path, tiny, addresses):
    judge = tiny("mixtral", kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    settings = ["algorithm=ppo", f"rewards=[{{model='{judge}'}}]", "train.checkpoint_every=2"]
    awake, turns = (
        Run(tmp_path / sleep, tiny(), addresses).train(*settings, f"placement.sleep={sleep}")
        for sleep in ("false", "true")
    )
    assert "in turns" in turns.stdout
    assert turns.weights == awake.weights


async def test_running_out_of_memory_names_the_role_and_a_setting(services, tiny):
    pairs = oracle.random_pairs(groups=[(1, [120] * 4000)])
    async with services.trainer() as trainer:
        await trainer.load(tiny(), micro_batch_tokens=1 << 20)
        process = services.process(trainer.peer.address)
        process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + (200 << 20), -1))
        with refused(
            "RESOURCE_EXHAUSTED", "trainer ran out of memory; lower train.micro_batch_tokens"
        ):
            await trainer.step(training_batch(pairs))
        process.rlimit(resource.RLIMIT_AS, (-1, -1))

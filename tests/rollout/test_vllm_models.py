"""Which models vLLM serves, and what a caller learns when it does not."""

import asyncio
import functools
import shutil

import numpy as np
import pytest
import torch
import transformers

from quartet import precision, vllm_support
from quartet.v1 import rollout_pb2, types_pb2
from quartet_rollout.vllm_engine import names
from tests.support import oracle, vision
from tests.support.batches import training_batch
from tests.support.services import refused, sampled

PROMPTS = [list(range(10, 80)), [0, 40, 41]]
LORA = {"adapter": {"rank": 4, "alpha": 8}}
DEVICES = ["", pytest.param("0", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def with_tower(tmp_path_factory):
    qwen = vision.SETTINGS["qwen3_5"]
    # vLLM's CPU kernel for linear attention needs wider heads.
    dense = qwen["text_config"] | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    # Each token takes all experts, so that bfloat16's rounding cannot change the choice.
    sparse = dense | {"num_experts": 2, "num_experts_per_tok": 2}
    sparse |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 64}

    @functools.cache
    def folder(kind):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vision.SETTINGS, "qwen3_5", qwen | {"text_config": dense})
            patch.setitem(vision.SETTINGS, "qwen3_5_moe", qwen | {"text_config": sparse})
            return vision.save_seer(tmp_path_factory.mktemp(kind), kind)

    return folder


@pytest.mark.vllm
@pytest.mark.parametrize("gpus", DEVICES)
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        pytest.param("qwen3_5", {}, id="qwen3_5"),
        pytest.param("qwen3_5", LORA, id="qwen3_5-adapter"),
        pytest.param("qwen3_5_moe", {}, id="qwen3_5_moe", marks=pytest.mark.slow),
        pytest.param("gemma3", {}, id="gemma3"),
        # transformers has no class for the text part of these.
        pytest.param("llava", {}, id="llava", marks=pytest.mark.slow),
        pytest.param(
            "qwen3_vl",
            {"adapter": {"rank": 4, "alpha": 16}},
            id="qwen3_vl-adapter",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "gemma3",
            {"adapter": {"rank": 8, "alpha": 64}},
            id="gemma3-adapter",
            marks=pytest.mark.slow,
        ),
    ],
)
async def test_a_model_with_a_vision_tower_is_trained_on_text(
    services, with_tower, tmp_path, gpus, kind, spec
):
    model, halved = with_tower(kind), bool(kind.startswith("qwen") or gpus)
    options = {"precision": "BFLOAT16" if halved else "FLOAT32", "spec": spec}
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as rollout:
        await asyncio.gather(
            trainer.load(model, spec=spec), rollout.load(model, "unspecified", **options)
        )
        assert rollout.loaded.engine == rollout_pb2.ENGINE_VLLM, rollout.loaded.engine_reason
        await trainer.connect([rollout], "stream")
        plain = vision.load(model)
        pairs, _ = sampled(PROMPTS, await rollout.generate(PROMPTS))
        for version in (1, 2):
            await trainer.step(training_batch(pairs), learning_rate=1e-2)
            await trainer.publish([rollout], version)
            pairs, logprobs = sampled(PROMPTS, await rollout.generate(PROMPTS))
            stale, plain = plain, vision.load(await trainer.export(tmp_path / str(version)))
            with torch.no_grad():
                old, new = (oracle.logprobs(source, pairs).numpy() for source in (stale, plain))
            assert np.abs(logprobs - new).mean() < (0.03 if halved else 1e-4)
            assert np.abs(logprobs - old).mean() > 0.2


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "gemma3", "llama4", "mllama"])
def test_each_trained_tensor_has_a_name_in_the_whole_model(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    trained = names.trained_skeleton(types_pb2.ModelSpec(name=str(tmp_path)))
    whole = names.whole_skeleton(str(tmp_path))
    renamed, tensors = names.names_in_whole(trained, whole), whole.state_dict()
    assert len(set(renamed.values())) == len(renamed)
    for name, tensor in trained.state_dict().items():
        assert tensors[renamed[name]].shape == tensor.shape


@pytest.mark.vllm
async def test_a_hybrid_model_runs_no_more_sequences_than_vllm_has_state_blocks(with_tower):
    from quartet_rollout.vllm_engine.engine import VllmEngine

    request = rollout_pb2.RolloutServiceLoadRequest(
        model={"name": with_tower("qwen3_5"), "precision": "PRECISION_BFLOAT16"},
        max_length=128,
        gpu_memory_fraction=0.2,
        engine_args_json='{"kv_cache_memory_bytes": 16000000}',
    )
    engine = await VllmEngine.start(request)
    config = engine._llm.vllm_config
    engine.close()
    blocks = config.cache_config.num_gpu_blocks
    # vLLM's default is 256 or more, and it makes this check only where it captures CUDA graphs.
    assert blocks // 8 <= config.scheduler_config.max_num_seqs <= blocks < 256


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
async def test_a_worker_that_cannot_load_the_model_says_why(services, tiny, tmp_path, workers):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut short")
    async with services.rollout() as rollout:
        with refused("INTERNAL", "vLLM did not start: SafetensorError"):
            await rollout.load(str(folder), "vllm", tensor_parallel=workers)


async def test_a_draft_with_another_vocabulary_is_refused_before_it_loads(services, tiny):
    async with services.rollout() as rollout:
        with refused("INVALID_ARGUMENT", "vocab_size of 300, and vLLM needs the policy's 262"):
            await rollout.load(
                tiny(), "vllm", speculative_tokens=3, draft={"name": tiny(vocab_size=300)}
            )


@pytest.mark.vllm
def test_the_planners_tables_are_those_of_the_installed_vllm():
    from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS

    from tests.vllm_cpu import list_models

    assert list(vllm_support.architectures()) == list_models.architectures()
    assert set(_FLOAT16_NOT_SUPPORTED_MODELS) == precision.OVERFLOW_FLOAT16
    for name in ("GPT2LMHeadModel", "LlamaForCausalLM"):
        assert vllm_support.architectures()[name] == list_models.takes_adapter(name)

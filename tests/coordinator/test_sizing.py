"""Layouts for models that are only a config."""

from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import workloads
from quartet.client.sampler import divide
from quartet.client.types import Prompt, SampleRequest
from quartet.errors import InputError
from quartet_coordinator.cluster.autoscale import ScalingPolicy
from quartet_coordinator.sizing.choice import choose
from quartet_coordinator.sizing.hardware import GIB, GPUS
from quartet_coordinator.sizing.shape import Shape
from quartet_coordinator.sizing.workload import StepShape, Workload
from tests.support.models import LARGE
from tests.support.runs import quartet


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    for name, (kind, sizes) in LARGE.items():
        transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(root / name)
    return root


@pytest.fixture(scope="session")
def chosen(configure, large):
    def choice(model, gpus, *overrides, gpu="H100", vllm=True):
        settings = [f"model.name={large / model}", "rewards=[{rule='exact'}]", *overrides]
        config = configure("rollout.max_new_tokens=2048", "rollout.prompts_per_step=128", *settings)
        hardware = replace(GPUS[gpu], vllm=vllm)
        return choose(Workload.of(config, StepShape.of(config, 512, 1024)), hardware, gpus)

    return choice


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3", "gpt2", "gpt_neox", "gemma2", "mixtral", "qwen2_moe", "phi"]
)
def test_parameters_are_counted_from_the_config(kind):
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert Shape.of(config).parameters == pytest.approx(model.num_parameters(), rel=0.01)


def test_one_gpu_is_shared_awake_then_in_turns_then_with_offload(chosen):
    small, adapted, whole = (
        chosen("0.5B", 1),
        chosen("8B", 1, "model.lora_rank=16", gpu="A100-40GB"),
        chosen("8B", 1),
    )
    assert [(plan.memory.sleeps, plan.memory.offloads) for plan in (small, adapted, whole)] == [
        (False, False),
        (True, False),
        (True, True),
    ]
    assert "sleep and wake" in " ".join(adapted.reasons)


def test_a_70b_model_is_sharded_and_its_replicas_span_gpus(chosen):
    choice = chosen("70B", 32)
    assert choice.memory.trainers["trainer"].zero_stage == 3
    assert {
        len(placement.gpus) for placement in choice.placements if placement.role == "rollout"
    } == {4}
    assert not (choice.memory.offloads or choice.memory.tight(GPUS["H100"]))
    assert "all roles share all GPUs" in choice.reasons[0]
    pools = chosen("70B", 64, "rollout.max_staleness=1").placements
    assert not {gpu for placement in pools[1:] for gpu in placement.gpus} & set(pools[0].gpus)


@settings(max_examples=40)
@given(
    st.sampled_from(sorted(LARGE)),
    st.integers(1, 40),
    st.sampled_from(sorted(GPUS)),
    st.sampled_from(["grpo", "ppo"]),
)
def test_a_layout_is_whole_or_is_refused_with_one_that_is_taken(
    chosen, model, gpus, gpu, algorithm
):
    try:
        choice = chosen(model, gpus, f"algorithm={algorithm}", gpu=gpu)
    except InputError as error:
        words = str(error).split()
        if "such" in words:
            assert chosen(
                model, int(words[words.index("such") - 1]), f"algorithm={algorithm}", gpu=gpu
            )
        return
    for placement in choice.placements:
        assert len(set(placement.gpus)) == len(placement.gpus)
        assert set(placement.gpus) <= set(range(gpus))
    assert (
        len({len(placement.gpus) for placement in choice.placements if placement.role == "rollout"})
        == 1
    )


@pytest.mark.parametrize(
    ("model", "gpus", "overrides", "remedy"),
    [
        ("70B", 1, [], "model.four_bit = true, or on 16 such GPUs"),
        ("8B", 2, ["train.zero_stage=1", "train.offload=none"], "left open"),
        ("8B", 8, ["train.ranks=6", "train.tensor_parallel=4"], "train.ranks = 8"),
        ("8B", 2, ["train.tensor_parallel=4"], "make that product 2"),
        ("8B", 8, ["train.tensor_parallel=3"], "use 1, 2, 4, 8"),
        ("8B", 8, ["train.sequence_parallel=5"], "use 1, 2, 4, 8, 16, 32"),
        ("8B", 8, ["rollout.tensor_parallel=3"], "use 1, 2, 4"),
        ("8B", 8, ["rollout.tensor_parallel=4", "rollout.replicas=3"], "set it to 2"),
        ("8B", 8, ["model.precision=float16", "train.tensor_parallel=2"], "bfloat16"),
        (
            "8B",
            8,
            ["model={name='x', precision='float16', four_bit=true, lora_rank=8}"],
            "bfloat16",
        ),
        ("8B", 8, ["model.four_bit=true"], "needs model.lora_rank"),
        ("8B", 8, ["train.offload=all", "train.zero_stage=2"], "zero_stage = 3"),
        ("0.5B", 8, ["rollout.tensor_parallel=7"], "use 1, 2$"),
        ("8B", 8, ["train.router_coef=0.01"], "no router"),
        ("8B", 8, ["rollout.engine_args={worker_cls='a.B'}"], "it takes async_scheduling"),
        ("8B", 8, ["rollout.engine=torch", "rollout.speculate=ngram"], "vllm"),
        ("27B", 8, ["model.precision=float32", "rollout.engine=vllm"], "no float32 kernels"),
        ("27B", 8, ["model.precision=float32", "rollout.tensor_parallel=2"], "need vLLM, but"),
    ],
)
def test_an_impossible_layout_comes_with_a_remedy(chosen, model, gpus, overrides, remedy):
    with pytest.raises(InputError, match=remedy):
        chosen(model, gpus, *overrides)


@pytest.mark.parametrize(
    ("recipe", "model", "gpus"), [("8b", "8B", 8), ("70b", "70B", 64), ("70b-qlora", "70B", 1)]
)
def test_the_recipes_fit(large, recipe, model, gpus):
    options = ["--gpu=h100", f"--gpus={gpus}", "--tokens=512"]
    options += [f"rewards.0.model={large / '8B'}"] if "qlora" not in recipe else []
    shown = quartet(
        "plan", f"examples/large/{recipe}.toml", f"model.name={large / model}", *options
    )
    assert "Scale first" in shown
    assert "Tight" not in shown


@given(
    st.lists(st.integers(1, 50), min_size=1), st.lists(st.integers(0, 99), min_size=1, max_size=5)
)
def test_prompts_are_shared_out_once_each_and_evenly(lengths, loads):
    attempts = [
        SampleRequest(n, Prompt(n, "", (), "", "", [0] * length, 0), [1])
        for n, length in enumerate(lengths)
    ]
    assert sorted(a.group for share in divide(attempts, loads) for a in share) == list(
        range(len(lengths))
    )
    work = [sum(lengths[a.group] for a in share) for share in divide(attempts, [0] * len(loads))]
    assert max(work) - min(work) <= max(lengths)


def test_replicas_follow_the_wait_without_swinging():
    policy = ScalingPolicy()

    def observe(wait, steps):
        metrics = {"time/wait": wait, "time/step": 1, "time/sample": 1, "time/score": 0}
        return [policy.observe(metrics) for _ in range(steps)]

    assert observe(0.5, 5) == [0, 0, 0, 0, 1]
    policy.reset()
    assert observe(0.01, 50) == [0] * 49 + [-1]
    assert set(observe(0.1, 100)) == {0}


def test_pinned_buffers_count_as_the_powers_of_two_that_torch_takes(chosen):
    plan = chosen("8B", 8, "train.ranks=4", "train.zero_stage=2", "train.offload=optimizer").memory
    # A rank has 2.007B parameters: 7.48 GiB in float32 and 3.74 GiB in bfloat16. The master
    # weights, the gradients and the bfloat16 copy are pinned, and Adam's moments are not.
    assert plan.host["trainer"] / GIB == pytest.approx(8 + 8 + 4 + 2 * 7.48, abs=0.02)


def test_vllm_keeps_its_sleeping_copy_on_the_host_while_it_is_awake(chosen):
    vllm, torch_engine = (
        chosen("8B", 1, "model.lora_rank=16", f"rollout.engine={engine}", gpu="A100-40GB").memory
        for engine in ("auto", "torch")
    )
    assert vllm.host["rollout"] - torch_engine.host["rollout"] == pytest.approx(2 * 8.03e9, 1e-3)
    assert vllm.host["trainer"] == torch_engine.host["trainer"]


def replica_widths(choice):
    return {len(placement.gpus) for placement in choice.placements if placement.role == "rollout"}


def test_a_replica_spans_gpus_only_where_vllm_will_serve_it(chosen, large, tmp_path):
    assert replica_widths(chosen("27B", 16)) == {2}
    assert replica_widths(chosen("27B", 16, vllm=False)) == {1}
    config = transformers.AutoConfig.from_pretrained(large / "27B")
    config.architectures = ["UnheardOfForCausalLM"]
    config.save_pretrained(tmp_path)
    assert replica_widths(chosen(tmp_path, 16)) == {1}
    with pytest.raises(InputError, match="Only vLLM spreads a replica over GPUs, but vLLM is not"):
        chosen("70B", 64, vllm=False)


def test_a_draft_model_needs_the_policys_vocabulary(chosen, large):
    assert chosen("70B", 64, f"rollout.speculate={large / '8B'}")
    with pytest.raises(
        InputError, match="vocab_size of 151936, and vLLM needs the policy's 128256"
    ):
        chosen("70B", 64, f"rollout.speculate={large / '0.5B'}")


def test_a_gpu_without_bfloat16_is_planned_in_float16_where_the_run_allows(chosen, tiny):
    def bytes_per_weight(*overrides):
        plan = chosen("0.5B", 4, *overrides, gpu="T4").memory
        return round(plan.by_role["rollout"].weights / 494e6, 1)

    assert bytes_per_weight() == 2
    assert bytes_per_weight("train.tensor_parallel=2") == 4
    assert bytes_per_weight(f"rewards=[{{model='{tiny('gemma2')}'}}]") == 4
    with pytest.raises(InputError, match=r"compute capability 8\.0, which the T4 lacks"):
        bytes_per_weight("model.precision=bfloat16")


@pytest.mark.parametrize("workload", workloads.GPU, ids=lambda workload: workload.name)
def test_the_gpu_benchmark_stays_awake_on_an_h100(configure, tmp_path, workload):
    """Waking would count as training, and so lower the MFU that it reports."""
    transformers.LlamaConfig(**workload.model, max_position_embeddings=8192).save_pretrained(
        tmp_path
    )
    share = workload.sampler_memory
    config = configure(
        f"model.name={tmp_path}",
        "rewards=[{rule='exact'}]",
        f"train.kl_coef={workload.kl_coef}",
        f"rollout.prompts_per_step={workload.prompts}",
        f"rollout.samples_per_prompt={workload.samples}",
        f"rollout.max_new_tokens={workload.new_tokens}",
        *([f"rollout.gpu_memory_fraction={share}"] if share else []),
    )
    step = StepShape.of(config, workload.prompt_tokens, round(1.5 * workload.prompt_tokens))
    plan = choose(Workload.of(config, step), GPUS["H100"], 1).memory
    assert not (plan.sleeps or plan.offloads)
    assert plan.trainers["trainer"].kept_layers == workload.model["num_hidden_layers"]


def test_spare_memory_goes_to_activations_unless_the_user_chose(chosen):
    def kept(*arguments, **options):
        return chosen(*arguments, **options).memory.trainers["trainer"].kept_layers

    assert kept("0.5B", 1) == 24
    assert 0 < kept("8B", 4, "model.lora_rank=16") < 32
    assert kept("0.5B", 1, "train.activation_checkpointing=true") == 0
    # What experts and linear attention keep is not known well enough.
    assert kept("8x7B", 8, "model.lora_rank=16") == kept("27B", 8, "model.lora_rank=16") == 0


def test_memory_that_another_job_uses_is_not_spare(configure, large):
    config = configure(f"model.name={large / '0.5B'}", "rewards=[{rule='exact'}]")
    workload = Workload.of(config, StepShape.of(config, 512, 1024))
    plan = choose(workload, replace(GPUS["H100"], used=15 * GIB), 1).memory
    assert 0 < plan.trainers["trainer"].kept_layers < 24
    assert plan.peak["trainer"] < (79 - 15) * GIB

"""Services run installed code only: they fetch no kernel, compile none, and exchange no pickles."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quartet.errors import InputError
from quartet.models.policy import Policy
from quartet.v1 import reward_pb2, reward_pb2_grpc, types_pb2
from tests.support import oracle
from tests.support.batches import training_batch
from tests.support.services import Rollout, Services

PAIRS = oracle.random_pairs()
LORA = {"adapter": {"rank": 2, "alpha": 4}}
ASKED = "asked for AVX512-BF16"


class Watched:
    """Services under support/watcher, whose hub is a server on loopback that has nothing."""

    def __init__(self, root, hub):
        self.services, self.requests, self._log = Services(root), [], root / "watcher.log"
        self._log.touch()
        path = [Path(__file__).parents[1] / "support/watcher", os.environ.get("PYTHONPATH")]
        self.variables = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "WATCHER_LOG": str(self._log),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(root / "cache"),
            "HF_HUB_OFFLINE": "0",
            "USE_HUB_KERNELS": "YES",
            "TORCH_DISABLE_NATIVE_JIT": "0",
        }

    @property
    def events(self):
        return {*self.requests, *self._log.read_text().splitlines()}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Even if a test fails, its own process asks no hub for anything."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def watched(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            result.requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as hub:
        result = Watched(tmp_path, hub)
        threading.Thread(target=hub.serve_forever, args=[0.05]).start()
        yield result
        result.services.stop()
        hub.shutdown()


def copy_with_config(source, folder, **settings):
    path = shutil.copytree(source, folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(folder)


@pytest.fixture
def names_kernels(tiny, tmp_path):
    """A model whose config asks for kernels from the hub."""
    return copy_with_config(
        tiny("mixtral"),
        tmp_path / "names-kernels",
        attn_implementation="kernels-community/flash-attn2",
        experts_implementation="sonicmoe",
    )


@pytest.fixture
def float8(tiny, tmp_path):
    """The folder of a model that is stored in FP8, and the same model in float32."""
    quantization = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    folder = copy_with_config(tiny(), tmp_path / "fp8", quantization_config=quantization)
    plain, stored = oracle.load(tiny()), load_file(f"{folder}/model.safetensors")
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored[name] = (stored[name] * 4).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([n // 32 for n in stored[name].shape], 1 / 4)
        plain.get_parameter(name).data = stored[name].float() / 4
    save_file(stored, f"{folder}/model.safetensors", {"format": "pt"})
    return folder, plain


@pytest.mark.parametrize("gpus", ["", pytest.param("0,1", marks=pytest.mark.gpu)])
async def test_a_trainer_runs_only_installed_code(
    watched, tiny, names_kernels, float8, tmp_path, gpus
):
    batch, (float8_folder, plain) = training_batch(PAIRS), float8
    async with watched.services.trainer(2, gpus=gpus, **watched.variables) as trainer:
        for model, settings in [
            (tiny("qwen3"), {"spec": LORA, "tensor_parallel": 2}),
            (names_kernels, {"zero_stage": 3}),
        ]:
            await trainer.load(model, **settings)
            await trainer.forward(batch)
            assert (await trainer.step(batch)).applied
        await trainer.load(float8_folder, zero_stage=3)
        logprobs = await trainer.forward(batch)
        exported = oracle.load(await trainer.export(tmp_path / "export"))
    assert watched.events == ({ASKED} if find_spec("bitsandbytes") else set())
    np.testing.assert_allclose(logprobs, oracle.logprobs(plain, PAIRS).detach(), atol=1e-4)
    oracle.assert_same_tensors(exported.state_dict(), plain.state_dict(), 0)


@pytest.mark.slow
async def test_replicas_run_only_installed_code(watched, tiny, device):
    options = {"gpus": "0" if device.type == "cuda" else "", **watched.variables}
    spec = {**LORA, "four_bit": device.type == "cpu"}
    async with watched.services.peer("rollout", **options) as peer:
        rollout = Rollout(peer)
        await rollout.load(tiny(), spec=spec)
        assert len(await rollout.generate([[5, 6]])) == 3
    async with watched.services.peer("reward", **options) as peer:
        request = reward_pb2.LoadReferenceRequest(model={"name": tiny(), **spec})
        stub = reward_pb2_grpc.ReferenceServiceStub(peer.channel)
        await stub.LoadReference(request, metadata=peer.metadata)
    assert watched.events == {ASKED}


@pytest.mark.slow
def test_the_watcher_sees_what_the_libraries_do_by_default(watched):
    program = (
        "import bitsandbytes, deepspeed, torch.distributed as dist;"
        "deepspeed.ops.__compatible_ops__;"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1);"
        "dist.all_gather_object([None], 'text')"
    )
    environment = os.environ | watched.variables | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    for sign in ("kernels-community", "compiled: [", "unpickled"):
        assert any(sign in event for event in watched.events), sign


@pytest.mark.parametrize(
    ("named", "used"),
    [("eager", "eager"), ("flash_attention_2", "sdpa"), ("flex_attention", "sdpa")],
)
def test_a_config_cannot_choose_attention_that_is_fetched_or_compiled(tiny, tmp_path, named, used):
    folder = copy_with_config(tiny("lfm2"), tmp_path / "model", attn_implementation=named)
    policy = Policy.load(types_pb2.ModelSpec(name=folder), torch.device("cpu"))
    assert policy.model.config._attn_implementation == used


def test_mxfp4_weights_are_converted(tmp_path, device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    config = transformers.GptOssConfig(
        vocab_size=32, num_attention_heads=2, num_key_value_heads=1, num_local_experts=4, **sizes
    )
    transformers.GptOssForCausalLM(config).save_pretrained(tmp_path / "plain")
    quantization = {"quant_method": "mxfp4"}
    folder = copy_with_config(
        tmp_path / "plain", tmp_path / "fp4", quantization_config=quantization
    )
    stored = load_file(f"{folder}/model.safetensors")
    names = [f"model.layers.0.mlp.experts.{part}_proj" for part in ("gate_up", "down")]
    for name in names:
        experts, _, outputs = stored.pop(name).shape
        # The four bits 0b0011 are 1.5, and a scale of 125 is 2 ** (125 - 127).
        stored[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0x33, dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.full((experts, outputs, 1), 125, dtype=torch.uint8)
    save_file(stored, f"{folder}/model.safetensors", {"format": "pt"})
    model = Policy.load(types_pb2.ModelSpec(name=folder), device).model
    for name in names:
        assert model.get_parameter(name).unique().tolist() == [1.5 / 4]


def test_weights_that_only_a_hub_kernel_reads_are_refused(tiny, tmp_path):
    quantization = {"quant_method": "eetq"}
    folder = copy_with_config(tiny(), tmp_path / "eetq", quantization_config=quantization)
    with pytest.raises(InputError, match="eetq, which needs a kernel from the hub"):
        Policy.load(types_pb2.ModelSpec(name=folder), torch.device("cpu"))

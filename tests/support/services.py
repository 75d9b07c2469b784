"""Real service processes, and thin callers of their contracts."""

import contextlib
import itertools
import json
import secrets
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from quartet.concurrency import together
from quartet.rpc.credentials import Credentials
from quartet.rpc.network import split_address
from quartet.rpc.peer import Peer
from quartet.rpc.streams import batch_requests
from quartet.v1 import rollout_pb2, trainer_pb2, types_pb2
from quartet.v1.rollout_pb2_grpc import RolloutServiceStub
from quartet.v1.trainer_pb2_grpc import TrainerServiceStub
from quartet_coordinator.cluster.launchers.env_vars import service_command, service_environment
from quartet_coordinator.cluster.launchers.process import ServiceDied, ServiceProcess
from tests.support.models import CONTEXT

TOKEN = secrets.token_hex(16)
CREDENTIALS = Credentials(TOKEN)
BETA1 = 0.9
CLIPPED = {"temperature": 1, "clip_low": 0.2, "clip_high": 0.2}
REWARDS = Path(__file__).with_name("rewards.py")


class Services:
    """Starts each service on first use and keeps it, since importing torch takes seconds."""

    def __init__(self, root):
        self.root = root
        self._started = {}
        self._numbers = itertools.count()
        self._followers = []

    async def address(self, role, *arguments, name="", gpus="", **variables):
        key = (role, arguments, name, gpus, *variables.items())
        if key in self._started:
            try:
                self._started[key][0].check_alive()
            except ServiceDied:
                self._started.pop(key)[0].stop()
        if key not in self._started:
            if role == "trainer":
                arguments = (
                    *arguments,
                    "--root",
                    str(self.root),
                    f"--function={REWARDS.with_name('own.py')}:reinforce",
                )
            environment = service_environment({"OMP_NUM_THREADS": "1"})
            environment |= {"QUARTET_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": gpus, **variables}
            if role == "trainer" and gpus == "0,1" and torch.cuda.device_count() == 1:
                process = await self._start_two_ranks_on_one_gpu(arguments, environment)
            else:
                process = self._start(role, arguments, environment)
            self._started[key] = process, await process.address()
        return self._started[key][1]

    def _start(self, role, arguments, environment, port=0):
        log = self.root / f"{role}-{next(self._numbers)}.log"
        command = [*service_command(role), *arguments]
        return ServiceProcess(role, command, environment, log, port=port)

    async def _start_two_ranks_on_one_gpu(self, arguments, environment):
        """NCCL allows that only if it takes them for two hosts. Returns rank 0."""

        def start(rank, port=0):
            variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
            variables |= {"CUDA_VISIBLE_DEVICES": "0", "NCCL_HOSTID": f"rank-{rank}"}
            return self._start("trainer", [*arguments, "--ranks=1"], environment | variables, port)

        first = start(0)
        self._followers.append(start(1, split_address(await first.address())[1]))
        return first

    def process(self, address):
        return next(psutil.Process(p.pid) for p, at in self._started.values() if at == address)

    @contextlib.asynccontextmanager
    async def peer(self, role, *arguments, **options):
        peer = Peer(role, await self.address(role, *arguments, **options), CREDENTIALS)
        try:
            await peer.connect(120)
            await peer.lease("test")
            yield peer
        finally:
            await peer.close()

    @contextlib.asynccontextmanager
    async def trainer(self, ranks=1, **options):
        async with self.peer("trainer", "--ranks", str(ranks), **options) as peer:
            yield Trainer(peer)

    @contextlib.asynccontextmanager
    async def rollout(self, **options):
        several = ["--gpus", "2"] if "," in options.get("gpus", "") else []
        async with self.peer("rollout", *several, **options) as peer:
            yield Rollout(peer)

    def discard(self, address):
        """Stops a service that would otherwise keep the host memory of a large model."""
        key = next(key for key, (_, at) in self._started.items() if at == address)
        self._started.pop(key)[0].stop()

    def stop(self):
        for process in [*self._followers, *(started for started, _ in self._started.values())]:
            process.stop()


@contextlib.contextmanager
def refused(code, text=""):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        yield
    assert caught.value.code() is getattr(grpc.StatusCode, code), caught.value.details()
    assert text in caught.value.details()


class Caller:
    def __init__(self, peer):
        self.peer = peer
        self.stub = self.stub_class(peer.channel)

    def call(self, method, request):
        return getattr(self.stub, method)(request, metadata=self.peer.metadata)


class Trainer(Caller):
    stub_class = TrainerServiceStub

    async def load(
        self,
        model,
        head="HEAD_POLICY",
        precision="FLOAT32",
        max_grad_norm=0,
        optimizer=None,
        spec=None,
        **fields,
    ):
        self.updates = self.batches = 0
        request = self.request = trainer_pb2.TrainerServiceLoadRequest(
            model={"name": model, "precision": f"PRECISION_{precision}", **(spec or {})},
            head=head,
            optimizer={
                "beta1": BETA1,
                "beta2": 0.999,
                "epsilon": 1e-6,
                "max_grad_norm": max_grad_norm,
                **(optimizer or {}),
            },
            **fields,
        )
        self.loaded = await self.call("Load", request)

    async def step(self, batch, learning_rate=1e-3, update=None, value=None, **policy):
        loss = {"value": value} if value else {"policy": CLIPPED | policy}
        spec = {"update": update or self.updates + 1, "learning_rate": learning_rate, **loss}
        response = await self.call("Step", batch_requests(trainer_pb2.StepRequest, spec, [batch]))
        self.updates += 1
        return response

    async def forward_backward(self, batch, index=None, last=False, **step):
        """`step` holds fields of a StepSpec. The default loss is the clipped objective."""
        loss = {} if step.keys() & {"supervised", "value"} else {"policy": CLIPPED}
        step = {"update": self.updates + 1, **loss, **step}
        spec = {"step": step, "index": self.batches if index is None else index, "last": last}
        requests = batch_requests(trainer_pb2.ForwardBackwardRequest, spec, [batch])
        response = await self.call("ForwardBackward", requests)
        if not step.get("measure_only"):
            self.batches += 1
        return response

    async def optim_step(self, **fields):
        defaults = {"update": self.updates + 1, "batches": self.batches, "learning_rate": 1e-3}
        response = await self.call("OptimStep", trainer_pb2.OptimStepRequest(**defaults | fields))
        self.updates, self.batches = self.updates + 1, 0
        return response

    async def forward(self, batch, temperature=1.0, **spec):
        spec["temperature"] = temperature
        requests = batch_requests(trainer_pb2.ForwardRequest, spec, [batch])
        parts = [response.data async for response in self.call("Forward", requests)]
        return np.frombuffer(b"".join(parts), "<f4")

    async def save(self, folder):
        await self.call("Save", trainer_pb2.SaveRequest(path=str(folder)))
        return read_state(folder)

    async def restore(self, folder):
        response = await self.call("Restore", trainer_pb2.RestoreRequest(path=str(folder)))
        self.updates, self.batches = response.update, 0

    async def sleep(self, **fields):
        return (await self.call("Sleep", trainer_pb2.TrainerServiceSleepRequest(**fields))).freed

    async def export(self, folder, **fields):
        await self.save(state := f"{folder}-state")
        fields |= {"path": str(folder), "state_path": state, "loaded": self.request}
        await self.call("Export", trainer_pb2.ExportRequest(**fields))
        return folder

    async def gradients(self, batch, folder, **loss):
        """After a first step, Adam's first moment is a fixed multiple of the gradient."""
        await self.step(batch, **loss)
        state = await self.save(folder)
        return {name: moment / (1 - BETA1) for name, moment in state["exp_avg"].items()}

    async def connect(self, replicas, transport):
        route = types_pb2.Route(
            id=secrets.token_hex(8),
            transport=f"TRANSPORT_{transport.upper()}",
            rendezvous=self.peer.address,
            rendezvous_token=self.loaded.rendezvous_token,
            receivers=sum(len(replica.loaded.devices) for replica in replicas),
        )
        calls = [self.call("OpenRoutes", trainer_pb2.OpenRoutesRequest(routes=[route]))]
        indices = itertools.count()
        for replica in replicas:
            workers = [{"route": route, "index": next(indices)} for _ in replica.loaded.devices]
            calls.append(replica.call("JoinRoute", rollout_pb2.JoinRouteRequest(workers=workers)))
        await together(map(_awaited, calls))

    async def publish(self, replicas, version):
        calls = [self.call("Publish", trainer_pb2.PublishRequest(policy_version=version))]
        for replica in replicas:
            calls.append(replica.receive(version))
        await together(map(_awaited, calls))


async def _awaited(call):
    return await call


def read_state(folder):
    """Tensors by kind, then by their name in the transformers model."""
    state = {}
    for file in json.loads(Path(folder, "index.json").read_text())["files"]:
        for key, tensor in load_file(Path(folder, file)).items():
            kind, _, name = key.partition("/")
            state.setdefault(kind, {})[name.removeprefix("model.")] = tensor
    return state


class Rollout(Caller):
    stub_class = RolloutServiceStub

    async def load(
        self, model, engine="torch", precision="FLOAT32", max_length=CONTEXT, spec=None, **fields
    ):
        self.version = 0
        request = rollout_pb2.RolloutServiceLoadRequest(
            model={"name": model, "precision": f"PRECISION_{precision}", **(spec or {})},
            engine=f"ENGINE_{engine.upper()}",
            max_length=max_length,
            gpu_memory_fraction=0.2,
            **fields,
        )
        self.loaded = await self.call("Load", request)

    def stream(
        self,
        prompts,
        seeds=(1, 2, 3),
        tokens=12,
        temperature=1.0,
        stop=(),
        version=None,
        stop_strings=(),
        continues=None,
        frozen="",
        top_k=None,
        top_p=None,
    ):
        groups = [
            {
                "prompt_ids": np.array(prompt, "<i4").tobytes(),
                "seeds": seeds,
                "max_new_tokens": tokens,
                "continues": continues,
            }
            for prompt in prompts
        ]
        request = rollout_pb2.GenerateRequest(
            groups=groups,
            temperature=temperature,
            stop_token_ids=stop,
            stop_strings=stop_strings,
            frozen=frozen,
            top_k=top_k,
            top_p=top_p,
            policy_version=self.version if version is None else version,
        )
        return self.call("Generate", request)

    async def generate(self, prompts, **options):
        completions = [c async for r in self.stream(prompts, **options) for c in r.completions]
        return sorted(completions, key=lambda completion: (completion.group, completion.index))

    async def sleep(self):
        await self.call("Sleep", rollout_pb2.RolloutServiceSleepRequest())

    async def receive(self, version):
        await self.call("ReceiveWeights", rollout_pb2.ReceiveWeightsRequest(policy_version=version))
        self.version = version


def token_ids(completion):
    return np.frombuffer(completion.token_ids, "<i4")


def sampled(prompts, completions):
    """The pairs of prompt and response, and the sampler's log-probabilities end to end."""
    pairs = [(np.array(prompts[c.group], np.int32), token_ids(c)) for c in completions]
    return pairs, np.concatenate([np.frombuffer(c.logprobs, "<f4") for c in completions])

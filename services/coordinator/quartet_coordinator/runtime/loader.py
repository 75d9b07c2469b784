"""What each of a command's services loads, with settings under which the models fit there."""

from collections.abc import Sequence
from dataclasses import replace

from quartet.client.weight_sync import SyncSettings
from quartet.errors import InputError
from quartet.precision import bfloat16_refusal, has_bfloat16
from quartet.rpc.peer import Peer
from quartet.v1 import reward_pb2, rollout_pb2, trainer_pb2
from quartet.v1.info_pb2 import DescribeResponse
from quartet_coordinator.cluster import requests
from quartet_coordinator.cluster.cluster import Cluster
from quartet_coordinator.scoring.grpc import GrpcBackend
from quartet_coordinator.scoring.needs import ScorerNeeds
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.sizing import hardware
from quartet_coordinator.sizing.choice import refusal
from quartet_coordinator.sizing.fit import DeviceAssignment, MemoryPlan, fit
from quartet_coordinator.sizing.workload import Workload
from quartet_coordinator.storage.code import code_digests, require_unchanged


def _assignment(role: str, about: DescribeResponse) -> DeviceAssignment:
    # NVML has a prefix that torch leaves out.
    gpus = [device.gpu for device in about.ranks] or [gpu.uuid for gpu in about.gpus]
    names = [gpu.removeprefix("GPU-") for gpu in gpus if gpu]
    return DeviceAssignment(role, names, len(about.ranks) or 1)


def _hardware(about: DescribeResponse) -> hardware.Hardware:
    if not (about.gpus and _assignment("", about).gpus):
        return hardware.cpu(about.host_memory)
    return hardware.smallest_gpu(about.gpus, about.host_memory, about.versions)


def _with_precision(workload: Workload, cluster: Cluster) -> Workload:
    """If any GPU that holds a model lacks bfloat16, all services are told one other precision."""
    holders = (s for s in cluster.services if s.role != "reward" or workload.frozen)
    gpus = (gpu for service in holders if service.about for gpu in service.about.gpus)
    older = next((gpu for gpu in gpus if not has_bfloat16(gpu.compute_capability)), None)
    config = workload.config
    if older is not None and config.model.precision == "bfloat16":
        raise InputError(bfloat16_refusal(older.name))
    if older is None or config.model.precision != "auto":
        return workload
    precision = workload.precision_without_bfloat16
    return replace(workload, config=config.changed(model={"precision": precision}))


class Loader:
    """This is a session's `LoadPlan`, made for the devices that the services report."""

    def __init__(
        self, workload: Workload, cluster: Cluster, max_length: int, outputs: Sequence[str]
    ) -> None:
        self._workload = workload = _with_precision(workload, cluster)
        self._config = config = workload.config
        self._cluster, self.max_length, self._outputs = cluster, max_length, outputs
        self._code, self.roles = code_digests(config), workload.roles
        silence = config.services.silence_of
        self.sync = SyncSettings(config.weights.transport, silence("rollout"), silence("trainer"))
        assignments = self._assignments()
        replicas = [assignment for assignment in assignments if assignment.role == "rollout"]
        self.exact = not (config.rollout.max_staleness or any(r.gpus for r in replicas))
        self.replicas_share_gpus = any(a.overlaps(b) for a in replicas for b in assignments)
        trainer = next((s.about for s in cluster.in_role("trainer") if s.about), None)
        self.sleeps = False
        if trainer and "rollout" in self.roles:
            self.sleeps = fit(workload, assignments, _hardware(trainer)).sleeps
        # This is settled for the whole run, since an engine has to know it from its start.
        self._workload = replace(workload, config=config.changed(placement={"sleep": self.sleeps}))

    def _assignments(self) -> list[DeviceAssignment]:
        """Returns the devices of all services that hold models, including lost ones."""
        services = (s for s in self._cluster.services if not s.removal_reason)
        holders = (s for s in services if s.role != "reward" or self._workload.frozen)
        return [_assignment(service.role, service.about) for service in holders if service.about]

    def shares_trainers_device(self, peer: Peer) -> bool:
        """All CPUs count as one device."""
        devices = _assignment(peer.role, self._cluster.about(peer))
        trainers = [a for a in self._assignments() if a.role in ("trainer", "critic")]
        return any(devices.overlaps(a) or not (devices.gpus or a.gpus) for a in trainers)

    def _memory_plan(self, peer: Peer) -> MemoryPlan:
        about, assignments = self._cluster.about(peer), self._assignments()
        if peer.role == "rollout":
            # Replicas on other devices do not matter to this one.
            devices = _assignment(peer.role, about)
            replicas = [a for a in assignments if a.role == "rollout" and a.overlaps(devices)]
            assignments = [a for a in assignments if a.role != "rollout"]
            assignments += replicas if devices.gpus else [devices]
        device = _hardware(about)
        plan = fit(self._workload, assignments, device)
        if peer.role in plan.impossible(device):
            raise InputError(
                f"at {peer.address}, {refusal(peer.role, plan, device)}; see `quartet plan`"
            )
        return plan

    async def trainer_request(self, peer: Peer) -> trainer_pb2.TrainerServiceLoadRequest:
        require_unchanged(self._code, self._config.train.loss)
        ranks = len(self._cluster.about(peer).ranks) or 1
        group = self._config.train.model_parallel_size
        if ranks % group:
            raise InputError(
                f"{peer} has {ranks} ranks, which train.tensor_parallel x "
                f"train.sequence_parallel = {group} does not divide; "
                f"start {-(-ranks // group) * group}"
            )
        layout = self._memory_plan(peer).trainers[peer.role]
        return await requests.trainer_request(peer, self._config, self._outputs, layout)

    async def rollout_requests(self, peer: Peer) -> list[rollout_pb2.RolloutServiceLoadRequest]:
        memory, gpus = self._memory_plan(peer), len(self._cluster.about(peer).gpus)
        return await requests.rollout_requests(peer, self._workload, self.max_length, memory, gpus)

    async def frozen_request(self, role: str, peer: Peer) -> reward_pb2.LoadReferenceRequest:
        return await requests.frozen_request(peer, role, self._config)

    async def load_scorer(
        self, reward: RewardConfig, needs: ScorerNeeds, peer: Peer
    ) -> GrpcBackend:
        require_unchanged(self._code, reward.function)
        signature = await (backend := GrpcBackend(reward, peer)).load(self._config.model)
        needs.add(reward.title, signature.inputs, signature.columns)
        return backend

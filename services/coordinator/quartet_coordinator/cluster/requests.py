"""Settings in the form that the contracts take, and models on the hosts that need them."""

import asyncio
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TypeVar

from quartet.batch import CHUNK_BYTES
from quartet.errors import InputError
from quartet.model_files import fingerprint, model_files
from quartet.rpc.peer import Peer
from quartet.v1 import model_store_pb2 as pb
from quartet.v1 import types_pb2
from quartet.v1.model_store_pb2_grpc import ModelStoreServiceStub
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.provenance import pinned

log = logging.getLogger(__name__)

T = TypeVar("T")


def unless_auto(setting: T | str) -> T | None:
    return None if isinstance(setting, str) else setting


async def model_spec(peer: Peer, name: str, config: Config) -> types_pb2.ModelSpec:
    """For `peer`, which is first sent the model if that is a folder that its host lacks."""
    precision = config.model.precision.replace("auto", "unspecified")
    spec = types_pb2.ModelSpec(
        name=name, precision=types_pb2.Precision.Value(f"PRECISION_{precision.upper()}")
    )
    spec.raw_scores = config.model.raw_scores
    if Path(name).is_dir():
        spec.fingerprint = await asyncio.to_thread(fingerprint, Path(name))
        spec.name = await _deliver(peer, Path(name), spec.fingerprint)
    else:
        spec.name = await asyncio.to_thread(pinned, name)
    return spec


async def policy_spec(peer: Peer, name: str, config: Config) -> types_pb2.ModelSpec:
    """Of a model that is trained, or that samples."""
    model, spec = config.model, await model_spec(peer, name, config)
    spec.four_bit, spec.sees = model.four_bit, config.data.has_images
    spec.special_tokens.extend(model.special_tokens)
    if model.lora_rank:
        spec.adapter.CopyFrom(
            types_pb2.Adapter(
                rank=model.lora_rank,
                alpha=model.lora_alpha,
                targets=model.lora_targets,
                tokens=config.tokens.trained,
            )
        )
    return spec


async def _deliver(peer: Peer, folder: Path, key: str) -> str:
    stub = ModelStoreServiceStub(peer.channel)
    with peer.errors():
        request = pb.FindModelRequest(path=str(folder), fingerprint=key)
        if found := (await stub.FindModel(request, metadata=peer.metadata)).path:
            return found
        files = model_files(folder)
        if not any(path.suffix == ".safetensors" for path in files):
            raise InputError(
                f"{folder} must be sent to {peer}, which takes only safetensors; "
                "load the model and write it again with save_pretrained"
            )
        log.info("sending %s to %s", folder, peer)
        return (await stub.UploadModel(_pieces(files, key), metadata=peer.metadata)).path


async def _pieces(files: list[Path], key: str) -> AsyncIterator[pb.UploadModelRequest]:
    size = sum(path.stat().st_size for path in files)
    for path in files:
        yield pb.UploadModelRequest(fingerprint=key, size=size, name=path.name)
        with path.open("rb") as file:
            while data := await asyncio.to_thread(file.read, 4 * CHUNK_BYTES):
                yield pb.UploadModelRequest(name=path.name, data=data)

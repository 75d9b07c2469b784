"""Sending a model's folder to a service whose host lacks it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from quartet.batch import CHUNK_BYTES
from quartet.errors import InputError
from quartet.model_files import model_files
from quartet.remote_code import runs_code_of
from quartet.rpc.peer import Peer
from quartet.v1 import model_store_pb2 as pb
from quartet.v1.model_store_pb2_grpc import ModelStoreServiceStub

log = logging.getLogger(__name__)


async def upload_model(peer: Peer, folder: Path, key: str) -> str:
    """Returns the model's path on the service's host. `key` is the folder's fingerprint."""
    stub, with_code = ModelStoreServiceStub(peer.channel), runs_code_of(folder)
    with peer.errors(users_input=with_code):
        request = pb.FindModelRequest(path=str(folder), fingerprint=key, with_code=with_code)
        if found := (await stub.FindModel(request, metadata=peer.metadata)).path:
            return found
        files = model_files(folder)
        if not any(path.suffix == ".safetensors" for path in files):
            raise InputError(
                f"{folder} must be sent to {peer}, which takes only safetensors; "
                "load the model and write it again with save_pretrained"
            )
        log.info("sending %s to %s", folder, peer)
        pieces = _pieces(files, key, with_code=with_code)
        return (await stub.UploadModel(pieces, metadata=peer.metadata)).path


async def _pieces(
    files: list[Path], key: str, *, with_code: bool
) -> AsyncIterator[pb.UploadModelRequest]:
    size = sum(path.stat().st_size for path in files)
    for path in files:
        yield pb.UploadModelRequest(fingerprint=key, size=size, name=path.name, with_code=with_code)
        with path.open("rb") as file:
            while data := await asyncio.to_thread(file.read, 4 * CHUNK_BYTES):
                yield pb.UploadModelRequest(name=path.name, data=data)

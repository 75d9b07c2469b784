"""ModelStoreService's handlers."""

import asyncio
import contextlib
import re
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from quartet.errors import DamagedError, InputError, LimitError
from quartet.files import cache_folder, sync_folder
from quartet.model_files import CODE_SUFFIX, SENT_SUFFIXES, fingerprint
from quartet.remote_code import check_service_may_trust_code, trust_code
from quartet.v1 import model_store_pb2 as pb
from quartet.v1 import model_store_pb2_grpc

_KEPT_SECONDS = 30 * 86400


class ModelStore(model_store_pb2_grpc.ModelStoreServiceServicer):
    def __init__(self) -> None:
        self._root = cache_folder() / "models"  # Several services may share this folder.

    def _folder(self, key: str, name: str, *, with_code: bool) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", key):
            raise InputError("a fingerprint is 64 hexadecimal digits")
        if not with_code:
            return self._root / key
        check_service_may_trust_code(name)
        # No service without the option can write to such a folder, though it shares the root.
        return self._root / f"{key}-with-code"

    async def FindModel(
        self, request: pb.FindModelRequest, context: object
    ) -> pb.FindModelResponse:
        stored = self._folder(request.fingerprint, request.path, with_code=request.with_code)
        trust_code(request.with_code)
        with contextlib.suppress(OSError):
            if await asyncio.to_thread(fingerprint, Path(request.path)) == request.fingerprint:
                return pb.FindModelResponse(path=request.path)
        if not stored.is_dir():
            return pb.FindModelResponse()
        stored.touch()
        return pb.FindModelResponse(path=str(stored))

    async def UploadModel(
        self, request_iterator: AsyncIterator[pb.UploadModelRequest], context: object
    ) -> pb.UploadModelResponse:
        requests = aiter(request_iterator)
        piece: pb.UploadModelRequest | None = await anext(requests, pb.UploadModelRequest())
        assert piece is not None
        folder = self._folder(piece.fingerprint, "the model", with_code=piece.with_code)
        suffixes = (*SENT_SUFFIXES, CODE_SUFFIX) if piece.with_code else SENT_SUFFIXES
        missing = piece.size
        await asyncio.to_thread(self._make_room, missing)
        with tempfile.TemporaryDirectory(dir=self._root) as scratch:
            partial = Path(scratch, "model")
            partial.mkdir()
            while piece is not None and (missing := missing - len(piece.data)) >= 0:
                await asyncio.to_thread(_append, partial, piece, suffixes)
                piece = await anext(requests, None)
            if missing:
                raise DamagedError("the model's files do not have the size that was stated")
            await asyncio.to_thread(sync_folder, partial)
            try:
                partial.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
        return pb.UploadModelResponse(path=str(folder))

    def _make_room(self, size: int) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        for folder in self._root.iterdir():
            with contextlib.suppress(OSError):
                if folder.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    # The folder is renamed first, so that half a model is never found.
                    shutil.rmtree(folder.rename(folder.with_suffix(".old")))
        if size > shutil.disk_usage(self._root).free:
            raise LimitError(f"{self._root} has no room for a model of {size / 2**30:.1f} GiB")


def _append(folder: Path, piece: pb.UploadModelRequest, suffixes: tuple[str, ...]) -> None:
    if "/" in piece.name or "\0" in piece.name or Path(piece.name).suffix not in suffixes:
        raise InputError(f"a model's file cannot be named {piece.name!r:.80}")
    with (folder / piece.name).open("ab") as file:
        file.write(piece.data)

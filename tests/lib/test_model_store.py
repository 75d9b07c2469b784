import os
import shutil
import time
import types
from pathlib import Path

import pytest

from quartet.model_files import fingerprint
from quartet.rpc.peer import ServiceError
from quartet.v1 import model_store_pb2 as pb
from quartet.v1.model_store_pb2_grpc import ModelStoreServiceStub
from tests.support.models import save_model
from tests.support.runs import wait_until

KEY = "ab" * 32


@pytest.fixture
async def store(services):
    cache = services.root / "cache"
    async with services.peer("reward", XDG_CACHE_HOME=str(cache)) as peer:
        stub = ModelStoreServiceStub(peer.channel)

        async def call(method, request):
            with peer.errors():
                return (await getattr(stub, method)(request, metadata=peer.metadata)).path

        yield call
    shutil.rmtree(cache, ignore_errors=True)


def piece(name="config.json", data=b"{}", size=2, key=KEY):
    return pb.UploadModelRequest(fingerprint=key, size=size, name=name, data=data)


async def test_a_model_is_found_in_place_or_once_it_has_arrived(store, tiny):
    here = pb.FindModelRequest(path=tiny(), fingerprint=fingerprint(Path(tiny())))
    assert await store("FindModel", here) == tiny()
    other = pb.FindModelRequest(path=tiny(), fingerprint=KEY)
    assert await store("FindModel", other) == ""
    for _ in range(2):
        path = await store("UploadModel", [piece(data=b"{"), piece(data=b"}")])
    assert await store("FindModel", other) == path
    assert Path(path, "config.json").read_text() == "{}"

    os.utime(path, (0, 0))
    await store("UploadModel", [piece(key="cd" * 32)])
    assert [folder.name for folder in Path(path).parent.iterdir()] == ["cd" * 32]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "../config.json"}, "cannot be named"),
        ({"name": "modeling.py"}, "cannot be named"),
        ({"name": "pytorch_model.bin"}, "cannot be named"),
        ({"key": "../x"}, "hexadecimal"),
        ({"size": 1}, "size"),
        ({"size": 3}, "size"),
        ({"size": 1 << 60}, "no room"),
    ],
)
async def test_a_bad_upload_leaves_nothing(store, services, fields, message):
    with pytest.raises(ServiceError, match=message):
        await store("UploadModel", [piece(**fields)])
    assert not [path for path in (services.root / "cache").rglob("*") if path.is_file()]


def test_other_weights_with_the_same_names_sizes_and_times_are_told_apart(tmp_path):
    folders = [Path(save_model(tmp_path / str(seed), "llama", seed=seed)) for seed in (0, 1)]
    for path in tmp_path.glob("*/*"):
        os.utime(path, (0, 0))
    copy = shutil.copytree(folders[0], tmp_path / "copy")
    assert fingerprint(copy) == fingerprint(folders[0]) != fingerprint(folders[1])


@pytest.mark.parametrize("mebibytes", [4, 33])
def test_an_edit_of_one_byte_is_seen_although_size_and_time_stay(tmp_path, monkeypatch, mebibytes):
    """The larger file's digest is cached, once the file is two seconds old."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    weights, later = tmp_path / "model.safetensors", time.time() + 60
    weights.write_bytes(bytes(mebibytes << 20))
    monkeypatch.setattr("quartet.model_files.time", types.SimpleNamespace(time=lambda: later))
    before, status = fingerprint(tmp_path), weights.stat()
    assert fingerprint(tmp_path) == before
    assert (tmp_path / "cache").exists() == (mebibytes > 32)
    with weights.open("r+b") as file:
        file.seek(40_000)
        file.write(b"\1")

    def set_time_back():
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
        return weights.stat().st_ctime_ns != status.st_ctime_ns

    wait_until(set_time_back)
    assert fingerprint(tmp_path) != before

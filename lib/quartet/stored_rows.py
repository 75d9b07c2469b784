"""A few rows of a checkpoint's matrices, read without torch and without downloading the model."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from quartet.pretrained import find_file, source_of

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_LENGTH_BYTES = 8
# Rows that are no further apart are read in one piece.
_GAP = 64


def _read(name: str, file: str, start: int, size: int) -> bytes:
    """Raises FileNotFoundError if the model has no such file."""
    if path := find_file(name, file, download=False):
        with path.open("rb") as stored:
            stored.seek(start)
            return stored.read(size)
    if Path(name).is_dir():
        raise FileNotFoundError(file)
    source = source_of(name)
    url = hf_hub_url(source["pretrained_model_name_or_path"], file, revision=source.get("revision"))
    headers = build_hf_headers() | {"range": f"bytes={start}-{start + size - 1}"}
    with get_session().stream("GET", url, headers=headers, timeout=60) as response:
        if response.status_code == 404:
            raise FileNotFoundError(file)
        hf_raise_for_status(response)
        if response.status_code == 206:
            return response.read()
    # This mirror serves only whole files.
    if not find_file(name, file):
        raise OSError(f"cannot download {file}")
    return _read(name, file, start, size)


@dataclass(frozen=True)
class StoredMatrix:
    model: str
    file: str
    start: int
    dtype: str
    shape: tuple[int, int]

    @classmethod
    def find(cls, model: str, pattern: str, rows: int) -> Self | None:
        """Returns the first floating-point matrix with so many rows whose name matches."""
        files = [_SINGLE]
        if index := find_file(model, _INDEX):
            weight_map = json.loads(index.read_bytes())["weight_map"]
            files = sorted({file for key, file in weight_map.items() if re.search(pattern, key)})
        for file in files:
            size = int.from_bytes(_read(model, file, 0, _LENGTH_BYTES), "little")
            for key, entry in json.loads(_read(model, file, _LENGTH_BYTES, size)).items():
                fits = re.search(pattern, key) and entry["shape"][:-1] == [rows]
                if fits and entry["dtype"] in _TYPES:
                    start = _LENGTH_BYTES + size + entry["data_offsets"][0]
                    return cls(model, file, start, entry["dtype"], tuple(entry["shape"]))
        return None

    def rows(self, ids: Iterable[int]) -> np.ndarray:
        """Returns the rows as float32[ids, columns]. The ids must be in rising order."""
        wanted, kind = np.fromiter(ids, int), np.dtype(_TYPES[self.dtype])
        size, parts = self.shape[1] * kind.itemsize, []
        for run in np.split(wanted, np.flatnonzero(np.diff(wanted) > _GAP) + 1):
            first, count = int(run[0]), int(run[-1] - run[0]) + 1
            data = _read(self.model, self.file, self.start + first * size, count * size)
            parts.append(np.frombuffer(data, kind).reshape(count, -1)[run - first])
        values: np.ndarray = np.concatenate(parts)
        if self.dtype == "BF16":
            values = (values.astype("<u4") << 16).view("<f4")
        return values.astype(np.float32)

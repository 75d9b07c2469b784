"""A row's images, and their placeholders in its text."""

import base64
import io
import itertools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from quartet.chat.control_tokens import MARKED
from quartet.chat.messages import IMAGE, Messages
from quartet.errors import BadRow
from quartet.images import Processor, image_token_of, open_images, pack_images
from quartet.pretrained import load_config
from quartet_coordinator.data.rows import Row
from quartet_coordinator.settings.data import DataConfig

_MAX_BYTES = 32 << 20


def is_multimodal(name: str, data: DataConfig) -> bool:
    """Returns whether the policy loads its vision tower, which some models cannot do without."""
    if data.has_images:
        return True
    model = load_config(name)
    if image_token_of(model) is None:
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return model.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _file(value: Any, folder: Path) -> bytes:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or re.match(r"https?://", value):
        raise BadRow(f"an image must be a path, a data: URI or a file's bytes, not {value!r:.60}")
    try:
        if value.startswith("data:") or re.fullmatch(r"[A-Za-z0-9+/\s]{256,}=*\s*", value):
            return base64.b64decode(value.rpartition(",")[2])
        with (folder / value).open("rb") as file:
            return file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BadRow(f"cannot read the image {value:.100} in {folder}: {cause}") from error


def _shrunk(file: bytes, image: Image.Image, max_pixels: int) -> bytes:
    if image.width * image.height <= max_pixels:
        return file
    scale = math.sqrt(max_pixels / (image.width * image.height))
    image = image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


def images_of(row: Row, max_pixels: int | None) -> bytes:
    """Returns the row's images, packed into one byte string."""
    given = row.get(row.source.images_key) if row.source.images_key else None
    values = given if isinstance(given, list) else [given]
    folder = Path(row.source.images_folder or row.folder)
    files = [_file(value, folder) for value in values if value not in (None, "")]
    if sum(map(len, files)) > _MAX_BYTES:
        raise BadRow(f"its images are over {_MAX_BYTES >> 20} MiB together")
    if max_pixels:
        pairs = zip(files, open_images(pack_images(files)), strict=True)
        files = [_shrunk(file, image, max_pixels) for file, image in pairs]
    return pack_images(files)


def _parts(text: str) -> list[dict[str, str]]:
    pieces = list(filter(None, re.split(f"({IMAGE})", text))) or [""]
    return [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]


class ImageView:
    """Lays out one row's images in text and token ids, as the model's processor does."""

    def __init__(self, processor: Processor, packed: bytes = b"") -> None:
        self.processor, self.packed, self._images = processor, packed, open_images(packed)
        self._cached_ids: dict[str, list[int]] = {}

    def _with_placeholders(self, texts: Sequence[str], first: int = 0) -> list[str]:
        """Gives each image a placeholder. If the texts have none, they go before text `first`."""
        placeholders, count = sum(text.count(IMAGE) for text in texts), len(self._images)
        if placeholders not in (0, count):
            raise BadRow(
                f"its text has {placeholders} places for images, but data.images_key gives {count}"
            )
        missing = IMAGE * (count - placeholders)
        return [missing + text if at == first else text for at, text in enumerate(texts)]

    def in_parts(self, messages: Messages) -> list[dict[str, Any]]:
        """Splits each message into the text and image parts that a multimodal template takes."""
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
        texts = self._with_placeholders([message["content"] for message in messages], first)
        return [{**m, "content": _parts(text)} for m, text in zip(messages, texts, strict=True)]

    def marked(self, plain: str) -> str:
        return self._with_placeholders([plain])[0].replace(IMAGE, self.processor.mark)

    def ids(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Tokenises text with the processor's image marks. `encode` handles pieces without any."""
        # The processor would read a control token that a message spells out as that token.
        pieces = re.split(f"({MARKED})", text)
        counts = [0 if at % 2 else p.count(self.processor.mark) for at, p in enumerate(pieces)]
        if (total := sum(counts)) != len(self._images):
            raise BadRow(f"it has {len(self._images)} images, but {total} before its first answer")
        if not self._images:
            return encode(text)
        if text not in self._cached_ids:
            images, ids = iter(self._images), list[int]()
            for piece, count in zip(pieces, counts, strict=True):
                if shown := list(itertools.islice(images, count)):
                    ids += self.processor([piece], [shown])["input_ids"][0].tolist()
                else:
                    ids += encode(piece)
            self._cached_ids[text] = ids
        return list(self._cached_ids[text])

"""A prompt's images as they travel, and the processor that reads them. Nothing here needs torch."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers import PROCESSOR_MAPPING, PreTrainedConfig
from transformers.utils.import_utils import requires_backends

from quartet.errors import InputError, summary
from quartet.pretrained import load_config, load_tokenizer, source_of
from quartet.v1 import types_pb2

MOST_IMAGES = 64
MOST_PIXELS = 1 << 26
# Pillow would hand some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def pack_images(files: Iterable[bytes]) -> bytes:
    """Serialises image files. The result is empty if there are none."""
    return types_pb2.Images(files=files).SerializeToString()


def open_images(packed: bytes) -> list[Image.Image]:
    """Decodes packed images, turned upright and in RGB."""
    try:
        files = types_pb2.Images.FromString(packed).files
        if len(files) > MOST_IMAGES:
            raise InputError(f"a prompt may have {MOST_IMAGES} images, not {len(files)}")
        images = [Image.open(io.BytesIO(file), formats=_FORMATS) for file in files]
        if sum(image.width * image.height for image in images) > MOST_PIXELS:
            raise InputError(f"a prompt's images may have {MOST_PIXELS:,} pixels together")
        return [_on_white(ImageOps.exif_transpose(image)) for image in images]
    except UnidentifiedImageError:
        raise InputError(f"an image is not one of {', '.join(_FORMATS)}") from None
    except (DecodeError, OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"an image cannot be read: {summary(error)}") from error


def _on_white(image: Image.Image) -> Image.Image:
    """Puts an image on white. Dropping its alpha would make a black drawing a black square."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError(
            "an image has 32 bits a pixel, and so no known range; save it with 8 or 16"
        )
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def image_token_of(config: PreTrainedConfig) -> int | None:
    """Returns the token that a model replaces by image features, or None if it takes no images."""
    return getattr(config, "image_token_id", None) if hasattr(config, "vision_config") else None


class Processor:
    def __init__(self, name: str) -> None:
        config = load_config(name)
        if (token := image_token_of(config)) is None or type(config) not in PROCESSOR_MAPPING:
            raise InputError(f"{name} is not a vision-language model, so it cannot be sent images")
        self.token, self._name = token, name
        self._processor: Any = None
        kind: Any = PROCESSOR_MAPPING[type(config)]
        try:
            requires_backends(kind, getattr(kind, "_backends", []))
        except ImportError:
            # Mistral 3's needs torchvision. A run on text needs only the mark and the template.
            self._lacking = " and ".join(kind._backends)
            self.mark = str(load_tokenizer(name).convert_ids_to_tokens(token))
            from transformers import ProcessorMixin

            settings, _ = ProcessorMixin.get_processor_dict(**source_of(name))
            self.chat_template = settings.get("chat_template")
            return
        # The video part needs torchvision, and is never used.
        unchecked = {"check_argument_for_proper_class": lambda *_: 0}
        lenient: Any = type(kind.__name__, (kind,), unchecked)
        absent = {"video_processor": False} if "video_processor" in kind.get_attributes() else {}
        source = source_of(name, "processor_config.json")
        try:
            # Every service must get the same pixels, with torchvision or without.
            self._processor = lenient.from_pretrained(**source, backend="pil", **absent)
        except Exception as error:
            raise InputError(f"cannot load the processor of {name}: {summary(error)}") from error
        tokenizer = self._processor.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.mark = self._processor.image_token  # what a chat template writes for an image
        self.chat_template = self._processor.chat_template

    def default_to_pillow(self) -> None:
        """Makes later loads in this process, such as vLLM's, get the Pillow image processor too."""
        from transformers.models.auto import image_processing_auto as auto

        name = type(self._processor.image_processor).__name__.removesuffix("Pil")
        names = auto.DEFAULT_TO_PIL_BACKEND_IMAGE_PROCESSORS
        auto.DEFAULT_TO_PIL_BACKEND_IMAGE_PROCESSORS = [*names, name]

    def __call__(self, texts: Sequence[str], images: Sequence[Any], tensors: str = "np") -> Any:
        """Processes a batch. `images` has a list for each text, with an image for each mark."""
        if self._processor is None:
            raise InputError(f"the processor of {self._name} needs {self._lacking} to read images")
        try:
            return self._processor(
                text=list(texts),
                images=list(images),
                add_special_tokens=False,
                padding=True,
                return_tensors=tensors,
            )
        except (ValueError, ZeroDivisionError) as error:
            raise InputError(f"the model's processor refuses an image: {summary(error)}") from error

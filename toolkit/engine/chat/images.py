"""A conversation's images, as 8-bit RGB. Data URLs and Pillow's images are read alike."""

import binascii
import io
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

MAX_IMAGES, MAX_PIXELS, MAX_PIXELS_TOGETHER = 16, 2**25, 2**26
_MAX_SIDE_LENGTH = 2**16 - 1  # as in JPEG; scaling takes memory for each row
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def check_url(where: str, url: str) -> None:
    header = url[:256].partition(",")[0]
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ValueError(f"{where}: an image must be a base64 data: URL, since nothing is fetched or read from a path")


def decode_images(sources: Sequence[Any]) -> list[Any]:
    """The sizes are read from the headers and checked before any pixel is decoded."""
    with _refusing_bad_images():
        images = [_opened(source) if isinstance(source, str) else source for source in sources]
    if sum(image.width * image.height for image in images) > MAX_PIXELS_TOGETHER:
        raise ValueError(f"a conversation's images may have at most {MAX_PIXELS_TOGETHER:,} pixels together")
    if any(max(image.size) > _MAX_SIDE_LENGTH for image in images):
        raise ValueError(f"an image's side may have at most {_MAX_SIDE_LENGTH:,} pixels")
    if any(_is_animated(image) for image in images):
        raise ValueError("an image is animated, and the model would see one frame; send that frame alone")
    if any(image.mode == "F" or (image.mode == "I" and image.format != "PNG") for image in images):
        raise ValueError("an image has 32 bits a pixel, whose range is unknown; convert it to 8 or 16 bits")
    decoded = []
    with _refusing_bad_images():
        while images:  # each original is freed as soon as it is converted
            decoded.append(_as_rgb(images.pop(0)))
    return decoded


@contextmanager
def _refusing_bad_images() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except Image.DecompressionBombError:
        raise ValueError(f"an image may have at most {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError, EOFError, binascii.Error):
        raise ValueError(f"an image cannot be read; it must be one of {', '.join(_FORMATS)}") from None


def _opened(url: str) -> Any:
    from PIL import Image

    image = Image.open(io.BytesIO(b64decode(url.partition(",")[2])), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _is_animated(image: Any) -> bool:
    """A phone's JPEG may hold a depth map as a second frame."""
    return getattr(image, "is_animated", False) and image.format != "MPO"


def _as_rgb(image: Any) -> Any:
    """Upright, and on white where it is transparent."""
    import numpy as np
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        sixteen_bit = np.asarray(image)
        grey = (sixteen_bit >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[sixteen_bit == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white

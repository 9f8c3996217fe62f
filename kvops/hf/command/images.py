"""Reads the image files that records name. Pillow is optional, so it is imported only when needed."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile


def checked_digest(path: Path) -> str:
    """A digest of the image file's bytes. Raises a ValueError if its header shows too many pixels."""
    with contextlib.suppress(OSError):  # `load` reports a damaged image
        _open(path).close()
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def load(path: Path) -> Image:
    """Loads an image as a viewer would show it: upright, with transparency on white, in 8-bit RGB."""
    from PIL import Image, ImageOps

    with _open(path) as file:
        has_16_bits = file.mode.startswith("I;16") or (file.mode == "I" and file.format in ("PNG", "PPM"))
        if file.mode in ("I", "F") and not has_16_bits:
            raise ValueError(f"{path} has samples of no fixed range: save it with 8 or 16 unsigned bits")
        if file.format == "PNG" and "transparency" in file.info:
            file.info["transparency"] = _scaled_color_key(file.info["transparency"], str(file.tile[0][3]))
        image = ImageOps.exif_transpose(file)
    if has_16_bits:  # 16-bit gray, which `convert` would clip. Pillow itself scales 16-bit color
        samples = np.asarray(image)
        gray = np.where(samples == image.info.get("transparency", -1), 255, samples >> 8)
        image = Image.fromarray(gray.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _scaled_color_key(key: Any, raw_mode: str) -> Any:
    """A PNG's transparent color, scaled to 8 bits.

    Pillow scales 2-, 4- and 16-bit samples to 8 bits, but not always the key that marks a transparent pixel.
    """
    if raw_mode == "RGB;16B":
        return tuple(x >> 8 for x in key)
    if white := {"L;2": 3, "L;4": 15}.get(raw_mode):
        return (key & white) * (255 // white)  # scaling repeats the bits, so a scaled key stays as it is
    return key


def _open(path: Path) -> ImageFile:
    """Opens an image without decoding it. A missing Pillow or too many pixels is a ValueError.

    The limit on pixels is Pillow's own. Its warning at half that limit is silenced, since it names no file.
    """
    try:
        from PIL import Image
    except ImportError:
        raise ValueError("images need Pillow: install kvops with its `images` extra") from None
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is too large, so scale it down. {error}") from None

"""A record's image files. Pillow is optional, so it is imported only for a job that has images."""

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
    """Of the file's bytes. An image with too many pixels is refused from its header."""
    with contextlib.suppress(OSError):  # `load` reports a damaged image
        _open(path).close()
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def load(path: Path) -> Image:
    """As a viewer shows it: upright, on white, in 8-bit RGB."""
    from PIL import Image, ImageOps

    with _open(path) as file:
        has_16_bits = file.mode.startswith("I;16") or (file.mode == "I" and file.format in ("PNG", "PPM"))
        if file.mode in ("I", "F") and not has_16_bits:
            raise ValueError(f"{path} has samples of no fixed range: save it with 8 or 16 unsigned bits")
        if file.format == "PNG" and "transparency" in file.info:
            file.info["transparency"] = _scaled_color_key(file.info["transparency"], str(file.tile[0][3]))
        image = ImageOps.exif_transpose(file)
    if has_16_bits:  # gray, which `convert` would clip. Pillow keeps the high byte of 16-bit colour itself
        samples = np.asarray(image)
        gray = np.where(samples == image.info.get("transparency", -1), 255, samples >> 8)
        image = Image.fromarray(gray.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _scaled_color_key(key: Any, raw_mode: str) -> Any:
    """Pillow scales these PNGs' samples to 8 bits, but not the value that marks a transparent pixel."""
    if raw_mode == "RGB;16B":
        return tuple(x >> 8 for x in key)
    return key * {"L;2": 85, "L;4": 17}.get(raw_mode, 1)


def _open(path: Path) -> ImageFile:
    """The limit on pixels is Pillow's own. Its warning, at half as many, would name no file."""
    try:
        from PIL import Image
    except ImportError:
        raise ValueError("images need Pillow: install kvops with its `images` extra") from None
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is too large, so scale it down. {error}") from None

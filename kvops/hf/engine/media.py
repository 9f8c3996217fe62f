"""What a prompt has beside its tokens. Known images run on pages, and anything else as stock runs it."""

from __future__ import annotations

import functools
import hashlib
import re
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from kvops.hf.model import vision
from kvops.hf.model.internals import per_token
from kvops.hf.model.vision import PIXELS

Inputs = dict[str, torch.Tensor]


def is_media(name: str) -> bool:
    """Whether a model's input of that name carries an image, a video or audio."""
    return bool(re.search("pixel|image|video|audio|input_features|input_values", name))


def comes_with_media(name: str) -> bool:
    """Whether a processor adds this input to a tokenizer's."""
    return is_media(name) or "token_type" in name


class Image(NamedTuple):
    """A private copy of one image, as a processor gave it."""

    inputs: Inputs  # as for a batch of this one
    tokens: int  # how many placeholders it fills
    key: int  # a digest for the prefix cache. It is negative, so it is no token's id


def collate(images: Sequence[Image], device: torch.device) -> Inputs:
    """Join images into one batch of inputs, padded as processors do: pixels with 0, and positions with -1."""

    def joined(name: str) -> torch.Tensor:
        parts = [image.inputs[name].to(device) for image in images]
        shape = np.max([x.shape for x in parts], 0)
        pads = (
            [n for have, most in zip(x.shape[:0:-1], shape[:0:-1], strict=True) for n in (0, most - have)]
            for x in parts
        )
        fill = 0 if name == PIXELS else -1
        return torch.cat(
            [torch.nn.functional.pad(x, pad, value=fill) for x, pad in zip(parts, pads, strict=True)]
        )

    return {name: joined(name) for name in images[0].inputs}


class PromptImages:
    """One prompt's images, which fill its placeholders in turn. A pass takes each whole, or not at all."""

    def __init__(self, model: PreTrainedModel, prompt: array[int], images: list[Image]) -> None:
        family, ids = vision.family_of(model), np.array(prompt)
        assert family is not None
        self.family, self.images = family, images
        self._is_placeholder = ids == model.config.image_token_id
        places = np.split(
            np.flatnonzero(self._is_placeholder), list(accumulate(x.tokens for x in images))[:-1]
        )
        self.spans = [(int(each[0]), int(each[-1]) + 1) for each in places]

        self.positions, self.shift = None, 0  # M-RoPE's: the prompt's [3, tokens], and later tokens' offset
        if family.mrope:
            grids = torch.cat([image.inputs[str(family.beside)] for image in images]).cpu()
            self.positions = vision.mrope_positions(model, torch.from_numpy(ids), grids).numpy()
            self.shift = int(self.positions.max()) + 1 - len(ids)
        for image, each in zip(images, places, strict=True):
            ids[each] = image.key
        self.keys = array("q", ids.tobytes())  # for prefixes, which are equal only if their images are

    def around(self, length: int) -> tuple[int, int] | None:
        """The span of the image that a cut after `length` tokens would divide, if there is one."""
        return next(((start, stop) for start, stop in self.spans if start < length < stop), None)

    def within(self, start: int, stop: int) -> dict[tuple[int, int], Image]:
        """The images that begin in the tokens from `start` to `stop`, by their spans."""
        return {span: x for span, x in zip(self.spans, self.images, strict=True) if start <= span[0] < stop}

    @property
    def inputs(self) -> Inputs:
        """The model's inputs for these images, as the processor gave them."""
        inputs = collate(self.images, self.images[0].inputs[PIXELS].device)
        if self.family.token_types:
            inputs[self.family.token_types] = torch.from_numpy(self._is_placeholder)[None].long()
        return inputs

    @functools.cached_property
    def form(self) -> Any:
        """As `OtherMedia.form`, for when these images run in a padded batch."""
        return OtherMedia(self.inputs).form


class OtherMedia(NamedTuple):
    """One prompt's audio, video or images of an unknown kind, as its processor gave them."""

    inputs: Inputs

    @property
    def form(self) -> Any:
        """The inputs' names, shapes and types. `left_padded` can join media whose forms are equal."""
        by_token = per_token(self.inputs)
        return {name: name in by_token or (x.shape[1:], x.dtype) for name, x in self.inputs.items()}


def left_padded(media: Sequence[Any], width: int, device: torch.device) -> dict[str, Any]:
    """Join prompts' media into the inputs of a left-padded batch that is `width` tokens wide."""
    rows = [{name: x.to(device) for name, x in each.inputs.items()} for each in media]
    for row in rows:
        row |= {
            name: torch.nn.functional.pad(x, (width - x.shape[1], 0)) for name, x in per_token(row).items()
        }
    return rows[0] if len(rows) == 1 else {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


class ImageReader:
    """Splits a processor's inputs into checked images.

    Samples of one prompt come one after another, so an image equal to the last prompt's is not copied again.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self.family = model, vision.family_of(model)
        self._last: list[Image] = []

    def read(self, ids: torch.Tensor, inputs: Mapping[str, torch.Tensor]) -> list[list[Image]] | None:
        """The images of each row of `ids`, [rows, tokens], or None if pages do not take these inputs.

        Raises `ValueError` if they do not fit the placeholders.
        """
        family = self.family
        if family is None or inputs.keys() - {family.token_types} != {PIXELS, family.beside} - {None}:
            return None
        marked, parts = ids.cpu() == self._model.config.image_token_id, self._split(family, inputs)
        beside = [x[family.beside][0] if family.beside else None for x in parts]
        counts = [family.tokens(self._model.config, x[PIXELS], y) for x, y in zip(parts, beside, strict=True)]
        ends, row_ends = [0, *accumulate(counts)], [0, *marked.sum(1).cumsum(0).tolist()]
        if ends[-1] != row_ends[-1] or 0 in counts or not set(row_ends) <= set(ends):
            raise ValueError(
                f"its images take {counts} tokens, but it has {row_ends[-1]} placeholders for them"
            )
        if not _as_processors_mark(family, marked, inputs.get(str(family.token_types)), counts):
            return None

        rows = []
        for first, last in pairwise(map(ends.index, row_ends)):
            self._last = [self._image(parts[i], counts[i]) for i in range(first, last)]
            rows.append(self._last)
        return rows

    def _split(self, family: vision.Family, inputs: Mapping[str, torch.Tensor]) -> list[Inputs]:
        """Cut a batch's inputs into each image's."""
        if not (pixels := inputs[PIXELS]).is_floating_point():
            raise ValueError(f"{PIXELS} is {pixels.dtype}: expected floats, as a processor returns them")
        if family.beside is None:
            return [{PIXELS: x} for x in pixels.split(1) if len(x)]
        if (beside := inputs[family.beside]).dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{family.beside} is {beside.dtype}: expected integers")
        sizes = beside.prod(1).tolist() if family.mrope and beside.ndim == 2 else [1] * len(beside)
        if beside.ndim < 2 or sum(sizes) != len(pixels):
            shapes = f"{PIXELS} has shape {list(pixels.shape)}, and {family.beside} {list(beside.shape)}"
            raise ValueError(f"{shapes}: they do not describe the same images")
        return [{PIXELS: x, family.beside: y[None]} for x, y in zip(pixels.split(sizes), beside, strict=True)]

    def _image(self, inputs: Inputs, tokens: int) -> Image:
        """The last prompt's image if it equals these inputs, or else a copy of them with its digest."""
        for image in self._last:
            if all(map(_equal, image.inputs.values(), inputs.values())):
                return image
        copies, digest = {name: x.detach().clone() for name, x in inputs.items()}, hashlib.sha256()
        for x in copies.values():
            digest.update(f"{x.shape} {x.dtype}".encode())
            digest.update(x.cpu().flatten().view(torch.uint8).numpy().data)
        return Image(copies, tokens, ~(int.from_bytes(digest.digest()[:8]) >> 1))


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


def _as_processors_mark(family: vision.Family, marked: torch.Tensor, types: Any, counts: list[int]) -> bool:
    """Whether the prompt is laid out as processors do it, which pages rely on.

    The token `types` must mark just the placeholders, and each image be a run of its own with text after it.
    """
    if family.token_types is None:
        return True
    edges = np.flatnonzero(np.diff(marked.numpy(), axis=1, prepend=False, append=False))
    apart = (edges[1::2] - edges[::2]).tolist() == counts and not marked[:, -1].any()
    return apart and types is not None and torch.equal(types.cpu().long(), marked.long())

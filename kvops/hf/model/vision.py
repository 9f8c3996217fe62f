"""The vision-language models whose images run on pages, and the inputs that their processors give an image.

engine/media.py uses a model's `Family` to split a prompt's pixels by image, and to check each image against
its placeholder tokens before the image joins a batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

PIXELS = "pixel_values"


class Family(NamedTuple):
    """How one family of vision-language models takes images."""

    # Counts an image's placeholder tokens, from the config, the image's pixels and its row of `beside`.
    # Raises ValueError for an image that the encoder does not take.
    tokens: Callable[[PreTrainedConfig, torch.Tensor, Any], int]
    beside: str | None = None  # the name of the input, beside the pixels, that has a row for each image
    token_types: str | None = None  # the name of the input that marks placeholders, if the model reads one
    mrope: bool = False  # whether it uses Qwen's M-RoPE; if so, its pixels are a flat list of patches
    blocks: bool = False  # whether attention is bidirectional among an image's tokens
    windows_only: bool = False  # whether `blocks` holds only in sliding-window layers
    encodes_jointly: bool = False  # all images of a pass share one attention, so a NaN in one reaches all


def _check_shape(pixels: torch.Tensor, *shape: int) -> None:
    """Raise a ValueError unless an image's pixels have this shape."""
    if pixels.shape != shape:
        raise ValueError(f"an image's {PIXELS} has shape {list(pixels.shape)}: expected {list(shape)}")


def _qwen_tokens(config: PreTrainedConfig, pixels: torch.Tensor, grid: torch.Tensor) -> int:
    """Placeholder tokens for a Qwen-VL image: `pixels` is [patches, values], and `grid` is (t, h, w)."""
    vision, (frames, height, width) = config.vision_config, grid.tolist()
    values_per_patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    _check_shape(pixels, frames * height * width, values_per_patch)
    merge = vision.spatial_merge_size
    if min(frames, height, width) < 1 or height % merge or width % merge:
        raise ValueError(f"image_grid_thw has {grid.tolist()}: expected multiples of {merge}")
    return len(pixels) // merge**2


def _square_patches(config: PreTrainedConfig, pixels: torch.Tensor) -> int:
    """The number of patches in an image of the encoder's fixed size, [1, channels, side, side]."""
    vision = config.vision_config
    _check_shape(pixels, 1, vision.num_channels, vision.image_size, vision.image_size)
    return (vision.image_size // vision.patch_size) ** 2


def _llava_tokens(config: PreTrainedConfig, pixels: torch.Tensor, unused: None) -> int:
    """Placeholder tokens for a LLaVA image: one for each feature that is kept from the encoder."""
    has_class_token = config.vision_config.model_type == "clip_vision_model"
    drops_first_token = config.vision_feature_select_strategy == "default"
    return _square_patches(config, pixels) + has_class_token - drops_first_token


def _gemma3_tokens(config: PreTrainedConfig, pixels: torch.Tensor, unused: None) -> int:
    """Placeholder tokens for a Gemma 3 image: a fixed number, once the image's shape is checked."""
    _square_patches(config, pixels)
    return config.mm_tokens_per_image


def _gemma4_tokens(config: PreTrainedConfig, pixels: torch.Tensor, coords: torch.Tensor) -> int:
    """Placeholder tokens for a Gemma 4 image: `pixels` is [1, patches, values], `coords` [patches, 2]."""
    vision = config.vision_config
    pooled = vision.pooling_kernel_size**2
    _check_shape(pixels, 1, len(coords) // pooled * pooled, 3 * vision.patch_size**2)
    real = coords[(coords != -1).any(-1)].cpu()
    if not _is_grid(real, vision.pooling_kernel_size, vision.position_embedding_size):
        raise ValueError("image_position_ids is not a processor's grid of patches, padded with -1")
    return len(real) // pooled


def _is_grid(coords: torch.Tensor, cell: int, max_side: int) -> bool:
    """Whether patch coordinates, [patches, 2], fill a rectangle of whole pooling cells of side `cell`.

    The encoder indexes a table of `max_side` rows by them, so a wrong one could be a device-side assert.
    """
    if coords.shape[1:] != (2,) or not len(coords) or coords.min() < 0 or coords.max() >= max_side:
        return False
    sides = coords.amax(0) + 1
    return not (sides % cell).any() and int(sides.prod()) == len(coords) == len(coords.unique(dim=0))


def _mistral3_tokens(config: PreTrainedConfig, pixels: torch.Tensor, size: torch.Tensor) -> int:
    """Placeholder tokens for a Mistral 3 image of `size` (height, width). `pixels` may be padded past it."""
    if size.shape != (2,) or size.min() < 1:
        raise ValueError(f"image_sizes has {size.tolist()}: expected a height and a width")
    (height, width), side = size.tolist(), config.vision_config.patch_size * config.spatial_merge_size
    _check_shape(pixels, 1, config.vision_config.num_channels, *map(max, pixels.shape[-2:], (height, width)))
    return (height // side) * (width // side)


def family_of(model: PreTrainedModel) -> Family | None:
    """The model's `Family`, or None if the model takes no images, or none that can run on pages."""
    config = model.config
    if getattr(config, "vision_config", None) is None or not hasattr(model.base_model, "get_image_features"):
        return None
    match config.model_type:
        case "qwen2_vl" | "qwen2_5_vl" | "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe":
            return Family(_qwen_tokens, "image_grid_thw", "mm_token_type_ids", mrope=True)
        case "gemma3":
            return Family(_gemma3_tokens, None, "token_type_ids", blocks=True)
        case "gemma4":
            blocks = config.text_config.use_bidirectional_attention == "vision"
            return Family(
                _gemma4_tokens, "image_position_ids", "mm_token_type_ids", blocks=blocks, windows_only=True
            )
        case "mistral3":
            return Family(_mistral3_tokens, "image_sizes", encodes_jointly=True)
        case "llava" if config.vision_config.model_type in ("clip_vision_model", "siglip_vision_model"):
            return Family(_llava_tokens)
    return None


def mrope_positions(model: PreTrainedModel, ids: torch.Tensor, grids: torch.Tensor) -> torch.Tensor:
    """The M-RoPE positions, [3, tokens], of one prompt's `ids`, [tokens], with image `grids`, [images, 3].

    Unlike the model's forward pass, this leaves no `rope_deltas` on the model.
    """
    types = (ids == model.config.image_token_id).long()
    positions, _ = model.base_model.get_rope_index(
        ids[None], mm_token_type_ids=types[None], image_grid_thw=grids
    )
    return positions[:, 0]

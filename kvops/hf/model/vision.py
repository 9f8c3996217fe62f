"""The multimodal classes whose images run on pages, and what their processors give for each image."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

PIXELS = "pixel_values"


class Family(NamedTuple):
    # From the config, an image's pixels and its row of `beside`, its number of placeholder tokens. It raises
    # ValueError for what the encoder does not take.
    tokens: Callable[[PreTrainedConfig, torch.Tensor, Any], int]
    beside: str | None = None  # the input that has a row for each image
    token_types: str | None = None  # the input that marks placeholders, if the model reads one
    mrope: bool = False  # its pixels are a list of patches, too
    blocks: bool = False  # whether an image's tokens see each other
    windows_only: bool = False  # and do so only in layers with a window
    encodes_jointly: bool = False  # all images of a pass share one attention, so a NaN in one reaches all


def _check_shape(pixels: torch.Tensor, *shape: int) -> None:
    if pixels.shape != shape:
        raise ValueError(f"an image's {PIXELS} has shape {list(pixels.shape)}: expected {list(shape)}")


def _qwen_tokens(config: PreTrainedConfig, pixels: torch.Tensor, grid: torch.Tensor) -> int:
    vision, (frames, height, width) = config.vision_config, grid.tolist()
    values_per_patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    _check_shape(pixels, frames * height * width, values_per_patch)
    merge = vision.spatial_merge_size
    if min(frames, height, width) < 1 or height % merge or width % merge:
        raise ValueError(f"image_grid_thw has {grid.tolist()}: expected multiples of {merge}")
    return len(pixels) // merge**2


def _square_patches(config: PreTrainedConfig, pixels: torch.Tensor) -> int:
    vision = config.vision_config
    _check_shape(pixels, 1, vision.num_channels, vision.image_size, vision.image_size)
    return (vision.image_size // vision.patch_size) ** 2


def _llava_tokens(config: PreTrainedConfig, pixels: torch.Tensor, unused: None) -> int:
    has_class_token = config.vision_config.model_type == "clip_vision_model"
    drops_first_token = config.vision_feature_select_strategy == "default"
    return _square_patches(config, pixels) + has_class_token - drops_first_token


def _gemma3_tokens(config: PreTrainedConfig, pixels: torch.Tensor, unused: None) -> int:
    _square_patches(config, pixels)
    return config.mm_tokens_per_image


def _gemma4_tokens(config: PreTrainedConfig, pixels: torch.Tensor, coords: torch.Tensor) -> int:
    vision = config.vision_config
    pooled = vision.pooling_kernel_size**2
    _check_shape(pixels, 1, len(coords) // pooled * pooled, 3 * vision.patch_size**2)
    real = coords[(coords != -1).any(-1)].cpu()
    if not _is_grid(real, vision.pooling_kernel_size, vision.position_embedding_size):
        raise ValueError("image_position_ids is not a processor's grid of patches, padded with -1")
    return len(real) // pooled


def _is_grid(coords: torch.Tensor, cell: int, max_side: int) -> bool:
    """Whether `coords`, [patches, 2], fill a rectangle of whole cells. The encoder indexes by them."""
    if coords.shape[1:] != (2,) or not len(coords) or coords.min() < 0 or coords.max() >= max_side:
        return False
    sides = coords.amax(0) + 1
    return not (sides % cell).any() and int(sides.prod()) == len(coords) == len(coords.unique(dim=0))


def _mistral3_tokens(config: PreTrainedConfig, pixels: torch.Tensor, size: torch.Tensor) -> int:
    if size.shape != (2,) or size.min() < 1:
        raise ValueError(f"image_sizes has {size.tolist()}: expected a height and a width")
    (height, width), side = size.tolist(), config.vision_config.patch_size * config.spatial_merge_size
    _check_shape(pixels, 1, config.vision_config.num_channels, *map(max, pixels.shape[-2:], (height, width)))
    return (height // side) * (width // side)


def family_of(model: PreTrainedModel) -> Family | None:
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
    """Of one prompt, [3, tokens]. The model keeps no note of them."""
    types = (ids == model.config.image_token_id).long()
    positions, _ = model.base_model.get_rope_index(
        ids[None], mm_token_type_ids=types[None], image_grid_thw=grids
    )
    return positions[:, 0]

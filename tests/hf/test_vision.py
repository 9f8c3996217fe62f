"""Vision-language models, with an image in the prompt."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

import kvops.hf
from scripts.lib.tiny_models import tiny_config, tiny_model
from tests.helpers import DEVICE, mostly_slow, randn
from tests.hf.batch.checks import tokens_of
from tests.hf.checks import check_as_stock, check_second_turn, no_fallback
from tests.hf.families import member
from tests.hf.models import prompt

pytestmark = no_fallback
IMAGE, START = 120, 121
SQUARE = {"image_size": 8, "patch_size": 4}  # four tokens


def pixels(config):
    return {"pixel_values": randn(2, 3, 8, 8)}


def sized_pixels(config):
    return pixels(config) | {"image_sizes": torch.tensor([[8, 8]] * 2, device=DEVICE)}


def patches(config):
    """Sixteen for each image, which merge into four tokens."""
    vision = config.vision_config
    grid = torch.tensor([[1, 4, 4]] * 2, device=DEVICE)
    return {
        "pixel_values": randn(32, 3 * vision.temporal_patch_size * vision.patch_size**2),
        "image_grid_thw": grid,
    }


def placed_patches(config):
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
    return {"pixel_values": randn(2, 16, 3 * 4 * 4), "image_position_ids": places.to(DEVICE)}


def mrope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}
    return {"text_config": {"rope_parameters": rope}, "image_token_id": IMAGE}


QWEN = mrope(2, 3, 3) | {"vision_start_token_id": START}
GLM = mrope(1, 1, 2, partial_rotary_factor=0.5) | {"image_start_token_id": START}
LLAVA = {"vision_config": SQUARE, "image_token_index": IMAGE}
GEMMA4 = {"image_token_id": IMAGE, "vision_config": {"patch_size": 4, "pooling_kernel_size": 2}}
# The config's own values, the image's inputs, and the name of the input that marks its tokens.
MODELS = {
    "llava": (LLAVA, pixels, None),
    "gemma3": (LLAVA | {"mm_tokens_per_image": 4}, pixels, "token_type_ids"),
    "paligemma": (
        LLAVA | {"projection_dim": 64, "vision_config": SQUARE | {"projection_dim": 64}},
        pixels,
        "token_type_ids",
    ),
    "gemma4": (GEMMA4, placed_patches, "mm_token_type_ids"),
    "gemma4, bidirectional": (
        GEMMA4 | {"text_config": {"use_bidirectional_attention": "vision"}},
        placed_patches,
        "mm_token_type_ids",
    ),
    "qwen2_vl": (QWEN | {"vision_config": {"embed_dim": 64}}, patches, "mm_token_type_ids"),
    "qwen2_5_vl": (QWEN | {"vision_config": {"window_size": 56}}, patches, "mm_token_type_ids"),
    "qwen3_vl": (QWEN | {"vision_config": {"deepstack_visual_indexes": [0]}}, patches, "mm_token_type_ids"),
    "qwen3_vl_moe": (
        QWEN | {"vision_config": {"deepstack_visual_indexes": [0]}},
        patches,
        "mm_token_type_ids",
    ),
    "qwen3_5": (QWEN | mrope(2, 3, 3, partial_rotary_factor=1.0), patches, "mm_token_type_ids"),
    "mistral3": (
        {"vision_config": {"patch_size": 2, "image_size": 16}, "image_token_index": IMAGE},
        sized_pixels,
        None,
    ),
    "glm4v": (GLM, patches, "mm_token_type_ids"),
}


def with_image(name, padded):
    changes, image, types = MODELS[name]
    kind = name.partition(",")[0]
    model = tiny_model(config := tiny_config(kind, **changes), AutoModelForImageTextToText).to(DEVICE)
    inputs = prompt(padded, tokens=11) | image(config)
    inputs["input_ids"][:, 4], inputs["input_ids"][:, 5:9] = START, IMAGE
    return model, inputs | ({types: (inputs["input_ids"] == IMAGE).long()} if types else {})


@pytest.mark.parametrize("name", mostly_slow(MODELS))
def test_an_image_and_a_second_turn(captures, name):
    check_second_turn(*with_image(name, padded=True))
    assert len(captures) == 2  # the second has holes


def only_text(name):
    model, inputs = with_image(name, padded=True)
    ids, types = inputs["input_ids"] % IMAGE + 2 * inputs["attention_mask"], MODELS[name][2]
    ids = ids.masked_fill(ids >= IMAGE, 5)
    text = {"input_ids": ids, "attention_mask": inputs["attention_mask"]}
    return model, text | ({types: torch.zeros_like(ids)} if types else {})


@pytest.mark.parametrize(
    "name", mostly_slow(["qwen3_vl", "gemma3", "llava", "gemma4", "qwen2_5_vl", "glm4v"], 2)
)
def test_text_alone_runs_on_pages(paged_steps, name):
    model, inputs = only_text(name)
    expected = model.generate(**inputs, max_new_tokens=5)
    assert torch.equal(kvops.hf.generate(model, **inputs, max_new_tokens=5), expected) and paged_steps
    prompts = [{key: x[row, None] for key, x in inputs.items()} for row in range(2)]
    assert tokens_of(kvops.hf.generate_batch(model, prompts, max_new_tokens=5)) == expected[:, -5:].tolist()


@pytest.mark.parametrize("name", mostly_slow(["qwen3_vl", "gemma3"]))
def test_text_alone_can_leave_its_pages(paged_steps, name):
    def run(generate):
        model, inputs = only_text(name)

        def change(ids, scores):
            model.get_decoder().layers[0].self_attn.scaling = 3.0 if ids.shape[1] > 12 else 0.25
            return scores

        return generate(model, **inputs, max_new_tokens=6, logits_processor=[change])

    assert torch.equal(run(kvops.hf.generate), run(lambda model, **x: model.generate(**x))) and paged_steps


def test_token_types_that_mean_something_are_not_dropped(paged_steps):
    model, inputs = only_text("paligemma")
    check_as_stock(model, inputs, max_new_tokens=3)
    with pytest.raises(ValueError, match="token_type_ids"):
        kvops.hf.generate_batch(model, [{key: x[0] for key, x in inputs.items()}])
    assert not paged_steps


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
@pytest.mark.slow
def test_later_images_capture_nothing(captures, name):
    model, inputs = with_image(name, padded=False)
    for _ in range(3):
        check_as_stock(
            model, inputs | {"pixel_values": torch.randn_like(inputs["pixel_values"])}, max_new_tokens=4
        )
    assert len(captures) == 1


@pytest.mark.parametrize("name", ["gemma4_text", "gemma4_unified"])
@pytest.mark.slow
def test_layers_that_share_keys(captures, name):
    model = member(name)
    assert model.config.get_text_config().num_kv_shared_layers == 2
    check_second_turn(model)
    assert len(captures) == 2

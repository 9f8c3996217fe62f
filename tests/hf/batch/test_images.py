"""Images on pages, and other media beside them: each request against stock on its prompt alone."""

import copy
import functools

import pytest
import torch

import kvops.hf
from kvops.hf.decoding import padded
from kvops.hf.engine import passes
from tests.helpers import DEVICE, mostly_slow, randn
from tests.hf.batch.checks import drain, page_bytes, text, tokens_of
from tests.hf.checks import WHOLE, no_fallback
from tests.hf.test_vision import IMAGE, MODELS, START, with_image

pytestmark = no_fallback
FAMILIES = [
    "qwen3_5",
    "gemma3",
    "qwen3_vl",
    "qwen2_5_vl",
    "gemma4",
    "gemma4, bidirectional",
    "mistral3",
    "llava",
    "qwen2_vl",
    "qwen3_vl_moe",
]


@functools.lru_cache(maxsize=2)
def model_of(name):
    return with_image(name, padded=False)[0]


def image(name, large=False):
    """Its inputs and its tokens. A large one has 40 or more, where the family allows that."""
    vision = model_of(name).config.vision_config
    height, width = (10, 16) if large else (4, 4)  # in patches, of which four make a token
    if "qwen" in name:
        pixels = randn(height * width, 3 * vision.temporal_patch_size * vision.patch_size**2)
        inputs = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, height, width]], device=DEVICE)}
    elif "gemma4" in name:
        places = torch.cartesian_prod(torch.arange(height), torch.arange(width))[None].to(DEVICE)
        inputs = {"pixel_values": randn(1, height * width, 48), "image_position_ids": places}
    elif name == "mistral3":
        inputs = {
            "pixel_values": randn(1, 3, 2 * height, 2 * width),
            "image_sizes": torch.tensor([[2 * height, 2 * width]], device=DEVICE),
        }
        return inputs, ([IMAGE] * (width // 2) + [START]) * (height // 2)
    else:
        return {"pixel_values": randn(1, 3, 8, 8)}, [START, *[IMAGE] * 4]
    return inputs, [START, *[IMAGE] * (height * width // 4)]


def chat(name, *parts):
    """What a processor returns for these lists of tokens and images."""
    images = [part[0] for part in parts if isinstance(part, tuple)]
    ids = torch.tensor(
        [[x for part in parts for x in (part[1] if isinstance(part, tuple) else part)]], device=DEVICE
    )
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs |= {key: torch.cat([each[key] for each in images]) for key in (images[0] if images else ())}
    return inputs | ({types: (ids == IMAGE).long()} if (types := MODELS[name][2]) else {})


def alone(model, prompt, count=4):
    return model.generate(**prompt, max_new_tokens=count)[0, -count:].tolist()


@pytest.fixture
def encoded(monkeypatch):
    """The number of images that each pass gave the model."""
    counts, collate = [], passes.collate
    monkeypatch.setattr(
        passes, "collate", lambda images, *x: counts.append(len(images)) or collate(images, *x)
    )
    return counts


@pytest.mark.parametrize("name", mostly_slow(FAMILIES))
def test_each_request_gets_its_own_tokens(captures, paged_steps, name):
    model = model_of(name)
    a, b, c = (image(name) for _ in range(3))
    big, other = (image(name, True) for _ in range(2))
    prompts = [
        chat(name, text(29), a, text(9)),  # across a page's edge
        chat(name, text(29), b, text(9)),
        chat(name, text(29), a, text(3), c, text(2)),
        chat(name, text(40)),
        chat(name, text(3), big, text(30)),
        chat(name, text(3), other, text(30)),
        chat(name, text(3), big, text(4)),
        chat(name, c, [5]),
    ]
    stock = [model.generate(**prompt, max_new_tokens=4, **WHOLE) for prompt in prompts]
    expected = torch.stack([torch.cat(x.logits).log_softmax(1).amax(1) for x in stock]).cpu()
    assert (expected[0] - expected[1]).abs().max() > 2e-3
    for options in ({}, {"max_bytes": 4 * page_bytes(model)}, {"prefill_chunk_size": 3}):
        outputs = kvops.hf.generate_batch(model, prompts, max_new_tokens=4, return_logprobs="raw", **options)
        assert tokens_of(outputs) == [x.sequences[0, -4:].tolist() for x in stock]
        found = torch.tensor([x.logprobs for x in outputs.values()])
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)
    assert paged_steps and captures


@pytest.mark.parametrize("name", mostly_slow(["gemma3", "gemma4, bidirectional", "qwen3_vl"]))
def test_on_kernels(on_kernels, name):
    prompts = [chat(name, text(2), image(name), text(3, i)) for i in range(2)]
    outputs = kvops.hf.generate_batch(model_of(name), prompts, max_new_tokens=3)
    assert tokens_of(outputs) == [alone(model_of(name), prompt, 3) for prompt in prompts]


@pytest.mark.parametrize("name", mostly_slow(["qwen3_5", "qwen3_vl", "mistral3", "gemma4, bidirectional"], 2))
def test_an_image_is_encoded_once_for_its_samples_questions_and_turns(encoded, name):
    model, big, small = model_of(name), image(name, True), image(name, True)
    prompts = [chat(name, text(3), big, text(4, i // 2)) for i in range(4)]
    with kvops.hf.Engine(model, max_new_tokens=4) as engine:
        for prompt in prompts:
            engine.add(copy.deepcopy(prompt), num_return_sequences=2)
        answers = tokens_of(drain(engine))
        assert answers[::2] == answers[1::2] == [alone(model, prompt) for prompt in prompts] and encoded == [
            1
        ]
        answer = [token for token in answers[0] if token < IMAGE]
        engine.add(turn := chat(name, text(3), big, text(4, 0), answer, text(2), small, text(2)))
        assert tokens_of(drain(engine)) == [alone(model, turn)] and encoded == [1, 1]


@pytest.mark.parametrize("name", mostly_slow(["qwen3_vl", "gemma3", "llava"]))
def test_a_drawn_placeholder_is_no_image(name):
    model = model_of(name)
    options = {"max_new_tokens": 6, "sequence_bias": [[[IMAGE], 99.0]], "return_logprobs": "raw"}
    prompts = [chat(name, text(3), image(name), text(2)) for _ in range(2)]
    expected = kvops.hf.generate_batch(model, prompts, **options)
    with kvops.hf.Engine(model, **options) as engine:
        for prompt in prompts:
            engine.add(prompt)
            for _ in range(2):
                engine.step()
        engine.release()
        for output, same in zip(drain(engine).values(), expected.values(), strict=True):
            assert output.generated_tokens == [IMAGE] * 6 and output.logprobs == pytest.approx(
                same.logprobs, abs=1e-4
            )


@pytest.mark.parametrize("name", mostly_slow(FAMILIES, 2))
def test_generate_gives_stocks_tokens(paged_steps, encoded, name):
    model, inputs = with_image(name, padded=True)
    for options in ({"do_sample": True, "num_return_sequences": 3}, {"num_beams": 2}):
        results = []
        for generate in (model.generate, functools.partial(kvops.hf.generate, model)):
            torch.manual_seed(0)
            results.append(generate(**inputs, **options, max_new_tokens=5))
        assert torch.equal(*results)
    assert paged_steps and encoded == [2, 2]


@pytest.mark.parametrize("name", mostly_slow(["qwen3_5", "gemma3"]))
def test_generate_can_leave_its_pages_or_never_reach_them(paged_steps, name):
    def run(generate, with_hole):
        torch.manual_seed(0)
        model, inputs = with_image(name, padded=True)
        attention = next(x for x in model.get_decoder().modules() if hasattr(x, "scaling"))
        inputs["attention_mask"][0, 1] = not with_hole

        def change(ids, scores):
            attention.scaling = 3.0 if ids.shape[1] > 12 else attention.scaling
            return scores

        return generate(model, **inputs, max_new_tokens=6, logits_processor=[change])

    for with_hole in (True, False):
        assert torch.equal(
            run(kvops.hf.generate, with_hole), run(lambda model, **x: model.generate(**x), with_hole)
        )
        assert bool(paged_steps) != with_hole


@pytest.mark.parametrize("name", mostly_slow(FAMILIES, 2))
def test_an_image_that_does_not_fit_is_refused(name):
    model, (inputs, tokens) = model_of(name), image(name)
    good = chat(name, text(2), (inputs, tokens), [5])
    with kvops.hf.Engine(model, max_new_tokens=4) as engine:
        engine.add(good)
        for bad in ([*tokens, IMAGE], tokens[:-2], text(3)):
            with pytest.raises(ValueError, match=r"req_1.*take \[4\] tokens, but it has \d placeholders"):
                engine.add(chat(name, text(2), (inputs, bad)))
        with pytest.raises(ValueError, match="pixel_values has shape"):
            engine.add(good | {"pixel_values": inputs["pixel_values"][..., 1:]})
        expected = alone(model, good)
        good["pixel_values"].zero_()
        assert tokens_of(drain(engine)) == [expected]


def test_videos_run_in_padded_batches_beside_pages_and_a_bad_one_fails_alone(paged_steps, monkeypatch):
    name, video, sizes, generate = "qwen3_vl", 122, [], padded.PaddedBackend._generate
    monkeypatch.setattr(padded.PaddedBackend, "_generate", lambda *x: sizes.append(len(x[1])) or generate(*x))
    model = copy.deepcopy(model_of(name))
    model.config.video_token_id = video

    def filmed(words, patches=16):
        ids, inputs = torch.tensor([[*text(words), START, *[video] * 4, 5]], device=DEVICE), image(name)[0]
        media = {
            "pixel_values_videos": inputs["pixel_values"][:patches],
            "video_grid_thw": inputs["image_grid_thw"],
        }
        return {"input_ids": ids, "mm_token_type_ids": 2 * (ids == video).long(), **media}

    prompts = [filmed(3), chat(name, text(2), image(name), [5]), filmed(6), filmed(4, patches=15)]
    outputs = []
    warning = pytest.warns(
        kvops.hf.FallbackWarning, match="in padded batches, .* since they have audio, video"
    )
    with warning, kvops.hf.Engine(model, max_new_tokens=4) as engine:
        for prompt in prompts[:3]:
            engine.add(prompt)
        engine.step(), engine.step(), engine.release()
        outputs += drain(engine).values()
        for prompt in prompts[2:]:
            engine.add(prompt)
        outputs += drain(engine).values()
    assert [x.generated_tokens for x in outputs[:4]] == [alone(model, prompts[i]) for i in (0, 1, 2, 2)]
    assert outputs[4].finish_reason == "error" and paged_steps and sizes == [2, 2, 2, 1, 1]


@pytest.mark.parametrize("name", mostly_slow(["qwen3_vl", "paligemma"], 2))
def test_images_are_not_dropped_where_pages_are_ruled_out(name):
    model, inputs = with_image(name, padded=False)
    if name == "qwen3_vl":
        model.lm_head.register_forward_hook(lambda *args: None)
    prompts = [{key: x.chunk(2)[row] for key, x in inputs.items()} for row in range(2)]
    with pytest.warns(kvops.hf.FallbackWarning):
        outputs = kvops.hf.generate_batch(model, prompts, max_new_tokens=4)
    assert tokens_of(outputs) == [alone(model, prompt) for prompt in prompts]

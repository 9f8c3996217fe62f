"""kvops.hf.Cache under the stock generate and stock attention."""

import copy
import io
import itertools
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DynamicCache,
    EncoderDecoderCache,
    cache_utils,
    pipeline,
)

import kvops.hf
from kvops.hf.cache import Layer
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import DEVICE, FP8, GPU
from tests.hf.models import VOCAB, prompt, randomized, tiny


def generate(model, cache, inputs=None, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True, **options}
    return model.generate(**inputs or prompt(padded=True), **{CACHE_KEY: cache}, **options)


def check_as_dynamic_cache(model, inputs=None, **options):
    cache = kvops.hf.Cache(model.config, capacity=4)
    ours, theirs = (
        generate(model, each, inputs, **options) for each in (cache, DynamicCache(config=model.config))
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert cache.get_seq_length() == theirs[CACHE_KEY].get_seq_length() > 0
    return torch.stack(ours.logits), torch.stack(theirs.logits)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "name, attention",
    [
        *itertools.product(["llama", "qwen3", "gpt2", "gpt_neox", "deepseek_v3", "lfm2"], ["sdpa", "eager"]),
        ("gemma2", "eager"),  # SDPA has no softcap
    ],
)
def test_logits_are_dynamic_caches_bit_for_bit(name, attention, padded):
    model = tiny(name, attention)
    ours, theirs = check_as_dynamic_cache(model, prompt(padded))
    # On a GPU, torch picks its attention kernels by the strides.
    torch.testing.assert_close(ours, theirs, **{} if GPU else {"rtol": 0, "atol": 0})


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}, {"prefill_chunk_size": 3}],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_decoding_strategies(name, options):
    check_as_dynamic_cache(tiny(name), prompt(), **options)


@pytest.mark.parametrize("strategy", ["greedy", "beams", "assistant", "lookup"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gemma3_text", "gpt_oss"])
@pytest.mark.slow
def test_tokens_well_past_the_window(name, strategy):
    options = {
        "beams": {"num_beams": 2},
        "assistant": {"assistant_model": tiny("qwen2")},
        "lookup": {"prompt_lookup_num_tokens": 3},
    }
    inputs = {key: x.repeat(1, 36) for key, x in prompt(batch=1).items()}  # the ring wraps at 256
    check_as_dynamic_cache(tiny(name), inputs, max_new_tokens=12, **options.get(strategy, {}))


def test_a_recording_window_rolls_back_any_distance():
    model, ids = tiny("mistral"), prompt(batch=1, tokens=500)["input_ids"]
    cache = kvops.hf.Cache(model.config)
    model(ids[:, :20], **{CACHE_KEY: cache})
    cache.activate_past_recording()
    for chunk in ids[:, 20:].split(40, 1):
        model(chunk, **{CACHE_KEY: cache})
    cache.crop(torch.tensor(-470))
    torch.testing.assert_close(
        model(ids[:, 30:31], **{CACHE_KEY: cache}).logits, model(ids[:, :31]).logits[:, -1:]
    )
    assert cache.layers[0].kv.capacity <= 256


def through_torch_save(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copied_prompt_cache_and_a_second_turn(duplicate):
    model, ids = tiny("gemma2"), prompt(batch=1, tokens=9)["input_ids"]
    shared = kvops.hf.Cache(model.config)
    with torch.inference_mode():
        model(ids[:, :6], **{CACHE_KEY: shared})
    for _ in range(2):
        cache, chat = duplicate(shared), ids
        for _ in range(2):
            inputs = {"input_ids": chat, "attention_mask": torch.ones_like(chat)}
            answer = generate(model, cache, inputs, max_new_tokens=3).sequences
            assert torch.equal(answer, model.generate(**inputs, max_new_tokens=3))
            chat = torch.cat([answer, ids[:, :2]], 1)
    assert shared.get_seq_length() == 6


def test_format_1_opens_whole():
    """The file holds tiny gemma2's cache of the prompt less its last token. It is never written again."""
    model = randomized(AutoModelForCausalLM.from_config(tiny("gemma2").config), norms=False)
    ids = prompt()["input_ids"]
    cache = torch.load(Path(__file__).with_name("format_1.pt"), map_location=DEVICE)
    torch.testing.assert_close(model(ids[:, -1:], **{CACHE_KEY: cache}).logits, model(ids).logits[:, -1:])


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda cache: delattr(cache, "layers"), "lacks layers"),
        (lambda cache: cache.layers.append(None), r"layers\[2\] is a NoneType"),
        (lambda cache: setattr(cache.layers[1], "kv", None), "kv is a NoneType"),
        (lambda cache: setattr(cache.layers[1], "kv", cache.layers[0].kv), "window is None, but .* 4"),
        (lambda cache: setattr(cache.layers[0], "sliding_window", 9), "window is 9, but .* 4"),
        (lambda cache: delattr(cache.layers[0], "record_past"), "lacks record_past"),
        (lambda cache: setattr(cache.layers[1], "is_initialized", "yes"), "is_initialized is 'yes'"),
        (lambda cache: setattr(cache.layers[1], "dtype", None), "has dtype None"),
    ],
)
def test_a_damaged_saved_cache_is_refused(damage, message):
    cache = torch.load(Path(__file__).with_name("format_1.pt"), map_location=DEVICE)
    damage(cache)
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        through_torch_save(cache)


def test_a_copy_keeps_other_layers_and_the_users_attributes():
    model = tiny("lfm2")
    cache = kvops.hf.Cache(model.config)
    model(**prompt(), **{CACHE_KEY: cache})
    cache.label = cache.layers[1].label = "mine"
    twin = copy.deepcopy(cache)
    assert twin.label == twin.layers[1].label == "mine"
    ids = prompt(tokens=1)["input_ids"]
    assert torch.equal(*(model(ids, **{CACHE_KEY: each}).logits for each in (cache, twin)))


def test_the_layer_methods_act_as_the_stock_ones(on_kernels):
    model = tiny("gemma2")
    caches = kvops.hf.Cache(model.config), DynamicCache(config=model.config)
    for action in (
        lambda cache: model(**prompt(), **{CACHE_KEY: cache}),
        lambda cache: cache.batch_repeat_interleave(2),
        lambda cache: cache.batch_select_indices(torch.tensor([3, 0, -2], device=DEVICE)),
        lambda cache: cache.batch_select_indices(torch.tensor([True, False, True], device=DEVICE)),
    ):
        for cache in caches:
            action(cache)
        torch.testing.assert_close(*(list(cache) for cache in caches), check_device=False)
        assert (
            len(
                {
                    (*cache.get_mask_sizes(2, 0), *cache.get_mask_sizes(2, 1), *cache.is_sliding)
                    for cache in caches
                }
            )
            == 1
        )
    caches[0].reset()
    assert caches[0].get_seq_length() == 0 and caches[0].layers[0].keys is None
    assert not any(issubclass(layer, Layer) for layer in cache_utils.DYNAMIC_LAYER_TYPE_MAPPING.values())


@pytest.mark.parametrize("kv_dtype, error", [(FP8, 0.2), (torch.int8, 0.05), (torch.bfloat16, 0.02)], ids=str)
def test_kv_dtype(on_kernels, kv_dtype, error):
    model, inputs = tiny("gemma2"), prompt()
    cache, plain = kvops.hf.Cache(model.config, kv_dtype=kv_dtype), kvops.hf.Cache(model.config)
    narrow, exact = (model(**inputs, **{CACHE_KEY: each}).logits for each in (cache, plain))
    assert 0 < (narrow - exact).abs().max() < error * exact.abs().max() and cache.nbytes <= plain.nbytes / 2


def test_the_decoder_side_of_an_encoder_decoder_cache():
    config = AutoConfig.for_model(
        "t5",
        vocab_size=VOCAB,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    model = randomized(AutoModelForSeq2SeqLM.from_config(config))
    cache = EncoderDecoderCache(kvops.hf.Cache(config), DynamicCache(config=config))
    options = {"num_beams": 2, "max_new_tokens": 6, "min_new_tokens": 6}
    expected = model.generate(**prompt(), **options)
    assert torch.equal(generate(model, cache, prompt(), **options).sequences, expected)
    with pytest.warns(UserWarning, match="has an encoder"):
        assert torch.equal(kvops.hf.generate(model, **prompt(), **options), expected)


@pytest.mark.slow
def test_a_compiled_model_breaks_its_graph_at_the_cache():
    model, inputs = tiny("gemma2"), prompt()
    compiled = torch.compile(model, backend="eager")
    assert torch.equal(
        compiled(**inputs, **{CACHE_KEY: kvops.hf.Cache(model.config)}).logits, model(**inputs).logits
    )


def test_a_backward_pass_raises():
    model = copy.deepcopy(tiny("llama")).requires_grad_()
    with pytest.raises(RuntimeError, match="no backward pass"):
        model(**prompt(), **{CACHE_KEY: kvops.hf.Cache(model.config)}).logits.sum().backward()


@pytest.mark.hub
def test_pipeline():
    name = "EleutherAI/pythia-14m"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    write = pipeline(
        "text-generation",
        model=model,
        tokenizer=AutoTokenizer.from_pretrained(name),
        device=DEVICE,
        do_sample=False,
        max_new_tokens=6,
    )
    assert write("The sea is", **{CACHE_KEY: kvops.hf.Cache(model.config)}) == write("The sea is")

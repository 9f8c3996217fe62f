"""Whatever a user has put in or around a model acts as under the stock generate, even if it is marked."""

import functools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    GenerationConfig,
    StaticCache,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import kvops.hf
from kvops.hf import replayable
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import DEVICE, FP8, GPU
from tests.hf.checks import (
    WHOLE,
    Recorder,
    assert_same_output,
    check_as_stock,
    check_on_copies,
    falls_back,
    fresh,
    no_fallback,
)
from tests.hf.models import prompt, randomized, tiny

pytestmark = no_fallback


def without_head_0(attend):
    def own(module, query, key, value, mask, dropout=0.0, **kwargs):
        result, weights = attend(module, query, key, value, mask, dropout, **kwargs)
        return result * (torch.arange(result.shape[2], device=result.device) > 0)[:, None], weights

    return own


@pytest.mark.parametrize("place", ["a new name", "sdpa", "kvops", "eager", "torch"])
def test_an_attention_function_of_ones_own_runs(monkeypatch, quick, place):
    model = fresh("llama", place if place in ("eager", "kvops") else "sdpa")
    before = model.generate(**prompt(padded=True), max_new_tokens=1, **WHOLE)
    if place == "a new name":
        monkeypatch.setitem(AttentionInterface._global_mapping, "own", without_head_0(sdpa_attention_forward))
        monkeypatch.setitem(AttentionMaskInterface._global_mapping, "own", sdpa_mask)
        model.set_attn_implementation("own")
    elif place == "eager":
        eager = modeling_llama.eager_attention_forward
        own = without_head_0(lambda *args, **kwargs: eager(*args[:5], dropout=args[5], **kwargs))
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", own)
    elif place == "torch":
        sdpa = torch.nn.functional.scaled_dot_product_attention
        monkeypatch.setattr(
            torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: -sdpa(*a, **k)
        )
    else:  # as kvpress wraps them, with `dropout` by position
        own = without_head_0(ALL_ATTENTION_FUNCTIONS[place])
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, place, own)
    with falls_back("an attention function of its own"):
        after = check_as_stock(model, prompt(padded=True))
    assert not torch.allclose(after.logits[0], before.logits[0])


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    "positions, reason",
    [
        (lambda mask: (mask.cumsum(1) - 1).clamp(min=0) * 3, "reads its attention mask"),
        (
            lambda mask: torch.cumsum(mask, 1) * 2 if isinstance(mask, torch.Tensor) else None,
            "reads its attention mask",
        ),
        (lambda mask: torch.arange(mask.shape[1], device=DEVICE)[None] * 2, "the number of its keys"),
    ],
    ids=["values", "if a tensor", "width"],
)
def test_a_forward_that_reads_its_mask_gets_it(quick, positions, reason, compile):
    class Reader(modeling_llama.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, past_key_values=None, cache=None, **kwargs):
            kwargs["position_ids"] = positions(attention_mask)[:, -input_ids.shape[1] :]
            kwargs[CACHE_KEY] = past_key_values if cache is None else cache
            return super().forward(input_ids, attention_mask, **kwargs)

    model = fresh()
    model.__class__ = replayable(Reader)
    with falls_back(reason):
        check_as_stock(model, prompt(padded=True), own={"compile": compile})


def test_a_forward_that_drops_its_mask_attends_to_the_padding(quick):
    model = fresh()
    forward = model.model.forward
    model.model.forward = lambda **kwargs: forward(**kwargs | {"attention_mask": None})
    replayable(model)
    check_as_stock(model, prompt(padded=True))


def test_a_mask_that_the_model_rewrites_for_each_step(quick):
    model = fresh()

    @functools.wraps(prepare := model.prepare_inputs_for_generation)
    def hiding_more(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        inputs["attention_mask"] = inputs["attention_mask"].clone()
        inputs["attention_mask"][:, :-7] = 0
        return inputs

    model.prepare_inputs_for_generation = hiding_more
    replayable(model)
    with falls_back("rewrites its attention mask"):
        check_as_stock(model, prompt(padded=True))


@pytest.mark.parametrize("method", ["generate", "_sample", "_prefill", "_prepare_cache_for_generation"])
def test_a_subclass_keeps_its_part_in_generation(quick, method):
    def override(self, *args, **kwargs):
        calls.append(kwargs.get(CACHE_KEY))
        return getattr(modeling_llama.LlamaForCausalLM, method)(self, *args, **kwargs)

    model, calls = fresh(), []
    model.__class__ = type("Own", (type(model),), {method: override})
    with falls_back("of its own"):
        check_as_stock(model, prompt())
    assert len(calls) == 2 and (method != "generate" or calls == [None, None])


def test_a_cache_with_its_own_update(quick):
    class Halving(kvops.hf.Cache):
        def update(self, k, v, *args, **kwargs):
            return super().update(k, v / 2, *args, **kwargs)

    with falls_back("update method of its own"):
        check_on_copies(lambda model: {CACHE_KEY: Halving(model.config)}, prompt())


def tiny_whisper():
    sizes = {"d_model": 32, "vocab_size": 99, "max_source_positions": 10, "num_mel_bins": 8}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = AutoConfig.for_model("whisper", **sizes, **tokens, begin_suppress_tokens=None)
    return randomized(AutoModelForSpeechSeq2Seq.from_config(config))


def test_a_models_own_generate_gets_its_arguments_as_they_were(on_kernels, launches):
    model, features = tiny_whisper(), torch.randn(2, 8, 20, device=DEVICE)
    with falls_back("generate method of its own"):
        ours = kvops.hf.generate(model, features, max_new_tokens=4)
    assert torch.equal(ours, model.generate(features, max_new_tokens=4)) and not launches
    with falls_back("generate method of its own"):
        assert kvops.hf.generate(model, features, max_new_tokens=4, kv_dtype=FP8).shape == ours.shape
    assert "dequantize" in launches


@pytest.mark.hub
def test_whisper_on_long_audio(quick):
    name = "openai/whisper-tiny"
    model = AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tone = torch.sin(torch.arange(35 * 16000) * (2 * torch.pi * 440 / 16000)).numpy()
    inputs = AutoProcessor.from_pretrained(name)(
        tone, sampling_rate=16000, return_tensors="pt", truncation=False, return_attention_mask=True
    ).to(DEVICE)
    options = {"return_timestamps": True, "language": "en", "max_new_tokens": 10}
    expected = model.generate(**inputs, **options)
    for kv_dtype in (None, torch.float32):  # each window of 30 s needs a new cache
        with falls_back("generate method of its own"):
            assert torch.equal(kvops.hf.generate(model, **inputs, **options, kv_dtype=kv_dtype), expected)


def test_cache_implementation_in_a_generation_config(quick):
    model, config = fresh(), GenerationConfig(cache_implementation="static", disable_compile=True, **WHOLE)
    config.max_new_tokens = 3
    for args, kwargs in (((config,), {}), ((), {"generation_config": config})):
        with falls_back("does not use a kvops"):
            result = kvops.hf.generate(model, prompt()["input_ids"], *args, **kwargs)
        assert isinstance(result[CACHE_KEY], StaticCache)
    model.generation_config.cache_implementation = "static"  # only a default
    assert isinstance(
        kvops.hf.generate(model, **prompt(), max_new_tokens=3, **WHOLE)[CACHE_KEY], kvops.hf.Cache
    )


def test_a_stopping_criterion_may_return_integers(quick):
    def stop(ids, scores):
        return (ids.shape[1] >= torch.tensor([9, 11], device=DEVICE)).long()

    assert check_as_stock(tiny("llama"), prompt(), stopping_criteria=[stop]).sequences.shape[1] == 11


def test_callbacks_see_the_cache_as_the_stock_loop_leaves_it():
    model, seen = tiny("llama"), []
    cache = kvops.hf.Cache(model.config)

    def look(*args):
        seen.append(cache.get_seq_length())
        return args[-1]

    options = {"cache": cache, "max_new_tokens": 6, "logits_processor": [look]}
    kvops.hf.generate(model, **prompt(), **options, streamer=Recorder(look))
    assert seen == [length for length in range(7, 13) for _ in range(2)]

    cache.reset()
    with pytest.raises(ZeroDivisionError):
        kvops.hf.generate(model, **prompt(), **options, streamer=Recorder(lambda count: 1 / 0))
    assert [layer.get_seq_length() for layer in cache.layers] == [7, 7]


def replace_weight(model):
    model.lm_head.weight.data = -model.lm_head.weight.data
    return [torch.full_like(model.lm_head.weight, torch.nan) for _ in range(8)]  # over what was freed


CHANGES = {
    "data": replace_weight,
    "a parameter": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(-model.lm_head.weight)),
    "in place": lambda model: model.lm_head.weight.neg_(),
    "one value": lambda model: model.lm_head.weight.data[7, 7:8].fill_(99),
    "a number": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 3.0),
    "a fused module": lambda model: setattr(model.model, "norm", torch.nn.Tanh()),
    "a hook": lambda model: model.model.layers[0].mlp.act_fn.register_forward_hook(
        lambda module, args, y: -y
    ),
}


@pytest.mark.parametrize("by", ["processor", "streamer"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_callback_may_change_the_model(captures, change, by):
    def prepare(model):
        def processor(ids, scores):
            at_token(ids.shape[1] - 6)
            return scores

        def at_token(count):
            if count == 5:
                CHANGES[change](model)
                replayable(model)

        return {"logits_processor": [processor]} if by == "processor" else {"streamer": Recorder(at_token)}

    check_on_copies(prepare, prompt())
    assert len(captures) == (1 if change in ("in place", "one value") else 2)


def test_hooks_get_the_users_modules_and_state_stays_on_them(quick):
    model, seen = fresh("llama", "sdpa"), set()
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, args: seen.add(id(module)))
    attention = model.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda module, args: setattr(module, "scaling", 2.0))

    def forward(self, *args, **kwargs):
        self.ran = True
        return modeling_llama.LlamaAttention.forward(self, *args, **kwargs)

    attention.forward = types.MethodType(forward, attention)
    replayable(model)
    ours = kvops.hf.generate(model, **prompt(), max_new_tokens=3, **WHOLE)
    assert attention.ran and seen == {id(x) for x in model.modules()} - {id(model.model.layers)}
    assert_same_output(ours, model.generate(**prompt(), max_new_tokens=3, **WHOLE))


@pytest.mark.parametrize("style", ["closure", "partial", "method"])
def test_a_marked_forward_stays_on_the_graph_path(captures, style):
    model = fresh()
    layer = model.model.layers[0]
    layer.old_forward = old = layer.forward

    def doubled(self, *args, **kwargs):
        return self.old_forward(*args, **kwargs) * 2

    layer.forward = {
        "closure": lambda *args, **kwargs: old(*args, **kwargs) * 2,
        "partial": functools.partial(doubled, layer),
        "method": types.MethodType(doubled, layer),
    }[style]
    replayable(model)
    check_as_stock(model, prompt(padded=True), max_new_tokens=4)
    assert len(captures) == 1


@pytest.mark.parametrize("style", ["wrapped layers", "layers in place", "forward"])
def test_a_model_that_the_user_compiled_stays_on_the_graph_path(captures, style):
    model, expected = fresh(), tiny("llama").generate(**prompt(padded=True), max_new_tokens=4, **WHOLE)
    layers = model.model.layers
    for i, layer in enumerate(layers):
        if style == "wrapped layers":
            layers[i] = torch.compile(layer)
        elif style == "layers in place":
            layer.compile()
    if style == "forward":
        model.forward = torch.compile(model.forward)
    assert_same_output(kvops.hf.generate(model, **prompt(padded=True), max_new_tokens=4, **WHOLE), expected)
    assert len(captures) == 1


def test_a_hook_gets_eager_attentions_weights(quick):
    model = fresh()
    model.model.layers[0].self_attn.register_forward_hook(lambda module, args, y: (y[0] * y[1].max(), y[1]))
    replayable(model)
    with falls_back("attention weights"):
        check_as_stock(model, prompt())


def test_a_hook_that_reads_the_cache(quick):
    def scaled(module, args, kwargs, y):
        return y + kwargs[CACHE_KEY].layers[0].keys.mean()

    model = fresh()
    model.model.layers[1].register_forward_hook(scaled, with_kwargs=True)
    replayable(model)
    with falls_back("works on its cache"):
        check_as_stock(model, prompt())


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_prompt_that_falls_back_half_way_is_cached_once(quick, name):
    model = fresh(name)
    model.model.layers[1].register_forward_hook(
        lambda module, args, kwargs, y: y + kwargs["attention_mask"].exp().mean(), with_kwargs=True
    )
    replayable(model)
    with falls_back("works on its causal mask"):
        check_as_stock(model, prompt(padded=True))


def test_a_model_that_makes_its_own_cache(quick):
    def dropping_an_empty_one(module, args, kwargs):
        return args, kwargs | ({} if kwargs[CACHE_KEY].get_seq_length() else {CACHE_KEY: None})

    model = fresh()
    model.register_forward_pre_hook(dropping_an_empty_one, with_kwargs=True)
    replayable(model)
    with falls_back("replaces its cache"):
        check_as_stock(model, prompt())


def test_state_that_a_model_keeps_on_its_cache(quick):
    def remembering(module, args, kwargs, y):
        return y + vars(kwargs[CACHE_KEY]).setdefault("first", y[:, :1])

    model = fresh()
    model.model.layers[0].register_forward_hook(remembering, with_kwargs=True)
    replayable(model)
    with falls_back("state of its own on its cache"):
        check_as_stock(model, prompt())


def test_another_thread_never_sees_the_model_changed(quick):
    model, inputs = tiny("llama", "sdpa"), prompt(padded=True) | WHOLE | {"max_new_tokens": 5}
    expected = model.generate(**inputs)
    with ThreadPoolExecutor(1) as pool:

        def meanwhile(ids, scores):
            assert_same_output(pool.submit(model.generate, **inputs).result(), expected)
            return scores

        assert_same_output(kvops.hf.generate(model, **inputs, logits_processor=[meanwhile]), expected)
        rounds = range(20 if GPU else 5)
        theirs = pool.submit(lambda: [model.generate(**inputs) for _ in rounds])
        for result in [kvops.hf.generate(model, **inputs) for _ in rounds] + theirs.result():
            assert_same_output(result, expected)

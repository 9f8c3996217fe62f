"""Files of a model's prefixes."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import kvops.hf
from tests.helpers import DEVICE
from tests.hf.batch import test_images as images
from tests.hf.batch.checks import alone, text, tokens_of
from tests.hf.batch.test_enabled_cache import enabled, left_padded
from tests.hf.batch.test_host import KINDS, PLENTY, QUANTIZED, room_for
from tests.hf.checks import fresh, no_fallback

pytestmark = [no_fallback, pytest.mark.usefixtures("late_copies")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prefixes.kv"


def ask(model, cache, prompt, **options):
    return kvops.hf.generate_batch(
        model, [prompt], max_new_tokens=3, cache=cache, return_logprobs=True, **options
    )["req_0"]


def saved(model, path, **options):
    ask(model, cache := kvops.hf.PagedCache(model), text(70), **options)
    cache.save(path)
    return cache


def loaded(model, path, **options):
    (cache := kvops.hf.PagedCache(model, **options)).load(path)
    return cache


@pytest.mark.parametrize("kind, kv_dtype", [*((kind, None) for kind in KINDS), *QUANTIZED])
def test_a_copy_of_the_model_goes_on_from_the_file(path, kind, kv_dtype):
    model = KINDS[kind]()
    cache = kvops.hf.PagedCache(model, kv_dtype=kv_dtype)
    turns = [(x := ask(model, cache, text(158, i))).prompt_ids + x.generated_tokens + [5] for i in range(2)]
    cache.save(path)
    expected, other = [ask(model, cache, turn) for turn in turns], copy.deepcopy(model)
    for sizes in ({}, {"max_bytes": room_for(model, 170, kv_dtype, 2), "host_bytes": PLENTY}):
        cache = loaded(other, path, kv_dtype=kv_dtype, **sizes)
        for turn, before in zip(turns, expected, strict=True):
            output = ask(other, cache, turn)
            assert output.cached_tokens == 160 and output.logprobs == pytest.approx(before.logprobs, abs=1e-5)
            assert kv_dtype or output.generated_tokens == alone(model, turn, max_new_tokens=3)


@pytest.mark.parametrize("name", ["qwen3_5", "llava"])
def test_images(path, name):
    model = images.model_of(name)
    picture, cache = images.image(name), kvops.hf.PagedCache(model)
    prompts = [images.chat(name, text(5), x, text(70), text(4, i)) for i, x in enumerate([picture] * 3)]
    kvops.hf.generate_batch(model, prompts[:2], max_new_tokens=2, cache=cache)
    cache.save(path)
    prompts = [prompts[2], images.chat(name, text(5), images.image(name), text(70))]
    outputs = kvops.hf.generate_batch(model, prompts, max_new_tokens=4, cache=loaded(model, path))
    assert tokens_of(outputs) == [images.alone(model, prompt) for prompt in prompts]
    assert [x.cached_tokens for x in outputs.values()] == [64, 0]


@pytest.mark.parametrize(
    "kind, kv_dtype", [("delta rule", None), ("Mamba 2", "int8"), ("delta rule", "int4")]
)
def test_a_file_holds_nothing_of_what_its_pages_held_before(path, monkeypatch, kind, kv_dtype):
    model, contents = KINDS[kind](), []
    for stale in (0x00, 0x3C):
        cache = kvops.hf.PagedCache(model, kv_dtype=kv_dtype)
        ask(model, cache, text(200))
        cache.forget()
        for pool in cache._pages._state.pools:
            for layer in pool.layers:
                layer.buffer.tensor.fill_(stale)
        ask(model, cache, text(1)), ask(model, cache, text(135))
        cache.save(path)
        contents.append(path.read_bytes())
    assert contents[0] == contents[1]


def test_a_checkpoint_loaded_anew_and_enabled_is_the_same_model(path, tmp_path, paged_steps):
    model = fresh()
    model.save_pretrained(tmp_path / "model")
    saved(model, path)
    other, cache = enabled(
        AutoModelForCausalLM.from_pretrained(tmp_path / "model").to(DEVICE), host_bytes=PLENTY
    )
    other.config.use_cache, other.config.pad_token_id = False, 5
    other.model.rotary_emb.inv_freq.mul_(1 + 2**-22)  # as if another device had computed it
    cache.load(path)
    other(torch.tensor([[5]], device=DEVICE))  # which moves the prefixes to the host
    cache.save(path)
    paged_steps.clear()
    assert left_padded(other, [text(70)], max_new_tokens=3) == [alone(model, text(70), max_new_tokens=3)]
    assert paged_steps[0] == [6] and ask(model, loaded(model, path), text(70)).cached_tokens == 64


@pytest.mark.gpu
def test_a_file_from_the_gpu_loads_on_the_cpu_and_back(path, monkeypatch):
    saved(model := KINDS["full"](), path)
    on_cpu = copy.deepcopy(model).cpu()
    cache = loaded(on_cpu, path)
    assert ask(on_cpu, cache, text(70)).cached_tokens == 64
    cache.save(path)
    output = ask(model, loaded(model, path), text(70))
    assert (output.cached_tokens, output.generated_tokens) == (64, alone(model, text(70), max_new_tokens=3))


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["v_proj"])
    ).eval()


def attention_of(model):
    return model.base_model.model.model.layers[0].self_attn


CHANGES = {
    "one weight": (lambda x: attention_of(x).k_proj.weight.data[3, 5].add_(1e-6), "weights .*k_proj"),
    "an adapter": (
        lambda x: attention_of(x).v_proj.lora_B["default"].weight.data.neg_(),
        "adapters .*lora_B",
    ),
    "its scale": (lambda x: attention_of(x).v_proj.set_scale("default", 0.5), "scaling was"),
    "no adapters": (lambda x: x.base_model.disable_adapter_layers(), "_disable_adapters was False"),
    "a buffer": (lambda x: x.base_model.model.model.rotary_emb.inv_freq[-1].mul_(1.01), "buffers .*inv_freq"),
    "an attribute": (lambda x: setattr(attention_of(x), "scaling", 0.1), "self_attn.scaling was"),
    "the config": (lambda x: x.config.rope_parameters.update(rope_theta=5.0), "rope_parameters was"),
    "a module": (
        lambda x: setattr(x.base_model.model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
        "act_fn",
    ),
    "the type": (lambda x: x.bfloat16(), "weights"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_model_is_refused_and_its_cache_keeps_its_own(path, change):
    saved(with_lora(fresh()), path)
    model = with_lora(fresh())
    assert ask(model, loaded(model, path), text(70)).cached_tokens == 64
    CHANGES[change][0](model)
    ask(model, cache := kvops.hf.PagedCache(model), text(40))
    with pytest.raises(ValueError, match=f"is of a model with .*{CHANGES[change][1]}"):
        cache.load(path)
    assert [ask(model, cache, text(n)).cached_tokens for n in (40, 70)] == [32, 0]


def test_another_type_of_cache_and_a_file_with_no_model_are_refused(path):
    saved(model := fresh(), path)
    with pytest.raises(ValueError, match="another shape or type of cache"):
        loaded(model, path, kv_dtype="int8")
    kvops.PagedCache(2).save(path)
    with pytest.raises(ValueError, match="does not say of which model"):
        loaded(model, path)
    saved(KINDS["delta rule"](), path)
    with pytest.raises(ValueError, match="layers"):
        kvops.PagedCache(1).load(path)


def test_prefixes_of_weights_that_have_changed_are_neither_saved_nor_used(path):
    cache = saved(model := fresh(), path)
    after_loading = loaded(model, path)
    model.model.layers[0].self_attn.v_proj.weight.data.mul_(2)
    cache.save(path)
    for each in (after_loading, loaded(model, path)):
        output = ask(model, each, text(70))
        assert (output.cached_tokens, output.generated_tokens) == (
            0,
            alone(model, text(70), max_new_tokens=3),
        )


@pytest.mark.parametrize("setting", ["autocast", "fuse", "precision"])
def test_a_files_prefixes_serve_only_calls_under_its_settings(path, setting):
    def under_it(cache):
        torch.set_float32_matmul_precision("high" if setting == "precision" else "highest")
        try:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=setting == "autocast"):
                return ask(model, cache, text(70), fuse=setting != "fuse").cached_tokens
        finally:
            torch.set_float32_matmul_precision("highest")

    model = fresh()
    under_it(cache := kvops.hf.PagedCache(model))
    cache.save(path)
    assert under_it(loaded(model, path)) == 64
    assert ask(model, loaded(model, path), text(70)).cached_tokens == 0


def test_a_model_with_marked_code_saves_nothing(path):
    model = fresh()
    model.model.norm.register_forward_hook(kvops.hf.replayable(lambda module, inputs, output: output * 2))
    with pytest.raises(ValueError, match="nothing is saved: the model has code of your own"):
        saved(model, path)
    assert not path.exists()


@pytest.mark.parametrize("method", ["save", "load"])
def test_not_while_an_engine_has_the_cache(path, method):
    cache = saved(model := fresh(), path)
    with kvops.hf.Engine(model, cache=cache) as engine, pytest.raises(RuntimeError, match="in use"):
        engine.add(text(5))
        getattr(cache, method)(path)

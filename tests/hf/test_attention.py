"""attn_implementation="kvops", against eager attention."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, DynamicCache, StaticCache
from transformers.masking_utils import create_causal_mask

import kvops.hf
from kvops.hf.layers.attention import kvops_attention
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import DEVICE
from tests.hf.models import VOCAB, prompt, randomized, tiny


def with_kvops(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("kvops")
    assert model.config._attn_implementation == "kvops"
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "make_cache",
    [
        kvops.hf.Cache,
        lambda config: DynamicCache(config=config),
        lambda config: StaticCache(config, max_cache_len=32),
    ],
    ids=["kvops", "dynamic", "static"],
)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "phimoe", "deepseek_v3"])
def test_padding_windows_softcap_and_sinks_go_to_the_kernel(monkeypatch, name, make_cache):
    calls = []
    monkeypatch.setattr(
        "kvops.hf.layers.attention.attention", lambda *a, **k: calls.append(1) or kvops.attention(*a, **k)
    )
    model = tiny(name)
    options = {
        "max_new_tokens": 4,
        "return_dict_in_generate": True,
        "output_logits": True,
        "disable_compile": True,
    }
    ours = with_kvops(model).generate(
        **prompt(padded=True), **{CACHE_KEY: make_cache(model.config)}, **options
    )
    assert len(calls) == 2 * 4
    assert_close(ours.logits, model.generate(**prompt(padded=True), **options).logits)


def test_each_padded_row_is_as_when_alone(on_kernels):
    model, inputs = with_kvops(tiny("llama")), prompt(padded=True)
    together = model(**inputs).logits
    assert_close(together[1:, 3:], model(inputs["input_ids"][1:, 3:]).logits)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("hidden", [slice(2, 4), slice(5, 7)], ids=["hole", "right padding"])
def test_other_padding_goes_to_stock_attention(monkeypatch, name, hidden):
    inputs = prompt()
    inputs["attention_mask"][0, hidden] = 0
    monkeypatch.delattr("kvops.hf.layers.attention.attention")
    assert_close(with_kvops(tiny(name))(**inputs).logits, tiny(name)(**inputs).logits)


def test_chunked_attention_is_not_taken_for_a_window():
    assert_close(with_kvops(tiny("llama4_text"))(**prompt()).logits, tiny("llama4_text")(**prompt()).logits)


def test_packed_sequences_are_kept_apart():
    inputs = {
        "input_ids": prompt(batch=1)["input_ids"],
        "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=DEVICE),
        "use_cache": False,
    }
    assert_close(with_kvops(tiny("llama"))(**inputs).logits, tiny("llama")(**inputs).logits)


def test_an_image_overlay_is_kept():
    def logits(model):
        ids = prompt()["input_ids"]
        embeds = model.get_input_embeddings()(ids)
        mask = create_causal_mask(
            model.config, embeds, None, None, or_mask_function=lambda b, h, q, kv: (q < 4) & (kv < 4)
        )
        return model(ids, attention_mask=mask).logits

    assert_close(logits(with_kvops(tiny("llama"))), logits(tiny("llama")))
    assert not torch.allclose(logits(tiny("llama")), tiny("llama")(**prompt()).logits)


@pytest.mark.parametrize("padded", [False, True])
def test_a_bidirectional_encoder(padded):
    config = AutoConfig.for_model(
        "bert",
        vocab_size=VOCAB,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=48,
    )
    model = randomized(AutoModel.from_config(config, attn_implementation="eager"))
    assert_close(
        with_kvops(model)(**prompt(padded)).last_hidden_state, model(**prompt(padded)).last_hidden_state
    )


def test_a_position_bias():
    def logits(attention):
        config = AutoConfig.for_model(
            "t5", vocab_size=VOCAB, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4
        )
        model = randomized(AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention))
        return model(**prompt(padded=True), decoder_input_ids=prompt(tokens=5)["input_ids"]).logits

    assert_close(logits("kvops"), logits("eager"))


def test_training_goes_to_stock_attention():
    models = [model.requires_grad_() for model in (with_kvops(tiny("gemma2")), copy.deepcopy(tiny("gemma2")))]
    for model in models:
        model(**prompt(padded=True)).logits[:, 3:].square().mean().backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))


def test_keys_that_the_mask_was_not_made_for_are_refused():
    model, x = with_kvops(tiny("llama")), torch.ones(1, 4, 5, 8, device=DEVICE)
    mask = create_causal_mask(model.config, torch.ones(1, 3, 32, device=DEVICE), None, None)
    with pytest.raises(RuntimeError, match="adds keys"):
        kvops_attention(model.model.layers[0].self_attn, x[:, :, :3], x, x, mask)

"""`explain` names the path that a call then takes."""

import warnings

import pytest
import torch

import kvops.hf
from tests.hf.checks import fresh, no_fallback
from tests.hf.models import tiny


@no_fallback
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_model_on_the_fast_paths(captures, paged_steps, name):
    assert kvops.hf.explain(tiny(name)) == {"generate": ("graph", None), "generate_batch": ("pages", None)}
    assert captures and paged_steps


@no_fallback
def test_it_gives_the_reason_that_the_warning_would():
    model = fresh("llama")
    model.model.norm.register_forward_hook(lambda module, args, hidden: None)
    paths = kvops.hf.explain(model)
    assert [path.name for path in paths.values()] == ["stock", "one at a time"]
    assert paths == kvops.hf.explain(model) and "<lambda> (test_explain.py" in paths["generate"].why
    with warnings.catch_warnings(record=True, action="always") as caught:
        kvops.hf.generate_batch(model, [[1, 2]], max_new_tokens=2)
    assert [str(x.message).partition("since ")[2] for x in caught] == [paths["generate_batch"].why]


@no_fallback
def test_a_model_with_an_attention_of_its_own():
    assert [path.name for path in kvops.hf.explain(tiny("bloom")).values()] == ["stock", "padded batches"]


@no_fallback
def test_it_leaves_the_mode_the_config_and_the_random_numbers():
    model = fresh("llama").train()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    model.generation_config.update(num_beams=2, num_return_sequences=2, do_sample=True, stop_strings=["."])
    state, config = torch.get_rng_state(), model.generation_config.to_dict()
    assert kvops.hf.explain(model)["generate_batch"].name == "pages"
    assert model.training and model.generation_config.to_dict() == config
    assert torch.equal(state, torch.get_rng_state())

"""Models with latent attention."""

import copy

import peft
import pytest

import kvops.hf
from kvops.cache.history import History
from kvops.hf import replayable
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import mostly_slow
from tests.hf.checks import (
    WHOLE,
    assert_same_output,
    check_as_stock,
    check_second_turn,
    falls_back,
    fresh,
    no_fallback,
)
from tests.hf.families import member
from tests.hf.models import prompt, tiny

pytestmark = no_fallback
LATENT = "axk1 bailing_hybrid deepseek_v2 deepseek_v3 glm4_moe_lite kimi_linear longcat_flash minicpm3 youtu"


@pytest.mark.parametrize("name", mostly_slow(LATENT.split()))
def test_a_padded_chat(captures, name):
    check_second_turn(member(name))
    assert len(captures) == 2  # the second has holes


def test_no_step_is_handed_the_history(on_kernels, monkeypatch):
    reads, read = [], History.read
    monkeypatch.setattr(
        History, "read", lambda history, queries: reads.append(queries) or read(history, queries)
    )
    cache = kvops.hf.generate(tiny("deepseek_v3"), **prompt(), max_new_tokens=5, **WHOLE)[CACHE_KEY]
    assert reads == [7, 7]  # the prompt, in each layer
    assert (cache.layers[0].keys.shape, cache.layers[0].values.shape) == ((2, 1, 11, 16), (2, 1, 11, 8))


def test_lora_on_the_expansion():
    adapter = peft.LoraConfig(r=4, target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(fresh("deepseek_v3"), adapter).eval()
    options = prompt(padded=True) | {"max_new_tokens": 5} | WHOLE
    assert_same_output(kvops.hf.generate(model, **options), model.generate(**options))


@pytest.mark.parametrize("change", ["hook", "patch"])
def test_the_users_code_in_the_expansion_runs(quick, change):
    model = copy.deepcopy(tiny("deepseek_v3"))
    attention = model.model.layers[1].self_attn
    if change == "hook":
        attention.kv_b_proj.register_forward_hook(lambda module, args, result: result.relu())
    else:
        attention.expand_kv = lambda *args: [x.relu() for x in type(attention).expand_kv(attention, *args)]
    replayable(model)
    with falls_back("works on its cached keys"):
        check_as_stock(model, prompt())


@pytest.mark.compiled_step
def test_a_compiled_step():
    check_as_stock(
        tiny("deepseek_v3", num_hidden_layers=1), prompt(), own={"compile": True}, max_new_tokens=5
    )

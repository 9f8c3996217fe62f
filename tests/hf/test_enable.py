"""`enable` and `disable`, and the patches that users write in their place."""

import copy
import functools
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

import kvops.hf
from kvops.cache.access import dtype_of
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import FP8
from tests.hf.checks import WHOLE, assert_same_output, falls_back, fresh, no_fallback
from tests.hf.models import prompt, tiny
from tests.processes import fresh_python

pytestmark = [no_fallback, pytest.mark.usefixtures("quick")]


def answer(model, **options):
    return model.generate(**prompt(padded=True), max_new_tokens=3, **WHOLE, **options)


def is_kvops(result):
    return isinstance(result[CACHE_KEY], kvops.hf.Cache)


def test_enable_and_disable():
    model = fresh()
    attributes = set(vars(model))
    assert kvops.hf.enable(kvops.hf.enable(model, kv_dtype=FP8)) is model
    assert_same_output(ours := answer(model), answer(tiny("llama")))
    assert is_kvops(ours) and dtype_of(answer(model, kv_dtype=FP8)[CACHE_KEY].layers[0].kv) == FP8
    assert is_kvops(kvops.hf.generate(model, **prompt(), max_new_tokens=2, **WHOLE))
    with falls_back("output_hidden_states"):
        answer(model, output_hidden_states=True)
    assert kvops.hf.disable(kvops.hf.disable(model)) is model
    assert not is_kvops(answer(model)) and set(vars(model)) == attributes


def test_bad_arguments_change_nothing():
    with pytest.raises(TypeError, match="model is a Linear"):
        kvops.hf.enable(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="int32"):
        kvops.hf.enable(model := fresh(), kv_dtype=torch.int32)
    assert "generate" not in vars(model)


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_enabled_for_itself(carry):
    model = kvops.hf.enable(fresh(), kv_dtype=torch.float64)
    other = carry(model)
    model.lm_head.weight.zero_()
    result = answer(other, kv_dtype=None)
    assert is_kvops(result) and other.generate.keywords["kv_dtype"] == torch.float64
    assert_same_output(result, answer(tiny("llama")))
    assert "generate" not in vars(kvops.hf.disable(other)) and "generate" in vars(model)


def test_save_pretrained(tmp_path):
    kvops.hf.enable(fresh()).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(tiny("llama").device)
    assert_same_output(answer(loaded), answer(tiny("llama")))


def test_through_torch_compiles_wrapper():
    model = fresh()
    wrapper = torch.compile(model)
    assert is_kvops(kvops.hf.generate(wrapper, **prompt(), max_new_tokens=2, **WHOLE))
    assert is_kvops(answer(kvops.hf.enable(wrapper)))
    assert not is_kvops(answer(kvops.hf.disable(wrapper))) and "generate" not in vars(model)


def test_an_earlier_patch_still_runs_and_comes_back():
    model = fresh()
    stock = model.generate
    model.generate = patch = lambda **kwargs: (stock(**kwargs), "patched")
    with falls_back("generate method of its own"):
        assert answer(kvops.hf.enable(model))[1] == "patched"
    assert kvops.hf.disable(model).generate is patch


def in_a_subclass(model):
    class Own(type(model)):
        @torch.no_grad()
        def generate(self, **kwargs):
            return kvops.hf.generate(self, **kwargs)

    model.__class__ = Own


def around_enable(model):
    enabled = kvops.hf.enable(model).generate
    model.generate = lambda **kwargs: enabled(**kwargs)


@pytest.mark.parametrize(
    "patch",
    [
        lambda model: setattr(model, "generate", functools.partial(kvops.hf.generate, model)),
        lambda model: setattr(model, "generate", kvops.hf.generate.__get__(model)),
        lambda model: setattr(model, "generate", lambda **kwargs: kvops.hf.generate(model, **kwargs)),
        lambda model: setattr(
            model, "__class__", type("Own", (type(model),), {"generate": kvops.hf.generate})
        ),
        in_a_subclass,
        around_enable,
    ],
    ids=["partial", "method", "lambda", "class", "subclass", "around enable"],
)
def test_a_patch_that_leads_to_kvops(patch):
    patch(model := fresh())
    assert_same_output(result := answer(model), answer(tiny("llama")))
    assert is_kvops(result)
    with falls_back("output_hidden_states"):
        answer(model, output_hidden_states=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["kvops.hf.enable(model)", "pickle.loads(open(sys.argv[1], 'rb').read())"])
def test_no_process_wide_hook_until_a_model_is_enabled(tmp_path, way):
    (path := tmp_path / "enabled.pickle").write_bytes(pickle.dumps(kvops.hf.enable(fresh().cpu())))
    program = f"""
import pickle, sys, torch
tables = [x for name, x in vars(torch.nn.modules.module).items() if name.startswith("_global") and x == {{}}]
import kvops.hf
from tests.hf.models import tiny
kvops.hf.generate_batch(model := kvops.hf.disable(tiny("llama")), [[5]], max_new_tokens=1)
print(sum(map(len, tables)))
{way}
print(sum(map(len, tables)))
"""
    assert fresh_python("-c", program, path).stdout.split() == ["0", "1"]

"""LoRA takes the graph path and keeps its graphs. Other methods are right on whichever path."""

import contextlib
import copy
import itertools

import peft
import pytest
import torch

import kvops.hf
from tests.helpers import GPU
from tests.hf.checks import WHOLE, assert_same_output, check_as_stock, falls_back, fresh, no_fallback
from tests.hf.models import prompt

pytestmark = no_fallback

TASK = {"task_type": "CAUSAL_LM"}


def lora(**options):
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **TASK, **options)


def test_lora_keeps_a_graph_for_each_state(captures):
    model = peft.get_peft_model(fresh("qwen3"), lora()).eval()
    model.add_adapter("other", lora())
    model.eval()
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.5)
    seen = []

    def check(graphs):
        logits = check_as_stock(model, prompt(padded=True), max_new_tokens=3).logits[-1]
        assert len(captures) == graphs
        seen.append(logits)

    for graphs in (1, 1):
        check(graphs)
        model(**prompt(), labels=prompt()["input_ids"], use_cache=False).loss.backward()
        optimizer.step()
    for graphs in ((2, 3, 4), (4, 4, 4)):
        with model.disable_adapter():
            check(graphs[0])
        model.set_adapter("other")
        check(graphs[1])
        model.set_adapter("default")
        model.merge_adapter()
        check(graphs[2])
        model.unmerge_adapter()
    check(4)
    assert not any(torch.allclose(a, b, atol=1e-3) for a, b in itertools.pairwise(seen[:5]))


@pytest.mark.parametrize("order", ["enable, then wrap", "wrap, then enable"])
def test_an_enabled_model_under_peft(quick, order):
    model = fresh()
    model = peft.get_peft_model(kvops.hf.enable(model) if order.startswith("enable") else model, lora())
    model = model if order.startswith("enable") else kvops.hf.enable(model)
    inputs = prompt(padded=True) | WHOLE | {"max_new_tokens": 3}
    results = [
        model.generate(**inputs),
        kvops.hf.generate(model, **inputs),
        copy.deepcopy(model).generate(**inputs),
    ]
    with falls_back("output_hidden_states"):
        kvops.hf.generate(model, **inputs, output_hidden_states=True)
    expected = kvops.hf.disable(model).generate(**inputs)
    for result in results:
        assert_same_output(result, expected)
        assert type(result[kvops.hf.model.internals.CACHE_KEY]) is kvops.hf.Cache


METHODS = {
    "DoRA": (lambda: lora(use_dora=True), None),
    "IA3": (lambda: peft.IA3Config(init_ia3_weights=False, **TASK), None),
    "norms": (lambda: peft.LNTuningConfig(**TASK), None),
    "saved modules": (lambda: lora(modules_to_save=["norm", "lm_head"]), None),
    "prompt": (lambda: peft.PromptTuningConfig(num_virtual_tokens=3, **TASK), "adds tokens"),
    "prefix": (lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, **TASK), "adds tokens"),
}


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_other_methods(quick, method, enabled):
    config, reason = METHODS[method]
    model = peft.get_peft_model(fresh(), config()).eval()
    for parameter in model.parameters():
        parameter.data.mul_(-1.5 if parameter.requires_grad else 1)
    inputs = prompt(padded=True) | WHOLE | {"max_new_tokens": 4}
    expected = model.generate(**inputs)
    with falls_back(reason) if reason else contextlib.nullcontext():
        result = kvops.hf.enable(model).generate(**inputs) if enabled else kvops.hf.generate(model, **inputs)
    assert_same_output(result, expected)


def test_an_adapter_for_each_row():
    model = peft.get_peft_model(fresh(), lora())
    model.add_adapter("other", lora())
    # It indexes rows by a list, which a GPU cannot copy from the host under capture.
    with falls_back("cannot be captured") if GPU else contextlib.nullcontext():
        for names in (["other", "__base__"], ["default", "other"])[: 1 if GPU else 2]:
            check_as_stock(model.eval(), prompt(), adapter_names=names, max_new_tokens=4)


@pytest.mark.parametrize("target", ["q_proj", "v_proj", "o_proj", "gate_proj"])
def test_lora_on_a_linear_layers_parameter(target):
    options = {"target_modules": [], "target_parameters": [f"{target}.weight"], "init_lora_weights": False}
    model = peft.get_peft_model(fresh(), peft.LoraConfig(**options, **TASK)).eval()
    check_as_stock(model, prompt(padded=True), max_new_tokens=4)

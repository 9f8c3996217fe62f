"""Mixtures of experts on the graph path."""

import copy

import peft
import pytest
import torch
from torch.nn.utils import parametrize
from transformers.integrations import moe

import kvops.hf
from kvops.hf import replayable
from tests.helpers import GPU
from tests.hf.checks import WHOLE, assert_same_output, check_as_stock, falls_back, fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import prompt, tiny

pytestmark = no_fallback


@pytest.mark.parametrize("name", ["olmoe", "qwen2_moe", "gpt_oss", "nemotron_h", "glm4_moe", "granitemoe"])
@pytest.mark.slow
def test_layouts_of_weights(operations, captures, name):
    check_as_stock(member(name), prompt(padded=True), max_new_tokens=4)
    products = operations.count("multiply") + operations.count("multiply_fused")
    assert len(captures) == 1 and products == 2 * operations.count("route") > 0


@pytest.mark.parametrize("back_end", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.slow
def test_any_back_end_and_dtype(operations, captures, back_end, dtype):
    model = fresh("mixtral").to(dtype)
    model.set_experts_implementation(back_end)
    ours = kvops.hf.generate(model, **prompt(), max_new_tokens=4, **WHOLE)
    passes = 2 + (GPU and dtype != torch.float32)  # a warm-up, a capture, and the prompt if that pays
    assert len(captures) == 1 and operations.count("route") == 2 * passes
    exact = model.float()(ours.sequences[:, :-1]).logits[:, -4:]
    error = (torch.stack(ours.logits, 1) - exact).abs().median()
    assert error < 8 * torch.finfo(dtype).eps * exact.std()


@pytest.mark.parametrize("name", ["qwen3_moe", pytest.param("qwen2_moe", marks=pytest.mark.slow)])
def test_a_prompt_in_16_bits_takes_the_kernels(on_kernels, launches, name):
    model, inputs = copy.deepcopy(member(name)), prompt(batch=8)

    def logits(generate, **options):
        launches.clear()
        return generate(model, **inputs, **options, max_new_tokens=1, **WHOLE).logits[0]

    exact = logits(type(model).generate)
    logits(kvops.hf.generate)
    assert "multiply" not in launches
    stock = logits(type(model.bfloat16()).generate)
    logits(kvops.hf.generate, fuse=False)
    assert "multiply" not in launches
    ours = logits(kvops.hf.generate)
    assert launches.count("multiply") == 2 * model.config.num_hidden_layers
    assert (ours - exact).abs().median() < 2 * (stock - exact).abs().median()


def test_a_back_end_of_the_users_runs(operations, monkeypatch):
    def doubled(*args):
        return 2 * moe.batched_mm_experts_forward(*args)

    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "batched_mm", doubled)
    model = fresh("mixtral")
    model.set_experts_implementation("batched_mm")
    with falls_back("doubled"):
        check_as_stock(model, prompt(), max_new_tokens=4)
    replayable(doubled)
    check_as_stock(model, prompt(), max_new_tokens=4)
    assert "route" not in operations


def test_lora_on_the_experts(operations):
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapter = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(tiny("qwen3_moe")), adapter).eval()
    options = prompt() | {"max_new_tokens": 5} | WHOLE
    assert_same_output(kvops.hf.generate(model, **options), model.generate(**options))
    assert "route" in operations


def test_a_parametrization_made_in_a_pass_leaves_the_model_whole(quick):
    class Doubled(torch.nn.Module):
        def forward(self, weight):
            return 2 * weight

    class Wrapper(torch.nn.Module):
        def forward(self, *args):
            parametrize.register_parametrization(self.inner, "down_proj", Doubled())
            result = self.inner(*args)
            parametrize.remove_parametrizations(self.inner, "down_proj", leave_parametrized=False)
            return result

    model, wrapper = fresh("mixtral"), Wrapper()
    wrapper.inner, model.model.layers[0].mlp.experts = model.model.layers[0].mlp.experts, wrapper
    replayable(model)
    with falls_back("removes a parameter"):
        check_as_stock(model, prompt())


@pytest.mark.compiled_step
def test_a_compiled_step(launches):
    check_as_stock(tiny("mixtral", num_hidden_layers=1), prompt(), own={"compile": True}, max_new_tokens=5)
    assert "route" in launches

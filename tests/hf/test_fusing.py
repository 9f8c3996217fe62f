"""Small layers go to kvops' kernels where they are known to compute the same thing, and only there."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama

import kvops.hf
from kvops.hf import replayable
from kvops.hf.layers import probes
from kvops.hf.layers.deferred import Activated, Residual
from tests.helpers import DEVICE, randn
from tests.hf.checks import WHOLE, check_as_stock, fresh, no_fallback
from tests.hf.models import prompt, tiny
from tests.processes import ROOT

pytestmark = no_fallback


def fused_in_a_pass(operations, model, **own):
    operations.clear()
    check_as_stock(model, prompt(padded=True), own=own, max_new_tokens=1)
    counts = Counter(operations)
    return counts["rms_norm"], counts["rope"], counts["gated"]


@pytest.mark.parametrize(
    "name, expected",
    [
        ("llama", (5, 2, 2)),
        ("qwen3", (5, 2, 2)),  # the norms of q and k are part of RoPE
        ("gemma3_text", (9, 2, 2)),  # 1 + weight, and GELU
        ("phi3", (5, 2, 2)),  # one matrix for the gate and up
        ("olmo2", (9, 2, 2)),  # norms after each branch
        ("gpt_neox", (0, 2, 0)),  # LayerNorm, and RoPE on a part of each head
        ("cohere2", (0, 0, 2)),  # RoPE on neighbouring pairs
        ("gpt2", (0, 0, 0)),
    ],
)
def test_what_is_fused(operations, name, expected):
    assert fused_in_a_pass(operations, tiny(name)) == expected
    assert fused_in_a_pass(operations, tiny(name), fuse=False) == (0, 0, 0)


def test_the_hooks_that_transformers_leaves_behind_do_not_count(operations):
    model = fresh()
    model(**prompt(), output_hidden_states=True)
    assert fused_in_a_pass(operations, model) == (5, 2, 2)


def test_every_residual_add_is_part_of_a_norm(monkeypatch, quick):
    monkeypatch.delattr(Residual, "compute")
    check_as_stock(tiny("qwen3"), prompt())


def doubling(module):
    module.register_forward_hook(lambda module, args, y: y * 2)


def in_place(module):
    module.register_forward_pre_hook(lambda module, args: args[0].mul_(2) is None or None)


def patching(module):
    forward = module.forward
    module.forward = lambda x: forward(x) + 1


@pytest.mark.parametrize(
    "change, path, expected",
    [
        (doubling, "layers.0.input_layernorm", (4, 2, 2)),
        (patching, "norm", (4, 2, 2)),
        (doubling, "layers.1.mlp.act_fn", (5, 2, 1)),
        (doubling, "layers.1.mlp", (5, 2, 1)),
        (patching, "layers.0.self_attn.k_norm", (6, 2, 2)),
        (in_place, "layers.1", (5, 2, 2)),
        (in_place, "layers.0.mlp.up_proj", (5, 2, 2)),
        (lambda module: setattr(module, "variance_epsilon", 0.5), "norm", (5, 2, 2)),
    ],
)
def test_what_is_hooked_or_patched_is_left_alone(operations, change, path, expected):
    model = fresh("qwen3")
    change(model.model.get_submodule(path))
    replayable(model)
    assert fused_in_a_pass(operations, model) == expected


@pytest.mark.parametrize(
    "owner, name, patch, expected",
    [
        (modeling_llama.LlamaRMSNorm, "forward", lambda own: lambda self, x: own(self, x), (0, 2, 2)),
        (modeling_llama, "apply_rotary_pos_emb", lambda own: lambda *args: own(*args), (5, 0, 2)),
        (modeling_llama, "rotate_half", lambda own: torch.neg, (5, 0, 2)),
        (torch.nn.functional, "silu", lambda own: torch.nn.functional.relu, (5, 2, 0)),
    ],
)
def test_a_patched_library_is_left_alone(monkeypatch, operations, owner, name, patch, expected):
    monkeypatch.setattr(owner, name, patch(getattr(owner, name)))
    replayable(tiny("llama"))
    assert fused_in_a_pass(operations, tiny("llama")) == expected


@pytest.mark.parametrize(
    "scale",
    [
        lambda x, eps: 1 / (x.square().mean(-1, True).sqrt() + eps),
        lambda x, eps: (x.square().sum(-1, True) + eps).rsqrt(),
        lambda x, eps: (x.var(-1, correction=0, keepdim=True) + eps).rsqrt(),
        lambda x, eps: (x.clamp(-500, 500).square().mean(-1, True) + eps).rsqrt(),
    ],
    ids=["eps outside", "sum", "centred", "clamped"],
)
def test_the_probe_tells_a_norm_from_its_neighbours(scale):
    class Neighbour(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return self.weight * x * scale(x, self.variance_epsilon)

    assert probes.norm_settings(modeling_llama.LlamaRMSNorm(4096)) == (1e-6, 0.0)
    assert probes.norm_settings(Neighbour(4096)) is None


def test_a_deferred_result_is_an_ordinary_tensor_to_any_other_use(both_backends):
    x, y = randn(2, 3, 8), randn(2, 3, 8)
    total = y + Residual(x)
    assert isinstance(total, Residual) and torch.equal(torch.cat([total, y]), torch.cat([x + y, y]))
    total += 1
    assert type(total) is torch.Tensor and torch.equal(torch.add(Residual(x), y, alpha=2), x + 2 * y)
    for up in (y, y[:1], 2.0):
        torch.testing.assert_close(
            up * Activated(x, torch.nn.SiLU(), False), torch.nn.functional.silu(x) * up
        )


def test_mixed_types_go_to_the_modules_own_code(quick):
    model = tiny("qwen3", "sdpa")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        fused, plain = (
            kvops.hf.generate(model, **prompt(), max_new_tokens=1, fuse=fuse, **WHOLE).logits[0]
            for fuse in (True, False)
        )
    assert (fused - plain).norm() < 0.02 * plain.norm()


def divergences(model, ids, prompt_tokens):
    """KL from the fp32 model, of stock's bf16 and of kvops', along those tokens."""

    def log_probabilities(generate, **options):
        def forced(so_far, scores):
            return torch.full_like(scores, -torch.inf).scatter(1, ids[:, so_far.shape[1], None], 0)

        options |= WHOLE | {"logits_processor": [forced], "do_sample": False, "eos_token_id": None}
        result = generate(model, ids[:, :prompt_tokens], max_length=ids.shape[1], **options)
        return torch.stack(result.logits, 1).log_softmax(-1)

    exact = model(ids[:, :-1]).logits[:, prompt_tokens - 1 :].log_softmax(-1)
    for parameter in model.parameters():  # RoPE's frequencies stay in fp32, as when a model is loaded
        parameter.data = parameter.data.bfloat16()
    rounded = (log_probabilities(generate) for generate in (type(model).generate, kvops.hf.generate))
    return [float((exact.exp() * (exact - each)).sum(-1).mean()) for each in rounded]


@pytest.mark.hub
@torch.no_grad()
def test_in_bf16_fusing_is_as_close_to_fp32_as_stock_on_smollm2(quick):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    text = (ROOT / "scripts/tom_sawyer.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :768].view(24, 32)
    stock, ours = divergences(model, ids.to(DEVICE), 16)
    print(stock, ours)
    assert ours <= 1.1 * stock


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text"])
@torch.no_grad()
def test_in_bf16_fusing_is_as_close_to_fp32_as_stock_on_random_weights(name):
    model = fresh(name, "sdpa", hidden_size=128, intermediate_size=384, head_dim=64)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    stock, ours = divergences(model, prompt(batch=32, tokens=64)["input_ids"], 32)
    print(stock, ours)
    assert ours <= 1.1 * stock

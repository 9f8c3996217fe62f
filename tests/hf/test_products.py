"""Linear layers go to kvops' kernel with whatever weights a trainer gives them, and only on evidence."""

import copy
from collections import Counter

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.models.llama import modeling_llama

import kvops.hf
from kvops.hf import replayable
from kvops.hf.layers import probes
from kvops.hf.layers.deferred import Residual, Summed
from kvops.ops.layers import linear
from tests.helpers import DEVICE, GPU, mostly_slow, randn
from tests.hf.checks import WHOLE, fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import prompt
from tests.processes import ROOT

pytestmark = no_fallback

BF16 = torch.bfloat16
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
KINDS = ("project", "project_gated", "project_split_k")
ALL = (2 + 1, 2, 2 * 2)  # for two layers and the head


@pytest.fixture(autouse=True)
def on_the_torch_twin_too(monkeypatch):
    if not GPU:
        monkeypatch.setattr(linear, "pays", lambda *args: True)


def with_lora(model, ranks=(4,), targets="all-linear", **options):
    configs = [
        peft.LoraConfig(r=r, target_modules=targets, init_lora_weights=False, **options) for r in ranks
    ]
    model = peft.get_peft_model(model, configs[0], "0")
    for i, config in enumerate(configs[1:], 1):
        model.add_adapter(str(i), config)
    model.base_model.set_adapter(list(map(str, range(len(ranks)))))
    return model.eval().requires_grad_(False)


def in_four_bits(model, folder, kind="nf4", nested=True):
    pytest.importorskip("bitsandbytes")
    model.save_pretrained(folder)
    options = {"quant_type": kind, "use_double_quant": nested, "compute_dtype": BF16}
    config = BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{name}": x for name, x in options.items()})
    loaded = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=DEVICE, dtype=BF16
    )
    for module in loaded.modules():  # or such a CPU packs the weights anew, in its own format
        vars(module).update({"support_avx512bf16_for_cpu": False} if hasattr(module, "compute_dtype") else {})
    return loaded.requires_grad_(False)


def in_fp32(model):
    wide = torch.nn.Module.float(copy.deepcopy(model))
    for module in wide.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = module.weight.quant_state.dtype = torch.float32
    return wide


@torch.no_grad()
def logits_along(ids, start, generate, model, **options):
    def forced(so_far, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, ids[:, so_far.shape[1], None], 0)

    options |= WHOLE | {"logits_processor": [forced], "do_sample": False, "eos_token_id": None}
    inputs = {"input_ids": ids[:, :start], "attention_mask": torch.ones_like(ids[:, :start])}
    return torch.stack(generate(model, **inputs, max_length=ids.shape[1], **options).logits, 1)


@torch.no_grad()
def errors(model, ids, start, error, exact=None, autocast=False, **own):
    """From the same model in fp32: of stock's logits and of kvops', along those tokens."""
    expected = (exact or in_fp32(model))(input_ids=ids[:, :-1]).logits[:, start - 1 :]
    with torch.autocast(DEVICE.type, BF16, enabled=autocast):
        stock = logits_along(ids, start, lambda model, **options: model.generate(**options), model)
        return error(stock, expected), error(
            logits_along(ids, start, kvops.hf.generate, model, **own), expected
        )


def median_error(logits, expected):
    """A median, since a token's experts may change with the rounding."""
    return float((logits - expected).norm(dim=-1).median())


def check(model, **options):
    stock, ours = errors(model, prompt(batch=8, tokens=8)["input_ids"], 4, median_error, **options)
    assert 0 < ours <= 1.25 * stock


def in_a_step(operations, model, **own):
    counts = []
    for tokens in (1, 2):
        operations.clear()
        kvops.hf.generate(model, **prompt(batch=3), max_new_tokens=tokens, **own)
        counts.append(Counter(operations))
    return tuple(counts[1][name] - counts[0][name] for name in KINDS)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("llama", ALL),
        ("qwen2", ALL),  # biases
        ("qwen3", ALL),
        ("gemma3_text", ALL),  # GELU, and a norm after each branch
        ("granite", ALL),  # a factor on each branch
        ("phi3", (2 * 2 + 1, 0, 2 * 2)),  # its layers are joined already
        ("olmo2", (2 * 3 + 1, 2, 0)),  # no norm takes the residual
        ("qwen3_moe", (2 + 1, 0, 2 * 2)),  # the router's product is in parts too
    ],
)
def test_what_is_fused(operations, name, expected):
    model = fresh(name, "sdpa", **SIZES).to(BF16)
    assert in_a_step(operations, model) == expected
    assert in_a_step(operations, model, fuse=False) == (0, 0, 0)
    check(model)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_model_on_the_kernels(on_kernels, launches, name):
    model = fresh(name, "sdpa", num_hidden_layers=1, **SIZES).to(BF16)
    check(with_lora(model, targets=["q_proj", "v_proj", "o_proj"]))
    assert "project" in launches and ("top_k" in launches) == (name == "qwen3_moe")


@pytest.mark.parametrize(
    "name", mostly_slow(["qwen3_next", "mixtral", "qwen3_5_text", "olmoe", "gpt_oss", "qwen2_moe"], 2)
)
def test_hybrids_and_experts(operations, name):
    model, prompts = copy.deepcopy(member(name)).to(BF16), prompt(batch=16)["input_ids"]
    pairs = {"do_sample": False, "max_new_tokens": 4, "return_logprobs": "raw", "eos_token_id": None}
    outputs = kvops.hf.generate_batch(model, prompts.tolist(), **pairs).values()
    drawn = torch.tensor([x.generated_tokens for x in outputs], device=DEVICE)
    ids = torch.cat([prompts, drawn], 1)
    exact, stock = (
        each(ids[:, :-1]).logits[:, -4:].float().log_softmax(2).gather(2, drawn[..., None])[..., 0].cpu()
        for each in (in_fp32(model), model)
    )
    ours = torch.tensor([x.logprobs for x in outputs])
    assert (ours - exact).abs().median() <= 2 * (stock - exact).abs().median()
    assert "project" in operations and ("top_k" in operations) == (name != "qwen3_5_text")


@pytest.mark.parametrize(
    "ranks, targets",
    [((4,), "all-linear"), ((1, 20), "all-linear"), ((256,), ["v_proj", "up_proj"])],
    ids=str,
)
def test_lora(operations, ranks, targets):
    model = with_lora(fresh("qwen3", "sdpa", **SIZES).to(BF16), ranks, targets, lora_dropout=0.5)
    assert in_a_step(operations, model) == ALL
    check(model)
    with model.disable_adapter():
        check(model)
    model.merge_adapter()
    check(model)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_other_adapters_run_their_own_code(operations, options):
    model = with_lora(fresh("qwen2", "sdpa", **SIZES).to(BF16), targets=["k_proj"], **options)
    check(model)


def test_dropout_in_an_adapter_is_kept():
    model = with_lora(fresh("llama", "sdpa", **SIZES).to(BF16), lora_dropout=0.5).train()
    first, second = (kvops.hf.generate(model, **prompt(), max_new_tokens=1, **WHOLE).logits[0] for _ in "12")
    assert not torch.equal(first, second)


@pytest.mark.parametrize("lora", [False, True])
def test_fp32_weights_under_autocast(operations, lora):
    model = fresh("qwen3", "sdpa", **SIZES)
    model = with_lora(model) if lora else model
    with torch.autocast(DEVICE.type, BF16):
        assert in_a_step(operations, model) == ALL and operations.count("rope") == 2 * 2
    check(model, autocast=True)


@pytest.mark.parametrize("fuse", [True, False])
def test_under_autocast_pages_have_its_type(fuse):
    model = fresh("qwen3", "sdpa", **SIZES)
    caches = [kvops.hf.PagedCache(model) for _ in range(2)]
    for cache, enabled in zip(caches, (False, True), strict=True):
        with torch.autocast(DEVICE.type, BF16, enabled=enabled):
            kvops.hf.generate_batch(model, [[1, 2, 3]], max_new_tokens=2, cache=cache, fuse=fuse)
    assert caches[0].nbytes == 2 * caches[1].nbytes > 0


@pytest.mark.parametrize(
    "kind, nested, lora", [("nf4", True, False), ("fp4", False, False), ("nf4", True, True)]
)
def test_four_bits(operations, tmp_path, kind, nested, lora):
    model = in_four_bits(fresh("qwen2", "sdpa", **SIZES), tmp_path, kind, nested)
    model = with_lora(model) if lora else model
    assert in_a_step(operations, model) == ALL
    check(model)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_replay_reads_what_an_optimizer_has_just_written(captures, autocast):
    model = with_lora(fresh("llama", "sdpa", **SIZES).to(torch.float32 if autocast else BF16))
    check(model, autocast=autocast)
    for parameter in model.parameters():
        parameter.data.mul_(1 + randn(*parameter.shape) / 4)
    check(model, autocast=autocast)
    assert len(captures) == 1


@pytest.mark.parametrize(
    "path, expected",
    [
        ("self_attn.q_proj", (4, 2, 3)),
        ("self_attn.k_proj", (4, 2, 3)),
        ("mlp.up_proj", (5, 1, 3)),
        ("mlp.act_fn", (6, 1, 3)),
        ("mlp.down_proj", (5, 1, 3)),
    ],
)
def test_a_hook_runs_and_gets_ordinary_tensors(operations, path, expected):
    def doubled(module, args, y):
        assert type(y) is torch.Tensor
        return 2 * y

    model = fresh("llama", "sdpa", **SIZES).to(BF16)
    model.model.layers[0].get_submodule(path).register_forward_hook(replayable(doubled))
    assert in_a_step(operations, model)[1] == expected[1]
    check(model)


@pytest.mark.parametrize(
    "inner",
    [
        lambda self, x: self.act_fn(self.up_proj(x)) * self.gate_proj(x),
        lambda self, x: self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-7, 7),
        lambda self, x: torch.dropout(self.act_fn(self.gate_proj(x)) * self.up_proj(x), 0.1, True),
    ],
    ids=["swapped", "clamped", "dropout"],
)
def test_the_probe_tells_an_mlp_from_its_neighbours(inner):
    class Neighbour(modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(inner(self, x))

    config = fresh("llama").config
    usual, neighbour = modeling_llama.LlamaMLP(config), Neighbour(config)
    state = torch.get_rng_state()
    assert probes.mlp_is_gelu(usual) is False and probes.mlp_is_gelu(neighbour) is None
    assert torch.equal(state, torch.get_rng_state())


def test_parts_are_an_ordinary_tensor_to_any_other_use(both_backends):
    parts, x = randn(3, 4, 8), randn(2, 2, 8, dtype=BF16)
    expected = parts.sum(0).to(BF16).view(x.shape)
    total = Summed(parts, BF16).reshape(2, -1, 8) + Residual(x)
    assert isinstance(total, Residual)
    torch.testing.assert_close(total * 1, x + expected)
    torch.testing.assert_close(torch.cat([Summed(parts, BF16).view(x.shape), x]), torch.cat([expected, x]))


@pytest.mark.hub
@pytest.mark.parametrize("weights", ["LoRA", "autocast", "nf4", "fp4", "nf4 and LoRA"])
def test_each_kind_of_weight_is_as_close_to_fp32_as_stock_on_smollm2(quick, tmp_path, weights):
    def divergence(logits, exact):
        return float((exact.softmax(-1) * (exact.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean())

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32 if weights == "autocast" else BF16)
    model = in_four_bits(model, tmp_path, weights[:3]) if "4" in weights else model.to(DEVICE)
    if "LoRA" in weights:
        model = with_lora(model, (16,), lora_alpha=2)
    text = (ROOT / "scripts/tom_sawyer.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :768].view(96, 8)
    stock, ours = errors(model, ids.to(DEVICE), 4, divergence, autocast=weights == "autocast")
    print(stock, ours)
    assert ours <= 1.1 * stock

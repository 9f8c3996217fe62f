"""A probe refuses a rule that random inputs seldom reach, and gives one verdict under any global settings."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.llama import modeling_llama
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

import kvops.hf
from kvops.hf.layers import methods, mixers, probes
from kvops.hf.layers.deferred import computed
from kvops.hf.layers.experts import fuse_experts
from kvops.hf.layers.survey import Survey
from kvops.hf.model import snapshot
from kvops.hf.route import trial
from kvops.ops.layers import linear
from tests.helpers import DEVICE, GPU
from tests.hf.batch.checks import tokens_of
from tests.hf.checks import fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import prompt, tiny
from tests.hf.test_products import with_lora
from tests.hf.test_strategies import with_long_rope

pytestmark = no_fallback

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WIDTH, EXPERTS, TOP_K = 64, 256, 4


class Fp32Router(Qwen3MoeTopKRouter):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            logits = functional.linear(x.float(), self.weight.float())
        return logits, *logits.softmax(1).topk(self.top_k)


class WeightsTypeRouter(Qwen3MoeTopKRouter):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


def router_of(kind, dtype, **settings):
    config = AutoConfig.for_model("deepseek_v2", hidden_size=WIDTH, num_attention_heads=4, **settings)
    config.n_routed_experts = config.num_local_experts = config.num_experts = EXPERTS
    config.num_experts_per_tok = TOP_K
    router = kind(config).eval().requires_grad_(False)
    router.weight.normal_(std=WIDTH**-0.5, generator=torch.Generator().manual_seed(0))
    return router.to(DEVICE, dtype)


def routed(router, x_dtype):
    """What the router returns in a twin's step, and by its own code."""
    block, survey = fresh("qwen3_moe").model.layers[0].mlp, Survey(all_stock=True)
    block.gate = router
    fuse_experts(block, survey, for_steps=True)
    forward = survey.forwards.get(router, type(router).forward)
    x = torch.randn(16, 64, WIDTH, generator=torch.Generator().manual_seed(1)).to(DEVICE, x_dtype)
    ours, own = [[*map(computed, forward(router, rows))] for rows in x], [router(rows) for rows in x]
    return [[torch.cat(parts) for parts in zip(*results, strict=True)] for results in (ours, own)]


def assert_routed_alike(ours, own):
    """To fp32's precision, whatever the order of a token's choices."""
    by_expert = [(logits, torch.zeros_like(logits).scatter(1, at, x)) for logits, x, at in (ours, own)]
    torch.testing.assert_close(*by_expert, rtol=1e-5, atol=1e-5)


@pytest.fixture
def products_pay(monkeypatch):
    if not GPU:
        monkeypatch.setattr(linear, "pays", lambda *args: True)


@pytest.mark.parametrize("groups, allowed", [(4, 3), (8, 3), (16, 3)])
def test_a_router_keeps_its_limit_on_groups(products_pay, groups, allowed):
    limit = {"topk_method": "group_limited_greedy", "n_group": groups, "topk_group": allowed}
    assert_routed_alike(*routed(router_of(DeepseekV2TopkRouter, BF16, **limit), BF16))


@pytest.mark.parametrize(
    "kind, weight_dtype, x_dtype, autocast",
    [
        (DeepseekV2TopkRouter, FP32, BF16, None),
        (DeepseekV2TopkRouter, BF16, BF16, None),
        (DeepseekV2TopkRouter, FP16, BF16, None),
        (WeightsTypeRouter, FP32, BF16, None),
        (WeightsTypeRouter, FP32, FP32, BF16),
        (Fp32Router, FP32, FP32, BF16),
        (Fp32Router, BF16, BF16, BF16),
        (Fp32Router, FP16, FP16, BF16),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_router_in_fp32_is_not_rounded(products_pay, kind, weight_dtype, x_dtype, autocast):
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        ours, own = routed(router_of(kind, weight_dtype), x_dtype)
    assert own[0].dtype == FP32
    assert_routed_alike(ours, own)


@pytest.mark.parametrize(
    "kind, dtype",
    [(kind, dtype) for kind in (Qwen3MoeTopKRouter, MixtralTopKRouter) for dtype in (BF16, FP32)]
    + [(DeepseekV2TopkRouter, BF16)],
)
def test_plain_routers_are_fused(products_pay, operations, kind, dtype):
    with torch.autocast(DEVICE.type, BF16, enabled=dtype == FP32):
        ours, own = routed(router_of(kind, dtype), dtype)
    assert "top_k" in operations and [x.dtype for x in ours] == [x.dtype for x in own]


RARE_RULES = {
    "clamp": lambda x: x.clamp(max=1e30),
    "clamp in place": lambda x: x.clone().clamp_(min=-1e30),
    "clamp in fp16": lambda x: x.clamp(-6e4, 6e4) if x.dtype == FP16 else x,
    "minimum": lambda x: torch.minimum(x, torch.tensor(1e30)),
    "where": lambda x: torch.where(x > 1e30, 0, x),
    "hardtanh": lambda x: functional.hardtanh(x, -6e4, 6e4) if x.dtype == FP16 else x,
    "nan_to_num": torch.nan_to_num,
    "if": lambda x: x / 2 if float(x.sum()) > 1e30 else x,
    "dropout": lambda x: functional.dropout(x, 1e-9),
}


@pytest.mark.parametrize("rule", ["none", *RARE_RULES])
def test_a_rule_that_seldom_acts_is_not_fused(rule):
    act = RARE_RULES.get(rule, lambda x: x)

    def with_rule(module):
        class WithRule(type(module)):
            @functools.wraps(type(module).forward)
            def forward(self, x, *args):
                return super().forward(act(x), *args)

        module = copy.deepcopy(module)
        module.__class__ = WithRule
        return module

    def rope(q, *args):
        return modeling_llama.apply_rotary_pos_emb(act(q), *args)

    layer, experts = tiny("llama").model.layers[0], fresh("mixtral").model.layers[0].mlp.experts
    experts.act_fn = with_rule(experts.act_fn)
    gated_norm, router = member("bamba").model.layers[0].mamba.norm, tiny("mixtral").model.layers[0].mlp.gate
    state = torch.get_rng_state()
    admitted = [
        probes.norm_settings(with_rule(layer.input_layernorm)) is not None,
        probes.gated_norm_settings(with_rule(gated_norm)) is not None,
        probes.is_gelu(with_rule(layer.mlp.act_fn)) is not None,
        probes.mlp_is_gelu(with_rule(layer.mlp)) is not None,
        probes.experts_are_gelu(experts) is not None,
        probes.routing_of(with_rule(router)) is not None,
        probes.rotates_halves(rope, partly=False),
    ]
    assert set(admitted) == {rule == "none"} and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("limit", [1e30, 1e-30])
def test_a_mixer_has_the_kernels_limits_and_no_others(limit):
    mixer = next(mixers.mixers_of(member("bamba", time_step_limit=(0.0, limit))))
    assert probes.mixer_matches(mixer.module, mixer.kind.forward)
    assert not probes.mixer_matches(
        mixer.module, lambda y, x, *z: mixer.kind.forward(y, x.clamp(max=1e9), *z)
    )

    def unlimited(layer, *args):
        layer.time_step_limit = (0.0, torch.inf)
        return mixer.kind.forward(layer, *args)

    assert not probes.mixer_matches(mixer.module, unlimited)


def test_layers_that_differ_do_not_share_a_verdict():
    class Mlp(modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.dropout(super().forward(x))

    class ByLayer(modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x.clamp(-7, 7) if self.layer_idx else x)

    config, survey = tiny("llama").config, Survey(all_stock=True)
    plain, dropping, first, second = Mlp(config), Mlp(config), ByLayer(config), ByLayer(config)
    plain.dropout, dropping.dropout = torch.nn.Dropout(0.0), torch.nn.Dropout(0.5)
    first.layer_idx, second.layer_idx = 0, 1
    verdicts = [survey.probe(probes.mlp_is_gelu, mlp) for mlp in (plain, dropping, first, second)]
    assert verdicts[:2] == [False, None] and verdicts[3] is None


def test_an_mlp_that_turns_autocast_off_is_not_fused():
    class InFp32(modeling_llama.LlamaMLP):
        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                return super().forward(x.float())

    assert probes.mlp_is_gelu(InFp32(tiny("llama").config)) is None


class Amx(TorchDispatchMode):
    """Rounds the operands of fp32 products on the CPU to bf16, as matmul precision "medium" does with AMX."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in (
            "mm",
            "bmm",
            "addmm",
            "baddbmm",
            "matmul",
            "linear",
            "convolution",
        ):
            rounds = [isinstance(x, torch.Tensor) and x.dtype == FP32 and x.is_cpu for x in args]
            args = [x.to(BF16).float() if each else x for x, each in zip(args, rounds, strict=True)]
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def global_setting(name, amx=True):
    with contextlib.ExitStack() as stack:
        if name == "medium":
            for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision(name)
            if amx:
                stack.enter_context(Amx())
                conv = torch.backends.mkldnn.conv
                stack.callback(setattr, conv, "fp32_precision", conv.fp32_precision)
                conv.fp32_precision = "bf16"
        else:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(getattr(torch, name))
        yield


SETTINGS = ["bfloat16", "float16", "float64", "medium"]
MODELS = {
    "lora": lambda: with_lora(fresh("qwen3")),
    "long rope": with_long_rope,
    **{name: lambda name=name: tiny(name) for name in ("qwen3_moe", "deepseek_v3", "lfm2")},
    **{name: lambda name=name: member(name) for name in ("qwen3_next", "bamba")},
}


@pytest.mark.parametrize("name", MODELS)
def test_no_global_setting_changes_a_verdict(monkeypatch, name):
    def survey():
        probes._random.cache_clear()
        return methods._survey(inner, model_snapshot, fuse=True, for_steps=True, on_pages=True).keys()

    model = MODELS[name]()
    inner = model.get_base_model() if name == "lora" else model
    model_snapshot = snapshot.of_model(inner, DEVICE)
    expected = survey()
    for setting in SETTINGS:
        with global_setting(setting), monkeypatch.context() as patch:
            for setter in ("set_default_dtype", "set_float32_matmul_precision", "set_rng_state"):
                patch.delattr(torch, setter)  # other threads would see the change
            assert survey() == expected, setting


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "name, tokens", [("qwen3_5_text", 8), pytest.param("bamba", 7, marks=pytest.mark.slow)]
)
def test_a_hybrid_stays_on_pages(quick, paged_steps, name, tokens, setting):
    """After so many tokens there is no near tie, which a reduced precision could tip."""
    model, ids = copy.deepcopy(member(name)), prompt(batch=1, tokens=tokens)["input_ids"]
    options = {"max_new_tokens": 2, "do_sample": False}
    with global_setting(setting, amx=not GPU):
        expected = model.generate(ids, **options)[:, -2:].tolist()
        assert tokens_of(kvops.hf.generate_batch(model, ids.tolist(), **options)) == expected
        assert trial.tolerance(model) == (trial.ROUNDING_TOLERANCE if setting == "medium" else 1e-3)
    assert paged_steps and trial.tolerance(model) == trial.FP32_TOLERANCE

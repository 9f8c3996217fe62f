"""Probes: whether a module computes what a fused kernel does, found by running it on small CPU tensors.

Rows range from 1e-4 to 1e3 in magnitude, so that a different epsilon shows. Random inputs can tell smooth
functions apart, but may miss a rule that seldom acts, such as a wide clamp or a limit on a router's groups.
So a probe also traces the module's torch calls (tracing.py), and rejects a branch on values that the kernel
lacks.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from kvops.hf.layers import weights
from kvops.hf.layers.forwards import AnyModule, in_plain_torch
from kvops.hf.layers.tracing import in_full_precision, traced, traced_in_fp16
from kvops.hf.model import internals
from kvops.hf.model.eval_mode import is_training
from kvops.ops.layers import reference
from kvops.ops.recurrent.recurrent import from_zeros
from kvops.torch_internals import map_instances

ROWS = 8
_REFUSALS = (TypeError, RuntimeError, ValueError, IndexError, AttributeError)  # from unexpected inputs


@functools.cache
def _random(*shape: int, seed: int = 0, spread: bool = False) -> torch.Tensor:
    """Normal random inputs from a private generator, so that the user's seeded draws do not change.

    With `spread`, the magnitudes run from 1e-4 to 1e3 along the first axis.
    """
    options: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed), **options)
    return x * torch.logspace(-4, 3, shape[0], **options).view(-1, *[1] * (len(shape) - 1)) if spread else x


def _matches(
    function: Callable[..., Any],
    inputs: list[torch.Tensor],
    *expected: torch.Tensor,
    branches: tuple[str, ...] = (),
) -> bool:
    """Whether `function(*inputs)` returns `expected` and leaves its inputs unchanged.

    Its value-dependent torch calls must also be exactly `branches`, both in fp32 and under fp16 autocast.
    """
    copies = [x.clone() for x in inputs]
    try:
        result, trace = traced(function, *copies)
        results = result if isinstance(result, tuple) else (result,)
        return (
            all(map(torch.equal, copies, inputs))
            and len(results) == len(expected)
            and all(map(_is_close, results, expected))
            and trace.branches == traced_in_fp16(function, inputs)[1].branches == list(branches)
        )
    except _REFUSALS:
        return False


def _is_close(actual: Any, expected: torch.Tensor, tolerance: float = 2e-6) -> bool:
    """Whether `actual` equals `expected` within `tolerance`, relative to each row's largest element."""
    if not torch.is_tensor(actual) or actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    return bool(((actual - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all())


def settings_of(module: Module) -> Any:
    """A cache key of the module's class, settings and shapes. Modules with equal keys share one probe."""
    public = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    settings = {name: x for name, x in public.items() if name not in ("layer_idx", "config")}
    shapes = (x.shape for x in module._parameters.values() if x is not None)
    # A child with no weights, such as an activation or a dropout, runs in its parent's probe.
    children = (type(x) if x._parameters or x._modules else settings_of(x) for x in module.children())
    return type(module), repr(settings), id(vars(module).get("config")), *shapes, *children


def probe_copy(module: Module, **attributes: Any) -> Any:
    """A shallow copy of the module and its children, with `attributes` overridden.

    Probes run only such copies, so the user's module is never written to.
    """
    clone = copy.copy(module)
    vars(clone).pop("layer_idx", None)  # one probe serves all layers, so code that reads this must fail it
    vars(clone).update({"training": is_training(module)} | attributes)
    clone._modules = {
        name: probe_copy(x) if isinstance(x, Module) else x for name, x in clone._modules.items()
    }
    return clone


@in_full_precision
def norm_settings(module: Module) -> tuple[float, float] | None:
    """The epsilon of an RMSNorm and the offset that it adds to its weight, or None for any other module."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    width = len(module.get_parameter("weight"))
    x, weight = _random(ROWS, 1, width, spread=True), _random(width)
    on_cpu = probe_copy(module, _parameters={"weight": weight})
    for offset in (0.0, 1.0):
        if _matches(on_cpu.forward, [x], reference.rms_norm(x, weight, eps, offset)):
            return eps, offset
    return None


@in_full_precision
def gated_norm_settings(module: Module) -> tuple[float, int, bool] | None:
    """(eps, group size, whether the gate comes first) of a gated RMSNorm, or None for any other module."""
    eps, width = getattr(module, "variance_epsilon", None), len(module.get_parameter("weight"))
    if not isinstance(eps, float) or len(inspect.signature(module.forward).parameters) != 2:
        return None
    x, gate, weight = _random(ROWS, 1, width, spread=True), _random(ROWS, 1, width, seed=1), _random(width)
    on_cpu = probe_copy(module, _parameters={"weight": weight})
    group = getattr(module, "group_size", width // getattr(module, "n_groups", 1))
    for gate_first in (False, True) if isinstance(group, int) and group and not width % group else ():
        if _matches(on_cpu.forward, [x, gate], reference.gated_norm(x, gate, weight, eps, group, gate_first)):
            return eps, group, gate_first
    return None


@in_full_precision
def mixer_matches(mixer: Module, forward: Callable[..., torch.Tensor]) -> bool:
    """Whether `forward(mixer, x, advance)` gives what the recurrent layer's own code gives for a prompt."""
    clone, x = _with_stand_ins(mixer), _random(1, ROWS, ROWS)
    try:
        expected, own = traced(in_plain_torch(type(mixer).forward), clone, x)
        actual, ours = traced(forward, clone, x, from_zeros)
    except _REFUSALS:
        return False
    # The kernel's only branch is the clamp of Mamba's time step.
    return _is_close(actual, expected, 1e-4) and {*own.branches} <= {"clamp"} and own.limits == ours.limits


def _with_stand_ins(mixer: Module) -> AnyModule:
    """A small CPU copy of a recurrent layer, with random weights and a hidden size of `ROWS`.

    Cheap functions replace the projections and the norm: kvops' forward calls the same children as the
    layer's own code does, so the probe need only check the code between them.
    """

    def stand_in(seed: int, name: str, child: AnyModule) -> Any:
        """The cheap replacement for one child, chosen by the child's name."""
        if name.startswith("conv"):
            weight, bias = _random(*child.weight.shape), _random(len(child.weight), seed=seed)
            return types.SimpleNamespace(weight=weight, bias=child.bias if child.bias is None else bias)
        if name in ("out_proj", "o_proj"):
            return lambda y: y
        if name.endswith("norm"):
            return lambda y, gate: (y + y.roll(1, -1)) * gate.cos()
        if "proj" in name:
            return functools.partial(torch.matmul, other=_random(ROWS, child.out_features, seed=seed))
        return probe_copy(child).forward if not child._modules and not child._parameters else None

    parameters = mixer.named_parameters(recurse=False)
    return probe_copy(
        mixer,
        training=False,
        layer_idx=mixer.layer_idx,  # the layer's own code indexes its cache by this
        chunk_size=ROWS // 2,
        _modules={name: stand_in(i, name, child) for i, (name, child) in enumerate(mixer._modules.items())},
        _parameters={name: _random(*x.shape, seed=len(name)) for name, x in parameters},
        _buffers={name: x.to("cpu", torch.float32) for name, x in mixer.named_buffers(recurse=False)},
    )


@in_full_precision
def is_gelu(activation: Module) -> bool | None:
    """Which activation this is: False for SiLU, True for GELU in its tanh form, and None for any other."""
    x, clone = _random(ROWS, 64, spread=True), probe_copy(activation)
    return _which(lambda gelu: _matches(clone.forward, [x], reference.gated(x, torch.ones_like(x), gelu)))


@in_full_precision
def mlp_is_gelu(mlp: Module) -> bool | None:
    """Which activation a gated MLP has: False for SiLU, and True for tanh GELU.

    None unless the MLP computes exactly `down_proj(activation(gate_proj(x)) * up_proj(x))`.
    """
    x, gate, up, down = _random(ROWS, 1, 64, spread=True), *_random(3, 64)
    stand_ins: Any = {"gate_proj": gate.mul, "up_proj": up.mul, "down_proj": down.mul}
    others = [child for name, child in mlp.named_children() if name not in stand_ins]
    if mlp._parameters or mlp._buffers or any(child.state_dict() for child in others):
        return None
    clone = probe_copy(mlp, _modules=mlp._modules | stand_ins)
    gelu = _which(lambda gelu: _matches(clone.forward, [x], down * reference.gated(x * gate, x * up, gelu)))
    # The kernel would round to autocast's type the weights of an MLP that turns autocast off.
    return None if gelu is None or traced_in_fp16(clone.forward, [x])[1].leaves_autocast else gelu


@in_full_precision
def experts_are_gelu(experts: Module) -> bool | None:
    """Which gated activation an experts module has: False for SiLU, and True for tanh GELU.

    None for any other activation, or unless the first half of the up projection's output gates the second.
    """
    x = _random(ROWS, 2 * getattr(experts, "intermediate_dim", 64), spread=True)
    activate = functools.partial(internals.activate_experts, probe_copy(experts))
    gate, up = x.chunk(2, 1)
    return _which(lambda gelu: _matches(activate, [x], reference.gated(gate, up, gelu)))


class Routing(NamedTuple):
    """How a router's code takes the top k of a softmax."""

    normalized: bool  # whether the chosen shares are scaled to sum to 1
    follows_autocast: bool  # False if it upcasts its operands, or turns autocast off
    fp32_logits: bool  # for 16-bit weights and inputs
    fp32_shares: bool


@in_full_precision
def routing_of(router: AnyModule) -> Routing | None:
    """How an MoE router picks its experts, or None if the top-k kernel cannot replace it.

    The router must return its logits, and then the weights (shares) and expert ids of a softmax's top k.
    """
    parameters: Any = {name: x if x is None else _random(*x.shape) for name, x in router._parameters.items()}
    weight, clone = parameters["weight"], probe_copy(router, _parameters=parameters)
    x = _random(ROWS, weight.shape[1], seed=1) / weight.shape[1] ** 0.5
    logits = torch.nn.functional.linear(x, weight, parameters.get("bias"))

    def gives_top_k(normalized: bool) -> bool:
        shares, choices = reference.top_k(logits, router.top_k, normalized)
        return _matches(clone.forward, [x], logits, shares, choices, branches=("topk",))

    if (normalized := _which(gives_top_k)) is None:
        return None
    in_fp16 = probe_copy(router, _parameters=map_instances(torch.Tensor, torch.Tensor.half, parameters))
    (logits, shares, _), trace = traced_in_fp16(in_fp16.forward, [x])
    follows_autocast = trace.product_dtypes == {torch.float16} and not trace.leaves_autocast
    return Routing(normalized, follows_autocast, logits.dtype == torch.float32, shares.dtype == torch.float32)


@in_full_precision
def adds_adapters(lora: AnyModule) -> bool:
    """Whether a PEFT LoRA layer's own code adds exactly the adapters that `weights.adapters_of` lists."""

    def halves(seed: int) -> torch.nn.ModuleDict:
        """Small random stand-ins for `lora_A` or `lora_B`, one for each adapter."""
        stand_in = torch.nn.Linear(ROWS, ROWS, bias=False, device="meta")
        drawn = {name: _random(ROWS, ROWS, seed=i) for i, name in enumerate(lora.lora_A, seed)}
        return torch.nn.ModuleDict(
            {name: probe_copy(stand_in, _parameters={"weight": x, "bias": None}) for name, x in drawn.items()}
        )

    stand_ins = {"base_layer": torch.nn.Identity(), "lora_A": halves(1), "lora_B": halves(100)}
    clone, x = probe_copy(lora, _modules=lora._modules | stand_ins), _random(ROWS, ROWS)
    if weights.adapters_of(lora) is None or (adapters := weights.adapters_of(clone)) is None:
        return False
    expected = reference.linear(x, torch.eye(ROWS, device="cpu"), None, adapters, x.dtype)
    return _matches(clone.forward, [x], expected)


def _which(holds: Callable[[bool], bool]) -> bool | None:
    """The first of False and True for which `holds` is true, or None if it holds for neither."""
    return next(filter(holds, (False, True)), None)


@in_full_precision
def rotates_halves(apply_rope: Callable[..., Any], *, partly: bool) -> bool:
    """Whether `apply_rope` is `rotate_half` RoPE, on whole heads or, if `partly`, on their first channels."""
    q, k = (_random(ROWS, heads, 3, 16, seed=heads, spread=True) for heads in (4, 2))
    cos, sin = _random(2, ROWS, 3, 8 if partly else 16)
    return _matches(apply_rope, [q, k, cos, sin], reference.rope(q, cos, sin), reference.rope(k, cos, sin))


@in_full_precision
def expands_latents(expand_kv: Callable[..., Any]) -> bool:
    """Whether an MLA module's `expand_kv` has the layout that weight absorption assumes.

    `kv_b_proj` must give each head a key and then a value, and the shared RoPE key must end each head's key.
    """
    heads, rank, nope, rope, v_dim = 2, 8, 4, 2, 3
    latent, k_rope = _random(2, 1, 3, rank), _random(2, 1, 3, rope)
    weight = _random(heads * (nope + v_dim), rank)
    module = types.SimpleNamespace(
        kv_b_proj=lambda x: x @ weight.T, qk_nope_head_dim=nope, qk_rope_head_dim=rope, v_head_dim=v_dim
    )
    k, v = (latent @ weight.view(heads, -1, rank).mT).split([nope, v_dim], 3)
    keys = torch.cat([k, k_rope.expand(-1, heads, -1, -1)], 3)
    return _matches(functools.partial(expand_kv, module), [latent, k_rope], keys, v)

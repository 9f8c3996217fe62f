"""Forwards that run a hybrid model's recurrent layers (its mixers) on a paged cache's state slots.

A mixer's architecture is recognised by its children's names. The forwards here call its projections and its
norm as modules, so adapters and hooks on those still act. A mixer is replaced only if a probe shows that its
own code computes the same. Each forward takes packed tokens, [1, tokens, hidden], and returns that shape.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from transformers.cache_utils import Cache

from kvops.hf.layers import probes
from kvops.hf.layers.deferred import computed
from kvops.hf.layers.forwards import AnyModule, Forward
from kvops.hf.layers.survey import Survey
from kvops.hf.model.snapshot import is_stock
from kvops.hf.model.unsupported import Unsupported
from kvops.ops.attention.attention import DTYPES
from kvops.ops.recurrent.recurrent import MAX_KEY_DIM, MAX_WIDTH, Convolution, Rule, Scan

# Runs a convolution or a scan from the layer's cached state, updates that state, and returns the output.
Advance = Callable[[Convolution | Scan], torch.Tensor]


def _convolve(conv: AnyModule, x: torch.Tensor, advance: Advance, *, silu: bool) -> torch.Tensor:
    """The causal convolution, on its cached state. From [1, tokens, channels] to [tokens, channels]."""
    weight = conv.weight[:, 0].contiguous()
    if x.dtype not in DTYPES or not 2 <= weight.shape[1] <= MAX_WIDTH:
        raise Unsupported("its convolution is wider, or of another type, than kvops' kernel takes")
    return advance(Convolution(x[0], weight, None if conv.bias is None else conv.bias.to(weight.dtype), silu))


def _scan(scan: Scan, advance: Advance) -> torch.Tensor:
    """Runs a delta-rule or Mamba 2 scan through its cached state. Returns [tokens, heads, value_dim]."""
    if scan.k.shape[2] > MAX_KEY_DIM:
        raise Unsupported("its recurrent state is wider than kvops' kernel takes")
    return advance(scan._replace(dt=scan.dt.to(scan.v.dtype), beta=scan.beta.to(scan.v.dtype)))


def _delta_rule(
    layer: AnyModule,
    qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    advance: Advance,
    beta_scale: float = 1.0,
) -> torch.Tensor:
    """The core of a Gated DeltaNet layer: the convolution of `qkv`, and then the gated delta rule.

    `qkv` is [1, tokens, channels]. `a` (for the decay) and `b` (for beta) are [1, tokens, heads]. Returns
    [tokens * heads, value_dim].
    """
    widths = [layer.key_dim, layer.key_dim, layer.value_dim]
    q, k, v = _convolve(layer.conv1d, qkv, advance, silu=True).split(widths, 1)
    q = q.unflatten(1, (-1, layer.head_k_dim))
    k = k.unflatten(1, (-1, layer.head_k_dim))
    v = v.unflatten(1, (-1, layer.head_v_dim))
    parameters = layer.A_log, layer.dt_bias, layer.dt_bias
    return _scan(Scan(q, k, v, a[0], b[0], *parameters, Rule(True, beta_scale)), advance).flatten(0, 1)


def _qwen3_5(layer: AnyModule, x: torch.Tensor, advance: Advance) -> torch.Tensor:
    """Qwen3.5's Gated DeltaNet layer."""
    qkv, z, b, a = layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    y = _delta_rule(layer, qkv, a, b, advance)
    return layer.out_proj(layer.norm(y, z.reshape(y.shape)).view(*x.shape[:2], -1))


def _qwen3_next(layer: AnyModule, x: torch.Tensor, advance: Advance) -> torch.Tensor:
    """Qwen3-Next's Gated DeltaNet layer, whose q, k, v and z come interleaved from one projection."""
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    joined = torch.cat([each.flatten(2) for each in qkv], 2)
    y = _delta_rule(layer, joined, a.contiguous(), b.contiguous(), advance)
    return layer.out_proj(layer.norm(y, z.reshape(y.shape)).view(*x.shape[:2], -1))


def _olmo_hybrid(layer: AnyModule, x: torch.Tensor, advance: Advance) -> torch.Tensor:
    """OLMo Hybrid's Gated DeltaNet layer, whose beta may reach 2."""
    qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)
    b, a = layer.b_proj(x), layer.a_proj(x)
    y = _delta_rule(layer, qkv, a, b, advance, 2.0 if layer.allow_neg_eigval else 1.0)
    return layer.o_proj(layer.o_norm(y, layer.g_proj(x).reshape(y.shape)).view(*x.shape[:2], -1))


def _mamba2(layer: AnyModule, x: torch.Tensor, advance: Advance) -> torch.Tensor:
    """A Mamba 2 layer, as in Bamba and Falcon-H1. The scan's q, k and v are Mamba's C, B and x."""
    if hasattr(layer, "mup_vector"):  # Falcon-H1's multipliers
        projected = layer.in_proj(x * layer.ssm_in_multiplier)
        projected = (projected * layer.mup_vector).to(projected.dtype)
    else:
        projected = layer.in_proj(x)
    inner, keys = layer.intermediate_size, layer.n_groups * layer.ssm_state_size
    gate, mixed, dt = projected.split([inner, layer.conv_dim, layer.num_heads], 2)
    v, k, q = _convolve(layer.conv1d, mixed, advance, silu=True).split([inner, keys, keys], 1)
    q = q.unflatten(1, (layer.n_groups, -1))
    k = k.unflatten(1, (layer.n_groups, -1))
    v = v.unflatten(1, (layer.num_heads, -1))
    low, high = map(float, layer.time_step_limit)
    scan = Scan(q, k, v, dt[0], dt[0], layer.A_log, layer.dt_bias, layer.D, Rule(False, dt_limit=(low, high)))
    y = _scan(scan, advance).view(gate.shape)
    y = layer.norm(y, gate) if getattr(layer, "mamba_rms_norm", True) else y * torch.nn.functional.silu(gate)
    return layer.out_proj(y.to(x.dtype))


def _short_convolution(layer: AnyModule, x: torch.Tensor, advance: Advance) -> torch.Tensor:
    """LFM2's gated short convolution, which has no scan."""
    before, after, y = layer.in_proj(x).chunk(3, 2)
    return layer.out_proj(after * _convolve(layer.conv, before * y, advance, silu=False))


class Kind(NamedTuple):
    """One architecture of recurrent layer."""

    children: str  # the names that identify the architecture, with the convolution's first
    forward: Callable[[AnyModule, torch.Tensor, Advance], torch.Tensor]
    states: int = 2  # how many states the layer caches: the convolution's, and then the scan's if it has one
    keys_first: bool = True  # whether transformers stores a scan's state as [key_dim, value_dim]


_KINDS = (
    Kind("conv1d in_proj_qkv in_proj_z", _qwen3_5),
    Kind("conv1d in_proj_qkvz in_proj_ba", _qwen3_next),
    Kind("conv1d a_proj b_proj g_proj", _olmo_hybrid),
    Kind("conv1d in_proj out_proj", _mamba2, keys_first=False),
    Kind("conv in_proj out_proj", _short_convolution, states=1),
)


class Mixer(NamedTuple):
    """One recurrent layer of a model."""

    module: AnyModule
    kind: Kind
    state_index: int  # of the layer's first state, among all the recurrent states in the cache


def mixers_of(model: Module) -> Iterator[Mixer]:
    """The model's recurrent layers in order, recognised by their children's names alone.

    A layer listed here may still fail its probe in `mixer_forwards`. The paged cache then refuses the model.
    """
    state_index = 0
    for module in model.modules():
        kinds = _KINDS if module._modules and "layer_idx" in vars(module) else ()
        if kind := next((x for x in kinds if module._modules.keys() >= {*x.children.split()}), None):
            yield Mixer(module, kind, state_index)
            state_index += kind.states


def reads_padding(model: Module) -> bool:
    """Whether a mixer's projection has a bias, through which padding changes the recurrent state.

    Pages hold no padding, so such a model's padded batch would give other results there.
    """
    children = (child for mixer in mixers_of(model) for child in mixer.module.named_children())
    return any("proj" in name and getattr(x, "bias", None) is not None for name, x in children)


def mixer_forwards(model: Module, survey: Survey) -> dict[Module, Forward]:
    """A forward on the paged cache for each recurrent layer that is unpatched and passes its probe."""
    forwards: dict[Module, Forward] = {}
    for module, kind, state_index in mixers_of(model):
        conv = module._modules[kind.children.split()[0]]
        plain = all(type(x) is Parameter for x in (conv.weight, *module.parameters(recurse=False)))
        stock = "forward" not in vars(module) and (survey.all_stock or is_stock(type(module)))
        if plain and stock and survey.cached(probes.mixer_matches, module, kind.forward):
            forwards[module] = functools.partial(_paged_forward, kind, state_index)
    return forwards


def _paged_forward(
    kind: Kind, state_index: int, twin: Module, hidden_states: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """A recurrent layer's forward: finds the cache among the arguments, and runs `kind` on its states."""
    cache: Any = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache)), None)
    if cache is None or kwargs.get("attention_mask") is not None or len(x := computed(hidden_states)) != 1:
        raise Unsupported("the model gives its recurrent layers other inputs than its packed tokens")
    return kind.forward(twin, x, lambda op: cache.advance(state_index + isinstance(op, Scan), op))

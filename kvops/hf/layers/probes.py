"""Whether a module computes what a fused kernel does, found by running its own code on small CPU tensors.

Rows range from 1e-4 to 1e3 in size, so that another epsilon or a clamp shows.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from kvops import reference
from kvops.hf.layers import weights
from kvops.hf.layers.forwards import in_plain_torch
from kvops.hf.model import internals

ROWS = 8


@functools.cache
def _random(*shape: int, seed: int = 0, spread: bool = False) -> torch.Tensor:
    """Random inputs from a private generator, so that the user's seeded draws do not change."""
    options: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed), **options)
    return x * torch.logspace(-4, 3, shape[0], **options).view(-1, *[1] * (len(shape) - 1)) if spread else x


def _gives(function: Callable[..., Any], inputs: list[torch.Tensor], *expected: torch.Tensor) -> bool:
    """Whether `function(*inputs)` returns `expected` and leaves its inputs unchanged."""
    copies = [x.clone() for x in inputs]
    try:
        with torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):  # its dropout might draw
            result = function(*copies)
    except (TypeError, RuntimeError, ValueError, IndexError, AttributeError):
        return False  # it takes other arguments, or other shapes
    results = result if isinstance(result, tuple) else (result,)
    return (
        all(map(torch.equal, copies, inputs))
        and len(results) == len(expected)
        and all(map(_close, results, expected))
    )


def _close(actual: Any, expected: torch.Tensor, tolerance: float = 2e-6) -> bool:
    """Whether they agree to fp32's precision, relative to each row's largest element."""
    if not isinstance(actual, torch.Tensor):
        return False
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    return bool(((actual - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all())


def settings_of(module: Module) -> Any:
    """Modules that are equal in this need only one probe."""
    skipped = ("layer_idx", "config")
    settings = {
        name: x for name, x in vars(module).items() if not name.startswith("_") and name not in skipped
    }
    shapes = (x.shape for x in module._parameters.values() if x is not None)
    return type(module), repr(settings), *shapes, *map(type, module.children())


def norm_settings(module: Module) -> tuple[float, float] | None:
    """The epsilon of an RMSNorm and the offset that it adds to its weight, or None for any other module."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    width = len(module.get_parameter("weight"))
    x, weight = _random(ROWS, 1, width, spread=True), _random(width)
    on_cpu = _changed(module, _parameters={"weight": weight})
    for offset in (0.0, 1.0):
        if _gives(on_cpu.forward, [x], reference.rms_norm(x, weight, eps, offset)):
            return eps, offset
    return None


def gated_norm_settings(module: Module) -> tuple[float, int, bool] | None:
    """What `reference.gated_norm` takes after the weight, or None for any other module."""
    eps, width = getattr(module, "variance_epsilon", None), len(module.get_parameter("weight"))
    if not isinstance(eps, float) or len(inspect.signature(module.forward).parameters) != 2:
        return None
    x, gate, weight = _random(ROWS, 1, width, spread=True), _random(ROWS, 1, width, seed=1), _random(width)
    on_cpu = _changed(module, _parameters={"weight": weight})
    group = getattr(module, "group_size", width // getattr(module, "n_groups", 1))
    for gate_first in (False, True) if isinstance(group, int) and group and not width % group else ():
        if _gives(on_cpu.forward, [x, gate], reference.gated_norm(x, gate, weight, eps, group, gate_first)):
            return eps, group, gate_first
    return None


def mixes_alike(mixer: Module, forward: Callable[..., torch.Tensor]) -> bool:
    """Whether `forward(mixer, x, advance)` gives what a recurrent layer's own code gives for a prompt."""

    def from_zeros(operation: Any) -> torch.Tensor:
        return operation.with_torch(slice(None), torch.zeros(operation.format().shape, device="cpu"), True)

    small, x = _with_stand_ins(mixer), _random(1, ROWS, ROWS)
    try:
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            expected = in_plain_torch(type(mixer).forward)(small, x)
            return _close(forward(small, x, from_zeros), expected, 1e-4)
    except (TypeError, RuntimeError, ValueError, IndexError, AttributeError):
        return False


def _with_stand_ins(mixer: Module) -> Any:
    """A copy on the CPU with random weights, whose inputs are ROWS wide. Its children are not its concern."""

    def stand_in(seed: int, name: str, child: Any) -> Any:
        if name.startswith("conv"):
            weight, bias = _random(*child.weight.shape), _random(len(child.weight), seed=seed)
            return types.SimpleNamespace(weight=weight, bias=child.bias if child.bias is None else bias)
        if name in ("out_proj", "o_proj"):
            return lambda y: y
        if name.endswith("norm"):
            return lambda y, gate: (y + y.roll(1, -1)) * gate.cos()
        if "proj" in name:
            return lambda x: x @ _random(ROWS, child.out_features, seed=seed)
        return child.forward if not child._modules and not child._parameters else None

    small = copy.copy(mixer)
    vars(small).update(
        training=False,
        chunk_size=ROWS // 2,
        _modules={name: stand_in(i, name, child) for i, (name, child) in enumerate(mixer._modules.items())},
        _parameters={
            name: _random(*x.shape, seed=len(name)) for name, x in mixer.named_parameters(recurse=False)
        },
        _buffers={name: x.to("cpu", torch.float32) for name, x in mixer.named_buffers(recurse=False)},
    )
    return small


def is_gelu(activation: Module) -> bool | None:
    """False for SiLU, True for GELU in its tanh form, and None for anything else."""
    x = _random(ROWS, 64, spread=True)
    return _which(lambda gelu: _gives(activation.forward, [x], reference.gated(x, torch.ones_like(x), gelu)))


def _changed(module: Module, **attributes: Any) -> Any:
    small = copy.copy(module)
    vars(small).update(attributes)
    return small


def mlp_is_gelu(mlp: Module) -> bool | None:
    """`is_gelu` of the activation in `down_proj(activation(gate_proj(x)) * up_proj(x))`, if that is all."""
    x, gate, up, down = _random(ROWS, 1, 64, spread=True), *_random(3, 64)
    stand_ins: Any = {"gate_proj": gate.mul, "up_proj": up.mul, "down_proj": down.mul}
    others = [child for name, child in mlp.named_children() if name not in stand_ins]
    if mlp._parameters or mlp._buffers or any(child.state_dict() for child in others):
        return None
    small = _changed(mlp, _modules=mlp._modules | stand_ins)
    return _which(lambda gelu: _gives(small.forward, [x], down * reference.gated(x * gate, x * up, gelu)))


def experts_are_gelu(experts: Module) -> bool | None:
    """`is_gelu` of their activation, if the first half of what it gets gates the second."""
    x = _random(ROWS, 2 * getattr(experts, "intermediate_dim", 64), spread=True)
    activate = functools.partial(internals.activate_experts, experts)
    gate, up = x.chunk(2, 1)
    return _which(lambda gelu: _gives(activate, [x], reference.gated(gate, up, gelu)))


def router_normalizes(router: Any) -> bool | None:
    """Whether the top shares of a softmax that it returns sum to 1. None if it returns anything else."""
    parameters: Any = {name: x if x is None else _random(*x.shape) for name, x in router._parameters.items()}
    weight, small = parameters["weight"], _changed(router, _parameters=parameters)
    x = _random(ROWS, weight.shape[1], seed=1) / weight.shape[1] ** 0.5
    with torch.autocast("cpu", enabled=False):
        logits = torch.nn.functional.linear(x, weight, parameters.get("bias"))
    return _which(
        lambda scaled: _gives(small.forward, [x], logits, *reference.top_k(logits, router.top_k, scaled))
    )


def adds_adapters(lora: Any) -> bool:
    """Whether a LoRA layer's own code adds what `weights.adapters_of` says."""

    def halves(seed: int) -> torch.nn.ModuleDict:
        stand_in = torch.nn.Linear(ROWS, ROWS, bias=False, device="meta")
        drawn = {name: _random(ROWS, ROWS, seed=i) for i, name in enumerate(lora.lora_A, seed)}
        return torch.nn.ModuleDict(
            {name: _changed(stand_in, _parameters={"weight": x, "bias": None}) for name, x in drawn.items()}
        )

    stand_ins = {"base_layer": torch.nn.Identity(), "lora_A": halves(1), "lora_B": halves(100)}
    small, x = _changed(lora, _modules=lora._modules | stand_ins), _random(ROWS, ROWS)
    if weights.adapters_of(lora) is None or (adapters := weights.adapters_of(small)) is None:
        return False
    with torch.autocast("cpu", enabled=False):
        return _gives(
            small.forward, [x], reference.linear(x, torch.eye(ROWS, device="cpu"), None, adapters, x.dtype)
        )


def _which(holds: Callable[[bool], bool]) -> bool | None:
    return next(filter(holds, (False, True)), None)


def rotates_halves(apply_rope: Callable[..., Any], *, partly: bool) -> bool:
    """Whether it is RoPE of the `rotate_half` kind, on whole heads or, if `partly`, on their first part."""
    q, k = (_random(ROWS, heads, 3, 16, seed=heads, spread=True) for heads in (4, 2))
    cos, sin = _random(2, ROWS, 3, 8 if partly else 16)
    return _gives(apply_rope, [q, k, cos, sin], reference.rope(q, cos, sin), reference.rope(k, cos, sin))


def widens_latents(expand_kv: Callable[..., Any]) -> bool:
    """Whether `kv_b_proj` gives each head a key and then a value, and the shared RoPE part ends each key."""
    heads, rank, nope, rope, v_dim = 2, 8, 4, 2, 3
    latent, k_rope = _random(2, 1, 3, rank), _random(2, 1, 3, rope)
    weight = _random(heads * (nope + v_dim), rank)
    module = types.SimpleNamespace(
        kv_b_proj=lambda x: x @ weight.T, qk_nope_head_dim=nope, qk_rope_head_dim=rope, v_head_dim=v_dim
    )
    with torch.autocast("cpu", enabled=False):
        k, v = (latent @ weight.view(heads, -1, rank).mT).split([nope, v_dim], 3)
        keys = torch.cat([k, k_rope.expand(-1, heads, -1, -1)], 3)
        return _gives(functools.partial(expand_kv, module), [latent, k_rope], keys, v)

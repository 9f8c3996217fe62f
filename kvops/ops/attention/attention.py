"""`kvops.attention` over dense tensors, and the argument checks that the caches' `attend` share with it."""

import math
import numbers
from typing import Any, NamedTuple

import torch

from kvops.devices import backend
from kvops.formats.codec import codecs_for
from kvops.formats.descriptor import MAX_LENGTH
from kvops.formats.layout import Layout, Signature, signature
from kvops.ops import checks
from kvops.ops.attention import reference
from kvops.ops.attention.attention_plan import AttentionLaunch, Call, plan_attention
from kvops.ops.checks import Shaped, integer
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.forward_only import forward_only
from kvops.ops.library import check_inputs, define, direct

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INDICES = checks.INTEGERS[:5]  # the signed ones, and uint8
MAX_HEAD_DIM = 512
MAX_SCALE = 2.0**127  # scores are fp32, and in base 2
# A softcap below MIN_SOFTCAP is raised to it, since any cap that small makes all scores equal.
# From MAX_SOFTCAP on, no cap applies.
MIN_SOFTCAP, MAX_SOFTCAP = 2.0**-32, 2.0**64

WINDOW_HINT = "at least 1 (the size to the left, plus the query itself), or None for no window"

OptionalTensor = torch.Tensor | None


class Options(NamedTuple):
    """The checked arguments of `attention` and `paged_attention` that are no tensors."""

    window: int | None
    scale: float | None
    softcap: float | None
    causal: bool
    return_lse: bool


OPTIONS_SCHEMA = "SymInt? window, float? scale, float? softcap, bool causal, bool return_lse"


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    seq_lens: OptionalTensor = None,
    seq_starts: OptionalTensor = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: OptionalTensor = None,
    causal: bool = True,
    return_lse: bool = False,
) -> Any:
    """Causal attention with the queries as the last tokens. Forward only.

    In row `b`, query `i` of `Q` stands at `p = seq_lens[b] - Q + i` and sees the keys `j` with `seq_starts[b]
    <= j <= p` and `j > p - window`. A query that sees nothing gives 0.

    Args:
        q: `[batch, q_heads, queries, head_dim]`, in fp16, bf16 or fp32. `q_heads` is a multiple of
            `kv_heads`.
        k: `[batch, kv_heads, keys, head_dim]`, in the dtype of `q`.
        v: `[batch, kv_heads, keys, v_head_dim]`, in the dtype of `q`.
        seq_lens: integer `[batch]`, each row's number of keys. By default all of them.
        seq_starts: integer `[batch]`, each row's first key, as for left padding. By default 0.
        window: the size of the sliding window, which includes the query's own position.
        scale: the factor on scores, by default `head_dim ** -0.5`.
        softcap: maps a scaled score `s` to `softcap * tanh(s / softcap)`.
        sinks: `[q_heads]`, an extra logit for each head, which joins the softmax and has no value.
        causal: if False, each query sees all its row's keys, from `seq_starts` to `seq_lens`.
        return_lse: also return the natural log-sum-exp of each query's scores, for `merge_attention`.

    Returns:
        `[batch, q_heads, queries, v_head_dim]`, in the dtype of `q`. With `return_lse`, also fp32 `[batch,
        q_heads, queries]`.
    """
    options = check_options(window, scale, softcap, causal, return_lse)
    vectors = given(seq_lens=seq_lens, seq_starts=seq_starts, sinks=sinks)
    if direct(q, k, v, *vectors.values()):
        results = _run((q, k, v, seq_lens, seq_starts, sinks), options)
        return tuple(results) if return_lse else results[0]
    check_inputs(q=q, k=k, v=v, **vectors)
    _check(q, k, v, seq_lens, seq_starts, sinks)
    detached = None if sinks is None else sinks.detach()
    results = _operator(q.detach(), k.detach(), v.detach(), seq_lens, seq_starts, detached, *options)
    results = [forward_only(x, q, k, v, sinks) for x in results]
    return tuple(results) if return_lse else results[0]


def given(**tensors: OptionalTensor) -> dict[str, torch.Tensor]:
    """The optional tensor arguments that are not None, by name."""
    return {name: x for name, x in tensors.items() if x is not None}


def check_options(window: Any, scale: Any, softcap: Any, causal: Any, return_lse: Any) -> Options:
    """Check the arguments that are no tensors. Other libraries' values for "off" are told what ours is."""
    if isinstance(window, tuple | list):
        raise TypeError(f"window is {window}: expected one integer, of {WINDOW_HINT}")
    if window is not None:
        if (window := integer("window", window)) < 1:
            raise ValueError(f"window is {window}: expected {WINDOW_HINT}")
        if causal is False:
            raise ValueError(f"window is {window} and causal is False: a window looks back, so expected None")
    for name, flag in (("causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}: expected True or False")
    return Options(window, *check_scale_and_softcap(scale, softcap), causal, return_lse)


def check_scale_and_softcap(scale: Any, softcap: Any) -> tuple[float | None, float | None]:
    """Check both arguments, and return each as a float or None. `softcap` is brought into range."""
    for name, value in (("scale", scale), ("softcap", softcap)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, float | numbers.Real)):
            raise TypeError(f"{name} is {value!r}: expected a number or None")
    if scale is not None and not -MAX_SCALE < scale < MAX_SCALE:
        raise ValueError(f"scale is {scale}: expected a finite number, below 2**127 either way")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}: expected a positive, finite number, or None for no cap")
    softcap = None if softcap is None or softcap >= MAX_SOFTCAP else max(float(softcap), MIN_SOFTCAP)
    return None if scale is None else float(scale), softcap


def check_vector(
    name: str, vector: Shaped | None, size: int, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    """Raise unless the optional argument `vector` is None, or is [size] with one of `dtypes` on `device`."""
    if vector is not None:
        checks.check_device(name, vector, device)
        checks.check_dtype(name, vector.dtype, dtypes)
        checks.check_shape(name, vector, (size,))


def check_operands(
    q: Shaped, k: Shaped, v: Shaped, seq_lens: Shaped | None, seq_starts: Shaped | None, sinks: Shaped | None
) -> tuple[int, ...]:
    """Check the shapes and devices of attention's arguments, and return the result's shape.

    The dtypes of `k` and `v` are the caller's to check, since a cache may store them in another.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.check_four_axes(name, x)
        checks.check_device(name, x, k.device)
        if not 0 < x.shape[3] <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has head_dim {x.shape[3]}: attention expects 1 to {MAX_HEAD_DIM}")
        if x.shape[2] > MAX_LENGTH:
            raise ValueError(f"{name} has {x.shape[2]} tokens: expected at most {MAX_LENGTH}")
    checks.check_dtype("q", q.dtype, DTYPES)
    checks.check_same_except("v", v, k.shape, 3)
    batch, heads, queries, _ = q.shape
    checks.check_shape("q", q, (k.shape[0], heads, queries, k.shape[3]))
    if k.shape[1] == 0 or heads % k.shape[1] != 0:
        raise ValueError(f"q has {heads} heads: expected a multiple of the keys' {k.shape[1]}")
    check_vector("seq_lens", seq_lens, batch, INDICES, q.device)
    check_vector("seq_starts", seq_starts, batch, INDICES, q.device)
    check_vector("sinks", sinks, heads, checks.FLOATS, q.device)
    return batch, heads, queries, v.shape[3]


def latent_query_part(q: Layout, k: Layout, v: Layout) -> Layout:
    """The part of latent attention's `q` that multiplies `k`. Raises unless `q` is as wide as `k` and `v`."""
    checks.check_shape("q", q, (*q.shape[:3], k.shape[3] + v.shape[3]))
    if q.strides[3] != 1:
        raise ValueError("q's last axis is strided: latent attention expects it dense")
    return q.narrow(3, 0, k.shape[3])


def _check(q: Shaped, k: Shaped, v: Shaped, *vectors: Shaped | None) -> tuple[int, ...]:
    """`check_operands` for `kvops.attention`, where `k` and `v` must also have the dtype of `q`."""
    shape = check_operands(q, k, v, *vectors)
    checks.check_dtype("k", k.dtype, [q.dtype])
    checks.check_dtype("v", v.dtype, [q.dtype])
    return shape


def plan_checked(call: Call) -> tuple[Layout, AttentionLaunch | None]:
    """Plan a checked call: the result's layout, and a launch unless torch computes it or it is empty."""
    shape = (*call.q.shape[:3], call.operands.result_dim)
    result = Layout.dense(shape, call.q.dtype, call.q.device)
    return result, plan_attention(call) if result.numel and backend(result.device) != "torch" else None


def empty_lse(out: Layout) -> torch.Tensor:
    """A new tensor for the log-sum-exp of the result `out`."""
    return Layout.dense(out.shape[:-1], torch.float32, out.device).empty()


def fake_results(q: torch.Tensor, v: torch.Tensor, return_lse: bool) -> list[torch.Tensor]:
    """An attention operator's results, for tracing."""
    lse = [q.new_empty(q.shape[:-1], dtype=torch.float32)] if return_lse else []
    return [q.new_empty((*q.shape[:-1], v.shape[3])), *lse]


@cached_plan
def _plan(
    signatures: tuple[Signature | None, ...], options: Options
) -> tuple[Layout, AttentionLaunch | None]:
    """Check and plan a call, once for each set of `signatures`: q, k, v, seq_lens, seq_starts, sinks."""
    layouts: list[Any] = [each and Layout(*each) for each in signatures]
    _check(*layouts)
    q, k, v, seq_lens, seq_starts, sinks = layouts
    return plan_checked(Call(q, k, v, codecs_for(k, v), seq_lens, seq_starts, sinks, *options))


def _run(tensors: tuple[Any, ...], options: Options) -> list[torch.Tensor]:
    """The eager `attention`, which is also the body of its torch.compile operator."""
    result, launch = _plan(tuple([None if x is None else signature(x) for x in tensors]), options)
    lse = empty_lse(result) if options.return_lse else None
    if launch is None:
        q, k, v, seq_lens, seq_starts, sinks = tensors
        window, scale, softcap, causal, _ = options
        out = reference.attention(
            q, k, v, seq_lens, seq_starts, sinks, window, scale, softcap, None, causal, lse
        )
    else:
        out = result.empty()
        launch(*[0 if x is None else x.data_ptr() for x in (out, lse, *tensors)])
    return [out] if lse is None else [out, lse]


_operator = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? seq_lens, Tensor? seq_starts, Tensor? sinks, "
    f"{OPTIONS_SCHEMA}) -> Tensor[]",
    lambda *arguments: _run(arguments[:6], Options(*arguments[6:])),
    lambda q, k, v, *rest: fake_results(q, v, rest[-1]),
)

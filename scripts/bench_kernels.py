"""The kernels that have no script of their own, and shapes that the other scripts miss, in microseconds.

Useful values of --filter:
  ^linear     a decoder layer's four matmuls on Qwen3's shapes, beside cuBLAS
  ^recurrent  one layer of the delta rule (Qwen3.5-4B's heads), Mamba 2 (Nemotron-H-8B's) or a convolution
  ^latent     decode attention on a latent cache of 512 + 64, beside FlashInfer where it is installed
  ^cliff      copies and attention on chosen shapes that fill no tile, beside torch's best
  ^sweep      copies, sums and attention on random shapes with real models' heads, beside torch's best
"""

import argparse
import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from lib import harness, shape_sweep
from lib.cli import BarChart, Row, make_parser, report, select_cases
from lib.dense_peers import HAS_FLASHINFER, Peer, filled_cache, flashinfer_workspace, time_dense_peers
from lib.harness import BYTES_PER_SECOND, COLD_BYTES, DEVICE, FLOPS, GPU, check_close, cold_inputs, randn
from lib.op_cases import terabytes_a_second
from torch.nn import functional

from kvops.cache.access import attend_latent
from kvops.formats.recurrent import MAX_LAG, MAX_RUN
from kvops.ops.layers import linear
from kvops.ops.layers.linear import Linear, Types
from kvops.ops.layers.linear_tiles import beats_cublas
from kvops.ops.recurrent.recurrent import Convolution, Rule, Scan, from_zeros
from kvops.paged.engine_cache import EngineCache

# The widths of the hidden state, the queries, the keys and the MLP.
WIDTHS = {"0.6B": (1024, 2048, 1024, 3072), "8B": (4096, 4096, 1024, 12288)}
BF16_TYPES = Types(torch.bfloat16, torch.bfloat16)
# A recurrent layer's key heads, value heads, key_dim and value_dim.
HEADS = {"delta rule": (16, 32, 128, 128), "Mamba 2": (8, 128, 128, 64), "convolution": (16, 32, 128, 128)}
RECURRENT_STEPS = [(1, 1), (16, 1), (256, 1), (16, 5), (1, 1024), (16, 1024)]  # sequences, tokens for each
LATENT_SHAPES = [(32, 8192, 16), (32, 8192, 128), (1, 8192, 16), (128, 1024, 32)]  # batch, tokens and heads
RANK, ROPE_DIM, LATENT_PAGE, LATENT_SCALE = 512, 64, 64, 192**-0.5
RATIO = "x torch's time"


def layer_with_kvops(inputs: list[torch.Tensor], groups: list[list[Linear]]) -> list[torch.Tensor]:
    """A decoder layer's QKV, output, gated and down projections, each of its own input [tokens, width].

    Each result is [parts, tokens, width]: in a model, the next norm adds up a split-K matmul's parts.
    """
    qkv, (o,), (gate, up), (down,) = groups
    return [
        linear.project(inputs[0], qkv, BF16_TYPES)[-1][None],
        linear.project_split_k(inputs[1], o, BF16_TYPES),
        linear.project_gated(inputs[2], gate, up, BF16_TYPES, False)[None],
        linear.project_split_k(inputs[3], down, BF16_TYPES),
    ]


def layer_with_torch(inputs: list[torch.Tensor], groups: list[list[Any]]) -> list[torch.Tensor]:
    """`layer_with_kvops` as the stock model runs it, with a cuBLAS call for each weight and no parts."""
    qkv, (o,), (gate, up), (down,) = (
        [functional.linear(x, layer.weight) for layer in group]
        for x, group in zip(inputs, groups, strict=True)
    )
    return [qkv[-1], o, functional.silu(gate) * up, down]


def time_linear(widths: tuple[int, ...], tokens: int) -> Row:
    """Times a decoder layer's four matmuls. "chosen" is how many of the four kvops takes from cuBLAS."""
    hidden, queries, keys, mlp = widths if GPU else (32, 32, 16, 64)
    shapes = [(hidden, [queries, keys, keys]), (queries, [hidden]), (hidden, [mlp, mlp]), (mlp, [hidden])]
    inputs, weights = [randn(tokens, k) for k, _ in shapes], sum(k * sum(outputs) for k, outputs in shapes)

    def make_arguments() -> tuple[list[torch.Tensor], list[list[Linear]]]:
        return inputs, [[Linear(randn(n, k) / k**0.5) for n in outputs] for k, outputs in shapes]

    sets = cold_inputs(make_arguments, 2 * weights)
    for parts, expected in zip(layer_with_kvops(*sets[0]), layer_with_torch(*sets[0]), strict=True):
        check_close(parts.sum(0), expected, 0.01)
    return {
        "floor": 2e6 * weights * max(1 / BYTES_PER_SECOND, tokens / FLOPS),
        "kvops": harness.device_time(layer_with_kvops, sets),
        "torch": harness.device_time(layer_with_torch, sets),
        "chosen": sum(beats_cublas(tokens, [k * n for n in each], converted=False) for k, each in shapes),
    }


def recurrent_operation(kind: str, tokens: int) -> Convolution | Scan:
    """A layer of one of the kinds in HEADS, with random inputs for `tokens` packed tokens."""
    key_heads, heads, key_dim, value_dim = HEADS[kind] if GPU else (1, 2, 16, 16)
    x = randn(tokens, 2 * key_heads * key_dim + heads * value_dim)
    if kind == "convolution":
        return Convolution(x, randn(x.shape[1], 4), None, True)
    q, k, v = x.split([key_heads * key_dim] * 2 + [heads * value_dim], 1)
    by_head = q.unflatten(1, (key_heads, -1)), k.unflatten(1, (key_heads, -1)), v.unflatten(1, (heads, -1))
    parameters = randn(heads) - 2, randn(heads), randn(heads)
    return Scan(*by_head, randn(tokens, heads), randn(tokens, heads), *parameters, Rule(kind == "delta rule"))


def fla_peer(scan: Scan, rows: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """flash-linear-attention's delta rule, as a function of the states: [1 + rows, *one state's shape].

    For a prefill, the inputs are made contiguous and the gates are computed here, where neither is timed.
    """
    from vllm.third_party.flash_linear_attention import ops

    if len(scan.v) == rows:  # a decode step
        x = torch.cat([y.flatten(1) for y in scan[:3]], 1)
        slots = torch.arange(1, rows + 1, device=DEVICE).int()
        inputs = x, scan.dt, scan.beta, scan.a_log, scan.dt_bias, scan.k.shape[2] ** -0.5
        out = torch.empty_like(scan.v[:, None], memory_format=torch.contiguous_format)
        decode = ops.fused_recurrent_gated_delta_rule_packed_decode
        return lambda states: decode(*inputs, states, out, slots, True)[0]
    g = -scan.a_log.float().exp() * functional.softplus(scan.dt.float() + scan.dt_bias)
    dense = [y[None].contiguous() for y in (*scan[:3], g, scan.beta.float().sigmoid())]
    cu_seqlens = torch.arange(rows + 1, device=DEVICE).int() * (len(scan.v) // rows)
    options = {"cu_seqlens": cu_seqlens, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return lambda states: ops.chunk_gated_delta_rule(*dense, initial_state=states[1:], **options)[0]


def time_recurrent(kind: str, rows: int, tokens: int, fla: bool) -> Row:
    """Times one layer on `rows` sequences of `tokens` each, as the mean of so many steps that logs fill."""
    rows, tokens = (rows, tokens) if GPU else (min(rows, 2), min(tokens, 9))
    operation = recurrent_operation(kind, rows * tokens)
    format, keys = operation.format(), randn(1, 1, rows * tokens, 16)
    nbytes = rows * format.page_bytes
    # The cache gets many layers, each with states of its own, so that L2 is cold.
    layer_count = min(max(COLD_BYTES // (nbytes + operation.result().nbytes), 2), 128) if GPU else 1
    cache = EngineCache([None], keys.device, recurrent=layer_count)
    sequences = [cache.sequence() for _ in range(rows)]
    expected = from_zeros(operation, tokens)

    def check_first_row(result: torch.Tensor, peer: str) -> None:
        check_close(result.view(operation.result().shape)[:tokens], expected, 0.01, peer)

    with cache.step(sequences, tokens):
        cache.append(0, keys, keys)
        check_first_row([cache.advance(i, operation) for i in range(layer_count)][-1], "kvops")
    times = []
    # A step runs once, since again it would find its log folded. A log fills every MAX_LAG - 1 tokens.
    for _ in range(3 * (MAX_LAG - 1) if GPU and tokens <= MAX_RUN else 3):
        with cache.step(sequences, tokens):
            cache.append(0, keys, keys)
            sets = [(i, operation) for i in range(layer_count)]
            times.append(harness.once_device_time(cache.advance, sets))
    row = {"kvops": statistics.mean(times)}
    if fla and isinstance(operation, Scan) and operation.rule.delta:
        peer = fla_peer(operation, rows)
        shape = *operation.v.shape[1:], operation.k.shape[2]
        states = torch.zeros(layer_count, rows + 1, *shape, device=DEVICE)
        check_first_row(peer(states[0]), "fla")
        timer = harness.device_time if tokens == 1 else harness.eager_device_time
        row["fla"] = timer(peer, [[x] for x in states])
    if isinstance(operation, Scan) and tokens <= MAX_RUN:
        row["floor"] = 1e6 * rows * operation.format().starts()[1] / BYTES_PER_SECOND  # reads the matrices
    return row


def flashinfer_latent_peer(q: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor) -> Peer:
    """FlashInfer's MLA on pages in order. `q` is [batch, heads, 576], and the keys [batch, tokens, width]."""
    import flashinfer

    (batch, tokens, _), heads = latent.shape, q.shape[1]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(flashinfer_workspace(128))
    rows, pages = (torch.arange(n, device=DEVICE).int() for n in (batch + 1, batch * tokens // LATENT_PAGE))
    table = rows, rows * (tokens // LATENT_PAGE), pages, torch.full_like(rows[1:], tokens)
    wrapper.plan(*table, heads, RANK, ROPE_DIM, LATENT_PAGE, False, LATENT_SCALE, q.dtype, q.dtype)
    queries = [x.contiguous() for x in q.split([RANK, ROPE_DIM], 2)]
    paged = [x.reshape(-1, LATENT_PAGE, x.shape[2]) for x in (latent, k_rope)]
    return lambda *kv: wrapper.run(*queries, *kv)[:, :, None], lambda: tuple(x.clone() for x in paged)


def time_latent(batch: int, tokens: int, heads: int) -> Row:
    """Times a decode step of multi-head latent attention (MLA) on a bf16 KVCache."""
    batch, tokens = (batch, tokens) if GPU else (1, LATENT_PAGE)
    q = randn(batch, heads, RANK + ROPE_DIM)
    latent, k_rope = randn(batch, tokens, RANK), randn(batch, tokens, ROPE_DIM)
    scores = q.float() @ torch.cat([latent, k_rope], 2).float().mT * LATENT_SCALE
    attend = partial(attend_latent, scale=LATENT_SCALE)
    make_cache = partial(filled_cache, latent[:, None], k_rope[:, None], capacity=tokens)
    peers: dict[str, Peer] = {"kvops": (attend, lambda: (make_cache(), q[:, :, None], RANK))}
    if HAS_FLASHINFER:
        peers["FlashInfer"] = flashinfer_latent_peer(q, latent, k_rope)
    nbytes = latent.nbytes + k_rope.nbytes
    times = time_dense_peers(peers, scores.softmax(2) @ latent.float(), 0.01, nbytes)
    return {"floor": 1e6 * nbytes / BYTES_PER_SECOND} | times


def all_cases(args: argparse.Namespace) -> dict[str, Callable[[], Row]]:
    """Each case's name, and the function that checks and times it."""
    cases: dict[str, Callable[[], Row]] = {}
    for size, tokens in product(WIDTHS, (1, 16, 64, 128, 256, 2048)):
        cases[f"linear: {size} x {tokens}"] = partial(time_linear, WIDTHS[size], tokens)
    for kind, step in product(HEADS, RECURRENT_STEPS):
        cases["recurrent: {}, {} x {}".format(kind, *step)] = partial(time_recurrent, kind, *step, args.fla)
    for shape in LATENT_SHAPES:
        cases["latent: {} x {}, {} heads".format(*shape)] = partial(time_latent, *shape)
    return cases | shape_sweep.cliff_cases() | shape_sweep.random_cases(args.seed, args.shapes)


def sweep_summary(rows: list[Row]) -> Iterator[Row]:
    """A row for each family of the sweep's cases, on the ratios of kvops' time to torch's."""
    for family in ("copy", "sum", "decode", "prefill"):
        if ratios := [row[RATIO] for row in rows if re.match(rf"sweep \d+: {family}", row["case"])]:
            averages = {
                "median": statistics.median(ratios),
                "geometric mean": statistics.geometric_mean(ratios),
            }
            yield {"case": family, "shapes": len(ratios), **averages, "worst": max(ratios)}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--fla", action="store_true", help="also run vLLM's copy of flash-linear-attention")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--shapes", type=int, default=240, help="how many the sweep draws")
    args = parser.parse_args()
    ceiling = harness.copy_ceiling()
    selected = select_cases(all_cases(args), args.filter)
    rows: list[Row] = [{"case": name} | measure() for name, measure in selected]
    for row in rows:
        if "torch" in row:
            row[RATIO] = row["kvops"] / row["torch"]
        if "MiB" in row:
            row["% of ceiling"] = 100 * terabytes_a_second(row) / ceiling
    tables = {"kernels, microseconds": rows, f"the sweep, {RATIO}": list(sweep_summary(rows))}
    chart = BarChart(rows, ["kvops", "torch", "FlashInfer", "fla"], "microseconds", log_scale=True)
    report(args, tables, chart, {"copy ceiling, TB/s": ceiling, "seed": args.seed})


if __name__ == "__main__":
    main()

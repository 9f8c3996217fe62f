"""The recurrent kernels, on the heads of Qwen3.5-4B (the delta rule) and of Nemotron-H-8B (Mamba 2).

With --fla, flash-linear-attention's delta rule runs beside them, from the copy in vLLM. A decode's floor is a
device copy of the states that it reads and writes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from lib.harness import (
    COLD_BYTES,
    DEVICE,
    GPU,
    Row,
    bars,
    chosen,
    copy_ceiling,
    device_time,
    eager_device_time,
    parser,
    randn,
    report,
)
from torch.nn.functional import softplus

from kvops.ops.recurrent import Convolution, Rule, Scan
from kvops.paged import access, layers

# Key heads, heads, key_dim and value_dim.
HEADS = {"delta rule": (16, 32, 128, 128), "Mamba 2": (8, 128, 128, 64), "convolution": (16, 32, 128, 128)}
STEPS = [(1, 1), (16, 1), (256, 1), (1, 1024), (16, 1024)]  # sequences, and tokens for each


def operation_for(kind: str, tokens: int) -> Convolution | Scan:
    key_heads, heads, key_dim, value_dim = HEADS[kind] if GPU else (1, 2, 16, 16)
    x = randn(tokens, 2 * key_heads * key_dim + heads * value_dim)
    if kind == "convolution":
        return Convolution(x, randn(x.shape[1], 4), None, True)
    q, k, v = x.split([key_heads * key_dim] * 2 + [heads * value_dim], 1)
    by_head = q.unflatten(1, (key_heads, -1)), k.unflatten(1, (key_heads, -1)), v.unflatten(1, (heads, -1))
    parameters = randn(heads) - 2, randn(heads), randn(heads)
    return Scan(*by_head, randn(tokens, heads), randn(tokens, heads), *parameters, Rule(kind == "delta rule"))


def with_fla(scan: Scan, rows: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """It takes the states. A prompt's inputs are made dense and its gates computed beforehand, untimed."""
    from vllm.third_party.flash_linear_attention import ops

    if len(scan.v) == rows:
        x = torch.cat([y.flatten(1) for y in scan[:3]], 1)
        slots = torch.arange(1, rows + 1, device=DEVICE).int()
        inputs = x, scan.dt, scan.beta, scan.a_log, scan.dt_bias, scan.k.shape[2] ** -0.5
        out = torch.empty_like(scan.v[:, None], memory_format=torch.contiguous_format)
        return lambda states: ops.fused_recurrent_gated_delta_rule_packed_decode(
            *inputs, states, out, slots, True
        )[0]
    g = -scan.a_log.float().exp() * softplus(scan.dt.float() + scan.dt_bias)
    dense = [y[None].contiguous() for y in (*scan[:3], g, scan.beta.float().sigmoid())]
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    edges = torch.arange(rows + 1, device=DEVICE).int() * (len(scan.v) // rows)
    return lambda states: ops.chunk_gated_delta_rule(
        *dense, initial_state=states[1:], cu_seqlens=edges, **options
    )[0]


def measure(kind: str, rows: int, count: int, *, fla: bool, copy_speed: float) -> Row:
    operation = operation_for(kind, rows * count)
    format, keys = operation.format(), randn(1, 1, rows * count, 16)
    nbytes = rows * format.page_bytes
    copies = min(max(COLD_BYTES // (nbytes + operation.result().nbytes), 2), 128) if GPU else 1
    cache = access.new_cache([None], copies, keys.device, None)
    sequences, state = [cache.sequence() for _ in range(rows)], cache._state
    expected = operation.with_torch(slice(count), keys.new_zeros(format.shape, dtype=format.dtype))

    def check(result: torch.Tensor) -> None:
        error = (result.view(operation.result().shape)[:count] - expected).norm()
        assert error < 0.01 * expected.norm(), f"the {kind} disagrees with torch"

    for is_timed in (False, True):  # the second step starts from a state
        with cache.step(sequences, count):
            cache.append(0, keys, keys)
            results = [access.advance(cache, i, operation) for i in range(copies)]
            if is_timed:
                pieces = state.open_step("the benchmark").metadata[-1]
                time = device_time(layers.advance, [(layer, pieces, operation) for layer in state.layers[1:]])
            else:
                check(results[-1])
    row: Row = {"kvops, us": time}
    if fla and isinstance(operation, Scan) and operation.rule.delta:
        peer, states = with_fla(operation, rows), torch.zeros(copies, rows + 1, *format.shape, device=DEVICE)
        check(peer(states[0]))
        row["fla, us"] = (device_time if count == 1 else eager_device_time)(peer, [[x] for x in states])
    return row | ({"% of a copy's speed": 100 * 2 * nbytes / time / 1e6 / copy_speed} if count == 1 else {})


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--fla", action="store_true", help="run it too. It needs vLLM")
    args = options.parse_args()
    run = functools.partial(measure, fla=args.fla, copy_speed=(copy_speed := copy_ceiling()))
    cases = {f"{kind}, {rows} x {count}": (kind, rows, count) for kind in HEADS for rows, count in STEPS}
    table = [
        {"case": label, **run(kind, *((rows, count) if GPU else (min(rows, 2), min(count, 9))))}
        for label, (kind, rows, count) in chosen(cases, args.filter)
    ]

    def plot(figure: Any) -> None:
        label = "microseconds (sequences x tokens)"
        bars(figure, table, ["kvops, us", "fla, us"], label, lambda row, peer: row[peer]).set_xscale("log")

    report(args, {"one recurrent layer": table}, plot, {"a copy, TB/s": copy_speed})


if __name__ == "__main__":
    main()

"""KVCache.attend beside SDPA's flash and cuDNN back ends, and FlashInfer where it is installed.

32 query heads, 8 KV heads, head_dim 128, bf16. Each peer reads the layout that it is made for.
"""

import importlib.util
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from lib.harness import (
    DEVICE,
    GPU,
    Row,
    bars,
    chosen,
    device_time,
    parser,
    randn,
    report,
    rotation,
    token_bytes,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kvops

Q_HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
FP8 = torch.float8_e4m3fn
PEERS = ["flash", "cuDNN", "FlashInfer"]
DECODE = [(1, 1024), (1, 8192), (1, 32768), (1, 131072), (8, 8192), (64, 2048)]


class Case(NamedTuple):
    batch: int
    tokens: int
    queries: int = 1
    dtype: torch.dtype = torch.bfloat16
    capacity: int | None = None


CASES = {
    **{f"decode {batch} x {tokens}": Case(batch, tokens) for batch, tokens in DECODE},
    **{f"fp8 decode {batch} x {tokens}": Case(batch, tokens, dtype=FP8) for batch, tokens in DECODE},
    **{f"int8 decode {batch} x {tokens}": Case(batch, tokens, dtype=torch.int8) for batch, tokens in DECODE},
    "4 queries, 8 x 8192": Case(8, 8192, queries=4),
    "prefill 4 x 4096": Case(4, 4096, queries=4096),
    # Last: it frees tens of GiB, and that slows whatever is timed next.
    "1 x 1024 in a capacity of 131072": Case(1, 1024, capacity=131072),
}

# A peer is its call, and how its arguments are made from q, k and v.
Peer = tuple[Callable[..., torch.Tensor], Callable[..., tuple[Any, ...]]]


def kvops_peer(case: Case) -> Peer:
    def prepare(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[Any, ...]:
        cache = kvops.KVCache(capacity=case.capacity or case.tokens, dtype=case.dtype)
        cache.append(k, v)
        return cache, q

    return kvops.KVCache.attend, prepare


def sdpa_peer(backend: SDPBackend) -> Peer:
    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)

    return call, lambda q, k, v: (q, k.clone(), v.clone())


def flashinfer_peer(case: Case) -> Peer:
    import flashinfer

    pages, ints = case.tokens // PAGE, {"dtype": torch.int32, "device": DEVICE}
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=DEVICE)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "NHD", use_tensor_cores=True, backend="fa2"
    )
    table = torch.arange(case.batch + 1, **ints) * pages, torch.arange(case.batch * pages, **ints)  # type: ignore[call-overload]
    last_page = torch.full((case.batch,), PAGE, **ints)  # type: ignore[call-overload]
    wrapper.plan(
        *table, last_page, Q_HEADS, KV_HEADS, DIM, PAGE, q_data_type=torch.bfloat16, kv_data_type=case.dtype
    )

    def prepare(q: torch.Tensor, *kv: torch.Tensor) -> tuple[Any, ...]:
        return q[:, :, 0], tuple(
            x.transpose(1, 2).reshape(-1, PAGE, KV_HEADS, DIM).to(case.dtype) for x in kv
        )

    return lambda q, kv: wrapper.run(q, kv)[:, :, None], prepare


def last_queries(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The last query's result in fp32."""
    grouped = q[:, :, -1].float().unflatten(1, (KV_HEADS, -1))
    return ((grouped @ k.float().mT / DIM**0.5).softmax(-1) @ v.float()).flatten(1, 2)


def measure(name: str, case: Case) -> Row:
    if not GPU:
        case = Case(min(case.batch, 2), 64, min(case.queries, 64), case.dtype)
    peers = {"kvops": kvops_peer(case)}
    quantized = case.dtype.itemsize == 1
    if not quantized and case.queries in (1, case.tokens) and not case.capacity:
        peers["flash"] = sdpa_peer(SDPBackend.FLASH_ATTENTION)
        if GPU:
            peers["cuDNN"] = sdpa_peer(SDPBackend.CUDNN_ATTENTION)
    plain_decode = case.queries == 1 and not case.capacity and case.dtype != torch.int8
    if GPU and plain_decode and importlib.util.find_spec("flashinfer"):
        peers["FlashInfer"] = flashinfer_peer(case)

    q = randn(case.batch, Q_HEADS, case.queries, DIM)
    k, v = (randn(case.batch, KV_HEADS, case.tokens, DIM) for _ in range(2))
    expected = last_queries(q, k, v)
    nbytes = int(case.batch * case.tokens * token_bytes(KV_HEADS, DIM, case.dtype))
    row: Row = {"case": name, "MiB": nbytes / 2**20}
    for peer, (call, prepare) in peers.items():
        sets = rotation(partial(prepare, q, k, v), nbytes)
        error = (call(*sets[-1])[:, :, -1] - expected).norm() / expected.norm()
        assert error < (0.06 if quantized else 0.01), f"{peer} is wrong on {name}: {error}"
        row[peer] = device_time(call, sets)
        del sets
    if case.queries < case.tokens:
        row["TB/s"] = nbytes / row["kvops"] / 1e6
    if others := [row[peer] for peer in PEERS if peer in row]:
        row["x fastest peer"] = min(others) / row["kvops"]
    return row


def main() -> None:
    args = parser(__doc__).parse_args()
    rows = []
    for name, case in chosen(CASES, args.filter):
        rows.append(measure(name, case))
        if GPU:
            torch.cuda.empty_cache()
    decode = [row["x fastest peer"] for row in rows if row["case"].startswith("decode")]
    mean = {"decode, geometric mean x fastest peer": statistics.geometric_mean(decode)} if decode else {}

    def plot(figure: Any) -> None:
        bars(figure, rows, ["kvops", *PEERS], "microseconds", lambda row, peer: row[peer]).set_xscale("log")

    report(args, {"attention, microseconds": rows}, plot, mean)


if __name__ == "__main__":
    main()

"""KVCache.attend beside SDPA's flash and cuDNN back ends, and FlashInfer where it is installed.

32 query heads, 8 KV heads, head_dim 128, bf16. Each peer reads the layout that it is made for.
"""

import statistics
from functools import partial
from typing import Any, NamedTuple

import torch
from lib import dense_peers
from lib.cli import BarChart, Row, make_parser, report, select_cases
from lib.dense_peers import HAS_FLASHINFER, Peer, attention_tolerance, filled_cache, sdpa
from lib.harness import DEVICE, FP8, GPU, randn, token_bytes
from torch.nn.attention import SDPBackend

import kvops

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16
PEERS = ["flash", "cuDNN", "FlashInfer"]
DECODE = [(1, 1024), (1, 8192), (1, 32768), (1, 131072), (8, 8192), (64, 2048)]


class Case(NamedTuple):
    batch: int
    tokens: int
    queries: int = 1
    dtype: torch.dtype = torch.bfloat16  # of the stored keys and values
    capacity: int | None = None


CASES = {
    **{f"decode {batch} x {tokens}": Case(batch, tokens) for batch, tokens in DECODE},
    **{f"fp8 decode {batch} x {tokens}": Case(batch, tokens, dtype=FP8) for batch, tokens in DECODE},
    **{f"int8 decode {batch} x {tokens}": Case(batch, tokens, dtype=torch.int8) for batch, tokens in DECODE},
    "4 queries, 8 x 8192": Case(8, 8192, queries=4),
    "prefill 4 x 4096": Case(4, 4096, queries=4096),
    # This case is last because it frees tens of GiB, which slows whatever is timed next.
    "1 x 1024 in a capacity of 131072": Case(1, 1024, capacity=131072),
}


def flashinfer_peer(case: Case, q: torch.Tensor, *kv: torch.Tensor) -> Peer:
    """FlashInfer's decode, on pages in order. q, k and v are [batch, heads, tokens, head_dim]."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper as Wrapper

    wrapper = Wrapper(dense_peers.flashinfer_workspace(128), "NHD", use_tensor_cores=True, backend="fa2")
    pages_a_row = case.tokens // PAGE_SIZE
    rows, pages = (torch.arange(n, device=DEVICE).int() for n in (case.batch + 1, case.batch * pages_a_row))
    table = rows * pages_a_row, pages, torch.full_like(rows[1:], PAGE_SIZE)
    wrapper.plan(*table, Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, q_data_type=q.dtype, kv_data_type=case.dtype)

    def make_arguments() -> tuple[Any, ...]:
        paged = (x.transpose(1, 2).reshape(-1, PAGE_SIZE, KV_HEADS, HEAD_DIM).to(case.dtype) for x in kv)
        return q[:, :, 0], tuple(paged)

    return lambda q, kv: wrapper.run(q, kv)[:, :, None], make_arguments


def measure(case: Case) -> Row:
    """Checks and times kvops, and each peer that supports the case."""
    if not GPU:
        case = Case(min(case.batch, 2), 64, min(case.queries, 64), case.dtype)
    q = randn(case.batch, Q_HEADS, case.queries, HEAD_DIM)
    k, v = (randn(case.batch, KV_HEADS, case.tokens, HEAD_DIM) for _ in range(2))
    make_cache = partial(filled_cache, k, v, capacity=case.capacity or case.tokens, dtype=case.dtype)
    peers: dict[str, Peer] = {"kvops": (kvops.KVCache.attend, lambda: (make_cache(), q))}
    if case.dtype.itemsize > 1 and case.queries in (1, case.tokens) and not case.capacity:
        peers["flash"] = partial(sdpa, SDPBackend.FLASH_ATTENTION), lambda: (q, k.clone(), v.clone())
        if GPU:
            peers["cuDNN"] = partial(sdpa, SDPBackend.CUDNN_ATTENTION), lambda: (q, k.clone(), v.clone())
    if HAS_FLASHINFER and case.queries == 1 and not case.capacity and case.dtype != torch.int8:
        peers["FlashInfer"] = flashinfer_peer(case, q, k, v)

    expected = dense_peers.attend_in_fp32(q[:, :, -1], k, v)
    nbytes = int(case.batch * case.tokens * token_bytes(KV_HEADS, HEAD_DIM, case.dtype))
    row = {"MiB": nbytes / 2**20}
    row |= dense_peers.time_dense_peers(peers, expected, attention_tolerance(case.dtype), nbytes)
    if case.queries < case.tokens:
        row["TB/s"] = nbytes / row["kvops"] / 1e6
    if peer_times := [row[peer] for peer in PEERS if peer in row]:
        row["x fastest peer"] = min(peer_times) / row["kvops"]
    return row


def main() -> None:
    args = make_parser(__doc__).parse_args()
    rows: list[Row] = []
    for name, case in select_cases(CASES, args.filter):
        rows.append({"case": name} | measure(case))
        torch.cuda.empty_cache()
    decode = [row["x fastest peer"] for row in rows if row["case"].startswith("decode")]
    mean = {"decode, geometric mean x fastest peer": statistics.geometric_mean(decode)} if decode else {}
    chart = BarChart(rows, ["kvops", *PEERS], "microseconds", log_scale=True)
    report(args, {"attention, microseconds": rows}, chart, mean)


if __name__ == "__main__":
    main()

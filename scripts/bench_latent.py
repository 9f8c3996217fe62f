"""Decode attention over a bf16 latent cache of 512 + 64, beside FlashInfer where it is installed."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from lib.harness import DEVICE, GPU, Row, bars, chosen, device_time, parser, randn, report, rotation

import kvops
from kvops.cache.access import attend_latent

RANK, ROPE, PAGE, SCALE = 512, 64, 64, 192**-0.5
FLOOR_BYTES_PER_US = 3.0e6
CASES = {
    f"{batch} x {tokens}, {heads} heads": (batch, tokens, heads)
    for batch, tokens, heads in ((32, 8192, 16), (32, 8192, 128), (1, 8192, 16), (128, 1024, 32))
}

# A peer is its call, and what makes a set of its arguments.
Peer = tuple[Callable[..., torch.Tensor], Callable[[], tuple[Any, ...]]]


def kvops_peer(q: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor) -> Peer:
    def prepare() -> tuple[Any, ...]:
        cache = kvops.KVCache(capacity=latent.shape[1])
        cache.append(latent[:, None], k_rope[:, None])
        return (cache,)

    return lambda cache: attend_latent(cache, q[:, :, None], RANK, scale=SCALE)[:, :, 0], prepare


def flashinfer_peer(q: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor) -> Peer:
    import flashinfer

    (batch, tokens, _), heads = latent.shape, q.shape[1]
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=DEVICE)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
    rows, pages = (torch.arange(n, device=DEVICE).int() for n in (batch + 1, batch * tokens // PAGE))
    lengths = torch.full_like(rows[1:], tokens)
    wrapper.plan(
        rows, rows * (tokens // PAGE), pages, lengths, heads, RANK, ROPE, PAGE, False, SCALE, q.dtype, q.dtype
    )
    queries = [x.contiguous() for x in q.split([RANK, ROPE], 2)]
    return wrapper.run, lambda: (
        *queries,
        *(x.reshape(-1, PAGE, x.shape[2]).clone() for x in (latent, k_rope)),
    )


def measure(name: str, batch: int, tokens: int, heads: int) -> Row:
    batch, tokens = (batch, tokens) if GPU else (1, PAGE)
    q = randn(batch, heads, RANK + ROPE)
    latent = randn(batch, tokens, RANK)
    k_rope = randn(batch, tokens, ROPE)
    expected = (q.float() @ torch.cat([latent, k_rope], 2).float().mT * SCALE).softmax(2) @ latent.float()
    peers = {"kvops": kvops_peer(q, latent, k_rope)}
    if GPU and importlib.util.find_spec("flashinfer"):
        peers["FlashInfer"] = flashinfer_peer(q, latent, k_rope)
    nbytes = latent.nbytes + k_rope.nbytes
    row: Row = {"case": name, "floor": nbytes / FLOOR_BYTES_PER_US}
    for peer, (call, prepare) in peers.items():
        sets = rotation(prepare, nbytes)
        error = (call(*sets[-1]) - expected).norm() / expected.norm()
        assert error < 0.01, f"{peer} is wrong on {name}: {error}"
        row[peer] = device_time(call, sets)
    return row


def main() -> None:
    args = parser(__doc__).parse_args()
    rows = [measure(name, *case) for name, case in chosen(CASES, args.filter)]

    def plot(figure: Any) -> None:
        bars(figure, rows, ["kvops", "FlashInfer"], "microseconds", lambda row, peer: row[peer])

    report(args, {"latent attention, microseconds": rows}, plot)


if __name__ == "__main__":
    main()

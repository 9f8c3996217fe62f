"""What a cache and a small call cost the host, beside transformers' layers and torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lib.harness import DEVICE, GPU, Row, bars, chosen, parser, randn, report, wall_times
from transformers.cache_utils import DynamicLayer, StaticLayer

import kvops
from kvops.hf.cache import Layer

CALLS = 64 if GPU else 2


def update(tokens: int) -> Row:
    """One token of [1, 8, 1, 128] after `tokens`."""
    prompt, k, v = randn(1, 8, tokens, 128), randn(1, 8, 1, 128), randn(1, 8, 1, 128)
    cache, layer = kvops.KVCache(capacity=tokens + CALLS), Layer(kvops.KVCache(capacity=tokens + CALLS))
    dynamic, static = DynamicLayer(), StaticLayer(tokens + CALLS)
    peers: dict[str, Any] = {
        "kvops": cache,
        "kvops.hf": layer,
        "DynamicLayer": dynamic,
        "StaticLayer": static,
    }
    for peer in peers.values():
        peer.update(prompt, prompt)
        assert torch.equal(peer.update(k, v)[1][:, :, : tokens + 1], torch.cat([prompt, v], 2))

    def rewind() -> None:
        cache.truncate(tokens)
        layer.kv.truncate(tokens)
        dynamic.crop(tokens - dynamic.get_seq_length())
        static.cumulative_length.fill_(tokens)

    rewind()
    return wall_times(
        {name: partial(peer.update, k, v) for name, peer in peers.items()}, CALLS, between=rewind
    )


def small_call(ours: Callable[..., torch.Tensor], theirs: Callable[..., torch.Tensor]) -> Row:
    dst, x = randn(1, 8, 1, 128), randn(1, 8, 1, 128)
    torch.testing.assert_close(ours(dst, x), theirs(dst.clone(), x))
    peers = {
        "kvops": partial(ours, dst, x),
        "torch": partial(theirs, dst, x),
        "one copy_": partial(dst.copy_, x),
    }
    return wall_times(peers, CALLS)


def small_concat(count: int) -> Row:
    parts = [randn(1, 8, 1, 128) for _ in range(count)]
    assert torch.equal(kvops.concat(parts, 2), torch.cat(parts, 2))
    return wall_times(
        {"kvops": partial(kvops.concat, parts, 2), "torch": partial(torch.cat, parts, 2)}, CALLS
    )


def reorder(tokens: int) -> Row:
    """Keys and values of [8, 8, tokens, 128] each, with every row moved."""
    k, v, cache = randn(8, 8, tokens, 128), randn(8, 8, tokens, 128), kvops.KVCache()
    rows = torch.arange(8, device=DEVICE).roll(1)
    cache.append(k, v)
    cache.reorder(rows)
    assert cache.values is not None and torch.equal(cache.values, v.index_select(0, rows))
    peers: dict[str, Callable[[], Any]] = {
        "kvops": partial(cache.reorder, rows),
        "torch": lambda: (k.index_select(0, rows), v.index_select(0, rows)),
    }
    return wall_times(peers, 8 if GPU else 1, rounds=11)


CASES: dict[str, Callable[[], Row]] = {
    **{f"update at {tokens} tokens": partial(update, tokens) for tokens in ((128, 32768) if GPU else (128,))},
    "small copy": partial(small_call, kvops.copy, torch.Tensor.copy_),
    "small repeat_kv": partial(
        small_call, lambda _, x: kvops.repeat_kv(x, 4), lambda _, x: x.repeat_interleave(4, 1)
    ),
    "small sum": partial(small_call, lambda _, x: kvops.sum(x, 3), lambda _, x: x.sum(3)),
    **{f"concat of {count} tokens": partial(small_concat, count) for count in (32, 512)},
    **{
        f"beam reorder of {tokens} tokens": partial(reorder, tokens)
        for tokens in ((8192, 1024, 64, 4) if GPU else (4,))
    },
}


def main() -> None:
    args = parser(__doc__).parse_args()
    with torch.no_grad():
        rows = [{"case": name, **case()} for name, case in chosen(CASES, args.filter)]

    def plot(figure: Any) -> None:
        peers = ["kvops", "kvops.hf", "DynamicLayer", "StaticLayer", "torch", "one copy_"]
        bars(figure, rows, peers, "microseconds a call", lambda row, peer: row[peer]).set_xscale("log")

    report(args, {"microseconds a call, by the host's clock": rows}, plot)


if __name__ == "__main__":
    main()

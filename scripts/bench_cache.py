"""What a cache and a small call cost the host, beside transformers' layers and torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lib.cli import BarChart, Row, make_parser, report, select_cases
from lib.harness import DEVICE, GPU, randn, wall_times
from transformers.cache_utils import DynamicLayer, StaticLayer

import kvops
from kvops.hf.cache import Layer

CALLS = 64 if GPU else 2  # in each timed round
TOKEN = (1, 8, 1, 128)  # the shape of one token's keys


def time_update(tokens: int) -> Row:
    """Microseconds for each kind of cache to append one token after `tokens`."""
    prompt, k, v = randn(1, 8, tokens, 128), randn(*TOKEN), randn(*TOKEN)
    cache, layer = kvops.KVCache(capacity=tokens + CALLS), Layer(kvops.KVCache(capacity=tokens + CALLS))
    dynamic, static = DynamicLayer(), StaticLayer(tokens + CALLS)
    caches: dict[str, Any] = {
        "kvops": cache,
        "kvops.hf": layer,
        "DynamicLayer": dynamic,
        "StaticLayer": static,
    }
    for each in caches.values():
        each.update(prompt, prompt)
        assert torch.equal(each.update(k, v)[1][:, :, : tokens + 1], torch.cat([prompt, v], 2))

    def rewind() -> None:
        cache.truncate(tokens)
        layer.kv.truncate(tokens)
        dynamic.crop(tokens - dynamic.get_seq_length())
        static.cumulative_length.fill_(tokens)

    rewind()
    peers = {name: partial(each.update, k, v) for name, each in caches.items()}
    return wall_times(peers, CALLS, after_round=rewind)


def time_small_call(ours: Callable[..., torch.Tensor], theirs: Callable[..., torch.Tensor]) -> Row:
    """Microseconds for kvops' and torch's `function(dst, x)` on one token, beside a bare `copy_`."""
    dst, x = randn(*TOKEN), randn(*TOKEN)
    torch.testing.assert_close(ours(dst, x), theirs(dst.clone(), x))
    peers = {"kvops": partial(ours, dst, x), "torch": partial(theirs, dst, x)}
    return wall_times(peers | {"one copy_": partial(dst.copy_, x)}, CALLS)


def time_concat(count: int) -> Row:
    """Microseconds to concatenate `count` tensors of one token each."""
    parts = [randn(*TOKEN) for _ in range(count)]
    peers = {"kvops": partial(kvops.concat, parts, 2), "torch": partial(torch.cat, parts, 2)}
    assert torch.equal(peers["kvops"](), peers["torch"]())
    return wall_times(peers, CALLS)


def time_reorder(tokens: int) -> Row:
    """Microseconds for a beam reorder that moves every row of keys and values, [8, 8, tokens, 128] each."""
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
    **{f"update at {n} tokens": partial(time_update, n) for n in ((128, 32768) if GPU else (128,))},
    "small copy": partial(time_small_call, kvops.copy, torch.Tensor.copy_),
    "small repeat_kv": partial(
        time_small_call, lambda _, x: kvops.repeat_kv(x, 4), lambda _, x: x.repeat_interleave(4, 1)
    ),
    "small sum": partial(time_small_call, lambda _, x: kvops.sum(x, 3), lambda _, x: x.sum(3)),
    **{f"concat of {n} tokens": partial(time_concat, n) for n in (32, 512)},
    **{
        f"beam reorder of {n} tokens": partial(time_reorder, n)
        for n in ((8192, 1024, 64, 4) if GPU else (4,))
    },
}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    with torch.no_grad():
        rows = [{"case": name} | measure() for name, measure in select_cases(CASES, args.filter)]
    peers = ["kvops", "kvops.hf", "DynamicLayer", "StaticLayer", "torch", "one copy_"]
    chart = BarChart(rows, peers, "microseconds a call", log_scale=True)
    report(args, {"microseconds a call, by the host's clock": rows}, chart)


if __name__ == "__main__":
    main()

"""The checks of `stress.py` on replayed steps, against plain lists of tokens."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from harness import DEVICE, GPU
from stress_kernels import probe, same

import kvops


def replays(steps: int, seed: int, window: int | None) -> None:
    """A graphed step among growth, rollback and reorder, against a list of values for each row."""
    rng, cache, rows = random.Random(seed), kvops.KVCache(capacity=1, window=window), [[] for _ in range(4)]  # type: ignore[var-annotated]

    def fn(x: torch.Tensor) -> torch.Tensor:
        k, v = probe(x, 8, 128)
        cache.append(k, v)
        return cache.attend(k)[:, 7, 0, 127]

    step, greatest, results, expected = kvops.graphed(fn, cache), 0, [], []
    for x in torch.randint(100, (steps, 4, 1), generator=torch.Generator().manual_seed(seed)):
        results.append(step(x.to(DEVICE)))
        for row, value in zip(rows, x[:, 0].tolist(), strict=True):
            row.append(value)
        expected.append([sum(seen := row[-(window or 0) :]) / len(seen) for row in rows])
        greatest, action = max(greatest, len(rows[0])), rng.random()
        if action < 0.01:
            length = rng.randint(max(greatest - 64, 0), len(rows[0]))
            cache.truncate(length)
            rows = [row[:length] for row in rows]
        elif action < 0.02:
            order = rng.choices(range(4), k=4)
            cache.reorder(order)
            rows = [rows[i].copy() for i in order]
    torch.testing.assert_close(torch.stack(results).cpu(), torch.tensor(expected), rtol=1e-6, atol=0)
    same(cache.values[:, 0, :, 0].cpu(), torch.tensor(rows)[:, -(window or 0) :].float())  # type: ignore[index]


def two_threads(args: Any) -> None:
    def work(seed: int) -> None:
        with torch.cuda.stream(torch.cuda.Stream() if GPU else None):
            for round_ in range(4):
                replays(500 if GPU else 3, seed + round_, None)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (100, 200)))

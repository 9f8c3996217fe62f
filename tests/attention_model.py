"""Attention as its definition reads, to hold the kernel against."""

import math
from collections import defaultdict

import torch

# Of keys and of values: each way to cut a head into tiles.
PREFILL_WIDTHS = [(dim, dim) for dim in (16, 32, 64, 96, 128, 160, 192, 256)] + [
    (72, 100),
    (16, 128),
    (192, 128),
]


def scores_of(
    q, k, *, seq_lens=None, seq_starts=None, window=None, scale=None, softcap=None, sinks=None, causal=True
):
    """Each row's live keys as a slice, and its scores [heads, queries, live keys + 1], the sink's last."""
    batch, heads, queries, dim = q.shape
    for b in range(batch):
        length = k.shape[2] if seq_lens is None else int(seq_lens[b])
        start = max(
            0 if seq_starts is None else int(seq_starts[b]), length - queries - (window or length) + 1, 0
        )
        live = slice(min(start, length), length)
        keys = k[b, :, live].to(q.dtype).repeat_interleave(heads // k.shape[1], 0)
        position = torch.arange(length - queries, length, device=q.device)[:, None]
        key = torch.arange(live.start, length, device=q.device)
        seen = ((key <= position) | (not causal)) & (key > position - (window or math.inf))
        scores = q[b] @ keys.mT * (dim**-0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        sink = q.new_full((heads,), -math.inf) if sinks is None else sinks.to(q.dtype)
        sink = sink.view(-1, 1, 1).expand(-1, queries, 1)
        yield live, torch.cat([scores.masked_fill(~seen, -math.inf), sink], -1)


def definition(q, k, v, **options):
    """Row by row over just the live keys, in q's dtype: what eager torch attention does."""
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    for b, (live, scores) in enumerate(scores_of(q, k, **options)):
        values = v[b, :, live].to(q.dtype).repeat_interleave(q.shape[1] // k.shape[1], 0)
        out[b] = scores.softmax(-1).nan_to_num(0)[..., :-1] @ values
    return out


def log_sum_exp(q, k, **options):
    return torch.stack([scores.logsumexp(-1) for _, scores in scores_of(q.double(), k, **options)]).float()


class Errors:
    """Against float64, the worst error is at most twice torch's in the same dtype, or one rounding.

    On a few outputs torch's error is partly luck: held against itself case by case, torch fails this.
    So its error is taken over equivalent orders of its operations, and a property test pools its cases.
    Each case also has a wider bound of its own, so that an easy one cannot hide behind a hard one.
    """

    def __init__(self):
        self.ours, self.torchs = defaultdict(float), defaultdict(float)

    def add(self, result, q, k, v, **options):
        exact = definition(q.double(), k, v, **options)
        assert (result.shape, result.dtype) == (exact.shape, q.dtype) and result.isfinite().all()
        scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
        by_torch = [
            definition(q, k, v, **options),
            definition(q.flip(3), k.flip(3), v, **options),
            definition(q * scale, k, v, **options | {"scale": 1}),
        ]
        size = exact.abs().max().item() or 1e-300
        ours, *torchs = ((x - exact).abs().max().item() / size for x in (result, *by_torch))
        roundings = 16 if q.dtype == torch.float32 else 2  # in 16 bits, sums are still in fp32
        assert ours <= max(4 * max(torchs), roundings * torch.finfo(q.dtype).eps), (ours, torchs)
        self.ours[q.dtype] = max(self.ours[q.dtype], ours)
        self.torchs[q.dtype] = max(self.torchs[q.dtype], *torchs)

    def check(self):
        assert self.ours
        for dtype, error in self.ours.items():
            assert error <= max(2 * self.torchs[dtype], torch.finfo(dtype).eps), (error, self.torchs[dtype])


def check_attention(result, q, k, v, **options):
    errors = Errors()
    errors.add(result, q, k, v, **options)
    errors.check()

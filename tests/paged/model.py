"""A PagedCache beside plain lists of tokens, whose keys and values follow from the tokens before them."""

from itertools import accumulate, pairwise, product
from weakref import WeakKeyDictionary

import torch

import kvops
from tests.attention_model import Errors, definition
from tests.helpers import (
    DEVICE,
    EIGHT_BITS,
    INT4,
    as_stored,
    assert_same_bits,
    in_4_bits,
    probe,
    randn,
    random_keys,
)

PAGE = kvops.formats.pages.PAGE_SIZE
STATES = 2003


def check_integrity(cache):
    """Also fills the free pages with NaN."""
    state = cache._state.on_host("a test")
    state.prefixes.check()
    for t, pool in enumerate(state.pools):
        state.budget.host.wait_for(t, [pool.table._free])
        for layer in pool.layers:
            assert len(layer.buffer.tensor) >= pool.table.capacity
            layer.buffer.tensor[pool.table._free] = 0xFF


def probe_step(cache, sequences, counts, **options):
    """For each query of layer 0, the mean of the positions that it sees."""
    with cache.step(sequences, counts, **options):
        k = probe(0, len(cache.positions))[0]
        for layer in range(len(cache._v_dims)):
            cache.append(layer, k, cache.positions.view(1, 1, -1, 1).float().expand_as(k))
        result = cache.attend(0, k)
    check_integrity(cache)
    return result[0, 0, :, 0].tolist()


class Model:
    """`layers` are (window, query heads, KV heads, K's head_dim, V's)."""

    def __init__(
        self, layers=((None, 4, 2, 16, 16),), dtype=None, given=torch.float32, graphs=False, **options
    ):
        self.layers, self.dtype, self.given = layers, dtype, given
        self.cache = kvops.PagedCache(
            len(layers), window=[layer[0] for layer in layers], dtype=dtype, **options
        )
        self.vectors = [
            [random_keys(1, heads, STATES, dim, dtype=given) for dim in dims] for _, _, heads, *dims in layers
        ]
        self.tokens, self.errors = {}, Errors()
        self.forward = kvops.graphed(self._forward, self.cache) if graphs else self._forward

    def sequence(self, tokens=None):
        sequence = self.cache.sequence(tokens)
        assert sequence.length < max(len(tokens or ()), 1)
        self.tokens[sequence] = list(tokens or ())[: sequence.length]
        return sequence

    def filled(self, tokens):
        sequence = self.sequence(tokens)
        self.step({sequence: tokens[sequence.length :]}, attend=False)
        return sequence

    def fork(self, sequence):
        child = sequence.fork()
        self.tokens[child] = list(self.tokens[sequence])
        return child

    def truncate(self, sequence, length):
        sequence.truncate(length)
        del self.tokens[sequence][length:]

    def free(self, sequence):
        sequence.free()
        del self.tokens[sequence]

    def inputs(self, tokens, layer):
        states = list(accumulate(tokens, lambda state, token: (state * 31 + token + 1) % STATES, initial=0))
        return [x[:, :, states[1:]] for x in self.vectors[layer]]

    def stored(self, sequence, layer):
        return as_stored(*self.inputs(self.tokens[sequence], layer), self.dtype)

    def attended(self, sequence, layer):
        """What the queries of the sequence's last step saw."""
        return self.stored(sequence, layer)

    def committed(self, new):
        for sequence, tokens in new.items():
            self.tokens[sequence] = self.tokens[sequence] + list(tokens)

    def _forward(self, *qkv):
        results = []
        for layer in range(len(self.layers)):
            self.cache.append(layer, *qkv[3 * layer + 1 : 3 * layer + 3])
            results.append(self.cache.attend(layer, qkv[3 * layer]))
        return self.cache.positions, *results

    def step(self, new, pad_to=None, attend=True, fail=None):
        """`new` has each sequence's new tokens. `fail` is raised once the layers have run."""
        counts = [len(tokens) for tokens in new.values()]
        after = [self.tokens[sequence] + list(tokens) for sequence, tokens in new.items()]
        with self.cache.step(new, counts, pad_to=pad_to):
            total, qkv = len(self.cache.positions), []
            for layer, (_, q_heads, _, k_dim, _) in enumerate(self.layers):
                qkv.append(randn(1, q_heads, total, k_dim, dtype=self.given))
                pieces = [self.inputs(tokens, layer) for tokens in after]
                for side, x in enumerate(self.vectors[layer]):
                    padding = x[:, :, :1].expand(-1, -1, total - sum(counts), -1) * torch.nan
                    qkv.append(
                        torch.cat(
                            [each[side][:, :, s.length :] for each, s in zip(pieces, new, strict=True)]
                            + [padding],
                            2,
                        )
                    )
            if attend:
                positions, *results = self.forward(*qkv)
            else:
                for layer in range(len(self.layers)):
                    self.cache.append(layer, *qkv[3 * layer + 1 : 3 * layer + 3])
            if fail:
                raise fail
        self.committed(new)
        if attend:
            expected = [
                p
                for tokens, count in zip(after, counts, strict=True)
                for p in range(len(tokens) - count, len(tokens))
            ]
            assert (positions.dtype, positions.device) == (torch.int64, DEVICE)
            assert positions.tolist() == expected + [0] * (total - len(expected))
            self._check_results(results, qkv[::3], new, counts)

    def _check_results(self, results, queries, sequences, counts):
        for layer, (result, q) in enumerate(zip(results, queries, strict=True)):
            assert not result[:, :, sum(counts) :].any()
            for each, (first, last) in zip(sequences, pairwise(accumulate(counts, initial=0)), strict=True):
                if first < last:
                    own = result[:, :, first:last], q[:, :, first:last]
                    stored, window = self.attended(each, layer), self.layers[layer][0]
                    self.errors.add(*own, *stored, window=window)
                    # On one query torch's own error is mostly luck, so it is also taken on a few more.
                    more = randn(1, q.shape[1], min(each.length, 8), q.shape[3], dtype=q.dtype)
                    self.errors.add(definition(more, *stored, window=window), more, *stored, window=window)

    def check(self):
        """Every sequence holds its tokens, bit for bit."""
        check_integrity(self.cache)
        for sequence, tokens in self.tokens.items():
            assert sequence.length == len(tokens)
            for layer, (window, *_) in enumerate(self.layers if tokens else ()):
                for actual, whole in zip(sequence.read(layer), self.stored(sequence, layer), strict=True):
                    read_dtype = whole.to(self.given) if self.dtype in EIGHT_BITS else whole
                    assert_same_bits(actual, read_dtype[:, :, -(window or 2**30) :])
        if self.errors.ours:
            self.errors.check()


class FourBitModel(Model):
    """What 4-bit pages hold depends on a sequence's history, so each has its own copy, by layer and side."""

    def __init__(self, layers=((None, 4, 2, 16, 16),), dtype=INT4, **options):
        super().__init__(layers, dtype, **options)
        self.held, self.seen, self.rounded = (WeakKeyDictionary() for _ in range(3))

    def sequence(self, tokens=None):
        """Which of a prefix's pages are rounded is the cache's choice. They are near the inputs, at least."""
        sequence = super().sequence(tokens)
        self.held[sequence] = [self.inputs(self.tokens[sequence], i) for i in range(len(self.layers))]
        self.rounded[sequence] = count = len(sequence._rows[1].pages)
        assert count >= (sequence.length - 1) // PAGE - 2
        for layer, (window, *_) in enumerate(self.layers if sequence.length else ()):
            for x, read in zip(self.held[sequence][layer], sequence.read(layer), strict=True):
                if window is None:
                    assert (x - read).abs().max() < (x.max() - x.min()) / 10
                    assert torch.equal(x[:, :, :PAGE], read[:, :, :PAGE])
                    x.copy_(read)
        return sequence

    def fork(self, sequence):
        child = super().fork(sequence)
        self.held[child], self.rounded[child] = self.held[sequence], self.rounded[sequence]
        return child

    def truncate(self, sequence, length):
        super().truncate(sequence, length)
        self.held[sequence] = [[x[:, :, :length] for x in sides] for sides in self.held[sequence]]
        self.rounded[sequence] = min(self.rounded[sequence], max((length - 1) // PAGE, 0))

    def stored(self, sequence, layer):
        return self.held[sequence][layer]

    def attended(self, sequence, layer):
        return self.seen[sequence][layer]

    def committed(self, new):
        super().committed(new)
        for sequence in (sequence for sequence, tokens in new.items() if tokens):
            before, seen, held = sequence.length - len(new[sequence]), [], []
            first = 1 + min(self.rounded[sequence], max(before // PAGE - 1, 0))  # a written page is widened
            leaving = range(first, (sequence.length - 1) // PAGE - 1)
            for layer, (window, *_) in enumerate(self.layers):
                sides = zip(
                    self.held[sequence][layer], self.inputs(self.tokens[sequence], layer), strict=True
                )
                seen.append([torch.cat([old, x[:, :, before:]], 2) for old, x in sides])
                held.append([x.clone() for x in seen[-1]])
                for page, side in product(leaving if window is None else (), (0, 1)):
                    x = held[-1][side].narrow(2, page * PAGE, PAGE)
                    x.copy_(in_4_bits(x, 2 + side))
            self.seen[sequence], self.held[sequence] = seen, held
            self.rounded[sequence] = first - 1 + len(leaving)

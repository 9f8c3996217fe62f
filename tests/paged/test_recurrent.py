"""Recurrent state on slots, against each sequence's whole history through torch's operations in fp64."""

import math
import random
from array import array

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import kvops
from kvops.ops.recurrent.recurrent import Convolution, Rule, Scan
from kvops.paged.engine_cache import EngineCache
from tests.helpers import DEVICE, examples, mostly_slow, randn
from tests.paged.model import check_integrity

DELTA, MAMBA = Rule(True, 2.0), Rule(False)
NAN = 50  # the token whose inputs are NaN


class Layer:
    """A convolution and a scan after an attention layer, whose inputs follow from token ids."""

    def __init__(self, rule=DELTA, dims=(1, 2, 16, 16), dtype=torch.float32, width=4, graphs=False, shift=0):
        self.rule, self.dims, self.dtype, self.shift = rule, dims, dtype, shift
        key_heads, heads, key_dim, value_dim = dims
        self.sizes = [key_heads * key_dim] * 2 + [heads * value_dim, heads, heads]
        self.table = randn(NAN + 1, sum(self.sizes) + shift, dtype=dtype)
        self.table[NAN] = math.nan
        self.weight, self.bias = randn(sum(self.sizes[:3]), width), randn(sum(self.sizes[:3]))
        self.parameters = randn(heads) - 2, randn(heads, dtype=dtype), randn(heads, dtype=dtype)
        self.cache, self.tokens = EngineCache([None], DEVICE, recurrent=2), {}
        self.forward = kvops.graphed(self._forward, self.cache) if graphs else self._forward

    def operands(self, x):
        q, k, v, dt, beta = x.split(self.sizes, 1)
        return (
            *(
                y.unflatten(1, (heads, -1))
                for y, heads in zip((q, k, v), self.dims[:1] + self.dims[:2], strict=True)
            ),
            dt,
            beta,
        )

    def _forward(self, ids):
        x = self.table[ids][:, self.shift :]
        self.cache.append(0, *[x[None, None, :, :16]] * 2)
        convolution = Convolution(
            x[:, : len(self.weight)],
            self.weight,
            self.bias if self.rule is MAMBA else None,
            self.rule is DELTA,
        )
        scan = Scan(*self.operands(x), *self.parameters, self.rule)
        return self.cache.advance(0, convolution), self.cache.advance(1, scan)

    def exact(self, tokens):
        x = self.table[tokens][:, self.shift :].double().cpu()
        weight, bias, a_log, dt_bias, skip = (
            y.double().cpu() for y in (self.weight, self.bias, *self.parameters)
        )
        inputs = functional.pad(x[:, : len(weight)].T, (weight.shape[1] - 1, 0))
        convolved = functional.conv1d(
            inputs, weight[:, None], bias if self.rule is MAMBA else None, groups=len(weight)
        ).T
        q, k, v, dt, beta = self.operands(x)
        q, k = (y.repeat_interleave(self.dims[1] // self.dims[0], 1) for y in (q, k))
        dt = functional.softplus(dt + dt_bias).clamp(*self.rule.dt_limit)
        if self.rule.delta:
            q, k = (y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt() for y in (q, k))
            q = q / math.sqrt(q.shape[2])
        state, results = q.new_zeros(*k.shape[1:], v.shape[2]), []
        for i in range(len(tokens)):
            state = state * (-a_log.exp() * dt[i]).exp()[:, None, None]
            error = v[i] - torch.einsum("hk,hkv->hv", k[i], state)
            written = (
                self.rule.beta_scale * beta[i, :, None].sigmoid() * error
                if self.rule.delta
                else dt[i, :, None] * v[i]
            )
            state = state + torch.einsum("hk,hv->hkv", k[i], written)
            results.append(
                torch.einsum("hk,hkv->hv", q[i], state) + (0 if self.rule.delta else skip[:, None] * v[i])
            )
        return functional.silu(convolved) if self.rule is DELTA else convolved, torch.stack(results)

    def sequence(self, tokens=()):
        sequence = self.cache.sequence(tokens)
        self.tokens[sequence] = list(tokens[: sequence.length])
        return sequence

    def fork(self, sequence):
        self.tokens[fork := sequence.fork()] = self.tokens[sequence][:]
        return fork

    def truncate(self, sequence, length):
        sequence.truncate(length)
        del self.tokens[sequence][length:]

    def checkpoint(self, sequence):
        self.cache.remember_exactly(sequence, array("q", self.tokens[sequence]))

    def step(self, new, pad_to=None, fail=False):
        ids = [token for tokens in new.values() for token in tokens]
        with self.cache.step(new, list(map(len, new.values())), pad_to=pad_to):
            results = self.forward(torch.tensor(ids + [0] * (-len(ids) % (pad_to or 1)), device=DEVICE))
            if fail:
                raise KeyboardInterrupt
        check_integrity(self.cache)
        assert all(result.isfinite().all() and result.dtype == self.dtype for result in results)
        first = 0
        for sequence, tokens in new.items():
            self.tokens[sequence] += tokens
            for result, exact in zip(results, self.exact(self.tokens[sequence]), strict=True):
                error = result[first : first + len(tokens)].cpu() - exact[-len(tokens) :]
                # In bf16 a chunk rounds the state, its matrices and what it writes, before the result.
                assert error.abs().max() <= max(2 * torch.finfo(self.dtype).eps, 1e-5) * exact.abs().max()
            first += len(tokens)


def ids(count, seed=0):
    return random.Random(f"{count} {seed}").choices(range(50), k=count)


def check_mixed_steps(layer, lengths=(1, 2, 70, 17)):
    sequences = [layer.sequence() for _ in lengths]
    layer.step({each: ids(count) for each, count in zip(sequences, lengths, strict=True)})
    sequences.append(layer.fork(sequences[2]))
    layer.step({each: ids(count, 1) for each, count in zip(sequences, (3, 1, 1, 65, 2), strict=True)})
    layer.step({each: [i] for i, each in enumerate(sequences[::-1])}, pad_to=6)


@pytest.mark.parametrize("rule", [DELTA, MAMBA], ids=["delta", "mamba"])
@pytest.mark.parametrize("dtype", mostly_slow([torch.float32, torch.bfloat16, torch.float16], 2), ids=str)
@pytest.mark.slow_on_small_tiles
def test_prompts_and_decodes_in_one_step(every_backend, rule, dtype):
    check_mixed_steps(Layer(rule, dtype=dtype))


def test_prompts_and_decodes_with_beta_below_one(on_kernels):
    check_mixed_steps(Layer(Rule(True), dtype=torch.bfloat16))


@pytest.mark.slow
@settings(max_examples=examples(6))
@given(
    st.sampled_from([DELTA, MAMBA]),
    st.sampled_from([(1, 1, 5, 7), (2, 2, 24, 48), (1, 3, 16, 20)]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([2, 3, 5, 16]),
    st.sampled_from([0, 1]),
)
def test_any_shape(every_backend, rule, dims, dtype, width, shift):
    check_mixed_steps(Layer(rule, dims, dtype, width, shift=shift))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("rule", "dims"),
    [
        (Rule(True), (2, 4, 128, 128)),
        (DELTA, (2, 4, 128, 128)),
        (DELTA, (2, 2, 96, 192)),
        (MAMBA, (2, 8, 128, 64)),
        (MAMBA, (1, 8, 256, 128)),
    ],
)
def test_real_models_heads(on_kernels, rule, dims, dtype):
    check_mixed_steps(Layer(rule, dims, dtype), (1, 64, 333, 129))


def test_every_token_keeps_dt_within_its_limits(both_backends):
    check_mixed_steps(Layer(Rule(False, dt_limit=(0.5, 0.9))))


def test_a_graph_follows_its_slots_as_they_grow_and_move(on_kernels, launches):
    layer = Layer(graphs=True)
    sequences = [layer.sequence()]
    for step in range(6):
        if step == 2:
            assert {"convolve", "scan_run"} <= set(launches)
            launches.clear()
        if step == 4:
            sequences.pop(0).free()
            layer.cache.release()
        layer.step({each: [step + i] for i, each in enumerate(sequences)}, pad_to=4)
        sequences += [layer.fork(sequences[0])] * (len(sequences) < 4)
    assert "scan_run" not in launches


def test_a_match_backs_off_to_a_checkpoint(use_backend):
    use_backend("torch")
    layer, text = Layer(), ids(120)
    first = layer.sequence()
    for start, stop in ((0, 32), (32, 75)):
        layer.step({first: text[start:stop]})
        layer.checkpoint(first)
    layer.step({first: text[75:]})
    first.remember(text)
    first.free()
    for tokens, expected in (
        (text, 75),
        (text[:76], 75),
        (text[:75], 32),
        (text[:70] + ids(9), 32),
        (text[:32], 0),
    ):
        sequence = layer.sequence(tokens)
        assert sequence.length == expected
        layer.step({sequence: tokens[expected:]})
    assert layer.cache.remembered_length(array("q", text)) == 96


def test_a_step_that_fails_empties_only_the_sequences_that_a_prompt_overwrote(use_backend):
    use_backend("torch")
    layer = Layer()
    own, shared, decoding, idle = sequences = [layer.sequence() for _ in range(4)]
    layer.step({own: ids(40), shared: ids(5), decoding: ids(30), idle: ids(6)})
    layer.checkpoint(shared)
    with pytest.raises(KeyboardInterrupt):
        layer.step({own: ids(9), shared: ids(9), decoding: ids(8)}, fail=True)
    assert [each.length for each in sequences] == [0, 5, 30, 6]
    layer.tokens[own] = []
    layer.step({own: ids(3), shared: [2], decoding: [4], idle: [3]})


def test_how_far_a_sequence_can_go_back(use_backend):
    use_backend("torch")
    layer = Layer()
    sequence = layer.sequence()
    for count, least in ((20, 20), (1, 20), (1, 20), (5, 21), (8, 26), (9, 44)):
        layer.step({sequence: ids(count)})
        with pytest.raises(
            RuntimeError, match=f"back to {least - 1} tokens: expected 0, or at least {least}"
        ):
            sequence.truncate(least - 1)
    layer.truncate(sequence, 0)
    layer.step({sequence: ids(2)})


def walk(layer, seed, steps):
    """Runs that fill logs at different steps, among rejected drafts, failures, forks and prompts."""
    draw = random.Random(seed)
    sequences = [layer.sequence() for _ in range(2)]
    layer.step(dict(zip(sequences, (ids(11), ids(2)), strict=True)))
    for _ in range(steps):
        new = {each: ids(draw.choice([1, 5, 8, 8]), draw.random()) for each in sequences}
        if draw.random() < 0.4:
            with pytest.raises(KeyboardInterrupt):  # what it logs is NaN, and it may fold
                layer.step({each: [NAN] * 8 for each in sequences}, pad_to=16, fail=True)
        layer.step(new, pad_to=16)
        for each in sequences:
            layer.truncate(
                each, draw.choice([each.length] * 2 + [layer.cache.settled(each), each.length - 1])
            )
        if draw.random() < 0.15:
            layer.checkpoint(sequences[0])
            sequences[0] = layer.sequence([*layer.tokens[sequences[0]], 1])
    layer.step({sequences[0]: ids(12), layer.fork(sequences[1]): ids(10), sequences[1]: [3]})
    return sequences


@pytest.mark.parametrize("rule", [DELTA, MAMBA], ids=["delta", "mamba"])
@pytest.mark.parametrize("dtype", mostly_slow([torch.float32, torch.bfloat16]), ids=str)
def test_runs_can_be_taken_back_wherever_the_log_stands(both_backends, rule, dtype):
    walk(Layer(rule, dtype=dtype), seed=rule.delta, steps=9)


@pytest.mark.parametrize("seed", range(4))
def test_long_walks_and_the_state_that_they_leave(use_backend, seed):
    use_backend("torch")
    layer = Layer([DELTA, MAMBA][seed % 2], width=[2, 4, 5, 16][seed])
    for sequence in walk(layer, seed, steps=25):
        layer.step({(whole := layer.sequence()): layer.tokens[sequence]})
        for index in range(2):
            ours, expected = (layer.cache.read_state(each, index) for each in (sequence, whole))
            torch.testing.assert_close(ours, expected, atol=1e-5 * expected.abs().max(), rtol=0)


def test_runs_of_any_lengths_share_a_graph_and_seldom_write_the_state(on_kernels, launches):
    layer = Layer(graphs=True, dims=(1, 1, 16, 16))
    first, second = layer.sequence(), layer.sequence()
    held, folded = layer.cache._state, []
    for step in range(8):
        layer.step({first: ids(1 + step % 2 * 3, step), second: ids(4 - step % 2 * 3, step)}, pad_to=6)
        slot = held.layers[2].format.view(held.layers[2].buffer.tensor[first._rows[-1].pages[0]])
        folded.append(slot.folded.unique().item())
    assert folded == [0] * 7 + [15] and launches.count("scan_run") <= 2


@pytest.mark.parametrize("seed", range(4))
def test_random_forks_checkpoints_and_frees_in_little_memory(use_backend, seed):
    use_backend("torch")
    layer, draw, refused = Layer(dims=(1, 2, 16, 64)), random.Random(seed), 0
    layer.step({layer.sequence(): ids(3)})
    layer.cache.set_budget(limit := 5 * layer.cache.bytes_for(64), prefix_bytes=limit)
    texts = [ids(9)]
    for _ in range(80):
        live = list(layer.tokens)
        match (
            draw.choice(["step", "step", "fork", "checkpoint", "free", "match", "release"])
            if live
            else "match"
        ):
            case "step":
                chosen = draw.sample(live, draw.randint(1, len(live)))
                try:
                    layer.step({each: ids(draw.choice([1, 1, 7, 33]), draw.random()) for each in chosen})
                except torch.OutOfMemoryError:
                    refused += 1
                    chosen[0].free()
                    del layer.tokens[chosen[0]]
            case "fork":
                layer.fork(draw.choice(live))
            case "checkpoint":
                layer.checkpoint(each := draw.choice(live))
                texts.append(layer.tokens[each][:])
            case "free":
                (each := draw.choice(live)).free()
                del layer.tokens[each]
            case "match":
                layer.sequence([*draw.choice(texts), 1])
            case "release":
                layer.cache.release()
        assert layer.cache.nbytes <= limit
    assert refused < 20


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [Rule(True), DELTA, MAMBA], ids=["delta", "split delta", "mamba"])
@pytest.mark.parametrize("key_dim", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("value_dim", [16, 128])
def test_every_tile_of_the_matrix_units(on_kernels, rule, key_dim, value_dim):
    check_mixed_steps(Layer(rule, (1, 2, key_dim, value_dim), torch.bfloat16), (1, 64, 200, 129))

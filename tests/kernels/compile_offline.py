"""Compiles real launches for a GPU that is not there, and prints what came out as JSON.

It runs in a process of its own, without TRITON_INTERPRET: python -m tests.kernels.compile_offline main sm_90
"""

import json
import re
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import kvops
from kvops import devices, kernels
from kvops.cache.access import attend_latent, storage_of
from kvops.ops.layers import experts, fused, linear
from kvops.ops.recurrent.recurrent import Convolution, Rule, Scan
from kvops.ops.sampling.sample import NO_EDIT, Sampling, sample
from kvops.ops.sampling.score import score
from kvops.ops.sum.digest import Digest
from kvops.paged.engine_cache import EngineCache

TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), devices.Hardware(40, 75, 64 << 10)),
    "sm_80": (GPUTarget("cuda", 80, 32), devices.Hardware(108, 80, 163 << 10)),
    "sm_89": (GPUTarget("cuda", 89, 32), devices.Hardware(128, 89, 99 << 10)),
    "sm_90": (GPUTarget("cuda", 90, 32), devices.Hardware(132, 90, 227 << 10)),
    "sm_100": (GPUTarget("cuda", 100, 32), devices.Hardware(148, 100, 227 << 10)),
    "sm_120": (GPUTarget("cuda", 120, 32), devices.Hardware(170, 120, 99 << 10)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), devices.Hardware(304, 0, 64 << 10, warp_size=64)),
}
WIDE_LOAD = r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg|(global|buffer)_load_dwordx4"
NARROW_LOAD = r"ld\.global\S*\.[bu](8|16)\b|(global|buffer)_load_u(byte|short)"
WIDE_STORE = r"st\.global\S*\.(v4\.b32|v2\.b64)|(global|buffer)_store_dwordx4"
FP8 = torch.float8_e4m3fn


class AbsentDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def cache_with(tokens, dim=128, dtype=torch.bfloat16, stored=None, **options):
    cache = kvops.KVCache(dtype=stored, **options)
    cache.append(empty(2, 8, tokens, dim, dtype=dtype), empty(2, 8, tokens, dim, dtype=dtype))
    return cache


def paged_step(tokens, dim=128, **options):
    """A forked sequence's step, on the schedule that a graph would take."""
    cache, x = kvops.PagedCache(1, device="cpu", **options), empty(1, 8, tokens, dim)
    sequence = cache.sequence()

    def layer():
        cache.append(0, x, x)
        return cache.attend(0, empty(1, 32, tokens, dim)), cache.positions

    for each in (sequence, None):
        with cache.step([each or sequence.fork()], tokens):
            kvops.graphed(layer, cache)()


def paged_prefill(**options):
    cache, x = kvops.PagedCache(1, device="cpu", **options), empty(1, 8, 256, 128)
    with cache.step([cache.sequence()], 256):
        cache.append(0, x, x)
        cache.attend(0, empty(1, 32, 256, 128))


def four_bits(dim=128, dtype=torch.bfloat16):
    """Decoding and a chunk on rounded pages, after a step that rounds and one that widens."""
    cache = kvops.PagedCache(1, device="cpu", dtype="int4")
    sequence = cache.sequence()
    for length, tokens in ((0, 160), (70, 1), (71, 9)):
        sequence.truncate(length)
        with cache.step([sequence], tokens):
            cache.append(0, *[empty(1, 8, tokens, dim, dtype=dtype)] * 2)
            if length:
                cache.attend(0, empty(1, 32, tokens, dim, dtype=dtype))


def latent(heads, given=torch.bfloat16, dtype=None):
    cache, pages = kvops.KVCache(dtype=dtype), EngineCache([None], torch.device("cpu"), dtype)
    sides, q = [empty(1, 1, 1, dim, dtype=given) for dim in (512, 64)], empty(1, heads, 1, 576, dtype=given)
    cache.append(*sides)
    storage_of(cache).set_mask(empty(1, 1, dtype=torch.bool))
    attend_latent(cache, q, 512, scale=None)
    with pages.step([pages.sequence()]):
        pages.append(0, *sides)
        pages.attend_latent(0, q, 512, scale=None)


def over_pages(tokens, rows, dim=128, dtype=torch.bfloat16, page_size=16, **options):
    pages, table = empty(9, page_size, 8, dim, dtype=dtype), torch.zeros(rows + 1, 4, dtype=torch.int32)
    q = empty(tokens, 32, dim, dtype=dtype)
    kvops.paged_attention(
        q, pages, pages, table[1:], table[1:, 0], cu_seqlens_q=table[:, 0], window=999, **options
    )


def callers_fp8_pages():
    pages, x, table = (
        empty(2, 9, 48, 8, 128, dtype=FP8),
        empty(2, 8, 128),
        torch.zeros(2, 4, dtype=torch.int32),
    )
    kvops.write_pages(*pages, x, x, table[:, 0], k_scale=empty(8), v_scale=0.5)
    kvops.paged_attention(x, *pages, table, table[:, 0], k_scale=empty(8), return_lse=True)


def small_layers(tokens=9):
    x, norm = empty(2, tokens, 4096), fused.Norm(empty(4096), 1e-6, 0.0)
    heads, head_norm = x.view(2, tokens, 32, 128).transpose(1, 2), fused.Norm(empty(128), 1e-6, 1.0)
    fused.rms_norm(x, norm, x)
    fused.rope(heads, heads[:, :8], *empty(2, 1, tokens, 128), (head_norm, head_norm))
    fused.rope(heads, heads[:, :8], *empty(2, 2, tokens, 32))
    fused.gated(*x.chunk(2, 2), gelu=True)
    fused.gated_norm(x, x, norm.weight, 1e-6, 128, gate_first=False)


def recurrent(delta, key_dim=128, dtype=torch.bfloat16, counts=(1, 99), beta_scale=1.0):
    cache, tokens = EngineCache([None], torch.device("cpu"), recurrent=2), sum(counts)
    x, dt, heads = empty(tokens, 8, key_dim, dtype=dtype), empty(tokens, 8, dtype=dtype), empty(8)
    with cache.step([cache.sequence() for _ in counts], counts):
        cache.append(0, *[x.transpose(0, 1)[None]] * 2)
        cache.advance(0, Convolution(x.flatten(1), empty(8 * key_dim, 4), None, True))
        v, rule = x[..., :128].contiguous(), Rule(delta, beta_scale)
        cache.advance(1, Scan(x, x, v, dt, dt, heads, heads, heads, rule))


def routed(tokens, dtype=torch.bfloat16, transposed=False):
    routes, weight = experts.route(empty(tokens, 2, dtype=torch.int64), 8), empty(8, 1024, 1024, dtype=dtype)
    experts.multiply(empty(tokens, 1024, dtype=dtype), weight, None, routes, transposed)


def fused_experts(tokens, dtype=torch.bfloat16):
    shares, choices = experts.top_k(empty(2, tokens, 8, dtype=torch.float32), 2, True, dtype)
    routes, weight = experts.route(choices, 8), empty(8, 1024, 1024, dtype=dtype)
    experts.multiply_fused(empty(tokens, 1024, dtype=dtype), weight, None, routes, False, False, shares)


def products(tokens, dtype=torch.bfloat16, stored=None, rank=0, gated=False):
    """`stored` is the weights' type, and uint8 means 4 bits."""
    size, types, weight = 4096, linear.Types(dtype, dtype), empty(4096, 4096, dtype=stored or dtype)
    if stored == torch.uint8:
        nested = [empty(size, dtype=torch.float32)] * 3
        weight = linear.FourBits(weight, weight.shape, tuple(range(16)), 64, weight, nested)
    adapter = linear.Adapter(*(empty(*x, dtype=torch.float32) for x in ((rank, size), (size, rank))), 2.0)
    x = empty(tokens, size, dtype=stored if stored == torch.float32 else dtype)
    layer = linear.Linear(weight, empty(size), (adapter,) * bool(rank))
    if gated:
        linear.project_gated(x, layer, layer, types, False)
    else:
        linear.project_split_k(x, layer, types)


def draw(sampling, edits=None):
    sample(empty(3, 151936), [0], np.zeros(1, np.uint64), [sampling], edits)


def cases():
    x, starts = empty(2, 8, 256, 128), torch.zeros(2, dtype=torch.int32)
    aligned = {
        "copy": lambda: kvops.copy(torch.empty_like(x), x),
        "permute": lambda: kvops.copy(empty(2, 256, 8, 128), x.transpose(1, 2)),
        "transpose": lambda: kvops.copy(empty(2, 8, 128, 256), x.mT),
        "width 72": lambda: kvops.slice_set(empty(2, 8, 256, 144), x[..., :72], 3, 72),
        "concat": lambda: kvops.concat([x, x[..., :64]], 3),
        "repeat_kv": lambda: kvops.repeat_kv(x, 4),
        "interleave": lambda: kvops.interleave(x, x),
        "append": lambda: cache_with(100),
        "append 72": lambda: cache_with(1, 72, window=16),
        "reorder": lambda: cache_with(1).reorder([1, 0]),
        "small layers": small_layers,
        "write_pages": lambda: kvops.write_pages(*empty(2, 9, 16, 8, 128), *empty(2, 2, 8, 128), starts),
        "copy_pages": lambda: kvops.copy_pages([x, x[0].clone()], [x.clone(), x[0].clone()], [0], [1]),
        "merge_attention": lambda: kvops.merge_attention([x, x], [x[..., 0].float()] * 2),
    }
    wide_loads = {
        "to fp8": lambda: kvops.copy(empty(2, 8, 256, 128, dtype=FP8), x),
        "score": lambda: score(empty(3, 151936), empty(3, 2, dtype=torch.int64)),
        "products": lambda: products(1, gated=True),
        "products in 4 bits": lambda: products(1, stored=torch.uint8, rank=16),
        "sum all": lambda: kvops.sum(x),
        "sum tokens": lambda: kvops.sum(x, 2, out=empty(2, 8, 128, dtype=torch.float32), beta=1),
        "sum ragged": lambda: kvops.sum(empty(99, 1001), 1),
        "prefill": lambda: kvops.attention(empty(2, 32, 256, 128), x, x, seq_starts=starts),
        "decode": lambda: cache_with(1).attend(empty(2, 32, 1, 128), softcap=30, sinks=empty(32)),
        "decode fp8": lambda: ring_of(FP8).attend(empty(2, 32, 1, 128)),
        "decode int8": lambda: ring_of(torch.int8).attend(empty(2, 32, 1, 128)),
    }
    others = {
        "from fp8": lambda: kvops.copy(empty(9, dtype=torch.float8_e5m2), empty(9, dtype=FP8)),
        "to complex": lambda: kvops.copy(empty(9, dtype=torch.complex64), empty(9, dtype=torch.bool)),
        "sample": lambda: draw(Sampling()),
        "filters and penalties": lambda: draw(Sampling(False, top_p=0.9), [NO_EDIT]),
        "digest": lambda: Digest([x], x.device)(),
        "dequantize": lambda: (ring_of(FP8).keys, ring_of(torch.int8).keys),
        "a long prefill on fp8": lambda: paged_prefill(dtype=FP8),
        "wide prefills": lambda: [kvops.attention(*[empty(1, 1, 99, dim)] * 3) for dim in (192, 256)],
        "experts": lambda: (routed(1), routed(1, torch.float32), routed(256, transposed=True)),
        "fused experts": lambda: fused_experts(1),
        "latent": lambda: (latent(16), latent(128)),
        "latent, 8 bits": lambda: (latent(128, dtype=FP8), latent(16, dtype=torch.int8)),
        "recurrent": lambda: (recurrent(True), recurrent(False, 256), recurrent(True, dtype=torch.float32)),
        "split operands": lambda: [recurrent(True, key_dim, beta_scale=2.0) for key_dim in (128, 256)],
        "head_dim 512": lambda: kvops.attention(*[empty(1, 1, 99, 512)] * 3),
        "fp32": lambda: kvops.attention(*[empty(1, 1, 99, 80, dtype=torch.float32)] * 3),
    }
    paged = {
        "cache": lambda: paged_step(9),
        "fp8 cache": lambda: paged_step(9, dtype=FP8, window=99),
        "int8 cache": lambda: paged_step(9, dtype=torch.int8),
        "prefill": lambda: over_pages(999, 2),
        "int4 cache": four_bits,
    }
    others["a caller's fp8 pages"] = callers_fp8_pages
    others["pages of head_dim 512"] = lambda: over_pages(9, 2, 512)
    return {"aligned": aligned, "wide loads": wide_loads, "paged": paged, "others": others}


def ring_of(dtype):
    cache = kvops.KVCache(window=4096, dtype=dtype)
    cache.append(empty(2, 8, 1, 128), empty(2, 8, 1, 128))
    return cache


def pretend(name):
    """Plans now take the CPU for that GPU, and a launch only compiles, into the list returned."""
    target, devices.INTERPRETER = TARGETS[name]
    triton.runtime.driver.set_active(AbsentDriver(target))
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: None  # as in a process that has run vLLM
    kernels.MODE, compiled = "interpreter", []
    kernels.launch.Launch.__call__ = lambda launch, *leading: compiled.append(launch.compile(*leading))
    kernels.launch.Launch.precompile = lambda launch: launch(
        *[0] * (len(launch.kernel.arg_names) - len(launch.bound))
    )
    return compiled


def describe(kernel):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    return {
        "kernel": kernel.name,
        "wide loads": bool(re.search(WIDE_LOAD, assembly)),
        "wide stores": bool(re.search(WIDE_STORE, assembly)),
        "narrow loads": bool(re.search(NARROW_LOAD, assembly)),
        "pipelined": "cp.async.cg" in assembly,
        "fits": kernel.metadata.shared <= devices.INTERPRETER.shared_bytes,
    }


def continue_with(tokens):
    cache = cache_with(tokens)
    cache.attend(empty(2, 8, tokens, 128))
    kvops.attention(empty(2, 32, tokens, 128), cache.keys, cache.values)
    small_layers(tokens)
    recurrent(True, counts=(1, tokens))


def widest(name):
    """Only the tiles that take the most shared memory: without matrix units, each is slow to compile."""
    compiled = pretend(name)
    for dim in (256, 512):
        kvops.attention(*[empty(1, 1, 99, dim, dtype=torch.float16)] * 3)
    over_pages(9, 2, 256, torch.float16)
    latent(128)
    latent(16, torch.float16, dtype=FP8)
    cache_with(1, 512, torch.float16, stored=torch.int8).attend(empty(2, 128, 1, 512, dtype=torch.float16))
    four_bits(256, torch.float16)
    routed(256, torch.float16)
    recurrent(True, 256, torch.float16)
    print(json.dumps([describe(kernel) for kernel in compiled]))


def all_products(name):
    """The fused products, in each size of tile and with each kind of weight."""
    compiled = pretend(name)
    dtype = torch.float16 if name == "sm_75" else torch.bfloat16
    for tokens, stored, rank, gated in (
        (1, dtype, 0, False),
        (32, dtype, 0, True),
        (64, dtype, 0, False),
        (4096, dtype, 0, True),
        (16, torch.float32, 0, True),
        (4096, torch.float32, 256, False),
        (1, torch.uint8, 8, True),
        (16, torch.uint8, 0, False),
        (4096, torch.uint8, 0, True),
    ):
        products(tokens, dtype, stored, rank, gated)
    fused_experts(256, dtype)
    fused_experts(4096, dtype)
    print(json.dumps([describe(kernel) for kernel in compiled]))


def in_four_bits(name):
    compiled = pretend(name)
    four_bits()
    print(json.dumps([describe(kernel) for kernel in compiled]))


def main(name):
    compiled, report = pretend(name), {}
    for group, calls in cases().items():
        for case, call in calls.items():
            compiled.clear()
            call()
            report.setdefault(group, {})[case] = [describe(kernel) for kernel in compiled]
    if name == "sm_90":
        compiled.clear()
        over_pages(999, 2, 64, page_size=1, sinks=empty(32), return_lse=True)
        over_pages(999, 2, 256, torch.float16, page_size=48)
        report["others"]["Gluon's other heads"] = [describe(kernel) for kernel in compiled]
        # what a kernel is compiled for does not depend on the GPU
        report["compiled in 300 steps"] = compiled_later(compiled)
    print(json.dumps(report))


def compiled_later(compiled):
    cache, q = cache_with(100), empty(2, 32, 1, 128)
    cache.reserve(300)
    paged_step(9)  # up to 16 tokens have the plan of a step that checks drafts
    paged_step(17)
    continue_with(17)
    for step in range(301):
        cache.update(empty(2, 8, 1, 128), empty(2, 8, 1, 128), n_rep=4)
        cache.attend(q)
        kvops.attention(q, cache.keys, cache.values)
        if step == 0:
            warm = set(compiled)
    for tokens in (10, 11, 18, 33):
        paged_step(tokens)
    for tokens in (47, 77, 107, 3000):
        continue_with(tokens)
    return sorted(kernel.name for kernel in set(compiled) - warm)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])

"""Every released name, with how it is called. A line here may gain optional arguments, and nothing else."""

import inspect
import operator
import re

import pytest

import kvops.hf
from kvops.hf.command.arguments import parse
from tests.processes import output_of

RELEASED = """
attention(q, k, v, *, seq_lens=None, seq_starts=None, window=None, scale=None, softcap=None, sinks=None, \
causal=True, return_lse=False)
backend(device)
concat(tensors, dim=0, *, out=None)
copy(dst, src)
copy2d(dst, src, rows, cols, *, dst_stride, src_stride, dst_offset=0, src_offset=0)
copy_pages(dst, src, dst_pages, src_pages)
graphed(fn, caches)
interleave(a, b, *, dtype=None, out=None)
merge_attention(outs, lses)
paged_attention(q, k_pages, v_pages, page_table, seq_lens, *, cu_seqlens_q=None, window=None, scale=None, \
softcap=None, sinks=None, causal=True, return_lse=False, k_scale=None, v_scale=None, out=None)
repeat_kv(x, n_rep, *, out=None)
slice_set(dst, src, dim, offset)
sum(x, dim=None, keepdim=False, *, dtype=None, out=None, beta=0)
write_pages(k_pages, v_pages, k, v, slots, *, k_scale=None, v_scale=None)
nn.linear(x, weights, biases=None)
nn.rms_norm(x, weight, eps=1e-06, *, residual=None)
nn.rope(q, k, cos, sin)
nn.sample(logits, *, seed, position=0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
nn.swiglu(gate, up)
KVCache(*, capacity=None, window=None, dtype=None)
KVCache.append(self, k, v)
KVCache.attend(self, q, *, seq_starts=None, scale=None, softcap=None, sinks=None)
KVCache.reorder(self, rows)
KVCache.reserve(self, capacity)
KVCache.reset(self)
KVCache.truncate(self, length)
KVCache.update(self, k, v, *, n_rep=1)
KVCache.capacity
KVCache.keys
KVCache.length
KVCache.nbytes
KVCache.seq_lens
KVCache.values
PagedCache(layers, *, device=None, window=None, dtype=None, max_bytes=None, host_bytes=0)
PagedCache.append(self, layer, k, v)
PagedCache.attend(self, layer, q, *, scale=None, softcap=None, sinks=None)
PagedCache.forget(self)
PagedCache.load(self, path)
PagedCache.release(self)
PagedCache.save(self, path)
PagedCache.sequence(self, tokens=None)
PagedCache.step(self, sequences, counts=1, *, pad_to=None)
PagedCache.host_nbytes
PagedCache.nbytes
PagedCache.positions
PagedCache.used_bytes
hf.generate(model, *args, kv_dtype=None, compile=False, fuse=True, drafts=False, **kwargs)
hf.enable(model, *, cache=None, kv_dtype=None, compile=False, fuse=True, drafts=None)
hf.disable(model)
hf.replayable(x)
hf.Engine(model, generation_config=None, *, seed=None, tokenizer=None, cache=None, max_bytes=None, \
kv_dtype=None, compile=False, fuse=True, drafts=True, **default_options)
hf.Engine.add(self, prompt, **options)
hf.Engine.step(self)
hf.Engine.cancel(self, request_id)
hf.Engine.release(self)
hf.Engine.close(self)
hf.Engine.pending
hf.Engine.stats
hf.FallbackWarning
hf.Cache(config, *, capacity=None, kv_dtype=None)
hf.Cache.nbytes
hf.PagedCache(model, *, kv_dtype=None, max_bytes=None, host_bytes=0)
hf.PagedCache.forget(self)
hf.PagedCache.load(self, path)
hf.PagedCache.save(self, path)
hf.PagedCache.host_nbytes
hf.PagedCache.release(self)
hf.PagedCache.nbytes
hf.PagedCache.used_bytes
""".strip().splitlines()
RELEASED += [
    f"hf.{name}(model, inputs, generation_config=None, *, seed=None, return_logprobs=False, tokenizer=None, "
    "progress_bar=False, cache=None, max_bytes=None, kv_dtype=None, compile=False, fuse=True, "
    "drafts=True, **generation_options)"
    for name in ("generate_batch", "generate_as_completed")
]
RELEASED += [
    "hf.explain(model)",
    "hf.score(model, pairs, *, top_logprobs=0, progress_bar=False, cache=None, max_bytes=None, "
    "kv_dtype=None, fuse=True)",
]


def unannotated(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


@pytest.mark.parametrize("line", RELEASED)
def test_a_released_name_is_called_as_it_was(line):
    name = line.partition("(")[0]
    member = operator.attrgetter(name)(kvops)
    assert line == (
        name if isinstance(member, property) or name.endswith("Warning") else f"{name}{unannotated(member)}"
    )


def test_nothing_is_exported_that_is_not_pinned():
    pinned = {line.partition("(")[0] for line in RELEASED}
    inner = {f"{module}.{name}" for module in ("hf", "nn") for name in getattr(kvops, module).__all__}
    assert {*kvops.__all__, *inner} - {"nn"} <= pinned


REPORTS = "--filter --json --plot"


@pytest.mark.parametrize(
    "script, flags",
    [
        ("bench_attention", REPORTS),
        ("bench_cache", REPORTS),
        ("bench_jobs", f"{REPORTS} --vllm"),
        ("bench_kernels", f"{REPORTS} --fla --seed --shapes"),
        ("bench_ops", REPORTS),
        ("bench_paged", REPORTS),
        ("decoder", "--model --max-new-tokens --temperature --seed"),
        ("eval_quality", f"{REPORTS} --model --dtype --text --tokens"),
        ("profile_calls", REPORTS),
        ("generate", "--model --prompt --max-new-tokens --check --batch"),
        ("list_architectures", "--filter --json --jobs"),
        ("stress", "--filter --cases --processes"),
    ],
)
@pytest.mark.slow
def test_a_script_keeps_its_flags(script, flags):
    assert set(flags.split()) <= set(output_of(f"scripts/{script}.py", "--help").split())


def test_the_command_keeps_its_flags(capsys):
    with pytest.raises(SystemExit):
        parse(["--help"])
    flags = """--max-new-tokens --min-new-tokens --num-return-sequences --top-k --temperature --top-p --min-p
        --repetition-penalty --do-sample --no-do-sample --stop-strings --seed --dtype --kv-dtype
        --max-bytes --host-memory --json-schema --chat-template-kwargs --logprobs --drafts
        --prompt-field --chat"""
    assert set(flags.split()) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))

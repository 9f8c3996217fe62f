"""The runner: what it leaves alone, what it does on an error, and its passes over pages."""

import pytest
import torch

import kvops.hf
from kvops.cache.history import History
from kvops.graphs import capture
from kvops.graphs.graph import GraphCache
from kvops.hf import replayable
from kvops.hf.model.snapshot import of_model
from kvops.hf.model.unsupported import Unsupported
from kvops.hf.runner.bindings import Pages
from kvops.hf.runner.runner import Runner
from kvops.hf.runner.scalars import ScalarsAsFills
from kvops.ops.layers import fused
from kvops.paged.engine_cache import EngineCache
from tests.helpers import DEVICE
from tests.hf.checks import check_as_stock, falls_back, fresh, no_fallback
from tests.hf.models import prompt, tiny

pytestmark = no_fallback


def on_pages(model, cache):
    return Runner(
        model, Pages(model, cache, GraphCache()), of_model(model, DEVICE), print, compile=False, fuse=True
    )


@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
def test_the_model_is_not_changed_even_during_a_call(quick, name):
    model = fresh(name, "sdpa")
    model.generate(**prompt(), max_new_tokens=1)
    before, looks = of_model(model, model.device).facts, []

    def look(ids, scores):
        looks.append(of_model(model, model.device).facts == before)
        return scores

    kvops.hf.generate(model, **prompt(), max_new_tokens=4, logits_processor=[look])
    assert looks == [True] * 4 and of_model(model, model.device).facts == before


@pytest.mark.parametrize("error", [AssertionError, TypeError, RuntimeError, ValueError])
@pytest.mark.parametrize("owner, name", [(kvops.KVCache, "attend"), (fused, "gated"), (fused, "rope")])
def test_a_fault_in_kvops_is_raised(monkeypatch, quick, owner, name, error):
    def broken(*args, **kwargs):
        raise error("a fault")

    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(error, match=r"a fault|unsupported operand"):  # Python rewords a TypeError inside `*`
        kvops.hf.generate(tiny("llama"), **prompt(), max_new_tokens=3)


def test_an_input_that_is_no_tensor_is_part_of_a_graphs_key(captures):
    model, ids = tiny("llama"), prompt(batch=1, tokens=2)["input_ids"]
    cache, graphs = EngineCache([None] * model.config.num_hidden_layers, model.device), GraphCache()
    for kept_logits in (2, 2, 2, 1, 1, 1):
        sequence = cache.sequence()
        runner = Runner(
            model, Pages(model, cache, graphs), of_model(model, DEVICE), print, compile=False, fuse=False
        )
        with cache.step([sequence], 2):
            logits = runner.step(input_ids=ids, logits_to_keep=kept_logits, return_dict=True).logits
        torch.testing.assert_close(logits, model(ids).logits[:, -kept_logits:], rtol=1e-4, atol=2e-4)
    assert len(captures) == 2


def test_a_fault_that_shows_only_under_capture_is_raised(monkeypatch):
    monkeypatch.setattr(History, "_capture_append", lambda *args: [][0])
    with pytest.raises(IndexError):
        kvops.hf.generate(tiny("llama"), **prompt(), max_new_tokens=4)


@pytest.mark.parametrize("dtype, changes", [(torch.float64, {}), (torch.float32, {"head_dim": 520})])
def test_heads_that_the_kernel_does_not_take(quick, dtype, changes):
    with falls_back("than kvops' attention takes"):
        check_as_stock(fresh("llama", **changes).to(dtype), prompt(), max_new_tokens=3)


def test_a_late_chunk_that_runs_out_of_memory_leaves_a_consistent_cache(quick):
    model, ids = fresh("mistral"), prompt(tokens=400)["input_ids"]
    cache, passes = kvops.hf.Cache(model.config), iter(range(3))
    model(ids[:, :100], **{kvops.hf.model.internals.CACHE_KEY: cache})

    def fail(module, args):
        if next(passes, None) is None:
            raise torch.OutOfMemoryError("in the fourth chunk")

    hook = model.model.layers[1].register_forward_pre_hook(replayable(fail))
    with pytest.raises(torch.OutOfMemoryError, match="fourth chunk"):
        kvops.hf.generate(model, ids[:, 100:], cache=cache, prefill_chunk_size=40, max_new_tokens=1)
    hook.remove()
    assert [layer.get_seq_length() for layer in cache.layers] == [220, 220]
    assert all(layer.keys.isfinite().all() for layer in cache.layers)


@pytest.mark.parametrize("name, windows", [("qwen3", [None, None]), ("gemma2", [4, None])])
def test_packed_passes_over_pages(on_kernels, captures, name, windows):
    model, cache = tiny(name), EngineCache(windows, DEVICE)
    texts = [prompt(batch=1, tokens=tokens)["input_ids"][0] for tokens in (8, 39)]
    expected = [model(text[None]).logits[0] for text in texts]
    sequences = [cache.sequence(), cache.sequence()]
    runner = on_pages(model, cache)
    with torch.no_grad():
        for run, part in [
            (runner, slice(-4)),
            *((runner.step, slice(i, i + 1 or None)) for i in range(-4, 0)),
        ]:
            with cache.step(sequences, [len(text[part]) for text in texts]):
                logits = run(input_ids=torch.cat([text[part] for text in texts])[None]).logits[0]
            torch.testing.assert_close(logits, torch.cat([x[part] for x in expected]), rtol=1e-4, atol=2e-4)
        assert runner.replaying and len(captures) == 1


def test_on_pages_there_is_nothing_to_fall_back_to(quick):
    model, cache = tiny("diffllama"), EngineCache([None, None], DEVICE)
    sequence = cache.sequence()
    with pytest.raises(Unsupported, match="cached keys"), cache.step([sequence], 7):
        on_pages(model, cache)(input_ids=prompt(batch=1)["input_ids"])
    assert sequence.length == 0


@pytest.mark.gpu
def test_failed_captures_take_no_new_stream():
    model = fresh()
    hook = model.lm_head.register_forward_hook(replayable(lambda module, args, y: y + 0 * y.sum().item()))
    check_as_stock(tiny("llama"), prompt())
    streams = [each._stream for each in capture._recorders.values()]
    for _ in range(3):
        with falls_back("cannot be captured"):
            check_as_stock(model, prompt())
    hook.remove()
    torch.cuda.empty_cache()
    check_as_stock(model, prompt())
    check_as_stock(tiny("llama"), prompt())
    assert streams == [each._stream for each in capture._recorders.values()]
    assert not {torch.cuda.Stream().cuda_stream for _ in range(64)} & {each.cuda_stream for each in streams}


@pytest.mark.whole_gpu
@pytest.mark.parametrize("left", [0, 1 << 30])
def test_a_capture_takes_torchs_idle_memory(captures, left):
    model, blocks = fresh(), []
    model.lm_head.register_forward_hook(lambda module, args, y: y + y.new_zeros(2**29)[0])  # 2 GiB of scratch
    replayable(model)
    inputs, expected = prompt() | {"max_new_tokens": 6}, model.generate(**prompt(), max_new_tokens=6)
    torch.cuda.empty_cache()
    for size in (4 << 30, 64 << 20):
        while torch.cuda.mem_get_info()[0] > left + size + (32 << 20):
            blocks.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
    blocks.clear()
    try:
        assert torch.equal(kvops.hf.generate(model, **inputs), expected) and len(captures) == 1
    finally:
        capture._recorders.clear()  # or the next case would find the scratch in the pool
        torch.cuda.empty_cache()


def test_a_number_from_the_host_becomes_a_fill():
    with ScalarsAsFills(), torch.profiler.profile() as profile:
        made = torch.tensor(3, device="meta"), torch.tensor(0.5).to("meta", torch.half), torch.tensor(True)
    assert [x.dtype for x in made] == [torch.int64, torch.half, torch.bool] and made[1].is_meta and made[2]
    assert "aten::_to_copy" not in {event.name for event in profile.events()}

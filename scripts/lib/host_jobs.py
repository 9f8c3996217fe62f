"""bench_jobs.py's cases for a cache that outlives the device: host memory, and files."""

import itertools
import random
import resource
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import kvops.hf
from lib import engines, models
from lib.batch_jobs import time_workload, warm_up_and_check
from lib.engines import Generate, Results
from lib.harness import GPU, medians_in_turns, timed
from lib.models import Model
from lib.vllm_peer import vllm_with_offloading
from lib.workloads import make_workload

DOCUMENTS, DOCUMENT_TOKENS, QUESTION_TOKENS, NEW_TOKENS = (12, 16000, 40, 16) if GPU else (3, 64, 4, 2)
PAGE_BYTES, HOST_BYTES, FILE_BYTES = (13 * 10**9, 26 * 10**9, 2 * 10**9) if GPU else (2**15, 2**17, 2**15)
OFFLOADING, NO_HOST = "vLLM with offloading", "no host_bytes"


def with_host_memory(model: Model, max_bytes: int | None = None) -> kvops.hf.PagedCache:
    """A cache whose HOST_BYTES are all pinned, as they are once a program has run for a while."""
    cache = kvops.hf.PagedCache(model, max_bytes=max_bytes, host_bytes=HOST_BYTES)
    assert cache._host_memory is not None and cache._host_memory.usable(HOST_BYTES) == HOST_BYTES
    return cache


def time_reread(engine: str, generate: Generate, forget: Callable[[], None], vocab: int) -> Results:
    """The median seconds for `_reread` on an empty cache, and on one that other documents have filled."""
    seeds = itertools.count()

    def after_others() -> float:
        return _reread(generate, vocab, next(seeds))

    def from_empty() -> float:
        forget()
        return after_others()

    medians = medians_in_turns({"s": from_empty, "s, on a full cache": after_others})
    return {unit: {engine: seconds} for unit, seconds in medians.items()}


def _reread(generate: Generate, vocab: int, seed: int) -> float:
    """Seconds to ask each document a new question, twice, after all have been read once."""
    rng = random.Random(seed)
    documents = [rng.choices(range(vocab), k=DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]

    def ask_all() -> float:
        prompts = [document + rng.choices(range(vocab), k=QUESTION_TOKENS) for document in documents]
        return timed(partial(generate, prompts, [NEW_TOKENS] * DOCUMENTS))[0]

    ask_all()
    return ask_all() + ask_all()


def measure_reread(model_name: str, engine: str) -> Results:
    """Rereading documents of which the device holds about half: on "kvops", NO_HOST or OFFLOADING."""
    config = models.make_config(model_name)
    if engine == OFFLOADING:
        return time_reread("vLLM", *vllm_with_offloading(config, PAGE_BYTES, HOST_BYTES), config.vocab_size)
    model = models.cached_model(model_name)
    make_cache = kvops.hf.PagedCache if engine == NO_HOST else with_host_memory
    cache = make_cache(model, max_bytes=PAGE_BYTES)
    generate = engines.via_generate_batch(model, cache=cache)
    _check_round_trip(model, cache)
    return time_reread(engine, generate, cache.forget, config.vocab_size)


def _check_round_trip(model: Model, cache: kvops.hf.PagedCache) -> None:
    """A prefix gives the same answer after a stay on the host. This also compiles the copies."""
    prompt = [i % 99 for i in range(DOCUMENT_TOKENS // 8 + 40)]
    ask = partial(
        kvops.hf.generate_batch, model, [prompt], max_new_tokens=2, cache=cache, return_logprobs=True
    )
    expected = [ask()["req_0"] for _ in range(3)][-1]
    cache._release_if_idle(keeps_prefixes=True)
    if cache.host_nbytes:
        assert ask()["req_0"].logprobs == expected.logprobs, "a prefix came back changed"
    cache.forget()


def measure_fitting(job: str) -> Results:
    """A job that fits on the device, with a cache that has host memory and one that has none."""
    model = models.cached_model(models.QWEN_06B)
    work = make_workload(job, vocab := model.config.vocab_size)

    def run(cache: kvops.hf.PagedCache) -> float:
        seconds = time_workload(engines.via_generate_batch(model, cache=cache), vocab, work)
        cache.release()
        return seconds

    caches = {NO_HOST: kvops.hf.PagedCache(model), "kvops": with_host_memory(model)}
    for cache in caches.values():
        warm_up_and_check(model, work, cache=cache)
        cache.release()
    return {"s": medians_in_turns({name: partial(run, cache) for name, cache in caches.items()})}


def measure_file() -> Results:
    """Saving and loading FILE_BYTES of prefixes, beside a plain copy of the file, in the temporary folder."""
    model = models.cached_model(models.QWEN_06B)
    prompt = random.Random(0).choices(range(99), k=FILE_BYTES // models.kv_bytes_per_token(model) + 1)
    ask = partial(kvops.hf.generate_batch, model, [prompt], max_new_tokens=4, drafts=False)
    saved, loaded = kvops.hf.PagedCache(model), kvops.hf.PagedCache(model)
    ask(cache=saved)
    expected, before = ask(cache=saved)["req_0"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as folder:
        path, copy = Path(folder, "prefixes"), Path(folder, "copy")

        def save() -> float:
            path.unlink(missing_ok=True)
            return timed(partial(saved.save, path))[0]

        def load() -> float:
            loaded.release()
            return timed(partial(loaded.load, path))[0]

        def plain_copy() -> float:
            copy.unlink(missing_ok=True)
            return timed(partial(shutil.copyfile, path, copy))[0]

        seconds = medians_in_turns({"save": save, "load": load, "a plain copy": plain_copy})
    more_memory = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    output = ask(cache=loaded)["req_0"]
    assert (output.cached_tokens, output.generated_tokens) == (
        expected.cached_tokens,
        expected.generated_tokens,
    )
    return {"s": seconds, "MiB over the process's peak": {"kvops": more_memory}}

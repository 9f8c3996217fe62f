"""The public functions `generate_batch` and `generate_as_completed`."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterable, Sequence, Sized
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from kvops.hf.api.job import Job
from kvops.hf.engine.pages import PagedCache
from kvops.hf.engine.prompts import Numbered, numbered
from kvops.hf.engine.request import Request
from kvops.interrupts import finishing


def generate_batch(
    model: Any,
    inputs: Iterable[Sequence[int]],
    generation_config: Any = None,
    *,
    seed: int | None = None,
    return_logprobs: bool = False,
    tokenizer: Any = None,
    progress_bar: bool = False,
    cache: PagedCache | None = None,
    max_bytes: int | None = None,
    kv_dtype: torch.dtype | None = None,
    compile: bool = False,
    fuse: bool = True,
    **generation_options: Any,
) -> dict[str, GenerationOutput]:
    """Continue each list of token ids as `model.generate` would on it alone, by continuous batching.

    The keys "req_0", "req_1", ... count requests in input order, a prompt's `num_return_sequences` together.
    Options are `generate`'s, and `max_new_tokens` may be a list, with one for each prompt.

    Args:
        seed: with a request's place and position, it decides its random numbers. By default torch draws one.
        return_logprobs: fill `logprobs`, from the distribution that each token was drawn from.
        tokenizer: for `stop_strings`.
        cache: keeps prefixes from call to call. Without one, the call gives all its memory back.
        max_bytes: the most that keys and values may take. Requests that do not fit yet wait.
        kv_dtype, compile, fuse: as in `kvops.hf.generate`.
    """
    job = Job(
        model,
        generation_config,
        generation_options,
        seed=seed,
        return_logprobs=return_logprobs,
        tokenizer=tokenizer,
        cache=cache,
        max_bytes=max_bytes,
        kv_dtype=kv_dtype,
        compile=compile,
        fuse=fuse,
    )
    return {output.request_id: output for output in all_outputs(job, inputs, progress_bar)}


def all_outputs(job: Job, inputs: Any, progress_bar: bool) -> list[GenerationOutput]:
    """In input order."""
    if not (prompts := list(numbered(inputs, job.options))):
        return []
    outputs = _outputs(job, prompts, len(prompts), progress_bar, lazy=False)
    with finishing(outputs.close):
        by_name = {output.request_id: output for output in outputs}
    return [by_name[f"req_{i}"] for i in range(len(by_name))]


def generate_as_completed(
    model: Any,
    inputs: Iterable[Sequence[int]],
    generation_config: Any = None,
    *,
    seed: int | None = None,
    return_logprobs: bool = False,
    tokenizer: Any = None,
    progress_bar: bool = False,
    cache: PagedCache | None = None,
    max_bytes: int | None = None,
    kv_dtype: torch.dtype | None = None,
    compile: bool = False,
    fuse: bool = True,
    **generation_options: Any,
) -> Generator[GenerationOutput, None, None]:
    """`generate_batch`'s outputs, each when it is finished. `inputs` is read as rows become free.

    Closing the iterator, or dropping it, gives the memory back.
    """
    job = Job(
        model,
        generation_config,
        generation_options,
        seed=seed,
        return_logprobs=return_logprobs,
        tokenizer=tokenizer,
        cache=cache,
        max_bytes=max_bytes,
        kv_dtype=kv_dtype,
        compile=compile,
        fuse=fuse,
    )
    count = len(inputs) if isinstance(inputs, Sized) else None
    return _outputs(job, numbered(inputs, job.options), count, progress_bar, lazy=True)


def _outputs(
    job: Job, prompts: Numbered, count: int | None, progress_bar: bool, *, lazy: bool
) -> Generator[GenerationOutput, None, None]:
    total = count and count * job.options.num_sequences
    requests = job.run(prompts, lazy=lazy)
    with finishing(requests.close):
        for request in tqdm(requests, total=total, unit="request") if progress_bar else requests:
            yield _output(job, request)


def _output(job: Job, request: Request) -> GenerationOutput:
    return GenerationOutput(
        request_id=request.name,
        prompt_ids=request.prompt.tolist(),
        generated_tokens=request.tokens[request.start :].tolist(),
        logprobs=request.logprobs,
        status=RequestStatus.FINISHED,
        created_time=request.created,
        lifespan=(request.started or request.created, time.perf_counter()),
        timestamps=request.times if job.options.record_timestamps else None,
    )

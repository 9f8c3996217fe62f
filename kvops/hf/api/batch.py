"""The public functions `generate_batch` and `generate_as_completed`."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sized
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from kvops.hf.api.engine import Prompt
from kvops.hf.api.job import Job, Numbered
from kvops.hf.api.outputs import Output, output_of
from kvops.hf.engine.pages import PagedCache
from kvops.hf.engine.request import Request
from kvops.interrupts import finishing


def generate_batch(
    model: Any,
    inputs: Iterable[Prompt],
    generation_config: Any = None,
    *,
    seed: int | None = None,
    return_logprobs: bool | Literal["raw"] = False,
    tokenizer: Any = None,
    progress_bar: bool = False,
    cache: PagedCache | None = None,
    max_bytes: int | None = None,
    kv_dtype: torch.dtype | None = None,
    compile: bool = False,
    fuse: bool = True,
    **generation_options: Any,
) -> dict[str, Output]:
    """Continue each prompt as `model.generate` would on it alone, by continuous batching.

    A prompt is a list of token ids, or a mapping with "input_ids" and that request's own options.
    The keys "req_0", "req_1", ... count requests in input order, a prompt's `num_return_sequences` together.
    Options are `generate`'s, and `max_new_tokens` may be a list, with one for each prompt.

    Args:
        seed: with a request's place and position, it decides its random numbers. By default torch draws one.
        return_logprobs: fill `logprobs`, from the distribution that each token was drawn from, or if "raw"
            from the model's own.
        tokenizer: for `stop_strings`.
        cache: keeps prefixes from call to call. Without one, the call gives all its memory back.
        max_bytes: the most that keys and values may take. Requests that do not fit yet wait.
        kv_dtype, compile, fuse: as in `kvops.hf.generate`.
    """
    storage = {"cache": cache, "max_bytes": max_bytes, "kv_dtype": kv_dtype, "compile": compile, "fuse": fuse}
    options = {"seed": seed, "return_logprobs": return_logprobs, "tokenizer": tokenizer, **generation_options}
    job = Job(model, generation_config, storage | options)
    return {output.request_id: output for each in all_outputs(job, inputs, progress_bar) for output in each}


def all_outputs(job: Job, inputs: Any, progress_bar: bool) -> list[list[Output]]:
    """Each prompt's, in input order."""
    if not (prompts := list(job.numbered(inputs))):
        return []
    requests = _finished(job, prompts, len(prompts), progress_bar, lazy=False)
    with finishing(requests.close):
        finished = {request.index: (request.prompt_index, output_of(request)) for request in requests}
    outputs: list[list[Output]] = [[] for _ in prompts]
    for _, (place, output) in sorted(finished.items()):
        outputs[place].append(output)
    return outputs


def generate_as_completed(
    model: Any,
    inputs: Iterable[Prompt],
    generation_config: Any = None,
    *,
    seed: int | None = None,
    return_logprobs: bool | Literal["raw"] = False,
    tokenizer: Any = None,
    progress_bar: bool = False,
    cache: PagedCache | None = None,
    max_bytes: int | None = None,
    kv_dtype: torch.dtype | None = None,
    compile: bool = False,
    fuse: bool = True,
    **generation_options: Any,
) -> Generator[Output, None, None]:
    """`generate_batch`'s outputs, each when it is finished. `inputs` is read as rows become free.

    Closing the iterator, or dropping it, gives the memory back.
    """
    storage = {"cache": cache, "max_bytes": max_bytes, "kv_dtype": kv_dtype, "compile": compile, "fuse": fuse}
    options = {"seed": seed, "return_logprobs": return_logprobs, "tokenizer": tokenizer, **generation_options}
    job = Job(model, generation_config, storage | options)
    count = len(inputs) if isinstance(inputs, Sized) else None
    return _outputs(_finished(job, job.numbered(inputs), count, progress_bar, lazy=True))


def _finished(
    job: Job, prompts: Numbered, count: int | None, progress_bar: bool, *, lazy: bool
) -> Generator[Request, None, None]:
    total = count and count * job.options.num_sequences
    requests = job.run(prompts, lazy=lazy, watched=lazy)
    with finishing(requests.close):
        for request in tqdm(requests, total=total, unit="request") if progress_bar else requests:
            if request.error is not None:
                raise request.error
            yield request


def _outputs(requests: Generator[Request, None, None]) -> Generator[Output, None, None]:
    with finishing(requests.close):
        yield from map(output_of, requests)

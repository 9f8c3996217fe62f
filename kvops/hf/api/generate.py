"""The public function `generate`, and how a call with drafts runs its rows as an engine's requests."""

from array import array
from typing import Any

import torch
from transformers import GenerationConfig, StopStringCriteria

from kvops.hf.api import loop
from kvops.hf.api.batch import BATCH
from kvops.hf.api.engine import Engine
from kvops.hf.decoding import generate as decoding
from kvops.hf.decoding.call import Call, Drafting
from kvops.hf.decoding.paged_rows import prompts_of
from kvops.hf.decoding.progress import is_users
from kvops.hf.engine.drafts.setting import Setting, check_setting
from kvops.hf.engine.request import Request
from kvops.hf.engine.resolver import only_token_ids
from kvops.hf.model import internals
from kvops.hf.model.types import UserModel
from kvops.interrupts import finishing
from kvops.ops.codec import StoredType


def generate(
    model: UserModel,
    *args: Any,
    kv_dtype: StoredType = None,
    compile: bool = False,
    fuse: bool = True,
    drafts: Setting = False,
    **kwargs: Any,
) -> Any:
    """`model.generate(*args, **kwargs)`, with the decode step replayed as a CUDA graph on a kvops cache.

    The input ids are [batch, tokens], and so is the result unless `return_dict_in_generate` is set.

    What kvops cannot run as the model would goes to the model's own code, with one `FallbackWarning`.

    Args:
        kv_dtype: the cache's stored type, such as `torch.int8`, or its name. int4 needs a call on pages.
        compile: also compile the model's step, once for all lengths.
        fuse: run its linear layers, norms, residual adds, RoPE and gated activation on kvops' kernels.
        drafts: as in `generate_batch`. With drafts, samples have stock's distribution but not its draws.
    """
    check_setting(drafts)
    drafting = Drafting(drafts, _run_as_requests) if drafts else None
    return decoding.generate(model, args, kwargs, kv_dtype, compile, fuse, drafting)


generate.__module__ = "kvops.hf"  # pickles of an enabled model refer to it by this public path


def _run_as_requests(
    call: Call,
    ids: torch.Tensor,
    mask: torch.Tensor,
    config: GenerationConfig,
    callbacks: list[Any],
) -> torch.Tensor:
    """Continue `ids`, [batch, tokens], on an engine of their own. Returns what `generate` does.

    `config` and the `callbacks`, which are processors and criteria, are as stock has prepared them.
    """
    engine, streamer = _engine_for(call, ids.shape[1], config, callbacks), call.withheld.get("streamer")
    requests = list[Request]()
    for i, (prompt, images) in enumerate(prompts_of(call.model, ids, mask, call.images)):
        requests += next(loop.read(engine, [(i, prompt, f"row {i}", {})]))
        requests[-1].media = images
        requests[-1].isolated = images is not None and images.family.encodes_jointly
    # transformers 5.17 penalizes a row's padding too.
    if any(getattr(each, "prompt_ignore_length", 0) is None for each in callbacks):
        for request, row in zip(requests, ids.tolist(), strict=True):
            request.padding = array("q", set(row[: len(row) - request.prompt_len]))
    pad = internals.pad_token(config)
    pad, streamed = 0 if pad is None else int(pad), 0  # with no pad token, all rows end together

    def columns(start: int, stop: int) -> torch.Tensor:
        """The rows' new tokens from `start` to `stop`, with padding after each row's end."""
        runs = [request.output_ids[start:stop] for request in requests]
        return torch.tensor([run + [pad] * (stop - start - len(run)) for run in runs], device="cpu")

    with finishing(engine.close):
        for request in requests:
            engine._enqueue([request])
        while engine.pending:
            for request in map(engine._report, engine._step()):
                if request.error is not None:
                    raise request.error
            if streamer is not None:  # which takes a token for every row at once
                for column in columns(streamed, streamed := _complete_columns(requests)).T:
                    streamer.put(column)
    if streamer is not None:
        streamer.end()
    return torch.cat([ids, columns(0, _complete_columns(requests)).to(ids.device)], 1)


def _complete_columns(requests: list[Request]) -> int:
    """How many new tokens every running request has; at the end, how many the longest has."""
    running = [len(request.output_ids) for request in requests if not request.finish_reason]
    return min(running) if running else max(len(request.output_ids) for request in requests)


def _engine_for(call: Call, width: int, config: GenerationConfig, callbacks: list[Any]) -> Engine:
    """An engine whose options are those of the call's prepared `config`, whose lengths count the padding."""
    assert call.drafting is not None
    names = ["eos_token_id", "repetition_penalty", "suppress_tokens", "prefill_chunk_size"]
    options = {name: getattr(config, name) for name in names}
    if config.do_sample:
        options |= {name: getattr(config, name) for name in ("do_sample", "temperature", "top_p", "min_p")}
        options["top_k"] = config.top_k or 0
    options["max_new_tokens"] = config.max_length and config.max_length - width
    options["min_new_tokens"] = max((config.min_length or 0) - width, 0)
    strings = [x for each in callbacks if isinstance(each, StopStringCriteria) for x in each.stop_strings]
    settings, watched = call.settings, is_users(call.withheld.get("streamer"))
    return Engine(
        call.model,
        tokenizer=call.withheld.get("tokenizer"),
        stop_strings=strings or None,
        cache=None if settings.cache_is_enabled else settings.cache,
        kv_dtype=settings.kv_dtype,
        compile=settings.compile,
        fuse=settings.fuse,
        drafts=call.drafting.setting,
        _mode=BATCH._replace(watched=watched, fallback_config=only_token_ids(config)),
        **options,
    )

"""Each way to answer a list of requests, by kvops or transformers, behind one signature: `Generate`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import kvops.hf
from lib.harness import DEVICE, GPU
from lib.models import Model

Tokens = list[list[int]]  # token ids, a list for each request
Generate = Callable[[Tokens, list[int]], Tokens]  # from the prompts and the answers' lengths, the answers
# A benchmark's figures, by unit and then by the table's column, as in {"s": {"kvops": 0.6, "floor": 0.3}}.
Results = dict[str, dict[str, float]]

STOCK = "stock generate"  # the column of transformers' own `generate`
SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_k": 0, "pad_token_id": 0}
# For kvops' engine on random weights. Their logits are nearly flat, so their own drafts would all be kept.
ON_NOISE: dict[str, Any] = SAMPLING | {"drafts": False}


def left_padded(prompts: Tokens) -> dict[str, Any]:
    """`generate`'s input_ids and attention_mask, each [prompts, longest]. The padding token is 0."""
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def generate_batch(model: Model, prompts: list[Any], lengths: int | list[int], **options: Any) -> Tokens:
    """`kvops.hf.generate_batch`'s answers, in the order of the prompts."""
    outputs = kvops.hf.generate_batch(model, prompts, max_new_tokens=lengths, **options)
    return [output.generated_tokens for output in outputs.values()]


def generate_padded(call: Callable[..., Any], prompts: Tokens, lengths: list[int], **options: Any) -> Tokens:
    """Runs `call`, a `generate` function, on the left-padded prompts, and cuts out each row's answer."""
    result = call(**left_padded(prompts), **options, max_new_tokens=max(lengths))
    rows = getattr(result, "sequences", result)[:, max(map(len, prompts)) :].tolist()
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def via_generate_batch(model: Model, **options: Any) -> Generate:
    """`kvops.hf.generate_batch`, sampling as ON_NOISE says unless `options` say otherwise."""
    return partial(generate_batch, model, **ON_NOISE | options)


def via_cached_generate_batch(model: Model) -> Generate:
    """`generate_batch` with a cache that keeps prefixes between calls."""
    return via_generate_batch(model, cache=kvops.hf.PagedCache(model))


def via_varied_requests(model: Model) -> Generate:
    """`generate_batch` with another temperature, top-p and penalty for each request."""

    def options(i: int) -> dict[str, Any]:
        return {"temperature": 0.5 + i / 512, "top_p": 0.99 - i / 1024, "repetition_penalty": 1.05 + i / 1024}

    def generate(prompts: Tokens, lengths: list[int]) -> Tokens:
        requests = [{"input_ids": prompt, **options(i)} for i, prompt in enumerate(prompts)]
        return generate_batch(model, requests, lengths, **ON_NOISE)

    return generate


def via_generate(model: Model) -> Generate:
    """One `kvops.hf.generate` call, in which every row runs to the longest answer's length."""
    return partial(generate_padded, partial(kvops.hf.generate, model), **SAMPLING)


def via_ragged_generate(model: Model) -> Generate:
    """One `kvops.hf.generate` call, in which a stopping criterion ends each row at its own length."""

    def generate(prompts: Tokens, lengths: list[int]) -> Tokens:
        limits = torch.tensor(lengths, device=DEVICE) + max(map(len, prompts))
        criteria = [lambda ids, scores: ids.shape[1] >= limits]
        # The end token is never drawn, but `generate` pads finished rows only if it has one.
        options = SAMPLING | {"stopping_criteria": criteria, "eos_token_id": model.config.vocab_size}
        return generate_padded(partial(kvops.hf.generate, model), prompts, lengths, **options)

    return generate


def via_enabled_generate(model: Model) -> Generate:
    """`model.generate`, enabled with a cache that keeps prefixes between calls, as in TRL's tool loop."""
    kvops.hf.enable(model, cache=kvops.hf.PagedCache(model))
    return partial(generate_padded, model.generate, **SAMPLING)


def via_engine_steps(model: Model) -> Generate:
    """One `Engine` for all calls, stepped until its requests have finished."""
    engine = kvops.hf.Engine(model, **ON_NOISE)

    def generate(prompts: Tokens, lengths: list[int]) -> Tokens:
        ids = [engine.add(x, max_new_tokens=n)[0] for x, n in zip(prompts, lengths, strict=True)]
        finished: dict[str, list[int]] = {}
        while engine.pending:
            finished |= {x.request_id: x.generated_tokens for x in engine.step() if x.finish_reason}
        return [finished[request_id] for request_id in ids]

    return generate


def via_manager(model: Model) -> Generate:
    """transformers' continuous-batching manager, on a model for which kvops is enabled."""

    def generate(prompts: Tokens, lengths: list[int]) -> Tokens:
        config = GenerationConfig(**SAMPLING)
        with kvops.hf.enable(model, drafts=False).continuous_batching_context_manager(config) as manager:
            ids = [manager.add_request(x, max_new_tokens=n) for x, n in zip(prompts, lengths, strict=True)]
            return [manager.get_result(request_id).generated_tokens for request_id in ids]

    return generate


def via_transformers(model: Model) -> Generate:
    """transformers' own `generate_batch`, without kvops. It takes one length for all answers."""

    def generate(prompts: Tokens, lengths: list[int]) -> Tokens:
        config = GenerationConfig(**SAMPLING, eos_token_id=-1, max_new_tokens=lengths[0])
        sizes = ContinuousBatchingConfig(**{} if GPU else {"num_blocks": 64, "max_batch_tokens": 256})
        outputs = model.generate_batch(prompts, config, continuous_batching_config=sizes, progress_bar=False)
        return [output.generated_tokens for output in outputs.values()]

    return generate

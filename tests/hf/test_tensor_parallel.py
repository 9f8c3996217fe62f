"""Run as a module under torchrun, this file is also each rank's program."""

import os
import sys

import pytest

from tests.processes import torchrun


@pytest.mark.slow
def test_two_gloo_ranks_give_the_same_tokens(tmp_path):
    from tests.hf.models import tiny

    tiny("llama", vocab_size=100).save_pretrained(tmp_path)
    process = torchrun("-m", __name__, tmp_path)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("same tokens") == 2


def check_batches(whole, sharded):
    """Ranks whose own generators differ still draw alike, and preempt alike."""
    import warnings

    import torch

    import kvops.hf
    from tests.hf.batch.checks import alone, drain, page_bytes, ragged, text, tokens_of

    warnings.simplefilter("error", kvops.hf.FallbackWarning)
    prompts, cache = ragged()[:5], kvops.hf.PagedCache(sharded, max_bytes=3 * page_bytes(sharded))
    greedy = kvops.hf.generate_batch(sharded, prompts, max_new_tokens=3, cache=cache)
    assert tokens_of(greedy) == [alone(whole, prompt, max_new_tokens=3) for prompt in prompts]
    torch.manual_seed(torch.distributed.get_rank())
    outputs = kvops.hf.generate_as_completed(
        sharded, prompts[:2], max_new_tokens=4, do_sample=True, cache=cache
    )
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, [output.generated_tokens for output in outputs])
    assert gathered[0] == gathered[1]

    # A rank with less host memory than the other decides for both.
    page, rank = page_bytes(sharded), torch.distributed.get_rank()
    cache = kvops.hf.PagedCache(sharded, max_bytes=3 * page, host_bytes=(1 + 9 * rank) * page)
    with kvops.hf.Engine(sharded, max_new_tokens=3, cache=cache) as engine:
        for i in (0, 1, 0):
            engine.add(text(90, i))
            (output,) = drain(engine).values()
    assert (output.cached_tokens, output.generated_tokens) == (32, alone(whole, text(90), max_new_tokens=3))

    for drafts in ("lookup", "self"):
        options = {"max_new_tokens": 9, "repetition_penalty": 0.3}
        drafted = kvops.hf.generate_batch(sharded, prompts[1:3], drafts=drafts, **options)
        assert tokens_of(drafted) == [alone(whole, prompt, **options) for prompt in prompts[1:3]]

    # One seed gives the parts of a model the same draws, and its copies their own.
    options = {"max_new_tokens": 9, "do_sample": True, "continuous_batching_config": {"seed": 1}}
    for model in (sharded, whole):
        tokens = tokens_of(kvops.hf.enable(model).generate_batch(prompts[:2], **options))
        torch.distributed.all_gather_object(gathered, tokens)
        assert (gathered[0] == gathered[1]) == (model is sharded)


def rank_main(folder):
    import pytest
    import torch
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    import kvops.hf
    from kvops.hf.model.internals import CACHE_KEY
    from tests.hf.batch.checks import alone, tokens_of
    from tests.hf.models import prompt

    whole = AutoModelForCausalLM.from_pretrained(folder)
    expected = whole.generate(**prompt(padded=True), max_new_tokens=6)
    sharded = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    cache = kvops.hf.Cache(sharded.config)
    assert torch.equal(
        sharded.generate(**prompt(padded=True), max_new_tokens=6, **{CACHE_KEY: cache}), expected
    )
    assert cache.layers[0].keys.shape[1] == sharded.config.num_key_value_heads // 2
    check_batches(whole, sharded)

    # Each rank holds a part of every weight, so one that stops early must go on taking part.
    model, inputs = AutoModelForCausalLM.from_pretrained(folder), prompt(padded=True)
    for module in (*model.model.layers, model):
        fully_shard(module)
    length = 9 + 4 * torch.distributed.get_rank()
    with pytest.warns(kvops.hf.FallbackWarning, match="spread over several devices"):
        assert torch.equal(kvops.hf.generate(model, **inputs, max_length=length), expected[:, :length])
    prompts = [[5] * length for length in (3, 400)[: 1 + torch.distributed.get_rank()]]
    with pytest.warns(kvops.hf.FallbackWarning, match="spread over several devices"):
        outputs = kvops.hf.generate_batch(model, prompts, max_new_tokens=3, max_bytes=1)
    assert tokens_of(outputs) == [alone(whole, each, max_new_tokens=3) for each in prompts]
    print("same tokens", flush=True)
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort a process whose interpreter is shutting down


if __name__ == "__main__":
    rank_main(sys.argv[1])

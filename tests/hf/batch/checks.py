"""Holding each request against the stock generate on its prompt alone."""

import random

import torch

import kvops.hf
from kvops.hf.runner import kept
from tests.helpers import DEVICE
from tests.hf.models import VOCAB


def text(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, VOCAB), k=length)


def ragged():
    """Of one token, short, repeated, with a common prefix, nested, and of exactly two pages twice."""
    prefix = text(37)
    return [text(1), text(7), prefix + text(3), text(64), prefix + text(9), text(7), prefix[:33], text(64)]


def alone(model, prompt, **options):
    ids = torch.tensor([prompt], device=DEVICE)
    start = 1 if model.config.is_encoder_decoder else len(prompt)
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, start:].tolist()


def tokens_of(outputs):
    return [output.generated_tokens for output in outputs.values()]


def check_batch(model, prompts, lengths=5, *, own=None, **options):
    outputs = kvops.hf.generate_batch(model, prompts, max_new_tokens=lengths, **options, **own or {})
    lengths = lengths if isinstance(lengths, list) else [lengths] * len(prompts)
    assert list(outputs) == [f"req_{i}" for i in range(len(prompts))]
    assert [output.prompt_ids for output in outputs.values()] == prompts
    pairs = zip(prompts, lengths, strict=True)
    assert tokens_of(outputs) == [alone(model, prompt, max_new_tokens=n, **options) for prompt, n in pairs]
    return outputs


def page_bytes(model):
    cache = kvops.hf.PagedCache(model)
    kvops.hf.generate_batch(model, [[5]], max_new_tokens=1, cache=cache)
    return sum(pool.page_bytes for pool in cache._pages._state.pools)


def held(model):
    """Bytes in the pages that kvops keeps for the model."""
    return sum(cache.nbytes for each in kept._idle[model] for cache in each.pages.values())


def drain(engine):
    """Each request's last output, in the order of their ids."""
    ended = {}
    while engine.pending:
        ended |= {x.request_id: x for x in engine.step() if x.finish_reason}
    return dict(sorted(ended.items(), key=lambda item: int(item[0][4:])))


class Stock:
    """One request under stock generate, a token at a time. Without its `cache`, it is computed again."""

    def __init__(self, model, prompt, **options):
        self.model, self.start, self.tokens, self.cache = model, len(prompt), list(prompt), None
        self.options = options | {"max_new_tokens": 1, "return_dict_in_generate": True}

    def check(self, output):
        if output.finish_reason != "cancelled":
            ids = torch.tensor([self.tokens], device=DEVICE)
            result = self.model.generate(
                ids, attention_mask=torch.ones_like(ids), past_key_values=self.cache, **self.options
            )
            self.tokens, self.cache = result.sequences[0].tolist(), result.past_key_values
        assert output.generated_tokens == self.tokens[self.start :]

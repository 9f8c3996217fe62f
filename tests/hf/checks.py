"""Holding a call of kvops against the stock generate."""

import contextlib
import copy
import functools

import pytest
import torch

import kvops.hf
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import DEVICE
from tests.hf.models import prompt, tiny

WHOLE = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
no_fallback = pytest.mark.filterwarnings("error::kvops.hf.FallbackWarning")


def fresh(name="llama", *args, **changes):
    """A tiny model that a test may change."""
    return copy.deepcopy(tiny(name, *args, **changes))


class Recorder:
    def __init__(self, action=None):
        self.seen, self.action = [], action

    def put(self, tokens):
        self.seen.append(tokens.tolist())
        if self.action is not None and len(self.seen) > 1:  # the first is the prompt
            self.action(len(self.seen) - 1)

    def end(self):
        self.seen.append("end")


@contextlib.contextmanager
def falls_back(reason):
    with pytest.warns(kvops.hf.FallbackWarning, match=reason) as caught:
        yield
    assert sum(each.category is kvops.hf.FallbackWarning for each in caught) == 1


def assert_same_output(ours, theirs):
    assert type(ours) is type(theirs) and torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(
        (ours.logits, ours.scores), (theirs.logits, theirs.scores), rtol=1e-4, atol=2e-4
    )


def check_as_stock(model, inputs, *, own=None, **options):
    """The result, what was streamed, and the random generator afterwards."""
    results, attention = [], model.config._attn_implementation
    for generate in (lambda **kwargs: kvops.hf.generate(model, **kwargs, **own or {}), model.generate):
        torch.manual_seed(1)
        streamer = None if options.get("num_beams") else Recorder()
        result = generate(**inputs, **{"max_new_tokens": 8, **WHOLE, **options}, streamer=streamer)
        results.append((result, streamer and streamer.seen, torch.rand(1, device=DEVICE)))
    (ours, *our_effects), (theirs, *their_effects) = results
    assert_same_output(ours, theirs)
    assert our_effects == their_effects and model.config._attn_implementation == attention
    assert ours[CACHE_KEY].get_seq_length() == theirs[CACHE_KEY].get_seq_length()
    return ours


def check_on_copies(prepare, inputs, *args, **changes):
    """For code with a memory. `prepare(model)` changes a new model, and returns the call's options."""
    results = []
    for generate in (kvops.hf.generate, lambda model, **kwargs: model.generate(**kwargs)):
        model = fresh(*args, **changes)
        results.append(generate(model, **inputs, **{"max_new_tokens": 8, **WHOLE, **prepare(model)}))
    assert_same_output(*results)
    return results[0]


def check_second_turn(model, inputs=None, **options):
    """A padded turn on the returned cache. The first answer ends early, behind the loop's last step."""
    inputs, turn, results = inputs or prompt(padded=True), prompt(padded=True, tokens=5), []
    end = inputs["input_ids"].shape[1] + 4
    rows = len(inputs["input_ids"])
    for generate in (functools.partial(kvops.hf.generate, model), model.generate):
        stop = [lambda ids, scores: torch.full((len(ids),), ids.shape[1] >= end, device=ids.device)]
        first = generate(**inputs, max_new_tokens=9, stopping_criteria=stop, **WHOLE)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
        second = generate(
            input_ids=torch.cat([first.sequences, turn["input_ids"][-rows:]], 1),
            attention_mask=torch.cat([mask, turn["attention_mask"][-rows:]], 1),
            max_new_tokens=4,
            **{CACHE_KEY: first[CACHE_KEY]},
            **WHOLE | options,
        )
        results.append((first, second))
    for ours, theirs in zip(*results, strict=True):
        assert_same_output(ours, theirs)

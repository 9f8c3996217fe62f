"""Models with convolution or recurrent state beside their attention."""

import copy
import pickle

import pytest
import torch

import kvops.hf
from kvops.hf import replayable
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.runner import kept, recurrent
from tests.helpers import FP8, mostly_slow
from tests.hf.checks import (
    WHOLE,
    Recorder,
    assert_same_output,
    check_as_stock,
    check_second_turn,
    falls_back,
    no_fallback,
)
from tests.hf.families import member
from tests.hf.models import prompt

pytestmark = no_fallback
HYBRIDS = """
    bamba falcon_h1 granitemoehybrid jamba lfm2 lfm2_moe lfm3 nemotron_h olmo_hybrid qwen3_5_text
    qwen3_5_moe_text qwen3_next zamba zamba2 zaya
"""


@pytest.mark.parametrize("name", mostly_slow(HYBRIDS.split()))
def test_a_padded_chat(captures, name):
    check_second_turn(member(name))
    assert len(captures) == 2  # the second has holes


@pytest.mark.parametrize("name", ["lfm2", "falcon_h1"])
def test_later_calls_replay_and_leave_earlier_caches_their_state(captures, name):
    model = member(name)
    cache = check_as_stock(model, prompt(), max_new_tokens=4)[CACHE_KEY]
    state = copy.deepcopy(cache.layers[0].conv_states)
    check_as_stock(model, prompt(tokens=2), max_new_tokens=4, do_sample=True)
    assert len(captures) == 1
    torch.testing.assert_close(cache.layers[0].conv_states, state, rtol=0, atol=0)
    check_as_stock(model, prompt(batch=1), max_new_tokens=4)


def test_a_large_state_is_not_kept(monkeypatch):
    monkeypatch.setattr(recurrent, "MAX_KEPT_BYTES", 8)
    check_second_turn(member("lfm2"))
    assert [each.recurrent for each in kept._idle[member("lfm2")]] == [None]


@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1"])
def test_a_step_that_fails_is_taken_back(quick, name):
    model, cache = copy.deepcopy(member(name)), kvops.hf.Cache(member(name).config)

    def fail(*args):
        raise KeyboardInterrupt

    streamer = Recorder(lambda count: count == 3 and model.lm_head.register_forward_hook(fail))
    with pytest.raises(KeyboardInterrupt):
        kvops.hf.generate(model, **prompt(), cache=cache, streamer=streamer, max_new_tokens=9)
    expected = member(name).generate(**prompt(), max_new_tokens=5, **WHOLE)
    ids = expected.sequences[:, :10]
    ours = kvops.hf.generate(
        member(name), ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=2, **WHOLE
    )
    torch.testing.assert_close(ours.logits, expected.logits[3:], rtol=1e-4, atol=2e-4)


def test_state_that_is_replaced_in_a_step_falls_back():
    def replace(module, args, kwargs, result):
        states = kwargs[CACHE_KEY].layers[0].conv_states
        states[0] = states[0] * 0.5

    model = copy.deepcopy(member("lfm2"))
    model.model.register_forward_hook(replayable(replace), with_kwargs=True)
    with falls_back("replaces its recurrent state"):
        check_as_stock(model, prompt())


@pytest.mark.parametrize("name", ["falcon_h1", "zaya"])
def test_a_layer_of_both_kinds_is_saved_whole(quick, name):
    model = member(name)
    first = kvops.hf.generate(model, **prompt(), max_new_tokens=2, kv_dtype=FP8, **WHOLE)
    assert first[CACHE_KEY].nbytes
    ids, caches = first.sequences, (pickle.loads(pickle.dumps(first[CACHE_KEY])), first[CACHE_KEY])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3, **WHOLE}
    assert_same_output(*(kvops.hf.generate(model, ids, cache=cache, **options) for cache in caches))


@pytest.mark.skipif(CACHE_KEY != "cache", reason="5.17 passes their cache under another name")
@pytest.mark.parametrize("name", ["mamba", "mamba2", "falcon_mamba"])
def test_a_model_with_no_attention(captures, name):
    check_as_stock(member(name), prompt(padded=True))
    assert len(captures) == 1


@pytest.mark.compiled_step
def test_a_compiled_step():
    check_as_stock(member("lfm2"), prompt(), own={"compile": True}, max_new_tokens=5)

"""`generate` with drafts: stock's greedy tokens and streams, the engine's samples, or a warning."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import kvops.hf
from tests.hf.batch.checks import tokens_of
from tests.hf.batch.test_drafts import each_kind, letters
from tests.hf.checks import Recorder, falls_back, fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import prompt, tiny
from tests.hf.test_vision import with_image

pytestmark = no_fallback
REPEATS = {"max_new_tokens": 14, "repetition_penalty": 0.3}


def drafted(paged_steps):
    return any(max(counts) > 1 for counts in paged_steps[1:])


@each_kind
@pytest.mark.parametrize("ends", ["length", "end token", "min_length", "stop string"])
def test_greedy_tokens_and_streams_are_stocks(paged_steps, ends, drafts):
    model, inputs, streams = tiny("llama"), prompt(padded=True, batch=3), (Recorder(), Recorder())
    answer = model.generate(**inputs, **REPEATS)[0, 7:].tolist()
    options = {
        "length": {"max_new_tokens": None, "max_length": 19, "suppress_tokens": answer[:1]},
        "end token": {"eos_token_id": [answer[3], 98]},
        "min_length": {"eos_token_id": answer[0], "min_length": 12},
        "stop string": {
            "eos_token_id": 98,
            "stop_strings": letters().decode(answer[2:4]),
            "tokenizer": letters(),
        },
    }[ends]
    options = inputs | REPEATS | options
    ours = kvops.hf.generate(model, **options, drafts=drafts, streamer=streams[0])
    assert torch.equal(ours, model.generate(**options, streamer=streams[1]))
    assert streams[0].seen == streams[1].seen and drafted(paged_steps)


def test_a_hybrids_tokens_are_stocks(paged_steps):
    model, options = member("qwen3_5_text"), prompt(padded=True) | REPEATS
    assert torch.equal(kvops.hf.generate(model, **options, drafts="lookup"), model.generate(**options))
    assert drafted(paged_steps)


def test_samples_are_the_engines_and_follow_torchs_seed(paged_steps):
    model, inputs = kvops.hf.enable(fresh(), drafts="lookup"), prompt(padded=True)
    options = {"do_sample": True, "temperature": 0.4, "num_return_sequences": 2, "max_new_tokens": 20}
    torch.manual_seed(3)
    first, second = (model.generate(**inputs, **options)[:, 7:].tolist() for _ in range(2))
    assert drafted(paged_steps) and first != second
    torch.manual_seed(3)
    assert first == tokens_of(kvops.hf.generate_batch(model, inputs, drafts=False, **options))
    torch.manual_seed(3)
    stock = tiny("llama").generate(**inputs, **options)
    torch.manual_seed(3)
    assert torch.equal(model.generate(**inputs, **options, drafts=False), stock)


def test_an_enabled_model_in_a_wrapper_and_with_a_cache(paged_steps):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model, inputs = get_peft_model(fresh(), config).train(), prompt(tokens=40)
    expected = model.generate(**inputs, **REPEATS)
    kvops.hf.enable(model, drafts="lookup", cache=kvops.hf.PagedCache(model))
    for _ in range(2):
        paged_steps.clear()
        assert torch.equal(model.generate(**inputs, **REPEATS), expected) and drafted(paged_steps)
    assert paged_steps[0] == [8, 8] and model.training


def test_images(paged_steps):
    model, inputs = with_image("qwen2_5_vl", padded=True)
    ours = kvops.hf.generate(model, **inputs, max_new_tokens=6, drafts="self")
    assert torch.equal(ours, model.generate(**inputs, max_new_tokens=6)) and drafted(paged_steps)


def test_a_streamer_that_changes_the_weights_is_followed():
    model, inputs = fresh(), prompt(batch=1)
    streamer = Recorder(lambda tokens: tokens == 1 and model.lm_head.weight.neg_())
    ours = kvops.hf.generate(model, **inputs, max_new_tokens=8, drafts="self", streamer=streamer)
    assert torch.equal(ours, model.generate(ours[:, :8], max_new_tokens=7))


@pytest.mark.parametrize(
    "name, options, reason",
    [
        ("llama", {"num_beams": 2}, "beam search"),
        ("llama", {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ("llama", {"logits_processor": [lambda ids, scores: -scores]}, "a logits processor"),
        ("llama", {"no_repeat_ngram_size": 2}, "NoRepeatNGramLogitsProcessor"),
        ("llama", {"stop_strings": "a", "tokenizer": letters()}, "no end token"),
        ("llama", {"return_dict_in_generate": True}, "returns a cache"),
        ("llama", {"position_ids": 5 + torch.arange(7)[None]}, "cannot run on pages"),
        ("bloom", {}, "the model's own code"),
    ],
)
def test_a_call_that_cannot_draft_says_why_and_is_stocks(name, options, reason):
    model, inputs = tiny(name), prompt(batch=1) | {"max_new_tokens": 4}
    inputs |= {key: x.to(model.device) if torch.is_tensor(x) else x for key, x in options.items()}
    with falls_back(reason):
        ours = kvops.hf.generate(model, **inputs, drafts=True)
    theirs = model.generate(**inputs)
    assert torch.equal(getattr(ours, "sequences", ours), getattr(theirs, "sequences", theirs))


def test_dropout_stays_on():
    model = get_peft_model(fresh(), LoraConfig(lora_dropout=0.5, task_type="CAUSAL_LM")).train()
    with falls_back("dropout"):
        kvops.hf.generate(model, **prompt(), max_new_tokens=2, drafts=True)

"""generate_batch on each kind of model: on pages where that is right, and else in padded batches."""

import copy
import functools

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import kvops.hf
from kvops.hf import replayable
from kvops.hf.decoding import padded
from kvops.hf.engine import sampler
from kvops.hf.model import internals
from tests.helpers import DEVICE, FP8, mostly_slow
from tests.hf.batch.checks import check_batch, page_bytes, ragged, text, tokens_of
from tests.hf.checks import falls_back, fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import CONFIGS, NO_GRAPH, VOCAB, prompt, randomized, tiny

LENGTHS = [6, 2, 5, 3, 1, 7, 4, 6]


@no_fallback
@pytest.mark.parametrize("name", mostly_slow([name for name in CONFIGS if name not in NO_GRAPH], 4))
def test_each_request_gets_its_own_tokens(captures, paged_steps, name):
    model = tiny(name)
    expected = tokens_of(check_batch(model, ragged(), LENGTHS, own={"drafts": False}))
    assert paged_steps and captures
    tight = kvops.hf.generate_batch(
        model, ragged()[::-1], max_new_tokens=LENGTHS[::-1], max_bytes=3 * page_bytes(model)
    )
    assert tokens_of(tight) == expected[::-1]


@no_fallback
@pytest.mark.parametrize("name", mostly_slow(["qwen3", "gpt_oss"]))
def test_on_kernels_with_graphs(on_kernels, launches, captures, name):
    check_batch(tiny(name), ragged()[:5], [6, 6, 6, 3, 1], own={"drafts": False})
    assert captures and {"sample", "attend_narrow", "append_to_pages"} <= set(launches)
    count = len(captures)
    check_batch(tiny(name), [text(9), text(2), text(5)], 4, own={"drafts": False})
    assert len(captures) == count


@no_fallback
@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"])
def test_a_pretrained_model(quick, name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer, examples = AutoTokenizer.from_pretrained(name), "France: Paris\nItaly: Rome\n" * 4
    prompts = tokenizer([f"{examples}Spain:", "Rivers flow", f"{examples}Peru:", "One, two,"])["input_ids"]
    check_batch(model, prompts, 6, own={"max_bytes": 3 * page_bytes(model)})
    stopped = check_batch(model, prompts, 8, stop_strings=["\n", "our"], tokenizer=tokenizer)
    assert min(map(len, tokens_of(stopped))) < 8
    kvops.hf.generate_batch(model.bfloat16(), prompts, max_new_tokens=2)  # rounding is no reason to fall back


@no_fallback
@pytest.mark.parametrize("name", ["llama", "mixtral", "gemma3_text"])
@pytest.mark.parametrize("narrow", [FP8, torch.int8], ids=str)
def test_sixteen_and_eight_bits_stay_on_pages(quick, name, narrow):
    # With a choice of experts, any rounding may tip a near tie between two of them.
    model = fresh(name, **{"num_experts_per_tok": 4} if name == "mixtral" else {}).bfloat16()
    exact, rounded = (
        kvops.hf.generate_batch(model, ragged(), max_new_tokens=1, return_logprobs=True, kv_dtype=dtype)
        for dtype in (None, narrow)
    )
    errors = [
        abs(a.logprobs[0] - b.logprobs[0]) for a, b in zip(exact.values(), rounded.values(), strict=True)
    ]
    assert 0 < max(errors) < 0.3


@pytest.mark.parametrize("name", ["diffllama", "bloom", "openai-gpt"])
def test_a_model_that_cannot_be_paged(quick, paged_steps, name):
    with falls_back("since"):
        check_batch(
            tiny(name), ragged(), LENGTHS, repetition_penalty=1.3, eos_token_id=[8, 9, 10], min_new_tokens=2
        )
    assert not paged_steps


def test_a_model_that_padding_would_shift(quick):
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
    model = randomized(
        AutoModelForCausalLM.from_config(AutoConfig.for_model("trocr", vocab_size=VOCAB, **sizes))
    )
    with falls_back("since"):
        check_batch(model, ragged(), LENGTHS)


def test_a_model_with_an_encoder(quick):
    config = AutoConfig.for_model(
        "t5",
        vocab_size=VOCAB,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    with falls_back("encoder"):
        check_batch(
            randomized(AutoModelForSeq2SeqLM.from_config(config)), ragged(), LENGTHS, repetition_penalty=2.0
        )


def convolution(module, args, y):
    """Of a prompt: it keeps no state, and ignores padding."""
    return y + 0.5 * torch.nn.functional.pad(y, (0, 0, 1, -1))


def capacity(module, args, y):
    """At most three tokens of a batch have any one channel as their largest."""
    choice = torch.nn.functional.one_hot(y.flatten(0, 1).argmax(1), y.shape[2])
    return y * ((choice.cumsum(0) * choice).sum(1) <= 3).view(*y.shape[:2], 1)


def last_token(module, args, y):
    return torch.cat([y[:, :-1], -y[:, -1:]], 1)


@pytest.mark.parametrize("hook", [convolution, capacity, last_token])
def test_mixing_is_found_by_trying(quick, hook):
    """These stand for a library's layers that mix tokens."""
    model = fresh()
    check_batch(model, ragged()[:2])
    handle = model.model.embed_tokens.register_forward_hook(replayable(functools.partial(hook)))
    with falls_back("mixes tokens"):
        check_batch(model, ragged(), LENGTHS)
    with falls_back("mixes tokens"):
        kvops.hf.generate_batch(model.bfloat16(), ragged(), max_new_tokens=1)
    handle.remove()


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_other_logits_when_packed_are_found_by_trying(quick, name):
    model = fresh(name).bfloat16()
    model.model.norm.register_forward_hook(replayable(lambda module, args, y: y if y.shape[1] <= 4 else -y))
    with falls_back("other logits"):
        kvops.hf.generate_batch(model, ragged(), max_new_tokens=1)


@pytest.mark.parametrize("name, seed", [("qwen3_next", 3), ("qwen3_5_text", 85), ("gpt_oss", 1)])
def test_an_unlucky_rounding_does_not_cost_a_model_its_pages(quick, name, seed):
    model = copy.deepcopy(member(name))
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.mul_(1 + torch.randn_like(parameter) / 20)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert kvops.hf.explain(model)["generate_batch"] == ("pages", None)


def test_a_hook_that_follows_the_longest_row(quick):
    model = fresh()
    model.model.rotary_emb.register_forward_pre_hook(
        lambda module, args, kwargs: (
            args,
            {"position_ids": (x := kwargs["position_ids"]) // (1 + (x.max() > 300))},
        ),
        with_kwargs=True,
    )
    replayable(model)
    with falls_back("mixes tokens"):
        check_batch(model, [text(5), text(310), text(20)])


def test_rope_that_follows_the_longest_row(quick):
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "original_max_position_embeddings": 20}
    config = tiny("llama").config.to_dict() | {
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    }
    model = randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)))
    with falls_back("RoPE"):
        check_batch(model, ragged(), LENGTHS)


@no_fallback
def test_long_rope_is_each_requests_own(captures, paged_steps):
    """Against passes with no cache: transformers 5.17 loses a text's history as it grows long."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    config = tiny("phi3").config.to_dict() | {"rope_parameters": rope, "original_max_position_embeddings": 40}
    model = randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)))
    prompts = [text(70)[:length] for length in (5, 37, 37, 39, 40, 41, 70)]
    expected = [each[:] for each in prompts]
    for tokens in expected * 6:
        tokens.append(int(model(torch.tensor([tokens], device=DEVICE)).logits[0, -1].argmax()))
    cache = kvops.hf.PagedCache(model)
    for options in (
        {"cache": cache},
        {"cache": cache},
        {"max_bytes": 3 * page_bytes(model), "prefill_chunk_size": 9},
    ):
        outputs = kvops.hf.generate_batch(model, prompts, max_new_tokens=6, **options)
        assert tokens_of(outputs) == [tokens[-6:] for tokens in expected]
    assert captures and paged_steps


@no_fallback
def test_chunked_attention(captures, paged_steps):
    model = tiny("llama4_text", floor_scale=8, attn_scale=2.0)
    expected = tokens_of(check_batch(model, ragged(), LENGTHS))
    tight = {"max_bytes": 3 * page_bytes(model), "prefill_chunk_size": 7}
    assert tokens_of(kvops.hf.generate_batch(model, ragged(), max_new_tokens=LENGTHS, **tight)) == expected
    assert captures and paged_steps
    for each, inputs in ((model, prompt()), (tiny("llama4_text"), prompt(padded=True))):
        assert torch.equal(
            kvops.hf.generate(each, **inputs, max_new_tokens=9), each.generate(**inputs, max_new_tokens=9)
        )


def test_padded_batches_are_sorted_draw_as_pages_do_and_shrink_when_memory_is_short(quick, monkeypatch):
    model, shapes = fresh(), []
    options = {"max_new_tokens": 4, "do_sample": True, "seed": 1, "num_return_sequences": 2}
    expected = tokens_of(kvops.hf.generate_batch(model, ragged(), **options))
    monkeypatch.setattr(internals, "takes_attention_function", lambda model: False)
    generate = padded.PaddedBackend._generate

    def first_logits(rows):
        return torch.stack([model(torch.tensor([x.tokens], device=DEVICE)).logits[0, -1] for x in rows])

    def in_little_memory(self, rows, cache):
        if len(rows) > 4:
            sampler.deliver(sampler.draw(first_logits(rows), list(range(len(rows))), rows))
            raise torch.OutOfMemoryError
        shapes.extend(len(row.prompt) for row in rows)
        yield from generate(self, rows, cache)

    monkeypatch.setattr(padded.PaddedBackend, "_generate", in_little_memory)
    with falls_back("in padded batches, not on pages, since .* cannot be replaced"):
        assert tokens_of(kvops.hf.generate_batch(model, ragged(), **options)) == expected
    assert shapes == sorted(shapes) and len(shapes) == 16


def test_a_step_that_cannot_be_captured_stays_on_pages(paged_steps):
    model = fresh(num_hidden_layers=1)
    model.lm_head.register_forward_hook(lambda module, args, y: y + 0 * y.sum().item())
    replayable(model)
    with falls_back("on pages without a graph, since .* cannot be captured"):
        check_batch(model, [text(3), text(6)], 5)
    assert len(paged_steps) == 5


@no_fallback
@pytest.mark.compiled_step
def test_compiled(quick):
    check_batch(fresh(num_hidden_layers=1), ragged(), LENGTHS, own={"compile": True})


def test_a_model_with_no_table_of_positions_runs_past_its_stated_length(quick):
    check_batch(member("nemotron_h", max_position_embeddings=16), [text(12), text(20)], 7)
    with falls_back("recurrent state"):
        check_batch(member("jamba", max_position_embeddings=16), [text(12), text(20)], 7)


@pytest.fixture
def batches(monkeypatch):
    sizes, generate = [], padded.PaddedBackend._generate
    monkeypatch.setattr(
        padded.PaddedBackend, "_generate", lambda *args: sizes.append(len(args[1])) or generate(*args)
    )
    return sizes


def test_a_high_limit_does_not_shrink_a_padded_batch(quick, batches):
    options = {"max_new_tokens": 32768, "eos_token_id": list(range(128))}
    with falls_back("in padded batches"):
        outputs = kvops.hf.generate_batch(member("jamba"), [text(3 + i % 4, i) for i in range(32)], **options)
    assert batches == [32] and {*map(len, tokens_of(outputs))} == {1}


def test_rows_that_outgrow_a_padded_batch_go_on_in_another(quick, batches, monkeypatch):
    monkeypatch.setattr(padded, "MAX_TOKENS", 40)
    monkeypatch.setattr(padded, "EXPECTED_TOKENS", 2)
    with falls_back("in padded batches"):
        check_batch(
            member("jamba"), [text(3), text(5), text(4), text(5, 1)], [2, 20, 9, 6], repetition_penalty=2.0
        )
    assert batches[0] == 4 and len(batches) > 2

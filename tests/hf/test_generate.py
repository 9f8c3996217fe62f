"""kvops.hf.generate, against the stock generate with eager attention."""

import gc
import warnings

import pytest
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    StoppingCriteriaList,
)

import kvops.hf
from kvops.hf import replayable
from kvops.hf.model import snapshot
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.runner import kept
from kvops.memory import virtual_memory
from tests.helpers import DEVICE, EIGHT_BITS, GPU, mostly_slow
from tests.hf.checks import WHOLE, assert_same_output, check_as_stock, falls_back, fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import BASE, CONFIGS, FALL_BACK, NO_GRAPH, prompt, randomized, tiny

pytestmark = no_fallback


@pytest.mark.parametrize("padded", mostly_slow([True, False]))
@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in NO_GRAPH])
def test_architectures_on_the_graph_path(operations, name, padded):
    kept.copies_scalars.discard(tiny(name))
    check_as_stock(tiny(name), prompt(padded), max_new_tokens=6, do_sample=padded)
    refused = tiny(name) in kept.copies_scalars  # a GPU cannot capture a number's copy, so it warms up again
    assert not refused or (GPU and name == "gemma3n_text")
    assert operations.count("append") == 2 * (3 + refused)  # a prefill, a warm-up and a capture


@pytest.mark.parametrize("score", ["nan", "inf", "-inf"])
def test_scores_that_allow_no_draw_raise(score):
    def spoil(ids, scores):
        return scores.index_fill(0, ids.new_ones(1), float(score))

    with pytest.raises(RuntimeError, match="none can be drawn"):
        kvops.hf.generate(
            tiny("llama"), **prompt(True), max_new_tokens=2, do_sample=True, logits_processor=[spoil]
        )


def test_draws_are_stocks_among_huge_scores_that_tie():
    def tie(ids, scores):
        return scores.index_fill(1, ids.new_tensor([3, 5, 8]), torch.finfo(scores.dtype).max)

    check_as_stock(tiny("llama"), prompt(True), max_new_tokens=6, do_sample=True, logits_processor=[tie])


@pytest.mark.parametrize(
    "name, kernels",
    [
        ("qwen3", "rms_norm rope gated"),
        ("gemma2", "rms_norm rope gated"),  # a window and a softcap
        ("gpt_oss", "route multiply"),  # sinks
        ("gpt_neox", "rope"),  # on a part of each head
    ],
)
def test_each_kind_of_layer_on_the_kernels(on_kernels, launches, captures, name, kernels):
    check_as_stock(tiny(name), prompt(padded=True), max_new_tokens=4)
    assert len(captures) == 1 and {"append", "attend", *kernels.split()} <= set(launches)


@pytest.mark.parametrize(
    "name, reason",
    list(
        zip(
            FALL_BACK,
            ["works on its cached keys", "reads its attention mask", "cannot be replaced"],
            strict=True,
        )
    ),
)
def test_other_models_fall_back_with_one_warning(name, reason):
    with falls_back(reason):
        result = check_as_stock(tiny(name), prompt(padded=True))
    assert isinstance(result[CACHE_KEY], kvops.hf.Cache)


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"assistant_early_exit": 1}, "assistant_early_exit"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"cache_implementation": "dynamic"}, "does not use a kvops"),
    ],
    ids=str,
)
def test_other_calls_fall_back(options, reason):
    with falls_back(reason):
        check_as_stock(fresh(), prompt(batch=1), **options)  # transformers may leave hooks on the model


def test_a_model_that_leaves_a_layer_of_its_cache_empty_falls_back(quick):
    """After 5.17 the model reads its cache's length on the host, and that is met first."""
    oldest = transformers.__version__.startswith("5.17.")
    with falls_back("leaves a layer of its cache empty" if oldest else "works on its cache during a step"):
        check_as_stock(member("mllama"), prompt())


def test_a_model_with_recurrent_state_outside_its_cache_falls_back(quick):
    """Its convolutions read what attention made of the padding, which kvops' attention leaves at 0."""
    config = AutoConfig.for_model("recurrent_gemma", **BASE | {"num_hidden_layers": 4, "head_dim": 8})
    model = randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    with falls_back("keeps state"):
        ours = kvops.hf.generate(model, **prompt(padded=True), max_new_tokens=3, **WHOLE)
    assert_same_output(ours, model.generate(**prompt(padded=True), max_new_tokens=3, **WHOLE))


def test_a_model_without_a_cache_is_given_none():
    model = tiny("openai-gpt")
    with falls_back("does not use a kvops"):
        ours = kvops.hf.generate(model, **prompt(), max_new_tokens=3)
    assert torch.equal(ours, model.generate(**prompt(), max_new_tokens=3))


def test_a_model_that_reads_its_own_outputs_between_steps_falls_back():
    class Reader(type(tiny("llama"))):
        def _update_model_kwargs_for_generation(self, outputs, model_kwargs, **options):
            assert outputs[CACHE_KEY] is not None
            return super()._update_model_kwargs_for_generation(outputs, model_kwargs, **options)

    model = fresh()
    model.__class__ = Reader
    with falls_back("from step to step"):
        check_as_stock(model, prompt())


@pytest.mark.gpu
def test_a_model_that_copies_from_the_host_falls_back():
    with falls_back("cannot be captured"):
        check_as_stock(tiny("phimoe"), prompt())


def test_a_model_that_syncs_falls_back():
    model = fresh()
    model.model.layers[1].register_forward_pre_hook(
        lambda module, args: (args[0] + 0 * args[0].sum().item(),)
    )
    replayable(model)
    with falls_back("cannot be captured"):
        check_as_stock(model, prompt(), do_sample=True)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"do_sample": True, "eos_token_id": list(range(2, 25)), "max_new_tokens": 40},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5]]},
        {
            "stopping_criteria": StoppingCriteriaList(
                [lambda ids, scores: torch.full((2,), ids.shape[1] >= 13, device=DEVICE)]
            )
        },
        {"prefill_chunk_size": 3},
        {"max_new_tokens": 1},
        {"guidance_scale": 1.5},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.slow
def test_generates_own_arguments(options):
    check_as_stock(tiny("gemma2"), prompt(padded=True), **options)


def test_the_plain_result_and_positional_inputs_and_embeddings():
    model, ids = tiny("llama"), prompt()["input_ids"]
    assert torch.equal(kvops.hf.generate(model, ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4))
    check_as_stock(model, {"inputs_embeds": model.get_input_embeddings()(ids)})


@pytest.mark.parametrize("key", ["past_key_values", "cache"])
def test_a_chat_goes_on_in_the_cache_passed_in(key):
    model, inputs = tiny("gemma2"), prompt(padded=True)
    cache = kvops.hf.Cache(model.config)
    for _ in range(2):
        stop = StoppingCriteriaList(
            [
                lambda ids, scores, end=inputs["input_ids"].shape[1] + 5: torch.full(
                    (2,), ids.shape[1] == end, device=DEVICE
                )
            ]
        )
        answer = kvops.hf.generate(model, **inputs, **{key: cache}, max_new_tokens=9, stopping_criteria=stop)
        assert torch.equal(answer, model.generate(**inputs, max_new_tokens=5))
        assert cache.get_seq_length() == answer.shape[1] - 1
        inputs = {
            "input_ids": torch.cat([answer, answer[:, -2:]], 1),
            "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 7), value=1),
        }


@pytest.mark.parametrize("dtype", EIGHT_BITS, ids=str)
def test_kv_dtype(dtype):
    model = tiny("gemma2")
    ours = kvops.hf.generate(model, **prompt(), max_new_tokens=6, kv_dtype=dtype)
    assert torch.equal(
        ours,
        model.generate(
            **prompt(), max_new_tokens=6, **{CACHE_KEY: kvops.hf.Cache(model.config, kv_dtype=dtype)}
        ),
    )
    with pytest.raises(ValueError, match="kv_dtype"):
        kvops.hf.generate(model, **prompt(), kv_dtype=dtype, cache=DynamicCache(config=model.config))


@pytest.mark.compiled_step
def test_compile_once_for_all_lengths():
    check_as_stock(tiny("gemma2"), prompt(padded=True), own={"compile": True})
    with torch.compiler.set_stance("fail_on_recompile"):
        check_as_stock(tiny("gemma2"), prompt(padded=True, tokens=12), own={"compile": True})
        assert (
            len(kept._idle.pop(tiny("gemma2"))[0].graphs._graphs) == GPU
        )  # without it too, nothing compiles
        check_as_stock(tiny("gemma2"), prompt(tokens=5), own={"compile": True})

    compiled = kept.compiled_logits_of(tiny("gemma2"))
    torch.compiler.reset()  # which may unload the kernels that a kept graph operations
    assert kept.compiled_logits_of(tiny("gemma2")) is not compiled


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("passes", [0, 1, 2])
def test_the_model_is_left_as_it_was_after_an_error(error, passes):
    model, left = fresh("llama", "sdpa"), iter(range(passes))
    cache = kvops.hf.Cache(model.config)

    def fail(module, args):
        if next(left, None) is None:
            raise error

    hook = model.model.layers[1].register_forward_pre_hook(replayable(fail))
    with pytest.raises(error):
        kvops.hf.generate(model, **prompt(), cache=cache, max_new_tokens=8)
    hook.remove()
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(
        kvops.hf.generate(model, **prompt(), max_new_tokens=4), model.generate(**prompt(), max_new_tokens=4)
    )


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"])
def test_pretrained_models_and_stop_strings(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").to(
        DEVICE
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("The capital of France is", return_tensors="pt").to(DEVICE)
    options = {"max_new_tokens": 12, "stop_strings": ["."], "tokenizer": tokenizer}
    assert torch.equal(kvops.hf.generate(model, **inputs, **options), model.generate(**inputs, **options))
    assert snapshot.of_model(model, model.device).complete  # loading leaves attributes of its own


@pytest.mark.gpu
def test_200_calls_leak_no_memory_addresses_or_graphs(monkeypatch):
    model = tiny("llama", head_dim=128, max_position_embeddings=4096)
    reserved, call = [], virtual_memory.call

    def counting(name, *args):
        reserved.append({"cuMemAddressReserve": 1, "cuMemAddressFree": -1}.get(name, 0))
        return call(name, *args)

    def held_after(calls):
        for i in range(calls):
            kvops.hf.generate(
                model, **prompt(i % 2, batch=4, tokens=(5, 300, 1500, 40, 1200)[i % 5]), max_new_tokens=4
            )
        graphs = sum(type(x) is torch.cuda.CUDAGraph for x in gc.get_objects())
        return sum(reserved), graphs, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    gc.collect()
    monkeypatch.setattr(virtual_memory, "call", counting)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        assert held_after(20) == held_after(200)
    assert sum(reserved) == 0 and 1 in reserved

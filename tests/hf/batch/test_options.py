"""Each generation option works as in stock generate, or is refused by name."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    NoRepeatNGramLogitsProcessor,
    SynthIDTextWatermarkLogitsProcessor,
    WatermarkingConfig,
)

import kvops.hf
from kvops.hf import replayable
from kvops.hf.engine import prompts as prompt_checks
from kvops.hf.engine import sampler
from tests.helpers import DEVICE
from tests.hf.batch.checks import alone, check_batch, page_bytes, ragged, text, tokens_of
from tests.hf.checks import fresh, no_fallback
from tests.hf.models import VOCAB, tiny

pytestmark = [no_fallback, pytest.mark.usefixtures("quick")]
ENDS = {"eos_token_id": list(range(20, 50))}


@replayable
def forbid_last(ids, scores):
    assert ids.shape[0] == scores.shape[0] == 1 and scores.dtype == torch.float32
    return scores.scatter(1, (ids[:, -2:] * 7) % VOCAB, torch.inf if ids.shape[1] % 3 == 0 else -torch.inf)


@pytest.mark.parametrize(
    "options",
    [
        ENDS,
        {"eos_token_id": torch.arange(20, 50), "min_new_tokens": 4},
        ENDS | {"min_length": 11},
        {"repetition_penalty": 1.8},
        ENDS | {"repetition_penalty": 0.6, "min_new_tokens": 3, "no_repeat_ngram_size": 2},
        {"suppress_tokens": list(range(50)), "begin_suppress_tokens": list(range(50, 80))},
        {"bad_words_ids": [[i] for i in range(60)], "sequence_bias": [[[70], 2.0]]},
        {"forced_eos_token_id": 5, "forced_bos_token_id": 6},
        {"eos_token_id": 5, "exponential_decay_length_penalty": (2, 3.0)},
        {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2},
        {"watermarking_config": WatermarkingConfig(bias=5.0)},
        {"logits_processor": [forbid_last]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [ids[-1].item() // 2, 7, 8]},
        {"stopping_criteria": [replayable(lambda ids, scores: ids[:, -1] % 3 == 0)]},
        {
            "logits_processor": [NoRepeatNGramLogitsProcessor(1)],
            "stopping_criteria": [EosTokenCriteria(ENDS["eos_token_id"])],
        },
    ],
    ids=lambda options: " ".join(options),
)
def test_an_option_acts_as_on_the_prompt_alone(options):
    outputs = check_batch(tiny("llama"), ragged()[:5], 7, **options)
    assert tokens_of(outputs) != tokens_of(
        kvops.hf.generate_batch(tiny("llama"), ragged()[:5], max_new_tokens=7)
    )


class ThirdCall:
    """As a processor it forces a token, and as a criterion it stops."""

    calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        if scores is None:
            return torch.tensor([self.calls == 3], device=DEVICE)
        return scores.index_fill(1, ids.new_tensor([5]), 99) if self.calls == 3 else scores


@pytest.mark.parametrize("option", ["logits_processor", "stopping_criteria"])
def test_a_callback_with_state_serves_one_request_only(paged_steps, option):
    model, several = tiny("llama"), "ThirdCall would serve more than one request.*replayable"
    for inputs, count in ((ragged()[:4], 1), (itertools.repeat([5], 9), 1), ([text(7)], 2)):
        for call in (kvops.hf.generate_as_completed, kvops.hf.generate_batch):
            with pytest.raises(ValueError, match=several):
                list(
                    call(model, inputs, do_sample=True, num_return_sequences=count, **{option: [ThirdCall()]})
                )
    assert not paged_steps
    outputs = kvops.hf.generate_batch(model, [text(7)], max_new_tokens=5, **{option: [ThirdCall()]})
    assert tokens_of(outputs) == [alone(model, text(7), max_new_tokens=5, **{option: [ThirdCall()]})]


def test_not_all_of_transformers_processors_are_stateless():
    sizes = {"sampling_table_size": 9, "sampling_table_seed": 0, "context_history_size": 9}
    processor = SynthIDTextWatermarkLogitsProcessor(2, [1], **sizes, device=DEVICE)
    with pytest.raises(ValueError, match="more than one request"):
        kvops.hf.generate_batch(tiny("llama"), ragged(), logits_processor=[processor])


def test_allowed_tokens_are_asked_for_by_the_prompts_place():
    allowed = {"prefix_allowed_tokens_fn": lambda row, ids: [row + 10], "do_sample": True}
    outputs = kvops.hf.generate_batch(
        tiny("llama"), [[5]] * 2, max_new_tokens=1, num_return_sequences=2, **allowed
    )
    assert tokens_of(outputs) == [[10], [10], [11], [11]]


def test_with_no_length_an_answer_runs_to_its_end_or_to_a_limit(monkeypatch):
    model, prompts = tiny("llama", max_position_embeddings=80), [text(7), text(90)]
    monkeypatch.setattr(prompt_checks, "MAX_NEW_TOKENS", 25)
    whole = [alone(model, prompts[0], max_length=80), alone(model, prompts[1], max_new_tokens=25)]
    assert tokens_of(kvops.hf.generate_batch(model, prompts)) == whole
    end = next(token for i, token in enumerate(whole[0]) if whole[0].index(token) == i > 20)
    ended = kvops.hf.generate_batch(model, prompts[:1], eos_token_id=end)
    assert tokens_of(ended) == [whole[0][: whole[0].index(end) + 1]]
    tight = kvops.hf.generate_batch(model, prompts[:1], max_bytes=2 * page_bytes(model))
    assert tokens_of(tight) == [whole[0][: 65 - 7]]
    table = tiny("gpt2", max_position_embeddings=40)
    assert tokens_of(kvops.hf.generate_batch(table, prompts[:1])) == [alone(table, prompts[0], max_length=40)]
    with pytest.raises(ValueError, match="has 40 positions"):
        kvops.hf.generate_batch(table, prompts)


def test_lengths_and_other_options_come_from_the_call_then_its_config_then_the_model():
    model, prompts = fresh(), ragged()[:2]

    def check(*args, **options):
        expected = [
            alone(model, prompt, generation_config=next(iter(args), None), **options) for prompt in prompts
        ]
        assert tokens_of(kvops.hf.generate_batch(model, prompts, *args, **options)) == expected
        return list(map(len, expected))

    assert check(max_length=9) == check(GenerationConfig(max_length=9)) == [8, 2]
    model.generation_config.update(max_new_tokens=6, repetition_penalty=2.0, eos_token_id=list(range(40)))
    model.generation_config.chat_format = "chatml"
    assert check(eos_token_id=None) == [6, 6] != check()
    assert check(GenerationConfig(max_new_tokens=3, min_new_tokens=3), repetition_penalty=0.5) == [3, 3]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5, "top_k": 0},
        {"top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5},
        {"temperature": 1.4, "min_p": 0.3},
        {"temperature": 0.7, "typical_p": 0.5, "top_k": 30},
        {"temperature": 0.7, "top_p": 0.6, "suppress_tokens": list(range(30))},
    ],
    ids=str,
)
def test_frequencies_and_logprobs_are_the_models(options):
    model, prompt, draws = tiny("llama"), text(7), 2000
    ids = torch.tensor([prompt], device=DEVICE)
    options = options | {"do_sample": True, "max_new_tokens": 1}
    stock = model.generate(ids, **options, return_dict_in_generate=True, output_scores=True)
    expected = stock.scores[0][0].log_softmax(0).cpu()
    outputs = kvops.hf.generate_batch(
        model, [prompt], num_return_sequences=draws, return_logprobs=np.True_, **options
    )
    tokens, p = torch.tensor(tokens_of(outputs))[:, 0], expected.exp()
    assert ((tokens.bincount(minlength=VOCAB) - draws * p).abs() <= 4.5 * (draws * p * (1 - p)).sqrt()).all()
    logprobs = torch.tensor([output.logprobs[0] for output in outputs.values()])
    torch.testing.assert_close(logprobs, expected[tokens], atol=2e-4, rtol=0)


def test_greedy_logprobs():
    model, prompt = tiny("llama"), text(7)
    (output,) = kvops.hf.generate_batch(model, [prompt], max_new_tokens=5, return_logprobs=True).values()
    logits = model(torch.tensor([prompt + output.generated_tokens], device=DEVICE)).logits[0, 6:-1]
    assert output.logprobs == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=2e-4)
    assert kvops.hf.generate_batch(model, [prompt], max_new_tokens=1)["req_0"].logprobs == []


def test_draws_depend_on_the_seed_the_place_and_the_position():
    def draw(prompts, **options):
        options = {"max_new_tokens": 9, "do_sample": True, "temperature": 50.0, "top_k": 0} | options
        return tokens_of(kvops.hf.generate_batch(tiny("llama"), prompts, **options))

    first, second = draw([text(7)] * 2, seed=5)
    assert first != second and len(set(first)) > 5 and draw([text(7)], seed=6) != [first]
    assert draw([text(90), text(7), text(3)], seed=5)[1] == second
    assert draw([text(7)], seed=5, num_return_sequences=2, max_new_tokens=4) == [first[:4], second[:4]]
    torch.manual_seed(1)
    unseeded = draw([text(7)])
    assert draw([text(7)]) != unseeded
    torch.manual_seed(1)
    assert draw([text(7)]) == unseeded
    sampled = [{"input_ids": text(7), "do_sample": True}]
    assert draw(sampled, do_sample=False) != draw(sampled, do_sample=False)
    state = torch.get_rng_state()
    assert draw([text(7)], do_sample=False) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "inputs, options, error, message",
    [
        ([[5]], {"num_beams": 2}, ValueError, "num_beams=2"),
        ([[5]], {"guidance_scale": 2.0, "max_time": 9}, ValueError, "guidance_scale=2.0, max_time=9"),
        ([[5]], {"output_scores": True, "return_dict_in_generate": True}, ValueError, "output_scores"),
        ([[5]], {"prompt_lookup_num_tokens": 3}, ValueError, "prompt_lookup_num_tokens"),
        ([[5]], {"cache_implementation": "quantized"}, ValueError, "cache_implementation"),
        ([[5]], {"streamer": 1, "temprature": 1}, ValueError, "streamer, temprature"),
        ([[5]], {"generation_config": GenerationConfig(temprature=2)}, ValueError, "temprature"),
        ([[5]], {"generation_config": {}}, TypeError, "GenerationConfig"),
        ([[5]], {"do_sample": True, "temperature": 0.0}, ValueError, "temperature.*do_sample=False"),
        ([[5]], {"n": 2, "stop": "a"}, ValueError, r"n .use num_return_sequences., stop .use stop_strings"),
        ([[5]], {"do_sample": True, "temperature": float("nan")}, ValueError, "temperature"),
        ([[5]], {"do_sample": True, "top_k": -1}, ValueError, "top_k.*0 for no limit"),
        ([[5]], {"do_sample": True, "top_p": -0.5}, ValueError, "top_p"),
        ([[5]], {"repetition_penalty": 0.0}, ValueError, "penalty"),
        ([[5]], {"stop_strings": "a"}, ValueError, "tokenizer"),
        ([[5]], {"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ([[5]], {"max_new_tokens": [1, 2]}, ValueError, "2 entries"),
        (iter([[5], [6]]), {"max_new_tokens": [1]}, ValueError, r"none for inputs\[1\]"),
        ([[5], [6]], {"max_new_tokens": [1, 2.5]}, TypeError, r"max_new_tokens\[1\]"),
        ([[5, 6]], {"max_length": 2}, ValueError, "max_length is 2"),
        ([[5]], {"seed": "1"}, TypeError, "seed"),
        ([[5]], {"max_bytes": -1}, ValueError, "max_bytes"),
        ([[5]], {"cache": kvops.PagedCache(2)}, TypeError, "kvops.hf.PagedCache"),
        ([[5], []], {}, ValueError, r"inputs\[1\].* is empty"),
        ([[5], [VOCAB]], {}, ValueError, rf"inputs\[1\].* token id {VOCAB}"),
        ([[-1]], {}, ValueError, "token id -1"),
        ([5, 6], {}, TypeError, r"inputs\[0\]"),
        (["text"], {}, TypeError, r"inputs\[0\].* it is a str"),
        ("text", {}, TypeError, "inputs is a str"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(paged_steps, inputs, options, error, message):
    with pytest.raises(error, match=message):
        kvops.hf.generate_batch(tiny("llama"), inputs, **options)
    assert not paged_steps


def test_scores_of_nan_are_an_error():
    with pytest.raises(RuntimeError, match=r"token 1 of req_0 hold a NaN"):
        kvops.hf.generate_batch(
            tiny("llama"), [[5]], logits_processor=[lambda ids, scores: scores * torch.nan]
        )


def test_tensors_arrays_and_nothing_are_inputs_too(capsys):
    model, prompts = tiny("llama"), [text(5), text(5, 1)]
    expected = tokens_of(check_batch(model, prompts, [2, 3], own={"progress_bar": True}))
    assert "2/2" in capsys.readouterr().err
    for inputs in (torch.tensor(prompts, device=DEVICE), np.array(prompts), map(tuple, prompts)):
        assert tokens_of(kvops.hf.generate_batch(model, inputs, max_new_tokens=np.array([2, 3]))) == expected
    assert kvops.hf.generate_batch(model, []) == {} and list(kvops.hf.generate_as_completed(model, [])) == []


def penalties(start, presence=0.0, frequency=0.0):
    def processor(ids, scores):
        counts = ids[0, start:].bincount(minlength=VOCAB)
        return scores - presence * (counts > 0) - frequency * counts

    return {"logits_processor": [processor]}


def test_each_request_has_its_own_options_in_one_launch(monkeypatch):
    draws, sample = [], sampler.sample
    monkeypatch.setattr(sampler, "sample", lambda *args: draws.append(len(args[1])) or sample(*args))
    model, prompt, few = tiny("llama"), text(7), {"suppress_tokens": list(range(4, VOCAB))}
    pairs = [  # a request's options, and stock's for the same
        ({}, {}),
        ({"do_sample": True, "temperature": 3.0, "top_k": 1}, {}),
        ({"do_sample": True, "top_p": 1e-6, "repetition_penalty": 2.0}, {"repetition_penalty": 2.0}),
        (ENDS | {"min_new_tokens": 2},) * 2,
        (few | {"presence_penalty": 1.5}, few | penalties(7, 1.5)),
        (few | {"frequency_penalty": 0.7, "presence_penalty": -0.5}, few | penalties(7, -0.5, 0.7)),
    ]
    outputs = kvops.hf.generate_batch(
        model, [{"input_ids": prompt, **own} for own, _ in pairs], max_new_tokens=6
    )
    assert len(draws) == draws[0] == 6
    assert tokens_of(outputs) == [alone(model, prompt, max_new_tokens=6, **stock) for _, stock in pairs]


def test_penalties_act_alike_beside_processors():
    model = tiny("llama")
    options = {"suppress_tokens": range(4, VOCAB), "frequency_penalty": 0.7, "repetition_penalty": 1.3}
    prompts = [{"input_ids": text(7), **own} for own in ({}, {"remove_invalid_values": True})]
    plain, processed = kvops.hf.generate_batch(
        model, prompts, max_new_tokens=9, return_logprobs=True, **options
    ).values()
    assert plain.generated_tokens == processed.generated_tokens and plain.logprobs == pytest.approx(
        processed.logprobs, abs=1e-5
    )


def test_a_seed_of_its_own_frees_a_request_from_its_place():
    own = {"input_ids": text(7), "seed": 3, "num_return_sequences": 2}
    options = {"max_new_tokens": 9, "do_sample": True, "temperature": 50.0}
    first = tokens_of(kvops.hf.generate_batch(tiny("llama"), [own], **options))
    later = kvops.hf.generate_batch(tiny("llama"), [text(7), own, text(7)], seed=1, **options)
    assert list(later) == [f"req_{i}" for i in range(4)] and tokens_of(later)[1:3] == first
    assert len({*map(tuple, tokens_of(later))}) == 4


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_raw_and_top_logprobs_are_the_models_own(name):
    warnings.filterwarnings("ignore", ".*in padded batches")
    model, options = tiny(name), {"do_sample": True, "temperature": 0.3, "repetition_penalty": 2.0}
    owns = [
        {"top_logprobs": 3, "logits_processor": [forbid_last]},
        {"return_logprobs": False},
        {"top_logprobs": 20},
    ]
    prompts = [{"input_ids": text(7, i), **own} for i, own in enumerate(owns)]
    outputs = kvops.hf.generate_batch(model, prompts, max_new_tokens=4, return_logprobs="raw", **options)
    for own, output in zip(owns, outputs.values(), strict=True):
        ids = torch.tensor([output.prompt_ids + output.generated_tokens], device=DEVICE)
        raw, k = model(ids).logits[0, 6:-1].log_softmax(1), own.get("top_logprobs", 0)
        assert output.logprobs == pytest.approx(raw[range(4), ids[0, 7:]].tolist() if k else [], abs=2e-4)
        tops = [
            dict(zip(x.indices.tolist(), x.values.tolist(), strict=True))
            for x in (row.topk(k) for row in raw)
        ]
        assert output.top_logprobs == [pytest.approx(top, abs=2e-4) for top in tops if k]

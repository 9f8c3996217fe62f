"""A request is fixed and checked when it is added: nothing that its caller changes later can reach it."""

import copy
from argparse import Namespace

import numpy as np
import pytest
import torch
from transformers import BatchEncoding, GenerationConfig

import kvops.hf
from kvops.hf import Engine
from tests.hf.batch.checks import alone, drain, text, tokens_of
from tests.hf.checks import fresh, no_fallback
from tests.hf.models import tiny

pytestmark = [no_fallback, pytest.mark.usefixtures("quick")]


def emptied(x):
    """Changes a nested option in place, from the inside out."""
    for each in x.values() if isinstance(x, dict) else x:
        if isinstance(each, list):
            emptied(each)
    x.clear()


@pytest.mark.parametrize("given_to", ["add", "the engine", "a config", "the model"])
@pytest.mark.parametrize(
    "name, make",
    [
        ("bad_words_ids", lambda token: [[token]]),
        ("sequence_bias", lambda token: [[[token], -99.0]]),
        ("sequence_bias", lambda token: {(token,): -99.0}),
        ("begin_suppress_tokens", lambda token: [token]),
        ("suppress_tokens", lambda token: [token]),
        ("eos_token_id", lambda token: [token]),
    ],
)
def test_an_option_stays_as_it_was_given(given_to, name, make):
    model = fresh()
    plain = alone(model, text(7), max_new_tokens=4)
    option = {name: make(plain[0])}
    expected = alone(model, text(7), max_new_tokens=4, **copy.deepcopy(option))
    vars(model.generation_config).update(option if given_to == "the model" else {})
    config = GenerationConfig(**option) if given_to == "a config" else None
    with Engine(model, config, **option if given_to == "the engine" else {}) as engine:
        if given_to != "add":
            emptied(option[name])
        engine.add(text(7), max_new_tokens=4, **option if given_to == "add" else {})
        emptied(option[name])
        assert tokens_of(drain(engine)) == [expected] != [plain]


def test_a_list_of_callbacks_an_array_and_a_prompt_stay_as_they_were_given():
    model, prompt = tiny("llama"), text(7)
    processors = [kvops.hf.replayable(lambda ids, scores: -scores)]
    first = alone(model, prompt, max_new_tokens=1, logits_processor=processors)
    expected = alone(model, prompt, max_new_tokens=4, logits_processor=processors, suppress_tokens=first)
    with Engine(model, logits_processor=processors) as engine:
        processors.clear()
        engine.add(prompt, max_new_tokens=4, suppress_tokens=(banned := np.array(first)))
        banned[:], prompt[:] = 0, [5]
        assert tokens_of(drain(engine)) == [expected]


def test_outputs_share_no_list():
    def run(change):
        options = {"return_logprobs": True, "top_logprobs": 2, "no_repeat_ngram_size": 2}
        with Engine(tiny("llama"), max_new_tokens=3, num_return_sequences=2, **options) as engine:
            engine.add(text(7))
            seen = []
            for output in (output for _ in range(3) for output in engine.step()):
                lists = [output.prompt_ids, output.generated_tokens, output.logprobs, output.top_logprobs]
                seen.append(copy.deepcopy(lists))
                for each in (*output.top_logprobs, *lists) if change else ():
                    each.clear()
        return seen

    assert run(change=True) == run(change=False)


def padded(side):
    rows = [text(3), text(7), text(5)]
    ids = [[0] * (7 - len(x)) + x if side == "left" else x + [0] * (7 - len(x)) for x in rows]
    return rows, BatchEncoding({"input_ids": ids, "attention_mask": np.sign(ids).tolist()})


WAYS_IN = {
    "generate_batch": lambda model, x: kvops.hf.generate_batch(model, x, max_new_tokens=[3] * 3).values(),
    "as completed": lambda model, x: kvops.hf.generate_as_completed(model, x, max_new_tokens=3),
    "method": lambda model, x: kvops.hf.enable(model).generate_batch(x, max_new_tokens=3).values(),
    "manager": lambda model, x: through_a_manager(kvops.hf.enable(model), x),
}


def through_a_manager(model, inputs):
    with model.continuous_batching_context_manager() as manager:
        return [manager.get_result(name) for name in manager.add_requests(inputs, max_new_tokens=3)]


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize("side, kind", [("left", "pt"), ("right", "np"), ("left", None)])
def test_a_tokenizers_batch_gives_each_row_less_its_padding(way, side, kind):
    model, (rows, batch) = fresh(), padded(side)
    outputs = sorted(WAYS_IN[way](model, batch.convert_to_tensors(kind)), key=lambda x: x.request_id)
    assert [(x.prompt_ids, x.generated_tokens) for x in outputs] == [
        (row, alone(tiny("llama"), row, max_new_tokens=3)) for row in rows
    ]
    for without_mask in ({"input_ids": batch.input_ids}, *[batch.input_ids] * (kind is not None)):
        with pytest.raises(ValueError, match=r"inputs\[0\] begins or ends with the padding token 0"):
            list(WAYS_IN[way](model, without_mask))


def test_which_token_counts_as_padding():
    model, ids = fresh(pad_token_id=None), torch.tensor([[5, 6, 7], [8, 6, 9]])
    expected = [alone(model, row, max_new_tokens=2) for row in ids.tolist()]
    for options in ({"eos_token_id": 9}, {"pad_token_id": 8}, {"tokenizer": Namespace(pad_token_id=9)}):
        with pytest.raises(ValueError, match=r"inputs\[1\] begins or ends"):
            kvops.hf.generate_batch(model, ids, max_new_tokens=2, **options)
    for inputs, pad in ((ids, 6), (ids.tolist(), 8)):
        assert (
            tokens_of(kvops.hf.generate_batch(model, inputs, max_new_tokens=2, pad_token_id=pad)) == expected
        )
    with pytest.raises(TypeError, match="one batch with pixel_values"):
        kvops.hf.generate_batch(model, {"input_ids": ids, "pixel_values": torch.ones(2, 3)})


@pytest.mark.parametrize(
    "length, new, warns", [(20, 1, True), (12, 9, True), (12, 5, False), (12, None, False)]
)
def test_a_text_past_the_stated_positions_gets_one_warning(recwarn, length, new, warns):
    model = tiny("llama", max_position_embeddings=16)
    outputs = kvops.hf.generate_batch(model, [text(length)] * 2, max_new_tokens=new)
    assert sum("past the 16 positions" in str(x.message) for x in recwarn) == warns
    assert tokens_of(outputs) == [alone(model, text(length), max_new_tokens=new or 4)] * 2

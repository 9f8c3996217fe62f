"""Answers held to a JSON schema."""

import json

import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import kvops.hf
from tests.helpers import DEVICE, mostly_slow
from tests.hf.batch.checks import alone, drain, text, tokens_of
from tests.hf.checks import falls_back, no_fallback
from tests.hf.models import VOCAB, tiny
from tests.interrupting import interrupt_everywhere

pytestmark = no_fallback
pytest.importorskip("llguidance")
PET = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 3}, "legs": {"enum": [2, 4]}},
    "required": ["name", "legs"],
    "additionalProperties": False,
}


def by_byte():
    """It has fewer tokens than the tiny models have logits."""
    pieces = ["<pad>", "</s>", "\u0120", *map(chr, range(33, 126))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


OPTIONS = {"tokenizer": by_byte(), "eos_token_id": 1, "max_new_tokens": 60}


def parsed(output):
    assert output.finish_reason == "stop"
    return json.loads(by_byte().decode(output.generated_tokens[:-1]))


def test_each_request_keeps_to_its_own_schema_or_to_none():
    model, sampled = tiny("llama"), {"do_sample": True, "temperature": 3.0, "num_return_sequences": 3}
    prompts = [
        {"input_ids": text(5), "json_schema": PET, **sampled},
        {"input_ids": text(5), "max_new_tokens": 9},
        {"input_ids": text(5), "json_schema": {"type": "boolean"}, "no_repeat_ngram_size": 9},
    ]
    *pets, free, flag = kvops.hf.generate_batch(model, prompts, seed=0, **OPTIONS).values()
    for pet in map(parsed, pets):
        assert pet.keys() == {"name", "legs"} and len(pet["name"]) <= 3 and pet["legs"] in (2, 4)
    assert len({tuple(x.generated_tokens) for x in pets}) > 1 and parsed(flag) in (True, False)
    assert free.generated_tokens == alone(model, text(5), max_new_tokens=9, eos_token_id=1)


def test_greedy_takes_the_likeliest_allowed_token_and_raw_logprobs_know_no_mask():
    model, tokenizer, words = tiny("llama"), by_byte(), ["red", "green", "grey"]
    texts = [[*tokenizer.encode(json.dumps(word)), 1] for word in words]

    def allowed(row, ids):
        answer = ids[5:].tolist()
        return [each[len(answer)] for each in texts if each[: len(answer)] == answer]

    expected = alone(model, text(5), max_new_tokens=9, eos_token_id=1, prefix_allowed_tokens_fn=allowed)
    with kvops.hf.Engine(model, json_schema={"enum": words}, return_logprobs="raw", **OPTIONS) as engine:
        engine.add(text(5))
        engine.step(), engine.step(), engine.release()
        (output,) = drain(engine).values()
    logits = model(torch.tensor([text(5) + expected], device=DEVICE)).logits[0, 4:-1]
    assert output.generated_tokens == expected and logits.shape[1] == VOCAB > len(tokenizer)
    assert output.logprobs == pytest.approx(
        logits.log_softmax(1)[range(len(expected)), expected].tolist(), abs=1e-4
    )


def test_in_padded_batches(quick):
    with falls_back("padded"):
        outputs = kvops.hf.generate_batch(tiny("bloom"), [text(3), text(6)], json_schema=PET, **OPTIONS)
    assert all(parsed(output).keys() == {"name", "legs"} for output in outputs.values())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "colour"}}, "json_schema cannot be used"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be used"),
        ({"json_schema": "{}"}, "json_schema is a str"),
        ({"json_schema": PET, "eos_token_id": None}, "an end token"),
    ],
    ids=range(4),
)
def test_a_bad_schema_is_refused_and_disturbs_nothing(options, cause):
    with kvops.hf.Engine(tiny("llama"), **OPTIONS | {"max_new_tokens": 3}) as engine:
        engine.add(text(4))
        with pytest.raises((TypeError, ValueError), match=cause):
            engine.add(text(4), **options)
        assert tokens_of(drain(engine)) == [alone(tiny("llama"), text(4), max_new_tokens=3, eos_token_id=1)]


def test_after_ctrl_c_no_token_is_consumed_twice_or_missed(most):
    model, words = tiny("llama"), {"json_schema": {"enum": ["red", "green", "grey"]}}
    expected = tokens_of(kvops.hf.generate_batch(model, [text(4), text(5)], **words, **OPTIONS))

    def prepare():
        engine = kvops.hf.Engine(model, **words, **OPTIONS)
        engine.add(text(4)), engine.add(text(5)), engine.step()
        return engine

    def check(engine):
        assert tokens_of(dict(sorted(drain(engine).items()))) == expected

    interrupt_everywhere(prepare, kvops.hf.Engine.step, check, files="schemas", most=most)


FLAGS = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
WAYS = pytest.mark.parametrize("way", [{}, {"no_repeat_ngram_size": 50}], ids=["kernel", "processors"])


def answer(schema, **options):
    outputs = kvops.hf.generate_batch(tiny("llama"), [text(5)], json_schema=schema, **OPTIONS | options)
    return outputs["req_0"]


@WAYS
@pytest.mark.parametrize("least", [0, 40])
@pytest.mark.parametrize("ends", mostly_slow([[",", "</s>"], ['"', "}"], [","], ["<pad>"]], 2), ids=str)
def test_an_end_token_inside_the_json_is_text(way, least, ends):
    ids = by_byte().convert_tokens_to_ids(ends)
    output = answer(FLAGS, eos_token_id=ids, min_new_tokens=least, **way)
    assert parsed(output) == parsed(answer(FLAGS)) and output.generated_tokens[-1] in ids


def test_a_forced_end_token_is_a_stop_only_after_whole_json():
    whole = answer(FLAGS).generated_tokens
    for length in (5, len(whole) - 1, len(whole)):
        output = answer(FLAGS, forced_eos_token_id=1, max_new_tokens=length)
        assert output.generated_tokens == [*whole[: length - 1], 1]
        assert output.finish_reason == ("stop" if length == len(whole) else "length")


@WAYS
@pytest.mark.parametrize("least", [{"min_new_tokens": 8}, {"min_length": 13}], ids=str)
def test_a_least_length_holds_only_while_the_value_can_go_on(way, least):
    assert parsed(answer({"type": "boolean"}, **least, **way)) == parsed(answer({"type": "boolean"}))
    eager = {"sequence_bias": [[[1], 99.0]], "suppress_tokens": by_byte().encode("0-")}
    assert len(answer({"type": "integer"}, **eager).generated_tokens) == 2
    assert len(str(parsed(answer({"type": "integer"}, **eager, **least, **way)))) == 8


@pytest.mark.parametrize("name", ["<pad>", "a</s>b", "<think>"])
def test_text_that_is_an_added_token_is_spelled_in_others(name):
    (tokenizer := by_byte()).add_tokens(["<think>"])
    schema = FLAGS | {"properties": {name: {"const": name}}, "required": [name]}
    output = answer(schema, tokenizer=tokenizer)
    assert parsed(output) == {name: name} and not {0, 1, len(by_byte())} & {*output.generated_tokens[:-1]}


@pytest.mark.hub
def test_a_pretrained_models_added_token_as_a_property(quick):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    schema = FLAGS | {"properties": {"<filename>": {"type": "boolean"}}, "required": ["<filename>"]}
    options = {"json_schema": schema, "tokenizer": tokenizer, "max_new_tokens": 30}
    (tokens,) = tokens_of(kvops.hf.generate_batch(model.float().to(DEVICE), [[504]], **options))
    assert json.loads(tokenizer.decode(tokens, skip_special_tokens=True)).keys() == {"<filename>"}


def chain(length, link=lambda reference: reference, to="#/$defs/d{}".format, name=lambda i: {}):
    definitions = {f"d{i}": link({"$ref": to(i + 1)}) | name(i) for i in reversed(range(length))}
    return {"$defs": {f"d{length}": {"type": "boolean"} | name(length)} | definitions, "$ref": to(0)}


def choice(width):
    references = [{"$ref": f"#/$defs/{i}"} for i in range(width)]
    return {"$defs": {str(i): {"const": i} for i in range(width)}, "anyOf": references}


def in_object(schema, depth=1):
    for _ in range(depth):
        schema = FLAGS | {"properties": {"a": schema}, "required": ["a"]}
    return schema


@pytest.mark.parametrize(
    "schema, cause",
    [
        (lambda: chain(5000), "256 levels"),
        (lambda: chain(1000, in_object), "256 levels"),
        (lambda: chain(90, lambda x: in_object(x, 50)), "256 levels"),
        (lambda: chain(4000, lambda x: {"anyOf": [x]}), "256 levels"),
        (lambda: chain(5000, to="#d{}".format, name=lambda i: {"$anchor": f"d{i}"}), "256 levels"),
        (lambda: chain(5000, to="d{}.json".format, name=lambda i: {"$id": f"d{i}.json"}), "256 levels"),
        (lambda: in_object({}, 5000), "256 levels"),
        (lambda: {"properties": {str(i): {} for i in range(20_000)}}, "at most 10000"),
    ],
    ids=range(8),
)
def test_a_schema_past_a_limit_is_refused(schema, cause):
    with pytest.raises(ValueError, match=f"json_schema .*{cause}"):
        answer(schema())


def test_deep_wide_and_recursive_schemas_within_the_limits_run():
    assert parsed(answer(chain(250))) in (True, False) and parsed(answer(choice(1500))) in range(1500)
    tree = {"anyOf": [{"const": 1}, in_object({"$ref": "#"})]}
    assert parsed(answer(tree, suppress_tokens=by_byte().encode("{"))) == 1


def test_an_engines_schema_stays_as_it_was_given():
    with kvops.hf.Engine(tiny("llama"), json_schema=(schema := {"enum": ["a"]}), **OPTIONS) as engine:
        schema["enum"][0] = "b"
        engine.add(text(5), max_new_tokens=9)
        assert [*map(parsed, drain(engine).values())] == ["a"]


def test_a_schema_that_outgrows_llguidance_in_mid_answer_fails_alone():
    with kvops.hf.Engine(tiny("llama"), **OPTIONS) as engine:
        engine.add(text(5), json_schema=choice(2100)), engine.add(text(5), json_schema=FLAGS)
        bad, good = drain(engine).values()
    assert "cannot follow its schema" in bad.error and parsed(good) == parsed(answer(FLAGS))

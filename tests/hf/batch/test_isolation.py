"""No request harms another: not by being cancelled, by failing, or by waiting in a long queue."""

import copy
import sys
import warnings

import pytest
import torch
from transformers import GenerationConfig

import kvops.hf
from kvops.hf import Engine
from kvops.hf.api import batch, loop
from kvops.hf.engine import scheduler
from kvops.hf.model import vision
from tests.helpers import mostly_slow
from tests.hf.batch import test_images as images
from tests.hf.batch.checks import alone, drain, text, tokens_of
from tests.hf.checks import fresh, no_fallback
from tests.hf.models import tiny

pytestmark = [no_fallback, pytest.mark.usefixtures("quick")]


@pytest.fixture
def manager():
    model = kvops.hf.enable(fresh())
    with model.continuous_batching_context_manager(GenerationConfig(max_new_tokens=3)) as manager:
        yield manager
        manager.stop(hard_stop=True)


@pytest.mark.parametrize("length", [2, 400], ids=["ended", "running"])
def test_a_cancelled_stream_leaves_no_result_under_its_id(manager, length):
    manager.add_request(text(7), "id", length, streaming=True, num_return_sequences=2)
    manager.get_result(manager.add_request(text(5)))  # by now the stream has results queued
    manager.cancel_request("id")
    manager.add_request(text(9), "id")
    manager.stop()
    assert [(x.request_id, x.prompt_ids) for x in manager] == [("id", text(9))]


def test_a_cancel_stops_all_sequences_after_the_first_has_ended(manager):
    calls = []

    @kvops.hf.replayable
    def ends_the_third(ids, scores):
        calls.append(ids.shape[1])
        return len(calls) == 3

    options = {"num_return_sequences": 3, "stopping_criteria": [ends_the_third], "streaming": True}
    manager.add_request(text(7), "id", 400, **options)
    assert manager.get_result("id").is_finished()
    manager.cancel_request("id")
    manager.stop()
    assert list(manager) == [] and len(calls) < 400


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.parametrize("victim", ["itself", "running", "in its prompt", "waiting"])
def test_a_criterion_cancels_a_request_inside_a_step(name, victim):
    warnings.filterwarnings("ignore", ".*in padded batches")
    model, ends = tiny(name), []
    target = f"req_{['itself', 'running', 'in its prompt', 'waiting'].index(victim)}"

    def cancels(ids, scores):
        if ids.shape[1] == 9:
            engine.cancel(target)
        return False

    with Engine(model, max_new_tokens=5, prefill_chunk_size=16) as engine:
        engine.add(text(7), stopping_criteria=[cancels]), engine.add(text(7))
        engine.step()
        prompts = [text(7), text(7), text(70), text(60)]
        engine.add(prompts[2]), engine.add(prompts[3])
        for _ in range(30):
            ends += [x for x in engine.step() if x.finish_reason]
        assert not engine.pending
    assert sorted(x.request_id for x in ends) == [f"req_{i}" for i in range(4)]
    for output in ends:
        expected = alone(model, output.prompt_ids, max_new_tokens=5)
        assert output.finish_reason == ("cancelled" if output.request_id == target else "length")
        assert output.generated_tokens == expected[: len(output.generated_tokens)]


@pytest.mark.parametrize("method", ["step", "release", "close"])
def test_a_criterion_that_takes_the_engine_from_under_its_step_fails_alone(method):
    with Engine(tiny("llama"), max_new_tokens=3) as engine:
        engine.add(text(7), stopping_criteria=[lambda ids, scores: getattr(engine, method)()])
        engine.add(text(7))
        bad, good = drain(engine).values()
    assert f"{method} was called from inside a step" in bad.error
    assert good.generated_tokens == alone(tiny("llama"), text(7), max_new_tokens=3)


def lines_run(function):
    """How many lines of the code that holds the queues it runs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    files = "padded.py", "scheduler.py", "api/engine.py"
    sys.settrace(lambda frame, *others: trace if frame.f_code.co_filename.endswith(files) else None)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("on_pages", [False, True])
def test_a_step_costs_the_same_however_long_the_queue_is(monkeypatch, on_pages):
    warnings.filterwarnings("ignore", ".*one at a time")
    monkeypatch.setattr(scheduler, "MAX_ROWS", 1)
    model, costs = fresh(num_hidden_layers=1), []
    if not on_pages:
        model.lm_head.register_forward_hook(lambda *args: None)
    for waiting in (20, 2000):
        with Engine(model, max_new_tokens=1) as engine:
            names = [engine.add(text(4, i))[0] for i in range(waiting)]
            for _ in range(3):
                engine.step()
            costs.append(lines_run(lambda: [(engine.cancel(x), engine.step()) for x in names[:4]]))  # noqa: B023
    assert costs[1] < costs[0] + 1000


def with_one_bad_image(name, spoil):
    """The middle one of three prompts."""
    prompts = [images.chat(name, text(3, i), images.image(name), text(2)) for i in range(3)]
    spoil(prompts[1])
    return prompts


def check_only_the_middle_fails(model, prompts, cause):
    with Engine(model, max_new_tokens=4, num_return_sequences=2) as engine:
        for prompt in prompts:
            engine.add(prompt)
        outputs = drain(engine)
    assert [cause in (x.error or "") for x in outputs.values()] == [False, False, True, True, False, False]
    assert tokens_of(outputs)[::5] == [images.alone(model, prompt) for prompt in prompts[::2]]


@pytest.mark.parametrize("name", mostly_slow(["mistral3", *sorted({*images.FAMILIES} - {"mistral3"})]))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_pixels_that_are_no_numbers_fail_their_own_request(name, value):
    prompts = with_one_bad_image(name, lambda prompt: prompt["pixel_values"].view(-1)[:1].fill_(value))
    check_only_the_middle_fails(images.model_of(name), prompts, "NaN")


def test_a_nan_that_spreads_in_a_padded_batch_fails_its_own_request(monkeypatch):
    monkeypatch.setattr(vision, "family_of", lambda model: None)
    prompts = with_one_bad_image("mistral3", lambda prompt: prompt["pixel_values"].fill_(torch.nan))
    with pytest.warns(kvops.hf.FallbackWarning, match="padded batches"):
        check_only_the_middle_fails(images.model_of("mistral3"), prompts, "NaN")


@pytest.mark.parametrize("name", mostly_slow(["llava", "qwen3_5"]))
def test_an_image_that_only_the_model_refuses_fails_its_own_request(name):
    model = copy.deepcopy(images.model_of(name))

    @kvops.hf.replayable
    def refuses(module, args):
        if args[0].max() > 99:
            raise IndexError("too bright")

    next(x for x in model.modules() if "Conv" in type(x).__name__).register_forward_pre_hook(refuses)
    prompts = with_one_bad_image(name, lambda prompt: prompt["pixel_values"].fill_(100))
    check_only_the_middle_fails(model, prompts, "too bright")
    engine = Engine(model, max_new_tokens=4, prefill_chunk_size=10, _mode=batch.BATCH)  # prompts run ahead
    ended = loop.run(engine, loop.read(engine, [(i, x, "", {}) for i, x in enumerate(prompts)]), lazy=False)
    assert sorted((x.prompt_index, x.finish_reason) for x in ended) == [
        (0, "length"),
        (1, "error"),
        (2, "length"),
    ]


@pytest.mark.parametrize(
    "name, key, spoil",
    [
        ("mistral3", "image_sizes", torch.Tensor.float),
        ("mistral3", "image_sizes", torch.neg),
        ("mistral3", "image_sizes", lambda x: x.repeat(1, 2)),
        ("qwen3_5", "image_grid_thw", torch.Tensor.float),
        ("gemma4", "image_position_ids", torch.Tensor.float),
        ("gemma4", "image_position_ids", lambda x: x * 10**6),
        ("gemma4", "image_position_ids", lambda x: x + 2),
        ("gemma4", "image_position_ids", lambda x: x - 5),
        ("gemma4", "image_position_ids", lambda x: x * 0),
        ("gemma4", "image_position_ids", lambda x: x[..., :1]),
    ],
)
def test_bad_sizes_and_places_of_an_image_are_refused(name, key, spoil):
    good, bad, _ = with_one_bad_image(name, lambda prompt: prompt.update({key: spoil(prompt[key])}))
    with Engine(images.model_of(name), max_new_tokens=4) as engine:
        engine.add(good)
        with pytest.raises(ValueError, match=f"req_1.*{key}"):
            engine.add(bad)
        assert tokens_of(drain(engine)) == [images.alone(images.model_of(name), good)]

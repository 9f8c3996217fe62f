"""An enabled model's manager, beside transformers' own."""

import asyncio
import copy
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager

import kvops.hf
from kvops.hf.api.manager import Manager
from kvops.hf.runner.runner import Runner
from tests.hf.batch.checks import alone, held, page_bytes, text
from tests.hf.batch.test_method import SMALL
from tests.hf.checks import falls_back, fresh, no_fallback

pytestmark = no_fallback
LONG = {"max_new_tokens": 400, "streaming": True}


@pytest.fixture
def model():
    return kvops.hf.enable(fresh("llama", "sdpa"))


@pytest.fixture
def manager(model):
    with model.continuous_batching_context_manager(GenerationConfig(max_new_tokens=4)) as manager:
        yield manager
        manager.stop(hard_stop=True)
    assert not manager.is_running() and held(model) == 0


@pytest.mark.parametrize("name", [name for name in vars(Manager) if not name.startswith("_")])
def test_it_takes_transformers_arguments(name):
    def named(cls):
        parameters = inspect.signature(getattr(cls, name)).parameters.values()
        return [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]

    theirs = named(ContinuousBatchingManager) if hasattr(ContinuousBatchingManager, name) else []
    assert named(Manager)[: len(theirs)] == theirs


def test_a_program_for_transformers_manager_gives_the_same(model, paged_steps):
    def program(model):
        batching, config = ContinuousBatchingConfig(**SMALL), GenerationConfig(max_new_tokens=4)
        with model.continuous_batching_context_manager(
            config, continuous_batching_config=batching, warmup=False
        ) as manager:
            names = manager.add_requests([text(7), text(40)])
            names += [manager.add_request(text(3), "mine", 3, streaming=True), manager.add_request(text(9))]
            outputs = [manager.get_result(timeout=60) for _ in range(6)]
        assert manager.get_result() is None
        return names, sorted((x.request_id, x.generated_tokens, x.status, len(x.logprobs)) for x in outputs)

    assert program(kvops.hf.disable(copy.deepcopy(model))) == program(model) and paged_steps


def test_many_threads_each_get_their_own(model, manager):
    def ask(i):
        name = manager.add_request(text(5 + i), streaming=i % 2 == 1)
        return [x.generated_tokens for x in manager.request_id_iter(name)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(ask, range(16)))
    manager.stop()
    for i, outputs in enumerate(results):
        assert len(outputs) == (4 if i % 2 else 1) and outputs[-1] == alone(
            model, text(5 + i), max_new_tokens=4
        )


def test_stopping_finishes_what_it_has_and_a_hard_stop_fails_it(model):
    manager = model.init_continuous_batching(
        GenerationConfig(max_new_tokens=3, do_sample=True, num_return_sequences=2)
    )
    assert manager.add_request(text(7)) == "req_0" and manager.get_result() is None
    manager.start()
    manager.stop(keep_for_next_session=True)
    assert {x.request_id: len(x.generated_tokens) for x in manager} == {"req_0": 3, "req_0__child#0": 3}
    assert manager.add_request(text(7)) is None and model.init_continuous_batching() is manager
    manager.start()
    manager.add_request(text(7), max_new_tokens=400)
    manager.stop(hard_stop=True)
    assert [(x.is_finished(), "stopped" in x.error) for x in manager] == [(True, True)] * 2
    model.destroy_cached_continuous_batching_manager()
    assert model.init_continuous_batching() is not manager


def test_a_cancelled_request_wakes_its_waiter_and_frees_its_id(manager):
    outputs = manager.request_id_iter(manager.add_request(text(7), "id", **LONG))
    next(outputs)
    with pytest.raises(ValueError, match="has not ended"):
        manager.add_request(text(7), "id")
    with manager.pause():
        threading.Timer(0.05, manager.cancel_request, ["id"]).start()
        assert not any(x.is_finished() for x in outputs)
        manager.add_request(text(9), "id")
    assert manager.get_result().prompt_ids == text(9)


def test_weights_change_in_a_pause(model, manager):
    name = manager.add_request(text(70), **LONG)
    manager.get_result(name)
    with manager.pause(release_memory=True) as released:
        assert released > 0 == held(model)
        model.model.layers[0].self_attn.v_proj.weight.data.neg_()
        expected = alone(model, text(70), max_new_tokens=4)
        with pytest.raises(RuntimeError, match="inside a pause"):
            manager.stop()
    assert manager.get_result(manager.add_request(text(70))).generated_tokens == expected


def test_a_bad_request_disturbs_no_other(model):
    with model.continuous_batching_context_manager(max_bytes=page_bytes(model)) as manager:
        with pytest.raises(ValueError, match="token id"):
            manager.add_requests([text(7), [-1]])
        large, small = (manager.add_request(text(n), max_new_tokens=2) for n in (40, 7))
    outputs = {x.request_id: x.error for x in manager}
    assert outputs.keys() == {large, small} and "max_bytes" in outputs[large] and outputs[small] is None


def test_an_error_in_its_thread_reaches_every_waiter(manager, monkeypatch, caplog):
    with ThreadPoolExecutor(4) as pool:
        with manager.pause():
            names = manager.add_requests([text(7), text(8), text(9)])
            waiters = [pool.submit(manager.get_result, name) for name in names]
            monkeypatch.setattr(Runner, "step", lambda *args, **kwargs: 1 / 0)
        assert all("ZeroDivisionError" in each.result(60).error for each in waiters)
    assert list(manager) == [] and manager.add_request(text(7)) is None and "has failed" in caplog.text
    with pytest.raises(RuntimeError, match="not running"), manager.pause():
        pass


def test_a_handler_gets_results_on_its_loop(manager):
    async def lengths():
        queue = asyncio.Queue()
        manager.register_result_handler(manager.add_request(text(7), streaming=True), queue.put_nowait)
        return [len((await queue.get()).generated_tokens) for _ in range(4)]

    assert asyncio.run(lengths()) == [1, 2, 3, 4] and not manager._handlers


def test_a_wrappers_manager_keeps_its_learned_prompt(model):
    model = get_peft_model(model, PromptTuningConfig(num_virtual_tokens=5, task_type="CAUSAL_LM")).eval()
    with (
        falls_back("adds tokens"),
        torch.inference_mode(),
        model.continuous_batching_context_manager() as manager,
    ):
        output = manager.get_result(manager.add_request(text(7), max_new_tokens=4))
    assert output.generated_tokens == alone(kvops.hf.disable(model), text(7), max_new_tokens=4)

"""What lasts from call to call: graphs, a user's prefixes while they are right, and nothing else."""

import contextlib
import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import GenerationConfig

import kvops.hf
from kvops.hf import replayable
from kvops.hf.engine import scheduler
from kvops.hf.engine.passes import NoPages
from kvops.hf.model import weights
from kvops.hf.model.weights import checksum
from kvops.hf.runner import kept
from kvops.memory.buffer import Buffer
from kvops.paged.table import PageTable
from tests.helpers import DEVICE, FP8, GPU
from tests.hf.batch.checks import alone, check_batch, held, ragged, text, tokens_of
from tests.hf.checks import falls_back, fresh, no_fallback
from tests.hf.models import prompt, tiny

pytestmark = no_fallback
RARE = 98


def lora(**options):
    config = LoraConfig(
        target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    model = get_peft_model(fresh(), config).eval()
    model.add_adapter("other", config)
    return model.eval()


def test_two_calls_and_then_a_forward_pass(quick):
    model, ids = fresh(), torch.tensor([text(7)], device=DEVICE)
    logits, state = model(ids).logits, (dict(vars(model.config)), set(vars(model)))
    first, second = check_batch(model, ragged()), check_batch(model, ragged()[::-1], 3)
    assert tokens_of(second)[::-1] == [tokens[:3] for tokens in tokens_of(first)] and held(model) == 0
    assert torch.equal(model(ids).logits, logits) and (vars(model.config), set(vars(model))) == state
    check_batch(model.double().float(), ragged()[:2])
    kvops.hf.generate_batch(model.half(), ragged(), max_new_tokens=2)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize(
    "owner, name", [(PageTable, "release"), (PageTable, "allocate"), (scheduler.Scheduler, "retire")]
)
def test_memory_is_given_back_after_an_error(quick, monkeypatch, error, owner, name):
    model, calls, original = fresh(), [], getattr(owner, name)
    check_batch(model, ragged()[:1])

    def failing(*args, **kwargs):
        result = original(*args, **kwargs)
        if calls.append(1) or len(calls) == 5:
            raise error
        return result

    monkeypatch.setattr(owner, name, failing)
    with pytest.raises(error) as caught:
        kvops.hf.generate_batch(model, ragged(), max_new_tokens=5)
    assert held(model) == 0 and caught.traceback  # which still holds every frame
    check_batch(model, ragged())


def test_the_error_of_a_request_that_ran_out_of_memory_holds_no_pages(quick, monkeypatch):
    model, pages, resized = fresh(), [], Buffer.resized
    check_batch(model, [text(60)])

    def running_out(buffer, capacity, *args, **kwargs):
        if capacity > len(buffer.tensor) > 0:
            pages.append(weakref.ref(buffer.tensor))
            raise torch.OutOfMemoryError
        return resized(buffer, capacity, *args, **kwargs)

    monkeypatch.setattr(Buffer, "resized", running_out)
    with pytest.raises(NoPages) as caught:
        kvops.hf.generate_batch(model, [text(60)], max_new_tokens=200, eos_token_id=-1)
    assert caught.traceback and pages and all(page() is None for page in pages)


def test_an_iterator_can_be_abandoned_and_another_run_meanwhile(quick):
    model = fresh()
    outputs = kvops.hf.generate_as_completed(model, ragged(), max_new_tokens=list(range(1, 9)))
    assert next(outputs).request_id == "req_0" and torch.is_grad_enabled()
    check_batch(model, ragged()[:3])
    assert next(outputs).generated_tokens == alone(model, ragged()[1], max_new_tokens=2)
    del outputs
    assert len(kept._idle[model]) == 2 and held(model) == 0
    reference, model = weakref.ref(model), None
    gc.collect()
    assert reference() is None


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["an engine", "an iterator"])
def test_one_that_is_collected_inside_a_graphed_function_gives_its_pages_back(kind):
    model = fresh()
    if kind == "an engine":
        running = [kvops.hf.Engine(model)]
        running[0].add(text(40), max_new_tokens=9), running[0].step()
    else:
        running = [kvops.hf.generate_as_completed(model, ragged()[:2], max_new_tokens=[1, 9])]
        next(running[0])
    assert not kept._idle[model]
    kvops.graphed(lambda x: running.clear() or x + 1, [])(torch.ones(1, device=DEVICE))
    assert kept._idle[model] and held(model) == 0


def test_a_users_cache_keeps_prompts_and_answers(quick, paged_steps):
    model, prompt = fresh(), text(64)
    cache = kvops.hf.PagedCache(model)
    for computed in (64, 1):
        paged_steps.clear()
        (answer,) = tokens_of(check_batch(model, [prompt], 34, own={"cache": cache}))
        assert paged_steps[0] == [computed] and cache.used_bytes == 0 < cache.nbytes
    with pytest.raises(ValueError, match="is empty"):
        list(kvops.hf.generate_as_completed(model, [prompt, []], cache=cache))
    paged_steps.clear()
    check_batch(model, [prompt + answer + text(3)], own={"cache": cache})
    assert paged_steps[0] == [5]
    cache.release()
    assert cache.nbytes == 0


def test_a_cache_serves_one_model_and_one_call_at_a_time(quick):
    model = tiny("llama")
    cache = kvops.hf.PagedCache(model)
    with pytest.raises(ValueError, match="another model"):
        kvops.hf.generate_batch(fresh(), [[5]], cache=cache)
    with pytest.raises(ValueError, match="kv_dtype"):
        kvops.hf.generate_batch(model, [[5]], cache=cache, kv_dtype=FP8)
    with pytest.raises(TypeError, match=r"expected a kvops\.hf\.PagedCache"):
        kvops.hf.generate(model, **prompt(), cache=kvops.PagedCache(2))
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(cache)
    outputs = kvops.hf.generate_as_completed(model, ragged(), max_new_tokens=list(range(1, 9)), cache=cache)
    next(outputs)
    with pytest.raises(RuntimeError, match="in use"):
        kvops.hf.generate_batch(model, [[5]], cache=cache)
    outputs.close()
    assert cache.used_bytes == 0 < cache.nbytes
    check_batch(model, ragged(), own={"cache": cache})


def test_a_prefix_is_never_shared_across_weights(quick):
    model, prompts = lora(), [text(70)]
    own = {"cache": kvops.hf.PagedCache(model)}
    results = [tokens_of(check_batch(model, prompts, own=own))]

    def check():
        results.append(tokens_of(check_batch(model, prompts, own=own)))
        assert results[-1] != results[-2]

    model.set_adapter("other")
    check()
    with model.disable_adapter():
        check()
    model(torch.tensor(prompts, device=DEVICE)).logits.square().sum().backward()
    torch.optim.Adam([x for x in model.parameters() if x.grad is not None], 0.1, fused=True).step()
    check()
    model.get_input_embeddings().weight.data[2:30] *= -1  # rows that the trial's tokens do not use
    check()
    model.get_base_model().model.layers[0].mlp.register_forward_hook(
        replayable(lambda module, args, y: -3 * y)
    )
    check()


def test_weights_may_change_between_results(quick, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ROWS", 1)
    model, prompts = fresh(), [text(70) + [i] for i in range(4)]
    outputs = kvops.hf.generate_as_completed(model, prompts, max_new_tokens=4)
    attention = model.model.layers[0].self_attn
    for change in (
        lambda: attention.v_proj.weight.data.neg_(),
        lambda: setattr(attention, "scaling", 3.0),
        lambda: attention.v_proj.weight.data.copy_(attention.v_proj.weight.flip(0)),  # the same sum of bits
        int,
    ):
        output = next(outputs)
        assert output.generated_tokens == alone(model, output.prompt_ids, max_new_tokens=4)
        change()


def test_a_sample_that_began_before_a_change_is_no_prefix_after_it(quick, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ROWS", 2)
    model, prompts = fresh(), [text(3), text(70), text(4), text(70)]
    options = {"max_new_tokens": [1, 4, 20, 4], "cache": kvops.hf.PagedCache(model)}
    outputs = kvops.hf.generate_as_completed(model, prompts, **options)
    assert next(outputs).request_id == "req_0"
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    answers = {x.request_id: x.generated_tokens for x in outputs}
    assert answers["req_3"] == alone(model, text(70), max_new_tokens=4)


def test_a_change_in_the_middle_of_a_prompt_restarts_it_for_all_its_samples(quick, paged_steps):
    model, prompts = fresh(), [[90], [5, *text(69)]]
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "prefill_chunk_size": 16}
    outputs = kvops.hf.generate_as_completed(model, prompts, max_new_tokens=[1, 4], **options)
    assert [next(outputs).prompt_ids for _ in range(2)] == [[90]] * 2 and sum(map(sum, paged_steps)) == 16
    model.model.layers[0].self_attn.scaling = 3.0
    assert [x.generated_tokens for x in outputs] == [alone(model, prompts[1], max_new_tokens=4)] * 2


@pytest.mark.parametrize("shape", [(4, 8), (64, 1024), (3001, 7)], ids=str)
def test_a_checksum_sees_rows_and_tensors_that_change_places(shape):
    x, y = torch.randn(2, *shape, device=DEVICE).bfloat16()
    swapped = x[[1, 0, *range(2, len(x))]]
    sums = [checksum(each) for each in ([x, y], [y, x], [swapped, y], [x.flip(0), y], [-x, y])]
    assert len(set(sums)) == len(sums) and checksum([x, y]) == sums[0]


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_model_in_training_runs_without_dropout_and_stays_in_training(quick, name):
    warnings.filterwarnings("ignore", ".*in padded batches")
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    model = get_peft_model(fresh(name), config).eval()
    expected = tokens_of(check_batch(model, ragged()[:4]))
    model.train().gradient_checkpointing_enable()
    model.lm_head.eval()
    modes = [x.training for x in model.modules()]
    assert tokens_of(kvops.hf.generate_batch(model, ragged()[:4], max_new_tokens=5)) == expected
    for output in kvops.hf.generate_as_completed(model, ragged()[:4], max_new_tokens=[1, 2, 5, 5]):
        assert [x.training for x in model.modules()] == modes
        assert (
            output.generated_tokens[-1]
            == expected[int(output.request_id[4:])][len(output.generated_tokens) - 1]
        )


def test_generate_with_dropout_stays_on_pages(quick, paged_steps):
    model = lora(lora_dropout=0.05).train()
    assert kvops.hf.generate(model, **prompt(padded=True), max_new_tokens=2).shape == (2, 9) and paged_steps


TASK = {"task_type": "CAUSAL_LM"}
STARTING = {
    "target_modules": "all-linear",
    "init_lora_weights": False,
    "alora_invocation_tokens": text(7)[3:5],
}


@pytest.mark.parametrize(
    "order", ["enable, wrap", "wrap, enable", "wrap, enable the inner model", "and copy"]
)
@pytest.mark.parametrize(
    "config, reason",
    [
        (PromptTuningConfig(num_virtual_tokens=5, **TASK), "adds tokens"),
        (PrefixTuningConfig(num_virtual_tokens=5, **TASK), "adds tokens"),
        (LoraConfig(**STARTING, **TASK), "follows the tokens"),
    ],
    ids=["prompt", "prefix", "activated"],
)
def test_what_a_wrapper_does_to_a_prompt_is_not_skipped(quick, config, reason, order):
    base, prompts = fresh(), ragged()[:3]
    model = get_peft_model(
        base if order.startswith("wrap") else kvops.hf.enable(base), copy.copy(config)
    ).eval()
    if order.startswith("wrap"):
        kvops.hf.enable(base if "inner" in order else model)
    model = copy.deepcopy(model) if "copy" in order else model
    with falls_back(reason):
        tokens = tokens_of(model.generate_batch(prompts, max_new_tokens=5))
    assert tokens == [alone(kvops.hf.disable(model), x, max_new_tokens=5) for x in prompts]
    assert tokens != [alone(tiny("llama"), x, max_new_tokens=5) for x in prompts]


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_wrappers_generation_config_counts(quick, name):
    warnings.filterwarnings("ignore", ".*in padded batches")
    config = LoraConfig(target_modules=["q_proj"], **TASK)
    model = get_peft_model(kvops.hf.enable(fresh(name)), config).eval()
    model.generation_config = GenerationConfig(
        max_new_tokens=6, repetition_penalty=4.0, suppress_tokens=[*range(50)]
    )
    results = kvops.hf.generate_batch(model, ragged()[:3]), model.generate_batch(ragged()[:3])
    expected = [alone(kvops.hf.disable(model), x) for x in ragged()[:3]]
    assert list(map(tokens_of, results)) == [expected] * 2


def test_a_copy_of_an_enabled_model_is_enabled_for_itself(quick):
    for model in (
        copy.deepcopy(kvops.hf.enable(fresh())),
        pickle.loads(pickle.dumps(kvops.hf.enable(fresh()))),
    ):
        model.lm_head.weight.neg_()
        assert tokens_of(model.generate_batch([text(7)], max_new_tokens=3)) == [
            alone(model, text(7), max_new_tokens=3)
        ]


def test_fifty_rounds_of_rollout_and_training(quick, captures):
    model = fresh(num_hidden_layers=1).requires_grad_()
    prompts = [text(33), text(33)[:32] + [4], text(2)]
    counts = []
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for round in range(50):
        ids = torch.tensor([prompts[0] + tokens_of(check_batch(model, prompts, 4))[0]], device=DEVICE)
        model(ids, labels=ids.roll(round, 1)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if round in (9, 49):
            gc.collect()
            tensors = sum(type(x) is torch.Tensor for x in gc.get_objects())
            counts.append((tensors, len(captures), held(model), GPU and torch.cuda.memory_allocated()))
    assert counts[0] == counts[1]


@pytest.mark.whole_gpu
def test_a_job_larger_than_the_device_finishes_and_leaves_it_as_it_was(request):
    model = fresh(hidden_size=256, num_attention_heads=64, num_key_value_heads=64, head_dim=128)
    prompts = [text(400, i) for i in range(200)]  # 50 MiB each
    expected = tokens_of(kvops.hf.generate_batch(model, prompts, max_new_tokens=40))

    def free():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    ballast = [torch.empty(free() - (2 << 30), dtype=torch.uint8, device=DEVICE)]
    request.addfinalizer(lambda: (ballast.clear(), free()))  # a failure's traceback would keep the GPU full
    before = free()
    same = [
        a == b
        for a, b in zip(
            tokens_of(kvops.hf.generate_batch(model, prompts, max_new_tokens=40)), expected, strict=True
        )
    ]
    assert sum(same) >= 195 and free() > before - (256 << 20)  # other shapes round near ties differently
    with pytest.raises(ValueError, match="the device has room for"):
        kvops.hf.generate_batch(model, [[5]], max_new_tokens=20000)


def rare_adapter(model):
    config = LoraConfig(target_modules=["embed_tokens"], task_type="CAUSAL_LM", r=1)
    layer = (model := get_peft_model(model, config).eval()).get_input_embeddings()
    layer.lora_embedding_A["default"].data[:, RARE] = 9
    return model, model.disable_adapter()


def rare_hook(model):
    def hook(module, args, y):
        return y + 3 * on[0] * (args[0] == RARE)[..., None]

    on = [False]
    model.get_input_embeddings().register_forward_hook(replayable(hook))
    return model, contextlib.nullcontext(on)


@pytest.mark.parametrize("change", [rare_adapter, rare_hook])
def test_a_change_to_one_rare_token_is_no_prefix(quick, change):
    (model, switched), prompts = change(fresh()), [[RARE] * 64 + text(3)]
    own = {"cache": kvops.hf.PagedCache(model)}
    before = tokens_of(check_batch(model, prompts, own=own))
    with switched as on:
        (on or [0])[0] = True
        assert tokens_of(check_batch(model, prompts, own=own)) != before


def test_an_adapter_that_is_switched_off_between_results(quick, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ROWS", 1)
    model, prompts = lora(), [text(70) + [i] for i in range(2)]
    model.get_base_model().model.norm.register_forward_hook(replayable(lambda *args: None))
    outputs = kvops.hf.generate_as_completed(model, prompts, max_new_tokens=4)
    first = next(outputs)
    with model.disable_adapter():
        second = next(outputs)
        assert second.generated_tokens == alone(model, second.prompt_ids, max_new_tokens=4)
    assert first.generated_tokens == alone(model, first.prompt_ids, max_new_tokens=4)


@pytest.mark.parametrize("flip", [lambda x: x.data.neg_(), lambda x: x[0].neg_()], ids=["data", "one row"])
@pytest.mark.parametrize("by", ["the caller", "a processor"])
def test_weights_that_change_and_are_put_back_leave_no_prefix(quick, monkeypatch, paged_steps, flip, by):
    monkeypatch.setattr(weights, "SAMPLE_BYTES", 64)
    model, prompts = fresh(), [text(30), text(3), text(4)]
    weight, cache = model.model.layers[0].self_attn.v_proj.weight, kvops.hf.PagedCache(model)

    def processor(ids, scores):
        if ids.shape[1] in (33, 60):
            flip(weight)
        return scores

    if by == "a processor":
        options = {"max_new_tokens": 40, "logits_processor": [processor]}
        (output,) = kvops.hf.generate_batch(model, prompts[:1], cache=cache, **options).values()
    else:
        options = {"max_new_tokens": [40, 3, 30], "drafts": False}  # so that they end in this order
        for output in kvops.hf.generate_as_completed(model, prompts, cache=cache, **options):
            if output.request_id != "req_0":
                flip(weight)
    paged_steps.clear()
    check_batch(model, [prompts[0] + output.generated_tokens], own={"cache": cache})
    assert paged_steps[0] == [70]

"""`enable(model, cache=)`: a library's tool loop computes only what is new, and trains in between."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig

import kvops.hf
from tests.helpers import DEVICE
from tests.hf.batch.checks import alone, text, tokens_of
from tests.hf.checks import fresh, no_fallback

pytestmark = no_fallback


def enabled(model=None, **options):
    model = model or fresh()
    cache = kvops.hf.PagedCache(model, **options)
    return kvops.hf.enable(model, cache=cache), cache


def left_padded(model, prompts, **options):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(x)) + x for x in prompts], device=DEVICE)
    return model.generate(input_ids=ids, attention_mask=(ids != 0).long(), **options)[:, width:].tolist()


def in_a_batch(model, prompts, **options):
    return tokens_of(model.generate_batch(prompts, **options))


@pytest.mark.parametrize("generate", [left_padded, in_a_batch])
@pytest.mark.parametrize("lengths", [[60], [60, 28]], ids=str)
def test_a_turn_computes_only_what_is_new(paged_steps, operations, generate, lengths):
    (model, cache), stock, texts = enabled(), fresh(), [text(n) for n in lengths]
    for computed in (sum(lengths), 11 * len(lengths)):
        paged_steps.clear()
        answers = generate(model, texts, max_new_tokens=6)
        assert (
            answers == [alone(stock, x, max_new_tokens=6) for x in texts] and sum(paged_steps[0]) == computed
        )
        texts = [x + answer + text(9) for x, answer in zip(texts, answers, strict=True)]
    assert cache.used_bytes == 0 < cache.nbytes and "rms_norm" in operations


def test_a_row_that_ends_early_is_remembered_without_its_padding(paged_steps):
    (model, _), stock, texts = enabled(), fresh(), [text(62), text(9)]
    answer = alone(stock, texts[0], max_new_tokens=4)
    left_padded(model, texts, max_new_tokens=40, eos_token_id=answer[-1], pad_token_id=0)
    paged_steps.clear()
    again = texts[0] + answer + text(40)
    assert left_padded(model, [again], max_new_tokens=3) == [alone(stock, again, max_new_tokens=3)]
    assert paged_steps[0] == [len(again) - 64]


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "lora"])
def test_training_has_the_memory_and_the_next_rollout_the_new_weights(wrapped):
    model, cache = enabled(fresh().requires_grad_())
    if wrapped:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer, ids = torch.optim.SGD(model.parameters(), 3.0), torch.tensor([text(70)], device=DEVICE)
    answers = []
    for _ in range(2):
        answers += left_padded(model, [text(70)], max_new_tokens=5)
        assert cache.nbytes and answers[-1] == alone(
            kvops.hf.disable(copy.deepcopy(model)), text(70), max_new_tokens=5
        )
        loss = model(ids, labels=ids).loss
        assert cache.nbytes == 0
        loss.backward()
        optimizer.step()
    assert answers[0] != answers[1]


def test_a_write_with_no_forward_pass_is_seen():
    model, _ = enabled()
    for _ in range(2):
        expected = alone(kvops.hf.disable(copy.deepcopy(model)), text(70), max_new_tokens=5)
        assert left_padded(model, [text(70)], max_new_tokens=5) == [expected]
        model.model.layers[0].self_attn.v_proj.weight.data.neg_()


def test_other_calls_go_on_while_a_manager_has_the_cache():
    model, cache = enabled()
    expected = alone(fresh(), text(40), max_new_tokens=3)
    with model.continuous_batching_context_manager(GenerationConfig(max_new_tokens=3)) as manager:
        assert manager.get_result(manager.add_request(text(40))).generated_tokens == expected
        with manager.pause():
            model(torch.tensor([[5]], device=DEVICE))
            assert cache.nbytes and left_padded(model, [text(40)], max_new_tokens=3) == [expected]


def test_copies_lack_the_cache_and_disable_leaves_nothing():
    model, cache = enabled(kv_dtype=torch.int8)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert left_padded(other, [text(40)], max_new_tokens=2) and cache.nbytes == 0
    assert left_padded(model, [text(40)], max_new_tokens=2) and cache.nbytes
    with pytest.raises(ValueError, match="another model"):
        kvops.hf.enable(other, cache=cache)
    assert "generate" in vars(other) and not kvops.hf.disable(model).model._forward_pre_hooks
    reference = weakref.ref(enabled()[1])
    gc.collect()
    assert reference() is None

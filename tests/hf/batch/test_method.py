"""An enabled model's generate_batch, beside the transformers method that it replaces."""

import copy
import inspect
import logging

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import ContinuousBatchingConfig, GenerationConfig

import kvops.hf
from kvops.hf.engine import pages, scheduler
from kvops.hf.model import ranks
from tests.helpers import DEVICE
from tests.hf.batch.checks import alone, page_bytes, text, tokens_of
from tests.hf.checks import falls_back, fresh, no_fallback
from tests.hf.models import VOCAB

pytestmark = [no_fallback, pytest.mark.usefixtures("quick")]
PROMPTS = [text(7), text(40), text(3)]
PAGE = "page_size" if "page_size" in inspect.signature(ContinuousBatchingConfig).parameters else "block_size"
SMALL = {
    "num_blocks": 16,
    "max_batch_tokens": 128,
    PAGE: 32,
    "use_cuda_graph": False,
    "return_logprobs": True,
}


def both(model, config=None, **options):
    """Ours, and transformers' on a copy, since it changes the model and the config."""
    batching = ContinuousBatchingConfig(**SMALL)
    ours = kvops.hf.enable(model).generate_batch(PROMPTS, config, batching, **options)
    stock = kvops.hf.disable(copy.deepcopy(model))
    return ours, stock.generate_batch(PROMPTS, copy.deepcopy(config), batching, warmup=False, **options)


def check_as_theirs(model, config=None, **options):
    ours, theirs = both(model, config, **options)
    assert list(ours) == list(theirs) and tokens_of(ours) == tokens_of(theirs)
    for a, b in zip(ours.values(), theirs.values(), strict=True):
        assert (a.request_id, a.prompt_ids, a.status, a.error) == (b.request_id, b.prompt_ids, b.status, None)
        assert a.logprobs == pytest.approx(b.logprobs, abs=2e-4)
        assert len(a.timestamps or ()) == len(b.timestamps or ())
    return tokens_of(ours)


@pytest.mark.parametrize("attention", ["sdpa", "eager", "paged|eager", "paged|sdpa"])
def test_each_attention(paged_steps, attention):
    if attention == "paged|sdpa" and PAGE == "page_size":
        pytest.skip("only older releases of transformers have it")
    model = fresh("llama", attention)
    tokens = check_as_theirs(model, max_new_tokens=5, record_timestamps=True)
    assert tokens[0] == alone(fresh(), PROMPTS[0], max_new_tokens=5)
    assert paged_steps and model.config._attn_implementation == attention


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_in_training(paged_steps, checkpointing):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.05)
    model = get_peft_model(fresh("llama", "sdpa"), config).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    check_as_theirs(model, max_new_tokens=5)
    assert paged_steps and all(x.training for x in model.modules())


def test_with_no_length_it_runs_to_the_end_token():
    model = fresh("llama", "sdpa")
    answers = [alone(model, prompt, max_new_tokens=70) for prompt in PROMPTS]
    ends = [next(x for i, x in enumerate(each) if each.index(x) == i > 20) for each in answers]
    model.generation_config.update(eos_token_id=ends, max_length=20, num_beams=2)
    assert max(map(len, check_as_theirs(model))) > 20


def test_only_the_given_config_counts():
    model = fresh("llama", "sdpa")
    model.generation_config.update(do_sample=True, temperature=9.0, eos_token_id=list(range(VOCAB)))
    check_as_theirs(model, GenerationConfig(max_new_tokens=4, entry_of_mine=3, output_scores=True))
    check_as_theirs(model, GenerationConfig(max_new_tokens=4, eos_token_id=-1))
    config = GenerationConfig(max_new_tokens=1, do_sample=True, temperature=50.0)
    for outputs in both(model, config):
        for output in outputs.values():  # of the whole vocabulary, with no top_k
            logits = model(torch.tensor([output.prompt_ids], device=DEVICE)).logits[0, -1] / 50
            assert output.logprobs == pytest.approx(
                logits.log_softmax(0)[output.generated_tokens].tolist(), abs=1e-4
            )


def test_several_sequences_have_their_prompts_key():
    config = GenerationConfig(max_new_tokens=3)
    config.num_return_sequences = 3  # greedy
    ours, theirs = both(fresh("llama", "sdpa"), config)
    assert list(ours)[:4] == ["req_0__child#0", "req_0__child#1", "req_0", "req_1__child#0"]
    assert list(theirs) in (list(ours), ["req_0", "req_1", "req_2"])  # 5.17 loses the children
    assert all(ours[key].prompt_ids == x.prompt_ids for key, x in theirs.items())
    assert all(ours[key].generated_tokens == x.generated_tokens for key, x in theirs.items())


def test_an_option_that_transformers_drops_is_honoured_or_refused():
    model = kvops.hf.enable(fresh())
    options = {"repetition_penalty": 3.0, "max_length": 45}
    expected = [alone(model, prompt, **options) for prompt in PROMPTS]
    assert tokens_of(model.generate_batch(PROMPTS, GenerationConfig(**options))) == expected
    assert tokens_of(model.generate_batch(PROMPTS, **options)) == expected
    with pytest.raises(ValueError, match="num_beams=2"):
        model.generate_batch(PROMPTS, GenerationConfig(num_beams=2))
    with pytest.raises(ValueError, match="token id"):
        model.generate_batch([[VOCAB]])
    assert model.generate_batch([]) == {}


def test_each_data_parallel_rank_draws_its_own(monkeypatch):
    model, config = kvops.hf.enable(fresh()), GenerationConfig(max_new_tokens=6, do_sample=True)

    def draws(rank, seed):
        monkeypatch.setattr(ranks, "data_parallel_rank", lambda model: rank)
        torch.manual_seed(0)
        return tokens_of(model.generate_batch(PROMPTS, config, ContinuousBatchingConfig(seed=seed)))

    for seed in (4, None):
        assert draws(0, seed) == draws(0, seed) != draws(1, seed)
    assert draws(0, 4) == tokens_of(kvops.hf.generate_batch(model, PROMPTS, config, seed=4, top_k=0))


def test_its_share_of_memory(monkeypatch):
    model = kvops.hf.enable(fresh())
    free = 10 * page_bytes(model)
    monkeypatch.setattr(pages, "free_bytes", lambda device, wanted: free)
    for percent, count in ((None, 8), (0.5, 4)):
        batching = ContinuousBatchingConfig(max_memory_percent=percent)
        assert len(model.generate_batch([[5]], None, batching)["req_0"].generated_tokens) == 32 * count


def test_a_lifespan_begins_when_a_request_leaves_the_queue(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ROWS", 1)
    outputs = kvops.hf.enable(fresh()).generate_batch(PROMPTS, max_new_tokens=2, record_timestamps=True)
    first, second, _ = sorted(outputs.values(), key=lambda x: x.lifespan)
    assert second.created_time < first.timestamps[-1] < second.lifespan[0] < second.timestamps[0]


def test_generate_may_hand_its_call_over(paged_steps):
    model, ids = kvops.hf.enable(fresh()), torch.tensor([text(27)], device=DEVICE)
    with falls_back("does not use"):
        paged = model.generate(input_ids=ids, max_new_tokens=3, cache_implementation="paged")
    assert paged_steps and torch.equal(paged[0], model.generate(ids, max_new_tokens=3))
    assert "generate_batch" not in vars(kvops.hf.disable(model))


def test_a_request_that_samples_under_a_greedy_config_has_no_top_k(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()
    model, config = kvops.hf.enable(fresh()), GenerationConfig(max_new_tokens=1)
    own = {"do_sample": True, "temperature": 50.0, "return_logprobs": True}
    outputs = [model.generate_batch([{"input_ids": text(7), **own}], config)["req_0"]]
    with model.continuous_batching_context_manager(config) as manager:
        outputs.append(manager.get_result(manager.add_request(text(7), **own)))
    expected = (model(torch.tensor([text(7)], device=DEVICE)).logits[0, -1] / 50).log_softmax(0)
    for output in outputs:
        assert output.logprobs == pytest.approx(expected[output.generated_tokens].tolist(), abs=1e-4)
    assert "top_k" not in caplog.text

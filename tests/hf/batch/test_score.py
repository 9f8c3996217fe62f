"""score, against the model's own forward on each whole text."""

import copy
import random
import warnings

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import kvops.hf
from kvops.hf.engine import scheduler, scoring
from kvops.hf.layers import head
from tests.helpers import DEVICE, mostly_slow
from tests.hf.batch import test_images as images
from tests.hf.batch.checks import alone, held, page_bytes, text
from tests.hf.checks import falls_back, fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import VOCAB, randomized, tiny

pytestmark = no_fallback


def questions():
    """Shared examples, shared contexts, a context that runs into another's answer, and every small size."""
    shared, pairs = text(70), []
    for i in range(2):
        pairs += [(shared + text(9, i), text(count, i)) for count in (1, 2, 5, 5, 0)]
    return [*pairs, (shared[:5], shared[5:]), (text(1), text(40)), (shared[:64], text(3)), (text(1), text(1))]


def check(model, pairs, top=0, **options):
    scores = kvops.hf.score(model, pairs, top_logprobs=top, **options)
    for (context, targets), found in zip(pairs, scores, strict=True):
        inputs = (
            dict(context)
            if isinstance(context, dict)
            else {"input_ids": torch.tensor([context], device=DEVICE)}
        )
        after = torch.tensor([targets[:-1]], dtype=torch.int64, device=DEVICE)
        for name, fill in (
            ("input_ids", after),
            ("attention_mask", after * 0 + 1),
            ("token_type_ids", after * 0),
            ("mm_token_type_ids", after * 0),
        ):
            inputs |= {name: torch.cat([inputs[name], fill], 1)} if name in inputs else {}
        with torch.no_grad():
            logits = model(**inputs).logits[0]
        expected = logits[len(logits) - len(targets) :].log_softmax(1)
        assert found.logprobs == pytest.approx(expected[range(len(targets)), targets].tolist(), abs=2e-4)
        assert found.is_greedy == (expected.argmax(1).tolist() == targets)
        tops = [
            dict(zip(y.tolist(), x.tolist(), strict=True)) for x, y in zip(*expected.topk(top), strict=True)
        ]
        assert found.top_logprobs == [pytest.approx(each, abs=2e-4) for each in tops if top]
    return scores


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 7 * 128)


@pytest.mark.parametrize(
    "name",
    mostly_slow(
        [
            "gemma2",
            "qwen3_5_text",
            "cohere2",
            "granite",
            "gpt2",
            "gpt_oss",
            "deepseek_v3",
            "gemma4_text",
            "falcon_h1",
            "llama4_text",
        ],
        2,
    ),
)
def test_each_pair_gets_its_own_scores(paged_steps, small_chunks, name):
    model = member(name, **{"final_logit_softcapping": 2.0} if name == "gemma2" else {})
    check(model, questions(), top=3)
    assert paged_steps and not held(model)
    check(model, questions(), max_bytes=3 * page_bytes(model))


def test_on_kernels(on_kernels, launches):
    model = tiny("qwen3")
    greedy = alone(model, text(5), max_new_tokens=3)
    assert [x.is_greedy for x in check(model, [(text(5), greedy), (text(5), [*greedy[:2], 0])], top=2)] == [
        True,
        False,
    ]
    assert "score" in launches


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_context_is_computed_once_and_logits_only_where_they_are_scored(paged_steps, small_chunks, name):
    model, rows = copy.deepcopy(member(name)), []
    pairs = [(text(64) + text(9, i), text(6, j)) for i in range(3) for j in range(4)]
    model.lm_head.register_forward_hook(
        kvops.hf.replayable(lambda module, args, y: rows.append((y.shape[1], len(paged_steps))))
    )
    kvops.hf.score(model, pairs)
    assert sum(map(sum, paged_steps)) == 64 + 3 * 9 + 12 * 5
    later = [count for count, step in rows if step]  # after the trial, and the first step
    assert max(later) == 7 and 12 * 6 - 4 <= sum(later) <= 12 * 6


def test_a_kept_prefix_serves_only_up_to_the_first_scored_position(paged_steps):
    model, cache = tiny("llama"), kvops.hf.PagedCache(tiny("llama"))
    check(model, [(text(100), text(2))], cache=cache)
    paged_steps.clear()
    check(model, [(text(100)[:40], text(100)[40:])], cache=cache)
    assert paged_steps == [[8], [59]]


@pytest.mark.parametrize("seed", mostly_slow(range(6), 2))
def test_random_pairs_in_small_steps_and_little_memory(monkeypatch, small_chunks, seed):
    monkeypatch.setattr(scoring, "MAX_TOKENS", 23)
    monkeypatch.setattr(scheduler, "GROWTH", 0)
    model, draw, pairs = member(["mistral", "lfm2"][seed % 2]), random.Random(seed), []
    for _ in range(12):
        whole, cut = text(90, draw.randrange(2)), draw.choice([1, 31, 32, 33, 60])
        pairs.append((whole[:cut], (whole[cut:] if draw.random() < 0.5 else text(40))[: draw.randrange(36)]))
    check(model, pairs, max_bytes=4 * page_bytes(model))


@pytest.mark.parametrize("name", mostly_slow(["qwen3_vl", "gemma3", "qwen3_5"]))
def test_contexts_with_images(paged_steps, name):
    contexts = [images.chat(name, text(3), images.image(name), text(2)) for _ in range(2)]
    pairs = [(context, text(count)) for context in contexts for count in (1, 4)]
    check(images.model_of(name), pairs)
    assert paged_steps
    model = copy.deepcopy(images.model_of(name))
    model.lm_head.register_forward_hook(lambda *args: None)
    with falls_back("one at a time"):
        check(model, pairs)


def test_long_rope_goes_by_each_whole_text(paged_steps):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    config = tiny("phi3").config.to_dict() | {"rope_parameters": rope, "original_max_position_embeddings": 40}
    model = randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)))
    check(model, [(text(36), text(count)) for count in (2, 5, 6, 20)])
    assert paged_steps


@pytest.mark.parametrize("name", mostly_slow(["bloom", "jamba", "opt", "openai-gpt", "diffllama"], 2))
def test_a_model_that_cannot_be_paged(quick, small_chunks, name):
    with falls_back("not on pages"):
        check(member(name), questions(), top=2)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    ],
    ids=["LoRA", "a learned prompt"],
)
def test_adapters(quick, config):
    warnings.filterwarnings("ignore", ".*adds tokens to its prompt")
    check(peft.get_peft_model(fresh(), config).eval(), questions()[:4])


def test_a_model_with_an_encoder(quick):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = AutoConfig.for_model("t5", vocab_size=VOCAB, decoder_start_token_id=0, **sizes)
    model, (context, targets) = randomized(AutoModelForSeq2SeqLM.from_config(config)), (text(9), text(4))
    with falls_back("encoder"):
        (found,) = kvops.hf.score(model, [(context, targets)])
    loss = model(torch.tensor([context], device=DEVICE), labels=torch.tensor([targets], device=DEVICE)).loss
    assert -sum(found.logprobs) / 4 == pytest.approx(float(loss), abs=1e-4)


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        (([], [3]), "context of .* is empty"),
        (([], []), "context of .* is empty"),
        (([3, VOCAB], [3]), "context of .* token id 99"),
        (([3], [3, -1]), "continuation of .* token id -1"),
        (([3], "abc"), "continuation of .* not a flat list"),
        (([3] * 500, [3] * 14), "500 and 14 tokens, but the model has 512 positions"),
        (({"input_ids": [3], "temperature": 2.0}, [3]), "has temperature"),
        ([3, 4, 5], "is not a"),
        (([3] * 400, [3]), "but max_bytes is"),
    ],
    ids=range(9),
)
def test_a_bad_pair_is_refused_by_its_place_before_any_work(paged_steps, pair, cause):
    with pytest.raises((TypeError, ValueError), match=cause) as caught:
        kvops.hf.score(tiny("llama"), [([3], [4]), pair], max_bytes=50_000)
    assert "pairs[1]" in str(caught.value) and not paged_steps


def test_no_pairs_a_checkpoints_options_train_mode_and_a_nan(capsys):
    model = fresh(attention_dropout=0.5)
    model.generation_config.update(num_beams=3, repetition_penalty=2.0, suppress_tokens=text(3))
    assert kvops.hf.score(model, []) == []
    expected = check(model, questions()[:3])
    assert (
        kvops.hf.score(model.train(), iter(questions()[:3]), progress_bar=True) == expected and model.training
    )
    assert "3/3" in capsys.readouterr().err
    model.model.embed_tokens.weight[0] = torch.nan
    with pytest.raises(RuntimeError, match=r"token 1 of pairs\[1\] hold a NaN"):
        kvops.hf.score(model, [([3], [4]), ([3], [0, 5])])


OWN_POSITIONS = ["roberta", "camembert", "data2vec-text", "roberta-prelayernorm", "xlm-roberta-xl", "xmod"]


@pytest.mark.parametrize("name", mostly_slow(["xlm", *OWN_POSITIONS, "cpmant"], 2))
def test_a_model_whose_forward_has_other_positions_or_reads_later_tokens(quick, name):
    with_padding_tokens = (text(3) + [0, 1] + text(4), [3, 0, 1, 5])
    with falls_back("not on pages"):
        check(member(name), [*questions()[-4:], (text(9), text(4)), (text(5), text(2)), with_padding_tokens])


def test_a_pair_past_robertas_last_position_is_refused(quick):
    with falls_back("counts positions"):
        check(member("roberta"), [(text(250), text(6))])
    with pytest.raises(ValueError, match="has 255 positions"):
        kvops.hf.score(member("roberta"), [(text(250), text(7))])

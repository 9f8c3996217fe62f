"""The engine runs a model without dropout, and never writes to it: each thread sees the mode that it set."""

import copy
import threading
import warnings

import peft
import pytest
import torch
from torch.nn.utils import parametrize
from transformers import GenerationConfig

import kvops.hf
from kvops.hf.model import eval_mode
from tests.helpers import DEVICE, mostly_slow
from tests.hf.batch import test_images as images
from tests.hf.batch.checks import alone, drain, text, tokens_of
from tests.hf.batch.test_engine import with_a_hook, with_an_encoder
from tests.hf.checks import fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import prompt

pytestmark = no_fallback


def with_lora(model, **options):
    config = {"target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": 0.5} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **config))


def with_a_learned_prompt(model):
    sizes = {"num_virtual_tokens": 3, "encoder_hidden_size": 8, "encoder_dropout": 0.5}
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", encoder_reparameterization_type="LSTM", **sizes)
    return peft.get_peft_model(model, config)


MODELS = {
    "LoRA": lambda: with_lora(fresh(attention_dropout=0.5)),
    "own attention": lambda: fresh("bloom", hidden_dropout=0.5),
    "a learned prompt": lambda: with_a_learned_prompt(fresh(attention_dropout=0.5)),
    "unmarked hook": lambda: with_lora(with_a_hook()),
    "encoder": with_an_encoder,
    "enabled, a learned prompt": lambda: kvops.hf.enable(with_a_learned_prompt(fresh(attention_dropout=0.5))),
    "dropout layers": lambda: fresh("gpt2"),
    "hybrid": lambda: with_lora(fresh("lfm2")),
    "latent": lambda: with_lora(fresh("deepseek_v3")),
    "experts": lambda: fresh("mixtral", "sdpa", router_jitter_noise=0.5),
    "dense cache": lambda: with_lora(copy.deepcopy(member("jamba")), target_modules=["q_proj"]),
    "activated LoRA": lambda: with_lora(fresh(attention_dropout=0.9), alora_invocation_tokens=text(7)[3:5]),
    "enabled, activated LoRA": lambda: kvops.hf.enable(MODELS["activated LoRA"]()),
    "no cache": lambda: fresh("openai-gpt"),
}


def settings_of(model):
    return [x.training for x in model.modules()], dict(vars(model.config))


@pytest.fixture
def passes(monkeypatch):
    """What each of the listed functions returned in the middle of each pass."""
    watchers, seen, embedding = [], [], torch.embedding

    def watched(*args):
        seen.extend(watcher() for watcher in watchers if eval_mode.is_on())
        return embedding(*args)

    monkeypatch.setattr(torch, "embedding", kvops.hf.replayable(watched))
    return watchers, seen


@pytest.mark.parametrize("name", mostly_slow(MODELS, 5))
def test_a_model_in_training_is_in_training_in_the_middle_of_a_pass(quick, passes, name):
    warnings.filterwarnings("ignore", ".*not on pages")
    model, prompts, (watchers, seen) = MODELS[name]().eval(), [text(7), text(3)], passes
    expected = [alone(kvops.hf.disable(copy.deepcopy(model)), x, max_new_tokens=4) for x in prompts]
    scores = kvops.hf.score(model, [prompts])[0].logprobs
    before = settings_of(model.train())
    watchers.append(lambda: settings_of(model) == before)
    assert tokens_of(kvops.hf.generate_batch(model, prompts, max_new_tokens=4)) == expected
    assert kvops.hf.score(model, [prompts])[0].logprobs == pytest.approx(scores, abs=1e-4)
    assert seen and all(seen) and settings_of(model) == before
    assert alone(kvops.hf.disable(model.eval()), prompts[0], max_new_tokens=4) == expected[0]


@pytest.mark.parametrize("name", ["llama", "diffllama"])
def test_a_paged_attention_stays_set_in_the_middle_of_a_pass(quick, passes, name):
    warnings.filterwarnings("ignore", ".*not on pages")
    model, (watchers, seen) = fresh(name), passes
    expected = alone(model, text(7), max_new_tokens=4)
    model.config._attn_implementation = "paged|eager"
    watchers.append(lambda: model.config._attn_implementation)
    assert tokens_of(kvops.hf.generate_batch(model, [text(7)], max_new_tokens=4)) == [expected]
    assert {*seen} == {"paged|eager"}


@pytest.mark.parametrize("name", mostly_slow(MODELS, 2))
def test_a_change_of_mode_between_steps_changes_no_token(paged_steps, name):
    warnings.filterwarnings("ignore", ".*not on pages")
    model = MODELS[name]().eval()
    expected = alone(kvops.hf.disable(copy.deepcopy(model)), text(70), max_new_tokens=6)
    with kvops.hf.Engine(model, max_new_tokens=6) as engine:
        for _ in range(2):
            paged_steps.clear()
            engine.add(text(70))
            while engine.pending:
                outputs = engine.step()
                model.train(not model.training)
            assert outputs[-1].generated_tokens == expected
    assert name != "LoRA" or paged_steps[0] == [6]  # nor does it cost a prefix


def test_an_images_encoder_runs_without_dropout():
    model = copy.deepcopy(images.model_of("llava"))
    inputs = images.chat("llava", text(3), images.image("llava"), text(2))
    expected = images.alone(model, inputs)
    with_lora(model, init_lora_weights=True)
    for module in model.modules():
        vars(module).update({"dropout": 0.9} if type(module).__name__ == "CLIPAttention" else {})
    with kvops.hf.Engine(model.train(), max_new_tokens=4) as engine:
        engine.add(inputs)
        assert tokens_of(drain(engine)) == [expected]


def test_another_thread_trains_scores_and_calls_eval_while_a_managers_step_is_under_way(quick):
    model, ids = kvops.hf.enable(with_lora(fresh())).eval(), torch.tensor([text(9)], device=DEVICE)
    expected, logits = alone(model, text(7), max_new_tokens=3), model(ids).logits
    scores = kvops.hf.score(model, [(text(5), text(4))])
    inside, resume = threading.Barrier(2, timeout=60), threading.Barrier(2, timeout=60)

    def waits(ids, scores):
        inside.wait(), resume.wait()
        return scores

    with model.train().continuous_batching_context_manager(GenerationConfig(max_new_tokens=3)) as manager:
        name, results = manager.add_request(text(7), logits_processor=[waits]), []
        for training in (True, False, True):
            inside.wait()
            if not (training and model.training):
                model.train(training)
            results.append(torch.equal(model(ids).logits, logits))
            results.append(kvops.hf.score(model, [(text(5), text(4))]) == scores)
            resume.wait()
        model.eval()
        assert manager.get_result(name).generated_tokens == expected
    assert results == [False, True, True, True, False, True] and not any(settings_of(model)[0])


@pytest.mark.parametrize(
    "name, targets",
    [
        ("llama", "q_proj"),
        ("qwen3", "k_proj o_proj up_proj down_proj"),
        ("qwen3_moe", "mlp.gate"),
        ("qwen3_5_text", "in_proj_qkv"),
    ],
)
def test_lora_on_a_parameter_parametrizes_none_of_the_users_modules(quick, monkeypatch, name, targets):
    parameters = [f"{target}.weight" for target in targets.split()]
    model = with_lora(
        copy.deepcopy(member(name)), target_modules=[], target_parameters=parameters, lora_dropout=0
    )
    expected, inputs = alone(model.eval(), text(7), max_new_tokens=4), prompt(padded=True)
    stock, written, register = (
        model.generate(**inputs, max_new_tokens=4),
        [],
        parametrize.register_parametrization,
    )
    recording = kvops.hf.replayable(lambda module, *args: written.append(module) or register(module, *args))
    monkeypatch.setattr(parametrize, "register_parametrization", recording)
    assert tokens_of(kvops.hf.generate_batch(model, [text(7)], max_new_tokens=4)) == [expected]
    assert torch.equal(kvops.hf.generate(model, **inputs, max_new_tokens=4), stock)
    assert written and {*written}.isdisjoint(model.modules())


def test_a_wrapper_in_training_is_tried_without_dropout(quick):
    """Its `generate` reaches the inner model's through `__getattr__`, which has to find the twin."""
    model = with_lora(fresh("bloom", hidden_dropout=0.9)).train()
    assert kvops.hf.explain(model)["generate_batch"].name == "padded batches"

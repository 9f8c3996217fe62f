"""Which code is replayed: the libraries', and what is marked. Any other runs as under stock `generate`."""

import contextlib
import copy
import functools
import queue
import types

import numpy as np
import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationMixin,
    masking_utils,
)
from transformers.models.llama import modeling_llama

import kvops.hf
from kvops.hf import replayable
from kvops.hf.model import snapshot
from tests.helpers import DEVICE, GPU
from tests.hf.batch.checks import alone, check_batch, ragged, text, tokens_of
from tests.hf.checks import (
    WHOLE,
    Recorder,
    assert_same_output,
    check_as_stock,
    check_on_copies,
    falls_back,
    fresh,
    no_fallback,
)
from tests.hf.models import prompt, tiny

pytestmark = no_fallback
UNKNOWN = r"is code that kvops does not know.*kvops\.hf\.replayable"


def mlp(model):
    return model.model.layers[0].mlp


def untrusted(model):
    return snapshot.of_model(model, model.device).untrusted


def on_a_queue(module):
    seen = queue.SimpleQueue()
    module.register_forward_hook(lambda module, args, y: seen.put(y) or y * seen.qsize())


def in_a_keyword_default(module):
    def hook(module, args, y, *, calls=[]):  # noqa: B006
        calls.append(1)
        return y * len(calls)

    module.register_forward_hook(hook)


def from_a_numpy_generator(module):
    generator = np.random.default_rng(0)
    module.register_forward_hook(lambda module, args, y: y * generator.normal())


def in_a_patch(module):
    outputs, forward = [], module.forward
    module.forward = lambda x: outputs.append(forward(x)) or outputs[-1] * len(outputs)


def in_a_layer(module):
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return x * Counting.calls

    module.act_fn = Counting()


def in_accelerates_hook(module):
    class Counting(ModelHook):
        calls = iter(range(99))

        def post_forward(self, module, output):
            return output * next(self.calls)

    add_hook_to_module(module, Counting())


def in_a_tensor_subclass(module):
    class Counting(torch.Tensor):
        calls = iter(range(1, 99))

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
            return result * next(cls.calls) if function is torch.nn.functional.linear else result

    module.up_proj._parameters["weight"] = module.up_proj.weight.as_subclass(Counting)


@pytest.mark.parametrize(
    "add",
    [
        on_a_queue,
        in_a_keyword_default,
        from_a_numpy_generator,
        in_a_patch,
        in_a_layer,
        in_accelerates_hook,
        in_a_tensor_subclass,
    ],
)
def test_code_with_a_memory_runs_at_every_token(captures, add):
    with falls_back(f"at stock speed, since {add.__name__}.*{UNKNOWN}"):
        check_on_copies(lambda model: add(mlp(model)) or {}, prompt(padded=True))
    ours, theirs = fresh(), fresh()
    add(mlp(ours)), add(mlp(theirs))
    with falls_back(f"one at a time.*{UNKNOWN}"):
        outputs = kvops.hf.generate_batch(ours, ragged()[:3], max_new_tokens=4)
    assert tokens_of(outputs) == [alone(theirs, each, max_new_tokens=4) for each in ragged()[:3]]
    assert not captures


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {}], ids=str)
def test_a_hook_sees_the_shapes_that_stock_gives_it(options):
    seen = []

    def prepare(model):
        seen.append(shapes := [])
        model.model.norm.register_forward_hook(lambda module, args, y: shapes.append(y.shape))
        return options

    with falls_back(UNKNOWN):
        check_on_copies(prepare, {name: x.repeat(1, 3) for name, x in prompt(batch=1).items()})
    assert seen[0] == seen[1]


def steer_decoding(module, args, h):
    vector = 0.05 * h.std() * torch.arange(h.shape[2], device=h.device).cos().to(h.dtype)
    return h + vector if h.shape[1] == 1 else h


def test_a_hook_that_acts_only_on_decode_steps():
    model = fresh().bfloat16()
    model.model.norm.register_forward_hook(lambda module, args, h: -h if h.shape[1] == 1 else h)
    with falls_back(UNKNOWN):
        check_batch(model, ragged()[1:4])


@pytest.mark.hub
def test_a_small_steering_vector_on_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    prompts = AutoTokenizer.from_pretrained(name)(["Once upon a time", "My opinion of it is"])["input_ids"]
    plain = [alone(model, each, max_new_tokens=12) for each in prompts]
    model.model.layers[12].register_forward_hook(steer_decoding)
    with falls_back(UNKNOWN):
        assert tokens_of(check_batch(model, prompts, 12)) != plain


def test_a_hook_that_is_added_between_results():
    model = fresh()
    outputs = kvops.hf.generate_as_completed(model, [text(5), text(9)], max_new_tokens=[1, 9])
    next(outputs)
    shapes = []
    model.model.norm.register_forward_hook(lambda module, args, y: shapes.append(y.shape[:2]))
    with falls_back(UNKNOWN):
        (output,) = outputs
    assert shapes[-1] == (1, 1) and output.generated_tokens == alone(model, text(9), max_new_tokens=9)


def test_a_hook_that_a_streamer_adds(captures):
    def prepare(model):
        return {"streamer": Recorder(lambda count: count == 4 and on_a_queue(mlp(model)))}

    with falls_back(UNKNOWN):
        check_on_copies(prepare, prompt())
    assert len(captures) == 1


def first_keys_only(window=None):
    return lambda batch, head, q, kv: (kv <= q) & ((kv < 2) | (kv == q))


@pytest.mark.parametrize(
    "name, owner, function, replacement",
    [
        ("llama", masking_utils, "causal_mask_function", first_keys_only()),
        ("llama", masking_utils, "causal_mask_function", masking_utils.bidirectional_mask_function),
        ("mistral", masking_utils, "sliding_window_overlay", first_keys_only),
        ("mistral", masking_utils, "sliding_window_causal_mask_function", replayable(first_keys_only)),
        ("llama", masking_utils, "padding_mask_function", first_keys_only),
        ("llama", torch, "rsqrt", lambda x: 2 / x.sqrt()),
        ("llama", torch, "matmul", lambda a, b: 2 * (a @ b)),
        ("llama", torch.Tensor, "cos", lambda x: x.sin()),
        ("llama", torch.Tensor, "__neg__", lambda x: x),
        ("llama", torch.nn.functional, "linear", lambda x, weight, bias: -x @ weight.T),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_library_function_that_is_replaced_between_calls(monkeypatch, name, owner, function, replacement):
    model, inputs = tiny(name), prompt(padded=True)
    before = check_as_stock(model, inputs, max_new_tokens=4)
    check_batch(model, ragged()[:2], 3)
    monkeypatch.setattr(owner, function, replacement)
    with falls_back("at stock speed"):
        assert not torch.allclose(check_as_stock(model, inputs, max_new_tokens=4).logits[0], before.logits[0])
    with falls_back("not on pages"):
        check_batch(model, ragged()[:2], 3)


def test_one_library_function_for_another(monkeypatch, captures):
    check_as_stock(tiny("llama"), prompt())
    monkeypatch.setattr(torch, "rsqrt", torch.sigmoid)
    check_as_stock(tiny("llama"), prompt())
    assert len(captures) == 2


def test_what_no_forward_pass_runs_does_not_count(monkeypatch, captures):
    model = fresh()
    monkeypatch.setattr(torch, "load", lambda *args: None)
    model.notes, model.scores = type("Notes", (), {"write": lambda self: None})(), np.zeros(3)
    check_as_stock(model, prompt())
    assert len(captures) == 1


class Scale:
    def __call__(self, module, args, y):
        return self.apply(module, args, y)

    def apply(self, module, args, y):
        return -2 * y


def own_class():
    return type("Own", (Scale,), {})


def a_function():
    return lambda module, args, y: -2 * y


@pytest.mark.parametrize(
    "hook",
    [
        lambda: replayable(a_function()),
        lambda: replayable(Scale()),
        lambda: replayable(own_class())(),
        lambda: replayable(Scale().apply),
        lambda: replayable(Scale()).apply,
        lambda: replayable(functools.partial(a_function())),
        lambda: functools.partial(replayable(a_function())),
        lambda: torch.no_grad()(replayable(a_function())),
    ],
    ids=["function", "object", "class", "method", "its object", "wrapper", "in a partial", "in a decorator"],
)
def test_a_marked_hook_is_replayed_and_captured_at_every_call(captures, operations, paged_steps, hook):
    mlp(model := fresh()).register_forward_hook(hook())
    for calls in (1, 2):
        check_as_stock(model, prompt(padded=True))
        assert len(captures) == calls and operations.count("append") == calls * 2 * 3
    check_batch(model, ragged()[:2])
    assert paged_steps and len(captures) == 3


@pytest.mark.parametrize(
    "hook",
    [
        lambda: functools.partial(a_function()),
        lambda: torch.no_grad()(a_function()),
        lambda: functools.cache(a_function()),
        lambda: torch.compile(a_function()),
        lambda: functools.wraps(marked := replayable(a_function()))(lambda *args: marked(*args)),
        lambda: functools.wraps(torch.relu)(a_function()),
        lambda: replayable(Scale()) and Scale(),
        lambda: copy.deepcopy(replayable(Scale())),
        lambda: type("Child", (replayable(own_class()),), {"apply": lambda *args: None})(),
        lambda: types.MethodType(a_function(), replayable(Scale())),
    ],
)
def test_a_mark_does_not_spread(hook):
    mlp(model := fresh()).register_forward_hook(hook())
    assert untrusted(model)


def test_marking_a_module_marks_what_is_in_it_at_that_time(monkeypatch):
    class Own(torch.nn.Module):
        def forward(self, x):
            return x

    model = fresh()
    mlp(model).act_fn = Own()
    mlp(model).register_forward_hook(a_function())
    assert untrusted(model) and replayable(model) is model and not untrusted(model)
    with mlp(model).act_fn.register_forward_hook(a_function()):
        assert "a_function" in untrusted(model)
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
        assert untrusted(model)
    model.model.layers[1].mlp.act_fn = Own()
    assert "Own" in untrusted(model)
    replayable(Own)
    assert not untrusted(model)
    with pytest.raises(TypeError, match="x is a str"):
        replayable("Own")


def test_a_marked_hook_may_change_between_calls(captures):
    model, strength = fresh(), [2.0]
    mlp(model).register_forward_hook(replayable(lambda module, args, y: y * strength[0]))
    for strength[0] in (2.0, -3.0):
        check_as_stock(model, prompt())
        check_batch(model, ragged()[:2])


def test_a_model_in_4_bits_keeps_its_graphs_and_reaches_pages(tmp_path, captures, paged_steps):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    tiny("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE)
    assert isinstance(mlp(model).up_proj, bitsandbytes.nn.Linear4bit)
    inputs, counts = prompt(padded=True) | {"max_new_tokens": 5}, []
    for _ in range(3):
        assert torch.equal(kvops.hf.generate(model, **inputs), model.generate(**inputs))
        counts.append(len(captures))
    assert paged_steps and counts[1] == counts[2] > 0
    own = {"cache": kvops.hf.PagedCache(model)}
    before = tokens_of(check_batch(model, [text(70)], own=own))
    paged_steps.clear()
    check_batch(model, [text(70)], own=own)
    assert paged_steps[0] == [6]
    state = mlp(model).up_proj.weight.quant_state  # on some CPUs bitsandbytes has undone its nesting
    (state.state2 if state.nested else state).absmax.data.mul_(-9)
    assert tokens_of(check_batch(model, [text(70)], own=own)) != before


def adapted(config, name="llama"):
    model = peft.get_peft_model(fresh(name), config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * parameter.requires_grad
    return model


LINEAR = {"target_modules": ["q_proj", "v_proj", "up_proj"], "task_type": "CAUSAL_LM"}


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoHaConfig(r=2, **LINEAR),
        lambda: peft.LoKrConfig(r=2, **LINEAR),
        lambda: peft.VeraConfig(r=2, **LINEAR),
        lambda: peft.LoraConfig(r=2, use_dora=True, **LINEAR),
    ],
    ids=["LoHa", "LoKr", "VeRA", "DoRA"],
)
def test_a_tested_adapter_is_replayed(captures, paged_steps, config):
    check_batch(model := adapted(config()), ragged()[:3], own={"drafts": False})
    check_as_stock(model, prompt(padded=True), max_new_tokens=4)
    assert paged_steps and len(captures) == 4  # the prompt, and 4, 2 and 1 rows


def test_trainable_tokens_stay_on_pages(quick, paged_steps):
    """PEFT copies their indices from the host in every pass, which no graph can hold."""
    model = adapted(peft.LoraConfig(r=2, trainable_token_indices=[5, 6], **LINEAR))
    with falls_back("on pages without a graph") if GPU else contextlib.nullcontext():
        check_batch(model, ragged()[:3])
    assert paged_steps


def test_lily_mixes_a_batchs_tokens():
    model, inputs = adapted(peft.LilyConfig(r=2, **LINEAR)), prompt(padded=True) | {"max_new_tokens": 6}
    with falls_back(UNKNOWN):
        assert torch.equal(kvops.hf.generate(model, **inputs), model.generate(**inputs))
    with falls_back(UNKNOWN):
        check_batch(model, ragged()[:3])


def test_x_lora_weighs_its_adapters_in_a_pass_of_its_own(tmp_path):
    for name in "01":
        adapted(peft.LoraConfig(r=2, **LINEAR)).save_pretrained(tmp_path / name)
    adapters = {name: str(tmp_path / name) for name in "01"}
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=32, adapters=adapters)
    model = peft.get_peft_model(fresh(use_cache=False), config).eval()
    with falls_back("adapter has a generate method of its own"):
        assert torch.equal(
            kvops.hf.generate(model, **prompt(), max_new_tokens=3),
            model.generate(**prompt(), max_new_tokens=3),
        )
    with falls_back(UNKNOWN):
        check_batch(model, ragged()[:3])


@pytest.mark.parametrize("marked", [False, True])
def test_a_lora_variant_on_the_latent_expansion_is_not_folded(marked):
    config = peft.LoraConfig(
        r=2, target_modules=["kv_b_proj"], task_type="CAUSAL_LM", kasa_config=peft.KasaConfig()
    )
    model, inputs = adapted(config, "deepseek_v3"), prompt() | WHOLE | {"max_new_tokens": 4}
    with falls_back("works on its cached keys" if marked else UNKNOWN):
        ours = kvops.hf.generate(replayable(model) if marked else model, **inputs)
    assert_same_output(ours, model.generate(**inputs))


WRAPPING_LIBRARY = """
import functools

def wrap(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper
"""


@pytest.mark.parametrize(
    "owner, name, attention, options",
    [
        (AttentionInterface._global_mapping, "sdpa", "sdpa", {}),
        (AttentionMaskInterface._global_mapping, "sdpa", "sdpa", {}),
        (torch.nn.functional, "scaled_dot_product_attention", "sdpa", {}),
        (modeling_llama, "eager_attention_forward", "eager", {}),
        (masking_utils, "and_masks", "sdpa", {}),
        (kvops.hf.Cache, "update", "sdpa", {}),
        (GenerationMixin, "generate", "sdpa", {}),
        (GenerationMixin, "_prepare_cache_for_generation", "sdpa", {}),
        (GenerationMixin, "_update_model_kwargs_for_generation", "sdpa", {}),
        (modeling_llama.LlamaForCausalLM, "_sample", "sdpa", {}),
        (GenerationMixin, "_beam_search", "sdpa", {"num_beams": 2}),
        (GenerationMixin, "_assisted_decoding", "sdpa", {"prompt_lookup_num_tokens": 2}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_reason_names_the_library_that_replaced_a_function(monkeypatch, owner, name, attention, options):
    library = types.ModuleType("press.patches")
    exec(WRAPPING_LIBRARY, vars(library))
    if isinstance(owner, dict):
        monkeypatch.setitem(owner, name, library.wrap(owner[name]))
    else:
        monkeypatch.setattr(owner, name, library.wrap(getattr(owner, name)))
    with falls_back(r"since the module press\.patches has"):
        check_as_stock(tiny("llama", attention), prompt(batch=1), max_new_tokens=2, **options)

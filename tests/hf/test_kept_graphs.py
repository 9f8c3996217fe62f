"""A step that one generate call captured serves later calls, unless the model might now run otherwise."""

import copy
import functools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from transformers import CompileConfig
from transformers.masking_utils import and_masks
from transformers.models.llama import modeling_llama

import kvops.hf
from kvops.graphs import graph
from kvops.hf import replayable
from kvops.hf.model import snapshot
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.runner import kept
from tests.helpers import DEVICE, FP8
from tests.hf.checks import WHOLE, check_as_stock, fresh, no_fallback
from tests.hf.models import CONFIGS, prompt, tiny

pytestmark = no_fallback

check = functools.partial(check_as_stock, max_new_tokens=3)


@pytest.fixture
def model():
    return fresh()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_later_calls_take_the_step_over_and_leave_earlier_caches_whole(operations, captures, name):
    model = tiny(name)
    cache = check(model, prompt(padded=True))[CACHE_KEY]
    before = copy.deepcopy(cache)
    inputs = prompt(padded=True, tokens=11)
    inputs["attention_mask"][0, :5] = 0
    operations.clear()
    check(model, inputs)
    assert len(captures) == 1
    assert operations.count("append") == 2  # the prompt's alone
    for now, then in zip(cache.layers, before.layers, strict=True):
        assert torch.equal(now.keys, then.keys) and torch.equal(now.kv.seq_lens, then.kv.seq_lens)


def test_each_kind_of_call_has_its_own_step(model, captures):
    for _ in range(2):
        check(model, prompt())
        check(model, prompt(padded=True))
        check(model, prompt(batch=1))
        with torch.inference_mode():
            check(model, prompt())
        kvops.hf.generate(model, **prompt(), max_new_tokens=3, kv_dtype=FP8)
        assert len(captures) == 5


def test_only_the_latest_steps_are_kept(monkeypatch, model, captures):
    monkeypatch.setattr(graph, "MAX_GRAPHS", 2)
    for batch in (1, 2, 1, 3, 1, 2):
        kvops.hf.generate(model, **prompt(batch=batch), max_new_tokens=3)
    assert len(captures) == 4


def test_one_call_may_warm_up_and_the_next_capture(model, captures):
    for graphs in (0, 1, 1):
        check(model, prompt(), max_new_tokens=2)
        assert len(captures) == graphs


def test_weights_that_change_in_place_need_no_new_step(model, captures):
    check(model, prompt())
    model.model.layers[0].mlp.up_proj.weight.mul_(-2)
    check(model, prompt())
    assert len(captures) == 1


def layer(model):
    return model.model.layers[1]


def negated(function):
    return functools.wraps(function)(lambda *args, **kwargs: -function(*args, **kwargs))


CHANGES = {
    "a new weight": lambda model, patch: patch(model.lm_head.weight, "data", -model.lm_head.weight),
    "a weight's strides": lambda model, patch: layer(model).self_attn.o_proj.weight.t_(),
    "a buffer": lambda model, patch: patch(model.model.rotary_emb, "inv_freq", torch.ones(4, device=DEVICE)),
    "a number": lambda model, patch: patch(layer(model).self_attn, "scaling", 3.0),
    "a module": lambda model, patch: patch(layer(model).mlp, "act_fn", torch.nn.Tanh()),
    "the layers' order": lambda model, patch: model.model.layers.insert(0, model.model.layers.pop(1)),
    "a hook": lambda model, patch: layer(model).mlp.register_forward_hook(lambda module, args, y: -y),
    "one forward": lambda model, patch: patch(layer(model).mlp, "forward", negated(layer(model).mlp.forward)),
    "a class": lambda model, patch: patch(torch.nn.Linear, "forward", negated(torch.nn.Linear.forward)),
    "its file": lambda model, patch: patch(modeling_llama, "rotate_half", torch.neg),
    "functional": lambda model, patch: patch(torch.nn.functional, "silu", torch.nn.functional.relu),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_gets_a_new_step(monkeypatch, model, captures, change):
    before = check(model, prompt())
    CHANGES[change](model, monkeypatch.setattr)
    replayable(model)
    assert not torch.allclose(check(model, prompt()).logits[-1], before.logits[-1])
    assert len(captures) == 2


def test_a_new_weight_at_a_freed_ones_address_is_read_by_the_same_step(model, captures):
    memory, logits = model.lm_head.weight.detach(), []
    for _ in range(2):  # DLPack gives a new storage at the same address, as an allocator may
        model.lm_head.weight = torch.nn.Parameter(torch.from_dlpack(memory.neg_()), requires_grad=False)
        logits.append(check(model, prompt()).logits[-1])
    assert not torch.allclose(*logits) and len(captures) == 1


@pytest.mark.parametrize("name", ["kernels", "peft.mine", "random"])
def test_a_users_module_may_have_a_librarys_name(tmp_path, model, name):
    namespace = {"__name__": name, "__file__": str(tmp_path / f"{name}.py")}
    exec("def hook(module, args, y): return y + shift", namespace)
    layer(model).mlp.register_forward_hook(namespace["hook"])
    assert snapshot.of_model(model, DEVICE).untrusted


def test_under_accelerates_mixed_precision(model, captures):
    """As a Trainer leaves a model. With an optimizer step between, the graph has to cast the weights anew."""
    bound = model.requires_grad_().forward
    autocast = torch.autocast(DEVICE.type, torch.bfloat16)
    model.forward = convert_outputs_to_fp32(autocast(bound))
    for _ in range(2):
        ours, theirs = (
            generate(model, **prompt(), max_new_tokens=4, logits_processor=[lambda ids, x: x * 0], **WHOLE)
            for generate in (kvops.hf.generate, type(model).generate)
        )
        assert (ours.logits[-1] - theirs.logits[-1]).norm() < 0.03 * theirs.logits[-1].norm()
        model.lm_head.weight.data.neg_()
    assert len(captures) == 1


def test_snapshots(model):
    def taken(arguments=None):
        vars(model)["extra"] = arguments
        result = snapshot.of_model(model, model.device)
        return result.facts if result.complete else None

    first = taken()
    assert first is not None and taken() == first and taken({"flag": 1}) != first
    for owner, name, value in [
        (model.config, "num_hidden_layers", 1),
        (layer(model), "training", True),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation", True),
    ]:
        old = getattr(owner, name)
        setattr(owner, name, value)
        changed = taken()
        setattr(owner, name, old)
        assert changed not in (first, None) and taken() == first

    model.get_compiled_call(CompileConfig())
    assert taken() is not None

    own_layer = type("Own", (torch.nn.Module,), {})()
    elsewhere, subclass = torch.ones(1, device="meta"), model.lm_head.weight.as_subclass(Subclass)
    compiled = torch.compile(torch.nn.Tanh())
    enclosing = and_masks(lambda *position: True)  # transformers' function, around one that is not
    for unknown in (
        own_layer,
        compiled,
        enclosing,
        elsewhere,
        subclass,
        sys.stdout,
        torch.Generator(),
        [None] * snapshot.MAX_FACTS,
    ):
        assert taken(unknown) is None
    with torch.nn.modules.module.register_module_forward_hook(lambda *args: None):
        assert taken() is None
    with Mode():
        assert taken() is None


class Subclass(torch.Tensor):
    pass


class Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_stock_models_have_complete_snapshots():
    assert [name for name in CONFIGS if not snapshot.of_model(tiny(name), DEVICE).complete] == []


def test_a_kept_step_holds_neither_the_cache_nor_the_model():
    model = copy.deepcopy(tiny("gpt_neox"))
    cache = kvops.hf.Cache(model.config)
    kvops.hf.generate(model, **prompt(), cache=cache, max_new_tokens=4)
    assert len(kept._idle[model][0].graphs._graphs) == 1
    storage, weight = weakref.ref(cache.layers[0].kv._history.storage), weakref.ref(next(model.parameters()))
    del cache
    assert storage() is None
    del model
    assert weight() is None


def test_a_call_inside_a_call_does_not_share_its_step(model):
    check(model, prompt())

    def nested(ids, scores):
        if ids.shape[1] == 9:
            kvops.hf.generate(model, **prompt(tokens=4), max_new_tokens=3)
        return scores

    ours = kvops.hf.generate(model, **prompt(), max_new_tokens=6, logits_processor=[nested])
    assert torch.equal(ours, model.generate(**prompt(), max_new_tokens=6))


@pytest.mark.gpu
def test_threads_share_steps_while_their_caches_grow(model, captures):
    def call(tokens):
        return kvops.hf.generate(model, **prompt(tokens=tokens), max_new_tokens=tokens)

    lengths = (5, 200, 9, 150)
    expected = [model.generate(**prompt(tokens=tokens), max_new_tokens=tokens) for tokens in lengths]
    for threads in (1, 1, 4, 4, 4):
        with ThreadPoolExecutor(threads) as pool:
            assert all(map(torch.equal, pool.map(call, lengths), expected))
        assert len(captures) == 1 or threads > 1
        torch.cuda.empty_cache()

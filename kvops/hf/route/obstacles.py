"""The reasons why kvops cannot run a call itself, as far as they are known before anything runs.

Each public function yields the reasons that it finds in one part of the call. route.py takes the first, and a
`FallbackWarning` shows it after "..., since". The checks are lazy, so later ones may rely on earlier.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, generation, masking_utils
from transformers.cache_utils import DynamicCache, LinearAttentionLayer
from transformers.generation.configuration_utils import GenerationMode
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvops.hf.cache import Cache, Layer, attention_layers
from kvops.hf.layers import attention
from kvops.hf.layers.masks import mask_functions_are_stock
from kvops.hf.model import facts, internals
from kvops.hf.model.call_graph import is_library_code, is_unpatched, wrapped_by
from kvops.hf.model.origins import namespace_of
from kvops.hf.model.patches import next_generate
from kvops.hf.model.snapshot import Snapshot, is_stock
from kvops.hf.model.types import UserModel
from kvops.hf.model.wrappers import (
    inner_model,
    tuner_overrides_generate,
    uses_activated_lora,
    uses_prompt_learning,
)
from kvops.hf.runner.recurrent import recurrent_layers
from kvops.torch_internals import hooks_of

EAGER_FUNCTION = "eager_attention_forward"
_BEAMS = (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
_ASSISTED = GenerationMode.ASSISTED_GENERATION
# The processors and criteria whose work the engine's sampler does itself.
_IN_THE_ENGINE = (
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
    generation.RepetitionPenaltyLogitsProcessor,
    generation.SuppressTokensLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
    generation.MaxLengthCriteria,
    generation.EosTokenCriteria,
    generation.StopStringCriteria,
)
_REGISTRIES = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)


def _patch_author(*code: Any, default: str = "the model") -> str:
    """Whom a reason blames: the Python module that patched one of these functions, or `default`."""
    pending = [x for x in code if callable(x)]
    for x in pending:
        if not is_library_code(x):
            return f"the module {namespace_of(x if inspect.isfunction(x) else type(x)).get('__name__')}"
        pending += [inner for inner in wrapped_by(x) if inner not in pending]
    return default


def _loop_author(model: PreTrainedModel) -> str:
    """Whom a reason blames for a change to the private methods that `generate` calls."""
    names = [name for name, x in vars(GenerationMixin).items() if name.startswith("_") and callable(x)]
    return _patch_author(*(getattr(model, name) for name in names))


def own_generation(
    model: UserModel, inner: PreTrainedModel, generate: Any, kwargs: dict[str, Any]
) -> Iterator[str]:
    """Reasons to think that custom code manages the cache. Such code gets no cache that it did not ask for.

    `inner` is `model` without its PEFT wrapper, `generate` the method to be called, and `kwargs` the call's.
    """
    if getattr(generate, "__func__", None) is not GenerationMixin.generate or not is_unpatched(generate):
        yield f"{_patch_author(generate)} has a generate method of its own"
    if not internals.prepares_cache_as_usual(inner):
        yield f"{_loop_author(inner)} has a generate method of its own"
    if kwargs.get("custom_generate"):
        yield "custom_generate is set"
    if tuner_overrides_generate(model):
        yield "the model's adapter has a generate method of its own"
    if uses_prompt_learning(model):
        yield "the model's adapter adds tokens to its prompt"


def in_generate(
    model: PreTrainedModel, config: GenerationConfig, kwargs: dict[str, Any], cache: Any
) -> Iterator[str]:
    """Reasons why kvops' decoding loop cannot run this `generate` call."""
    mode = config.get_generation_mode(kwargs.get("assistant_model"))
    yield from in_call(mode, config, kwargs)
    if model.config.is_encoder_decoder:
        yield "the model has an encoder"
    yield from in_cache(cache, config)
    yield from in_model(model)
    yield from in_strategy(model, mode, cache)


def in_call(mode: GenerationMode, config: GenerationConfig, kwargs: dict[str, Any]) -> Iterator[str]:
    """Reasons in the call's options: a decoding mode or a feature that kvops' loops lack."""
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, *_BEAMS, _ASSISTED):
        yield f"it uses {mode.value.replace('_', ' ')}"
    for name in (
        "synced_gpus",
        "token_healing",
        "penalty_alpha",
        "output_attentions",
        "output_hidden_states",
        "assistant_early_exit",
        "use_mtp",
        "speculation_type",
    ):
        if getattr(config, name, None) or kwargs.get(name):
            yield f"{name} is set"
    if "Assistant" in type(kwargs.get("assistant_model")).__name__:  # how transformers spots Gemma 4's
        yield "its assistant reads the model's hidden states"


def in_strategy(model: PreTrainedModel, mode: GenerationMode, cache: Any) -> Iterator[str]:
    """Reasons why beam search or assisted decoding, if that is the `mode`, cannot run on kvops' passes."""
    if mode in _BEAMS and not internals.searches_beams_as_usual(model):
        yield f"{_loop_author(model)} has a beam search of its own"
    if mode == _ASSISTED and not internals.assists_as_usual(model):
        yield f"{_loop_author(model)} has an assisted loop of its own"
    if mode == _ASSISTED and recurrent_layers(cache):
        yield "its recurrent layers would have to record their past"


def in_drafting(model: PreTrainedModel, mode: GenerationMode, callbacks: list[Any]) -> Iterator[str]:
    """Reasons why a call with drafts cannot run as requests. `generate` made the `callbacks` for it."""
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        yield f"it uses {mode.value.replace('_', ' ')}"
    kinds = list(map(type, callbacks))
    yield from (f"its options need a {kind.__name__}" for kind in kinds if kind not in _IN_THE_ENGINE)
    if generation.StopStringCriteria in kinds and generation.EosTokenCriteria not in kinds:
        yield "with no end token, its rows go on past their stop strings"
    if facts.has_active_dropout(model):
        yield "the model is in train mode, with dropout"


def in_assistant(model: UserModel) -> Iterator[str]:
    """Reasons why kvops cannot run `model` as the draft model of assisted decoding."""
    inner = inner_model(model)
    yield from own_generation(model, inner, next_generate(inner), {})
    if inner.config.is_encoder_decoder or not internals.takes_dynamic_cache(inner):
        yield "the model has an encoder, or takes no cache"
    if uses_activated_lora(model):
        yield "the model's adapter follows the tokens of its prompt"
    yield from in_cache(cache := Cache(inner.config), GenerationConfig())
    yield from in_model(inner)
    yield from in_strategy(inner, _ASSISTED, cache)


def in_packing(model: UserModel, inner: PreTrainedModel) -> Iterator[str]:
    """Reasons why sequences cannot be packed into one row on pages. `inner` is `model` unwrapped."""
    yield from own_generation(model, inner, next_generate(inner), {})
    if inner.config.is_encoder_decoder:
        yield "the model has an encoder"
    if not internals.takes_dynamic_cache(inner):
        yield "the model takes no cache of keys and values"
    yield from in_cache(cache := Cache(inner.config), GenerationConfig())
    if not attention_layers(cache):
        yield "the model has no attention"
    if recurrent_layers(cache) and internals.tensor_parallel_group(inner) is not None:
        yield "the model's recurrent state is spread over several devices"
    yield from in_model(inner, tensor_parallel=True)
    if uses_activated_lora(model):
        yield "the model's adapter follows the tokens of its prompt"
    if facts.rope_follows_longest_row(inner) and facts.long_rope_threshold(inner) is None:
        yield "the model's RoPE follows the longest row"


def in_cache(cache: Any, config: GenerationConfig) -> Iterator[str]:
    """Reasons why a replayed step cannot use `cache`: its type, its layers, or a replaced `update`."""
    if not isinstance(cache, Cache) or config.use_cache is False:
        yield "this call does not use a kvops.hf.Cache"
        return
    for layer in cache.layers:
        known = isinstance(layer, Layer) or type(layer) is LinearAttentionLayer
        if not (known or internals.is_dummy_layer(layer)):
            yield f"the model keeps state in a {type(layer).__name__}"
    updaters: list[Any] = [cache, *attention_layers(cache)]
    # A step appends without calling `update`.
    replaced = any(getattr(x.update, "__func__", None) is not type(x).update for x in updaters)
    if (foreign := Snapshot(list({type(x).update for x in updaters})).foreign) or replaced:
        author = _patch_author(*(x.update for x in updaters), *foreign, default="the cache")
        yield f"{author} has an update method of its own"


def in_model(model: PreTrainedModel, *, tensor_parallel: bool = False) -> Iterator[str]:
    """Reasons in the model itself: its attention, its state, its generation methods or its devices.

    `tensor_parallel` is whether the calling loop supports tensor-parallel models.
    """
    if not internals.takes_attention_function(model) and not _is_all_recurrent(model):
        yield "the model's attention cannot be replaced"
    if internals.has_state_in_modules(model):
        yield "the model keeps state in its layers"
    if not internals.advances_as_usual(model):
        yield f"{_loop_author(model)} has inputs of its own that pass from step to step"
    if not internals.samples_as_usual(model):
        yield f"{_loop_author(model)} has a decoding loop of its own"
    split = not tensor_parallel and internals.tensor_parallel_group(model) is not None
    if split or internals.is_split_by_device_map(model) or internals.is_sharded(model):
        yield "the model is spread over several devices"
    yield from _in_attention(model, internals.attention_name(model))


def _is_all_recurrent(model: PreTrainedModel) -> bool:
    """Whether every layer is recurrent, as in Mamba, so that there is no attention to replace."""
    layers = DynamicCache(config=model.config).layers if internals.takes_dynamic_cache(model) else []
    return {*map(type, layers)} == {LinearAttentionLayer}


def _in_attention(model: PreTrainedModel, name: str) -> Iterator[str]:
    """Reasons why kvops' attention might not give the result of the model's, the implementation `name`."""
    known = name in ("eager", "sdpa", "flex_attention", attention.NAME) or "flash" in name
    names = (name, attention.NAME) if name.isidentifier() else (attention.NAME,)  # else it is a Hub kernel
    replaced = [registry.get(each) for each in names for registry in _REGISTRIES]
    if name == "sdpa":
        replaced.append(torch.nn.functional.scaled_dot_product_attention)
    if name == "eager":
        replaced += [torch.nn.functional.softmax, torch.matmul]
        modules = list(model.modules())
        calls_eager = {kind: _eager_function(kind) for kind in set(map(type, modules))}
        replaced += calls_eager.values()
        hooks = [hook for x in modules if calls_eager[type(x)] for hook in hooks_of(x, before=False)]
        if not is_stock(*hooks):
            yield "a hook may read the attention weights"
    if not mask_functions_are_stock():
        functions = filter(inspect.isfunction, vars(masking_utils).values())
        author = _patch_author(*functions, default="other code")
        yield f"{author} has replaced a function that defines the attention mask"
    if (foreign := Snapshot(replaced).foreign) or not known:
        yield f"{_patch_author(*foreign)} has an attention function of its own"


def _eager_function(kind: type[torch.nn.Module]) -> Any:
    """The `eager_attention_forward` that this class's forward calls, or None if it calls none."""
    for base in kind.__mro__:
        forward = inspect.unwrap(vars(base).get("forward", len))
        if inspect.isfunction(forward) and EAGER_FUNCTION in forward.__code__.co_names:
            return forward.__globals__.get(EAGER_FUNCTION)
    return None

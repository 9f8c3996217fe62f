"""Every private name of transformers that kvops uses, and what differs between its releases."""

import inspect
import types
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, LinearAttentionLayer
from transformers.distributed.fsdp import is_fsdp_managed_module
from transformers.generation import GenerateDecoderOnlyOutput, GenerationConfig, GenerationMixin
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from kvops.hf.model import eval_mode
from kvops.hf.model.facts import text_config
from kvops.hf.model.origins import from_library
from kvops.hf.model.types import ModelProxy

# What generate, forward and their outputs call the cache: `past_key_values` at 5.17, `cache` later.
CACHE_KEY = (
    "cache" if "cache" in inspect.signature(GenerateDecoderOnlyOutput).parameters else "past_key_values"
)
PREPARE_CACHE = "_prepare_cache_for_generation"
_ATTENTION = "_attn_implementation_internal"
KEPT_MANAGER = "_cached_continuous_batching_manager"
PATCHED_METHODS = (
    "generate",
    "generate_batch",
    "init_continuous_batching",
    "continuous_batching_context_manager",
    "destroy_cached_continuous_batching_manager",
)
# A model's attributes that only loading, training and `generate` read.
NOT_FOR_FORWARD = {
    "_weight_conversions",
    "_is_hf_initialized",
    "_compiled_call",
    KEPT_MANAGER,
    *PATCHED_METHODS,
    "generation_config",
    "_require_grads_hook",
    "_require_grads_hooks",
    "_output_capturing_hooks_installed",
    "rope_deltas",  # M-RoPE's, new for each prompt. Read only by a forward that is given no positions
}
# Inputs whose last axis is the tokens.
_PER_TOKEN = (
    "input_ids",
    "position_ids",
    "cache_position",
    "token_type_ids",
    "mm_token_type_ids",
    "moe_mm_token_type_ids",
)
# What a pass may change in a recurrent layer of the cache. Most are dicts, with an entry for each state.
RECURRENT_TENSORS = ("conv_states", "recurrent_states", "cumulative_length_linear")
RECURRENT_FLAGS = (
    "has_previous_state",
    "is_conv_states_initialized",
    "is_recurrent_states_initialized",
    "conv_kernel_size",
)


def takes_dynamic_cache(model: PreTrainedModel) -> bool:
    return model._supports_default_dynamic_cache() and forward_takes(model, CACHE_KEY)


def forward_takes(model: PreTrainedModel, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def takes_attention_function(model: PreTrainedModel) -> bool:
    """Whether it calls the registered attention function, and asks no more of it than fused kernels give."""
    fused = model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn
    return bool(fused) and model._can_set_attn_implementation()


def per_token(inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: x for name in _PER_TOKEN if isinstance(x := inputs.get(name), torch.Tensor)}


def with_text_after(model: PreTrainedModel, token_types: torch.Tensor, width: int) -> torch.Tensor:
    """[batch, width], as generate would go on. PaliGemma marks what follows its prompt with 1."""
    after = int(model.config.model_type == "paligemma")
    return torch.nn.functional.pad(token_types, (0, width - token_types.shape[1]), value=after)


def attention_name(model: PreTrainedModel) -> str:
    config = text_config(model)
    return eval_settings(config).get(_ATTENTION) or config._attn_implementation or "eager"


def eval_settings(config: PreTrainedConfig) -> dict[str, str]:
    """The config values that eval mode overrides: a "paged|..." attention's plain form takes a mask."""
    name = vars(config).get(_ATTENTION) or ""
    return {_ATTENTION: name.removeprefix("paged|")} if "paged|" in name and eval_mode.is_on() else {}


def _inherits(model: PreTrainedModel, name: str) -> bool:
    """Whether that method is `GenerationMixin`'s, as transformers wrote it."""
    function = getattr(getattr(model, name), "__func__", None)
    return function is getattr(GenerationMixin, name) and from_library(function)


def advances_as_usual(model: PreTrainedModel) -> bool:
    """Whether nothing but the cache, the mask and the positions passes from one step to the next."""
    name = "_update_model_kwargs_for_generation"
    function = getattr(getattr(model, name), "__func__", len)
    # PaliGemma's only marks the new token as text.
    return _inherits(model, name) or (
        function.__qualname__.startswith("PaliGemma") and from_library(function)
    )


def samples_as_usual(model: PreTrainedModel) -> bool:
    return _inherits(model, "_sample") and _inherits(model, "_prefill")


def prepares_cache_as_usual(model: PreTrainedModel) -> bool:
    """Whether a library wrote the method. transformers' overrides accept a cache that they are given."""
    function = getattr(getattr(model, PREPARE_CACHE), "__func__", None)
    return function is not None and from_library(function)


def is_split_by_device_map(model: PreTrainedModel) -> bool:
    """Whether its layers lie on several devices."""
    return len(set(getattr(model, "hf_device_map", {}).values())) > 1


def tensor_parallel_group(model: PreTrainedModel) -> Any:
    if (getattr(model, "tp_size", None) or 1) == 1:
        return None
    mesh = model._device_mesh
    return (mesh["tp"] if mesh.ndim > 1 else mesh).get_group()


def is_sharded(model: PreTrainedModel) -> bool:
    """Whether it is under FSDP or ZeRO-3, where ranks have their own prompts and gather weights each pass."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return distributed and (is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules())))


def has_state_in_modules(model: PreTrainedModel) -> bool:
    """Whether it has recurrent state outside its cache, which cannot be undone (transformers 5.17 only)."""
    stateful = getattr(model, "_is_stateful", False)
    return stateful and not any(
        isinstance(layer, LinearAttentionLayer) for layer in DynamicCache(config=model.config).layers
    )


def is_recurrent(model: PreTrainedModel) -> bool:
    """Whether transformers marks it as having state, or its config lists such a layer."""
    kinds = getattr(text_config(model), "layer_types", None) or ()
    listed = not {"conv", "linear_attention", "hybrid"}.isdisjoint(kinds)
    return listed or getattr(model, "_is_stateful", False)


def set_recurrent_state(
    cache: Any, layer: int, length: int, inputs: torch.Tensor, *scan: torch.Tensor
) -> None:
    """Of an empty cache: a convolution's last inputs, [batch, channels, width], and any scan's state."""
    cache.update_conv_state(inputs, layer, conv_kernel_size=inputs.shape[2])
    for state in scan:
        cache.update_recurrent_state(state, layer)
    if hasattr(cache.layers[layer], "cumulative_length_linear"):
        cache.layers[layer].cumulative_length_linear.fill_(length)


def is_dummy_layer(cache_layer: Any) -> bool:
    """Whether this is the placeholder for a model layer that reads another layer's keys and values."""
    return type(cache_layer).__name__ == "DummyLayer"


def is_kvops_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", None)).startswith("kvops.")


def is_inert(hook: Any) -> bool:
    """Whether this hook changes no result: kvops' own, or one that transformers leaves behind.

    It leaves one each time activation checkpointing is turned on, as TRL does after every rollout, and one on
    every layer once hidden states have been asked for.
    """
    names = ("make_inputs_require_grads", "output_capturing_hook")
    return is_kvops_hook(hook) or (getattr(hook, "__name__", "") in names and from_library(hook))


def keeps_some_logits(model: PreTrainedModel) -> bool:
    """Whether its forward takes `logits_to_keep`."""
    return model._supports_logits_to_keep()


def default_options(model: PreTrainedModel) -> dict[str, Any]:
    """generate's defaults for options that neither the call nor the model sets, except those of None."""
    return model.generation_config._get_default_generation_params()


def full_config(model_config: Any, generation_config: Any, defaults: Any, /, **options: Any) -> Any:
    """A copy with `options` set. What it leaves unset comes from `defaults`, and then from generate's.

    It raises if `model_config` holds generation options. That check takes a millisecond, so it needs a cause.
    """
    generation_options = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
    held = vars(model_config).keys() & generation_options
    checked = model_config if held else types.SimpleNamespace(_get_generation_parameters=dict)
    owner = types.SimpleNamespace(config=checked, generation_config=defaults)
    return GenerationMixin._prepare_generation_config(owner, generation_config, **options)[0]


def logits_processors(
    model: PreTrainedModel, config: GenerationConfig, length: int, prompt: torch.Tensor, **users: Any
) -> Any:
    """The processors that generate would build for one prompt, with `length` tokens before the new ones."""
    model._prepare_special_tokens(config, device=prompt.device)
    return model._get_logits_processor(config, length, prompt, device=prompt.device, **users)


def pad_token(generation_config: GenerationConfig) -> Any:
    return generation_config._pad_token_tensor


def prefill(model: ModelProxy, ids: torch.Tensor, config: GenerationConfig, inputs: dict[str, Any]) -> Any:
    """The first forward pass, in chunks if asked, over the tokens that the cache lacks."""
    return GenerationMixin._prefill(model, ids, config, inputs, is_first_iteration=not config.is_assistant)


def advance(model: PreTrainedModel, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The mask, positions and so on, one token later."""
    return model._update_model_kwargs_for_generation(
        outputs, model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def mask_width(generation_config: GenerationConfig, model_kwargs: dict[str, Any]) -> int | None:
    """The attention mask's width, even if generate dropped a mask of all ones, as it does after 5.17."""
    mask = model_kwargs.get("attention_mask")
    return getattr(generation_config, "_mask_length", None) if mask is None else mask.shape[1]


def check_mode(model: PreTrainedModel, mode: Any, config: GenerationConfig, kwargs: dict[str, Any]) -> None:
    model._validate_generation_mode(mode, config, kwargs)


def searches_beams_as_usual(model: PreTrainedModel) -> bool:
    return _inherits(model, "_beam_search") and not hasattr(model, "_reorder_cache")


def assists_as_usual(model: PreTrainedModel) -> bool:
    return _inherits(model, "_assisted_decoding") and _inherits(model, "_get_candidate_generator")


search_beams, decode_assisted = GenerationMixin._beam_search, GenerationMixin._assisted_decoding


class LoopModel(ModelProxy):
    """Passed as `self` to `search_beams` and `decode_assisted`. Undefined attributes come from the model."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Those loops recognise some models by their class name."""
        return type(self.model)

    def _prefill(
        self, input_ids: Any, config: Any, model_kwargs: Any, is_first_iteration: bool = True
    ) -> Any:
        return self.prefill(input_ids, config, model_kwargs)

    def _reorder_cache(self, cache: Any, sources: torch.Tensor) -> Any:
        self.reorder(sources)
        return cache


def twin_settings(model: PreTrainedModel, attention: str, *, for_steps: bool) -> dict[str, Any]:
    """The config values in which a twin differs from the model."""
    settings: dict[str, Any] = {_ATTENTION: attention}
    if for_steps and vars(text_config(model)).get("use_bidirectional_attention") == "vision":
        settings["use_bidirectional_attention"] = None  # generated tokens are never image tokens
    return settings


def experts_back_end(model: PreTrainedModel) -> Any:
    """The registered function that the model's experts call, if they call one."""
    return ALL_EXPERTS_FUNCTIONS.get(getattr(text_config(model), "_experts_implementation", None))


def experts_function(module: Any) -> Any:
    """The back end that a module of whole, unquantized experts would run. None for any other module."""
    if "has_gate" not in vars(module) or getattr(module, "_is_expert_parallel", False):
        return None
    enclosed: dict[str, Any] = dict(inspect.getclosurevars(type(module).forward).nonlocals)
    function = ALL_EXPERTS_FUNCTIONS.get(
        module.config._experts_implementation, enclosed.get("original_forward")
    )
    return function if enclosed.get("experts_interface") is ALL_EXPERTS_FUNCTIONS else None


def activate_experts(module: Any, x: torch.Tensor) -> torch.Tensor:
    return module._apply_gate(x) if module.has_gate else module.act_fn(x)


def norms_experts(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def norm_experts(module: Any, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    return module._apply_post_expert_norm(x, choices.reshape(-1)) if norms_experts(module) else x

"""Every private name of transformers that kvops uses, and what differs between transformers' releases.

The rest of kvops.hf goes through these functions, so a new release should need changes only here. An
`*_as_usual` function says whether a model leaves some part of `generate` as transformers wrote it, which
kvops' own loops reproduce.
"""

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
# Attributes of modules and configs that differ between copies of one model, and change no key or value.
NOT_FOR_KEYS = {
    *NOT_FOR_FORWARD,
    *("training", "gradient_checkpointing", "_gradient_checkpointing_func", "compute_type_is_set"),
    *(
        "_name_or_path",
        "_commit_hash",
        "transformers_version",
        "architectures",
        "model_type",
        "dtype",
        "use_cache",
    ),
    *("_attn_implementation_internal", "_attn_implementation_autoset", "_experts_implementation_internal"),
    *("_output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "initializer_range"),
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
    """Whether the model's forward accepts a `DynamicCache`."""
    return model._supports_default_dynamic_cache() and forward_takes(model, CACHE_KEY)


def forward_takes(model: PreTrainedModel, name: str) -> bool:
    """Whether the model's forward has a parameter of this name."""
    return name in inspect.signature(model.forward).parameters


def takes_attention_function(model: PreTrainedModel) -> bool:
    """Whether the model calls the registered attention function, and needs only what fused kernels give."""
    fused = model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn
    return bool(fused) and model._can_set_attn_implementation()


def per_token(inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Those of a forward's inputs that have a value for each token, on their last axis."""
    return {name: x for name in _PER_TOKEN if isinstance(x := inputs.get(name), torch.Tensor)}


def extend_token_types(model: PreTrainedModel, token_types: torch.Tensor, width: int) -> torch.Tensor:
    """Extend `token_types` from [batch, tokens] to [batch, width], with the type of generated text.

    That type is 0, except in PaliGemma, which marks what follows its prompt with 1.
    """
    after = int(model.config.model_type == "paligemma")
    return torch.nn.functional.pad(token_types, (0, width - token_types.shape[1]), value=after)


def attention_name(model: PreTrainedModel) -> str:
    """The attention implementation that the model's decoder would use, such as "sdpa"."""
    config = text_config(model)
    return eval_settings(config).get(_ATTENTION) or config._attn_implementation or "eager"


def eval_settings(config: PreTrainedConfig) -> dict[str, str]:
    """The config values that eval mode overrides: a "paged|..." attention's plain form takes a mask."""
    name = vars(config).get(_ATTENTION) or ""
    return {_ATTENTION: name.removeprefix("paged|")} if "paged|" in name and eval_mode.is_on() else {}


def _inherits(model: PreTrainedModel, name: str) -> bool:
    """Whether the model's method `name` is `GenerationMixin`'s, neither overridden nor patched."""
    function = getattr(getattr(model, name), "__func__", None)
    return function is getattr(GenerationMixin, name) and from_library(function)


def advances_as_usual(model: PreTrainedModel) -> bool:
    """Whether nothing but the cache, the mask and the positions passes from one step to the next."""
    name = "_update_model_kwargs_for_generation"
    function = getattr(getattr(model, name), "__func__", len)
    # PaliGemma's override only marks the new token as text.
    return _inherits(model, name) or (
        function.__qualname__.startswith("PaliGemma") and from_library(function)
    )


def samples_as_usual(model: PreTrainedModel) -> bool:
    """Whether the model's prefill and its greedy or sampling loop are transformers' own."""
    return _inherits(model, "_sample") and _inherits(model, "_prefill")


def prepares_cache_as_usual(model: PreTrainedModel) -> bool:
    """Whether a library wrote the method that makes generate's cache. Such overrides accept a given cache."""
    function = getattr(getattr(model, PREPARE_CACHE), "__func__", None)
    return function is not None and from_library(function)


def is_split_by_device_map(model: PreTrainedModel) -> bool:
    """Whether a `device_map` has put the model's layers on several devices."""
    return len(set(getattr(model, "hf_device_map", {}).values())) > 1


def tensor_parallel_group(model: PreTrainedModel) -> Any:
    """The process group of the model's tensor-parallel ranks, or None if there is only one rank."""
    if (getattr(model, "tp_size", None) or 1) == 1:
        return None
    mesh = model._device_mesh
    return (mesh["tp"] if mesh.ndim > 1 else mesh).get_group()


def is_sharded(model: PreTrainedModel) -> bool:
    """Whether the model is under FSDP or ZeRO-3: ranks have their own prompts, and shard the weights."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return distributed and (is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules())))


def has_state_in_modules(model: PreTrainedModel) -> bool:
    """Whether recurrent state lies outside the cache, where no pass can be undone (transformers 5.17)."""
    stateful = getattr(model, "_is_stateful", False)
    return stateful and not any(
        isinstance(layer, LinearAttentionLayer) for layer in DynamicCache(config=model.config).layers
    )


def is_recurrent(model: PreTrainedModel) -> bool:
    """Whether the model has recurrent layers, by transformers' flag or by the layer types in its config."""
    kinds = getattr(text_config(model), "layer_types", None) or ()
    listed = not {"conv", "linear_attention", "hybrid"}.isdisjoint(kinds)
    return listed or getattr(model, "_is_stateful", False)


def set_recurrent_state(
    cache: Any, layer: int, length: int, inputs: torch.Tensor, *scan: torch.Tensor
) -> None:
    """Fill one recurrent layer of an empty transformers cache, as if it had seen `length` tokens.

    `inputs` is the convolution's last inputs, [batch, channels, width], and `scan` the scan's state, if any.
    """
    cache.update_conv_state(inputs, layer, conv_kernel_size=inputs.shape[2])
    for state in scan:
        cache.update_recurrent_state(state, layer)
    if hasattr(cache.layers[layer], "cumulative_length_linear"):
        cache.layers[layer].cumulative_length_linear.fill_(length)


def is_dummy_layer(cache_layer: Any) -> bool:
    """Whether this is the placeholder for a model layer that reads another layer's keys and values."""
    return type(cache_layer).__name__ == "DummyLayer"


def is_kvops_hook(hook: Any) -> bool:
    """Whether kvops itself registered this module hook."""
    return str(getattr(hook, "__module__", None)).startswith("kvops.")


def is_wrapped_function(module: torch.nn.Module) -> bool:
    """Whether this is the `kernels` library's module around a function, which `eval()` does not reach."""
    return type(module).__qualname__.startswith("_create_func_module.")


def is_inert(hook: Any) -> bool:
    """Whether this module hook changes no result: kvops' own, or one that transformers leaves behind.

    transformers leaves a hook each time activation checkpointing is turned on, as TRL does after every
    rollout, and one on every layer once hidden states have been asked for.
    """
    names = ("make_inputs_require_grads", "output_capturing_hook")
    return is_kvops_hook(hook) or (getattr(hook, "__name__", "") in names and from_library(hook))


def takes_logits_to_keep(model: PreTrainedModel) -> bool:
    """Whether the model's forward takes `logits_to_keep`, and so can skip the head for other positions."""
    return model._supports_logits_to_keep()


def default_options(model: PreTrainedModel) -> dict[str, Any]:
    """generate's defaults for options that neither the call nor the model sets, except those of None."""
    return model.generation_config._get_default_generation_params()


def full_config(model_config: Any, generation_config: Any, defaults: Any, /, **options: Any) -> Any:
    """The `GenerationConfig` that generate would run with: a copy of `generation_config` with `options` set.

    Unset values come from `defaults`, and then from generate's own defaults. Like generate, this raises if
    `model_config` holds generation options. transformers' check for that takes a millisecond, so it runs only
    if the config has a key of such a name.
    """
    generation_options = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
    held = vars(model_config).keys() & generation_options
    checked = model_config if held else types.SimpleNamespace(_get_generation_parameters=dict)
    owner = types.SimpleNamespace(config=checked, generation_config=defaults)
    return GenerationMixin._prepare_generation_config(owner, generation_config, **options)[0]


def logits_processors(
    model: PreTrainedModel, config: GenerationConfig, length: int, prompt: torch.Tensor, **users: Any
) -> Any:
    """The logits processors that generate would build for one prompt, [1, tokens].

    `length` is the number of tokens before the new ones, and `users` are the caller's own processor
    arguments.
    """
    model._prepare_special_tokens(config, device=prompt.device)
    return model._get_logits_processor(config, length, prompt, device=prompt.device, **users)


def pad_token(generation_config: GenerationConfig) -> Any:
    """The pad token as the tensor that generate has prepared, or None."""
    return generation_config._pad_token_tensor


def prefill(model: ModelProxy, ids: torch.Tensor, config: GenerationConfig, inputs: dict[str, Any]) -> Any:
    """Run generate's first forward pass, in chunks if asked, over the tokens that the cache lacks.

    `ids` is [batch, tokens], and `inputs` is generate's `model_kwargs`. Returns the model's outputs.
    """
    return GenerationMixin._prefill(model, ids, config, inputs, is_first_iteration=not config.is_assistant)


def advance(model: PreTrainedModel, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """generate's `model_kwargs` for the next step: the mask, the positions and so on, one token later."""
    return model._update_model_kwargs_for_generation(
        outputs, model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def mask_width(generation_config: GenerationConfig, model_kwargs: dict[str, Any]) -> int | None:
    """The attention mask's width, even if generate dropped a mask of all ones, as it does after 5.17."""
    mask = model_kwargs.get("attention_mask")
    return getattr(generation_config, "_mask_length", None) if mask is None else mask.shape[1]


def check_mode(model: PreTrainedModel, mode: Any, config: GenerationConfig, kwargs: dict[str, Any]) -> None:
    """Raise generate's own error if the config and arguments do not suit the generation mode."""
    model._validate_generation_mode(mode, config, kwargs)


def searches_beams_as_usual(model: PreTrainedModel) -> bool:
    """Whether the model's beam search, and its reordering of the cache, are transformers' own."""
    return _inherits(model, "_beam_search") and not hasattr(model, "_reorder_cache")


def assists_as_usual(model: PreTrainedModel) -> bool:
    """Whether the model's assisted decoding, and its source of drafts, are transformers' own."""
    return _inherits(model, "_assisted_decoding") and _inherits(model, "_get_candidate_generator")


search_beams, decode_assisted = GenerationMixin._beam_search, GenerationMixin._assisted_decoding


class LoopModel(ModelProxy):
    """Passed as `self` to transformers' `search_beams` and `decode_assisted`, so that kvops runs the passes.

    A subclass defines `__call__`, and `prefill` and `reorder`, to which the loops' private hooks lead.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Pose as the model's class, since transformers' loops recognise some models by their class name."""
        return type(self.model)

    def _prefill(
        self, input_ids: Any, config: Any, model_kwargs: Any, is_first_iteration: bool = True
    ) -> Any:
        return self.prefill(input_ids, config, model_kwargs)

    def _reorder_cache(self, cache: Any, sources: torch.Tensor) -> Any:
        self.reorder(sources)
        return cache


def twin_settings(model: PreTrainedModel, attention: str, *, for_steps: bool) -> dict[str, Any]:
    """The config values in which a twin differs from the model. `for_steps` is for decode steps."""
    settings: dict[str, Any] = {_ATTENTION: attention}
    if for_steps and vars(text_config(model)).get("use_bidirectional_attention") == "vision":
        settings["use_bidirectional_attention"] = None  # generated tokens are never image tokens
    return settings


def experts_back_end(model: PreTrainedModel) -> Any:
    """The registered function that the model's MoE experts call, such as "grouped_mm"'s, or None."""
    return ALL_EXPERTS_FUNCTIONS.get(getattr(text_config(model), "_experts_implementation", None))


def experts_function(module: Any) -> Any:
    """The function that a module of unsharded, unquantized MoE experts would run. None for other modules."""
    if "has_gate" not in vars(module) or getattr(module, "_is_expert_parallel", False):
        return None
    enclosed: dict[str, Any] = dict(inspect.getclosurevars(type(module).forward).nonlocals)
    function = ALL_EXPERTS_FUNCTIONS.get(
        module.config._experts_implementation, enclosed.get("original_forward")
    )
    # Quantized experts dispatch through an interface of their own.
    return function if enclosed.get("experts_interface") is ALL_EXPERTS_FUNCTIONS else None


def activate_experts(module: Any, x: torch.Tensor) -> torch.Tensor:
    """Apply an experts module's activation to the result of its first product, gated if it has a gate."""
    return module._apply_gate(x) if module.has_gate else module.act_fn(x)


def norms_experts(module: Any) -> bool:
    """Whether an experts module normalizes each expert's output before the weighted sum."""
    return getattr(module, "has_post_expert_norm", False)


def norm_experts(module: Any, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """Apply any output norm of the experts to `x`, [tokens * top_k, hidden], by each row's expert."""
    return module._apply_post_expert_norm(x, choices.reshape(-1)) if norms_experts(module) else x

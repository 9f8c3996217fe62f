"""`generate_batch` as an enabled model's method: transformers' arguments, keys and defaults."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from transformers import ContinuousBatchingConfig, GenerationConfig

from kvops.hf.api.batch import all_outputs
from kvops.hf.api.job import Job
from kvops.hf.engine.options import unsupported
from kvops.hf.engine.pages import DEVICE_SHARE
from kvops.hf.model import internals, ranks

T = TypeVar("T")
THEIR_SHARE = 0.9  # of free memory, for pages and activations together
_TOKEN_IDS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
_RESULT_FORMS = ("return_dict_in_generate", "output_scores", "output_logits")  # of `generate`'s result


def generate_batch(
    model: Any, inputs: Any, generation_config: Any, progress_bar: bool, **options: Any
) -> Any:
    if options.get("cache_implementation") == "paged":
        generation_config = _as_generate_passes_it(model, generation_config, options)
    outputs = all_outputs(as_transformers(Job, model, generation_config, options), inputs, progress_bar)
    for place, siblings in enumerate(outputs):
        for output, name in zip(siblings, names(f"req_{place}", len(siblings)), strict=True):
            output.request_id = name
    return {output.request_id: output for siblings in outputs for output in siblings}


def names(request_id: str, count: int) -> list[str]:
    """Of a prompt's sequences. Its own comes last."""
    return [*(f"{request_id}__child#{i}" for i in range(count - 1)), request_id]


def as_transformers(make: Callable[..., T], model: Any, generation_config: Any, options: dict[str, Any]) -> T:
    """A `Job` or an `EngineCore` with transformers' defaults, seed and share of memory."""
    config = _only_config(model, generation_config)
    batching = options.pop("continuous_batching_config", None) or config.continuous_batching_config or {}
    batching = ContinuousBatchingConfig(**batching) if isinstance(batching, dict) else batching
    config.continuous_batching_config = None
    defaults = GenerationConfig(**{name: getattr(model.generation_config, name) for name in _TOKEN_IDS})
    defaults.top_k = 0

    return make(
        model,
        config,
        {"return_logprobs": batching.return_logprobs, "seed": batching.seed} | options,
        defaults=defaults,
        memory_share=(batching.max_memory_percent or THEIR_SHARE) * DEVICE_SHARE / THEIR_SHARE,
        seed_offset=ranks.data_parallel_rank(model),
    )


def _only_config(model: Any, generation_config: Any) -> Any:
    """The given config or else the model's, less what transformers ignores and no caller has asked for."""
    if not isinstance(generation_config, GenerationConfig | None):
        raise TypeError(
            f"generation_config is a {type(generation_config).__name__}: expected a GenerationConfig"
        )
    config, standard = copy.copy(generation_config or model.generation_config), vars(GenerationConfig())
    dropped = {*(vars(config).keys() - standard.keys()), *_RESULT_FORMS}
    if generation_config is None:
        dropped |= {"max_length", *unsupported(model, config)}
    vars(config).update(dict.fromkeys(dropped))
    if config.eos_token_id == -1:  # transformers writes that into a config that has none
        config.eos_token_id = None
    return config


def _as_generate_passes_it(model: Any, config: Any, options: dict[str, Any]) -> Any:
    """`generate` fills the config with its defaults, and passes on all its arguments beside it."""
    options.pop("input_ids", None)
    if (mask := options.get("attention_mask")) is None or mask.all():
        options.pop("attention_mask", None)
    if config is not None and config.max_length == internals.default_options(model)["max_length"]:
        (config := copy.copy(config)).max_length = None
    return config

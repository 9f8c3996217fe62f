"""`generate_batch` as an enabled model's method: with transformers' arguments, keys and defaults."""

import copy
from typing import Any

from transformers import GenerationConfig

from kvops.hf.api.batch import BATCH, all_outputs
from kvops.hf.api.engine import Mode
from kvops.hf.api.outputs import Output
from kvops.hf.engine.options import unsupported
from kvops.hf.engine.resolver import batching_config, only_token_ids
from kvops.hf.model import internals, ranks
from kvops.hf.model.types import UserModel
from kvops.memory.driver_memory import DEVICE_SHARE

THEIR_SHARE = 0.9  # transformers' default share of free memory, for pages and activations together
_RESULT_FORMS = ("return_dict_in_generate", "output_scores", "output_logits")  # of `generate`'s result


def generate_batch(
    model: UserModel, inputs: Any, config: Any, progress_bar: bool, **options: Any
) -> dict[str, Output]:
    """`kvops.hf.generate_batch`, with the keys and the defaults of transformers' method."""
    if options.get("cache_implementation") == "paged":
        config = _as_generate_passes_it(model, config, options)
    config, mode = as_transformers(model, config, options, BATCH)
    by_prompt = all_outputs(model, inputs, config, progress_bar, _mode=mode, **options)
    for index, siblings in enumerate(by_prompt):
        for output, name in zip(siblings, names(f"req_{index}", len(siblings)), strict=True):
            output.request_id = name
    return {output.request_id: output for siblings in by_prompt for output in siblings}


def names(request_id: str, count: int) -> list[str]:
    """transformers' ids for a prompt's `count` sequences. The prompt's own id comes last."""
    return [*(f"{request_id}__child#{i}" for i in range(count - 1)), request_id]


def as_transformers(
    model: UserModel, given: Any, options: dict[str, Any], mode: Mode
) -> tuple[GenerationConfig, Mode]:
    """The generation config and the `mode` under which an engine acts as transformers' own batching does.

    The `given` config replaces the model's, less what transformers ignores and no caller has asked for.
    """
    if not isinstance(given, GenerationConfig | None):
        raise TypeError(f"generation_config is a {type(given).__name__}: expected a GenerationConfig")
    config = copy.copy(given or model.generation_config)
    dropped = {*(vars(config).keys() - vars(GenerationConfig()).keys()), *_RESULT_FORMS}
    if given is None:
        dropped |= {"max_length", *unsupported(model, config)}
    vars(config).update(dict.fromkeys(dropped))
    if config.eos_token_id == -1:  # transformers writes that into a config that has none
        config.eos_token_id = None

    fallback = only_token_ids(model.generation_config)
    fallback.top_k = 0
    share = getattr(batching_config(options, config), "max_memory_percent", None) or THEIR_SHARE
    return config, mode._replace(
        fallback_config=fallback,
        memory_share=share * DEVICE_SHARE / THEIR_SHARE,
        seed_offset=ranks.data_parallel_rank(model),
    )


def _as_generate_passes_it(model: UserModel, config: Any, options: dict[str, Any]) -> Any:
    """Undo what `generate` does on handing a call over: it fills the config in, and passes all inputs."""
    options.pop("input_ids", None)
    if (mask := options.get("attention_mask")) is None or mask.all():
        options.pop("attention_mask", None)
    if config is not None and config.max_length == internals.default_options(model)["max_length"]:
        (config := copy.copy(config)).max_length = None
    return config

"""PEFT's wrappers and adapters: how to reach the model inside, and which adapters kvops cannot run.

A wrapper's `generate` ends in the inner model's. PEFT is optional, so this file never imports it.
"""

import gc
import sys
from typing import Any

from transformers import PreTrainedModel

from kvops.hf.model.types import UserModel

# PEFT's methods whose layers treat each token alike and keep no state, as the tests show.
TESTED_ADAPTERS = ("lora", "ia3", "ln_tuning", "trainable_tokens", "loha", "lokr", "vera", "mixed")
TESTED_LORA_VARIANTS = ("Dora", "ALora")


def is_untested_adapter(kind: type) -> bool:
    """Whether the class is part of a PEFT method that may mix tokens or passes, as X-LoRA and Lily do."""
    match kind.__module__.split("."):
        case ["peft", "tuners", "lora", "variants"]:
            return not kind.__name__.startswith(TESTED_LORA_VARIANTS)
        case ["peft", "tuners", method, part, *_]:
            return method not in TESTED_ADAPTERS and part != "config"
    return False


def is_wrapper(x: Any) -> bool:
    """Whether `x` is a `PeftModel` or a `PeftMixedModel`."""
    peft = sys.modules.get("peft")  # nothing is wrapped by a package that was never imported
    return peft is not None and issubclass(type(x), (peft.PeftModel, peft.PeftMixedModel))


def inner_model(model: UserModel) -> PreTrainedModel:
    """The transformers model inside a PEFT wrapper, or `model` itself if it is not wrapped."""
    if not is_wrapper(model):
        return model
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model.base_model.model


def wrappers_of(model: PreTrainedModel) -> list[UserModel]:
    """The PEFT wrappers around `model`. It has no reference to its wrappers, so this searches the heap."""
    peft = sys.modules.get("peft")
    kinds = () if peft is None else (peft.PeftModel, peft.PeftMixedModel)
    found = [x for x in (gc.get_objects() if kinds else ()) if issubclass(type(x), kinds)]
    return [x for x in found if "base_model" in vars(x).get("_modules", ()) and inner_model(x) is model]


def tuner_overrides_generate(model: UserModel) -> bool:
    """Whether an untested PEFT tuner has a `generate` of its own. X-LoRA's drops the call's cache."""
    tuner = type(model.base_model) if model is not inner_model(model) else object
    return is_untested_adapter(tuner) and hasattr(tuner, "generate")


def uses_prompt_learning(model: UserModel) -> bool:
    """Whether the model uses prompt or prefix tuning, which add virtual tokens and bring their own cache.

    For the inner model, this is true only while the wrapper's `generate` runs.
    """
    wrapper = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model)
    configs = getattr(wrapper, "peft_config", {})
    return wrapper is not inner_model(model) and any(each.is_prompt_learning for each in configs.values())


def with_adapters_listed(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, with `_active_adapter` as a tuple.

    PEFT stores a string until `set_adapter` and a list afterwards. A snapshot must not take that for a
    change.
    """
    names = attributes.get("_active_adapter")
    if not isinstance(names, str | list):
        return attributes
    return attributes | {"_active_adapter": (names,) if isinstance(names, str) else tuple(names)}


def uses_activated_lora(model: UserModel) -> bool:
    """Whether the model uses activated LoRA, which starts at tokens that the wrapper's `generate` seeks."""
    return any(
        getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values()
    )


def parametrizes_its_base(module: object) -> bool:
    """Whether `module` is LoRA on a parameter, which parametrizes its base layer during each pass."""
    return type(module).__name__ == "ParamWrapper" and type(module).__module__ == "peft.tuners.lora.layer"

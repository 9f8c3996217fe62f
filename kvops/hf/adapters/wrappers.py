"""Models inside a PEFT wrapper, whose `generate` ends in the inner model's."""

import sys
from typing import Any


def inner_model(model: Any) -> Any:
    peft = sys.modules.get("peft")  # nothing is wrapped by a package that was never imported
    if peft is not None and isinstance(model, peft.PeftModel):
        return model.get_base_model()
    if peft is not None and isinstance(model, peft.PeftMixedModel):
        return model.base_model.model
    return model


def learns_prompts(model: Any) -> bool:
    """Prompt and prefix tuning add tokens as they prepare each step, and bring a cache of their own.

    Asked of the inner model, it is true during the wrapper's `generate`.
    """
    wrapper = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model)
    configs = getattr(wrapper, "peft_config", {})
    return wrapper is not inner_model(model) and any(each.is_prompt_learning for each in configs.values())


def with_adapters_listed(attributes: dict[str, Any]) -> dict[str, Any]:
    """A PEFT layer names its adapter by a string until `set_adapter`, and by a list after. It acts alike."""
    names = attributes.get("_active_adapter")
    if not isinstance(names, str | list):
        return attributes
    return attributes | {"_active_adapter": (names,) if isinstance(names, str) else tuple(names)}


def reads_prompts(model: Any) -> bool:
    """Activated LoRA starts at certain tokens, which the wrapper's `generate` finds in each row."""
    return any(
        getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values()
    )


def real_base_layers(model: Any) -> dict[tuple[Any, str], Any]:
    """LoRA on a parameter, as on experts, parametrizes its module for each pass. A twin then reads that."""
    wrapper = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", ())
    return {
        (module, "get_base_layer"): lambda twin, module=module: module.get_base_layer()
        for module in model.modules()
        if isinstance(module, wrapper)
    }

"""Loads kvops-generate's model or PEFT adapter, and computes the digests that identify it on resuming."""

import hashlib
import json
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import CONFIG_NAME, cached_file, find_adapter_config_file

from kvops.hf.command.chats import ChatFormat
from kvops.hf.engine.options import unsupported
from kvops.hf.model.types import UserModel
from kvops.hf.model.weights import checksum


class LoadedModel(NamedTuple):
    """A model, with all that the command needs to turn records into prompts for it."""

    model: UserModel
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | None  # None unless images, or the chat template, need one
    chat_format: ChatFormat
    dropped: list[str]  # the unsupported options that were cleared from the model's generation config

    def digest(self) -> str:
        """A digest of the weights, config, vocabulary, chat template and LoRA scales, but not of the path.

        `.job` files store it, so the way in which it is computed must never change.
        """
        config = sorted((self.model.config.to_diff_dict() | {"transformers_version": None}).items())
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        weights = checksum(self.model.parameters())
        contents: tuple[Any, ...] = (weights, config, vocabulary, self.tokenizer.chat_template)
        if scales := [x.scaling for x in self.model.modules() if hasattr(x, "lora_A")]:
            contents += (scales,)
        return _digest(repr(contents))

    def buffers_digest(self) -> str:
        """A digest of the persistent buffers. The other buffers, such as `inv_freq`, may differ by device."""
        stored = {id(x) for x in self.model.state_dict(keep_vars=True).values()}
        buffers = [x for x in self.model.buffers() if id(x) in stored and x.numel()]
        return _digest(repr(checksum(buffers) if buffers else None))

    def processor_digest(self) -> str | None:
        """A digest of the image processor's settings and chat template. None if no processor was loaded."""
        if self.processor is None:
            return None
        settings = self.processor.image_processor.to_dict(), self.processor.chat_template
        return _digest(json.dumps(settings, sort_keys=True, default=str))


def load(name: str, dtype: str | None, device: torch.device, *, with_images: bool) -> LoadedModel:
    """Loads the model or adapter `name` onto `device`, with its tokenizer, and its processor if needed.

    `with_images` is whether any record has an image. Options that the engine does not support, such as beams,
    are cleared from the model's generation config. Raises an OSError if loading fails.
    """
    try:
        model, base = _load_model(name, dtype or ("float32" if device.type == "cpu" else "auto"), with_images)
        source = name if _has_file(name, "tokenizer_config.json") else base
        tokenizer, processor = AutoTokenizer.from_pretrained(source), None
        multimodal = type(model.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if multimodal and (with_images or tokenizer.chat_template is None):
            own = _has_file(name, "processor_config.json") or _has_file(name, "preprocessor_config.json")
            processor = AutoProcessor.from_pretrained(name if own else base)
    except (OSError, ValueError, ImportError) as error:
        raise OSError(f"cannot load {name}: {str(error).strip()}") from None
    config = model.generation_config
    dropped = sorted(unsupported(model, config) & vars(transformers.GenerationConfig()).keys())
    vars(config).update(dict.fromkeys(dropped + ["num_return_sequences"] * ("num_beams" in dropped)))
    chat_format = ChatFormat.of((tokenizer.chat_template is None and processor) or tokenizer)
    return LoadedModel(model.to(device), tokenizer, processor, chat_format, dropped)


def _load_model(name: str, dtype: str, with_images: bool) -> tuple[UserModel, str]:
    """Loads a model, or a PEFT adapter on its base model. Also returns the base model's name, or `name`."""
    if find_adapter_config_file(name) is None or _has_file(name, CONFIG_NAME):
        return _auto_class(name, with_images).from_pretrained(name, dtype=dtype), name
    import peft

    base = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    weights = peft.load_peft_weights(name, "cpu")
    # An adapter's keys follow the class that it was trained on, so they show whether that had a vision tower.
    has_vision = any(part in key for key in weights for part in ("language_model.", "visual.", "vision_"))
    model = _auto_class(base, has_vision).from_pretrained(base, dtype=dtype)
    embedding = next(key for key, x in model.named_parameters() if x is model.get_input_embeddings().weight)
    for key, x in weights.items():  # a trainer that adds tokens saves the has_vision embedding
        if key.replace(".base_layer", "").endswith(embedding):
            model.resize_token_embeddings(len(x), mean_resizing=False)
    model = peft.PeftModel.from_pretrained(model, name, torch_device="cpu")
    if unused := weights.keys() - peft.get_peft_model_state_dict(model, save_embedding_layers=True).keys():
        raise ValueError(f"{base} has no place for the adapter's {min(unused)}")
    return model, base


def _auto_class(name: str, with_vision: bool) -> Any:
    """The `AutoModelFor...` class with which to load `name`. A vision tower is loaded only if needed."""
    config = AutoConfig.from_pretrained(name)
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and (with_vision or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _has_file(name: str, file: str) -> bool:
    """Whether the folder or hub repository `name` has this file."""
    try:
        return cached_file(name, file) is not None
    except OSError:
        return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

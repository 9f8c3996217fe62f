"""Loading what a trainer saves, and telling it from any other model."""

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
    model: UserModel
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | None  # None unless it is needed for images
    chat_format: ChatFormat
    dropped: list[str]  # the options of its generation config that no request can have

    def digest(self) -> str:
        """Of its contents, not of its path. A job's file holds it, so it never changes."""
        config = sorted((self.model.config.to_diff_dict() | {"transformers_version": None}).items())
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        weights = checksum(self.model.parameters())
        contents: tuple[Any, ...] = (weights, config, vocabulary, self.tokenizer.chat_template)
        if scales := [x.scaling for x in self.model.modules() if hasattr(x, "lora_A")]:
            contents += (scales,)
        return _digest(repr(contents))

    def buffers_digest(self) -> str:
        """Of the buffers that a checkpoint stores. The rest, such as `inv_freq`, may differ by device."""
        stored = {id(x) for x in self.model.state_dict(keep_vars=True).values()}
        buffers = [x for x in self.model.buffers() if id(x) in stored and x.numel()]
        return _digest(repr(checksum(buffers) if buffers else None))

    def processor_digest(self) -> str | None:
        if self.processor is None:
            return None
        settings = self.processor.image_processor.to_dict(), self.processor.chat_template
        return _digest(json.dumps(settings, sort_keys=True, default=str))


def load(name: str, dtype: str | None, device: torch.device, *, with_images: bool) -> LoadedModel:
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
    """With the name of its base model, which is its own unless it is an adapter."""
    if find_adapter_config_file(name) is None or _has_file(name, CONFIG_NAME):
        return _auto_class(name, with_images).from_pretrained(name, dtype=dtype), name
    import peft

    base = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    weights = peft.load_peft_weights(name, "cpu")
    # An adapter names its layers as the class that it was trained on does.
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
    config = AutoConfig.from_pretrained(name)
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and (with_vision or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _has_file(name: str, file: str) -> bool:
    try:
        return cached_file(name, file) is not None
    except OSError:
        return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

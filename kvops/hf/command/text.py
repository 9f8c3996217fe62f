"""From a record to a prompt's tokens, and from an answer's tokens back to text."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers.image_utils import load_image

from kvops.hf.command.checkpoint import SAMPLE_CHAT, Checkpoint, rendered
from kvops.hf.command.records import TEMPLATE_ARGUMENTS, Record, image_path, parts_of


def encode(checkpoint: Checkpoint, record: Record, folder: Path, defaults: dict[str, Any]) -> dict[str, Any]:
    """The model's inputs. Images are found from `folder`, and `defaults` are the template's arguments."""
    fields, tokenizer = record.fields, checkpoint.tokenizer
    if (messages := fields.get("messages")) is None:
        ids = tokenizer(fields["prompt"])["input_ids"]
        starts_twice = ids[:2] == [tokenizer.bos_token_id] * 2 and _adds_start(tokenizer)
        return {"input_ids": ids[starts_twice:]}
    own = {name: x for name, x in (fields.get(TEMPLATE_ARGUMENTS) or {}).items() if x is not None}
    arguments = {"tools": fields.get("tools"), **defaults, **own}
    turn = {"add_generation_prompt": not continues(fields), "continue_final_message": continues(fields)}
    if not record.images() and (tokenizer.chat_template is not None or checkpoint.processor is None):
        chat = messages if checkpoint.takes_text else _in_parts(messages, folder)
        return {"input_ids": _chat_ids(tokenizer, chat, **arguments, **turn)}
    if checkpoint.processor is None:
        raise ValueError("it has an image, and the model takes only text")
    arguments |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(checkpoint.processor.apply_chat_template(_in_parts(messages, folder), **arguments, **turn))


def _in_parts(messages: list[Any], folder: Path) -> list[Any]:
    """The templates of multimodal models may take only lists of parts."""
    return [message | {"content": _loaded_parts(message, folder)} for message in messages]


def _loaded_parts(message: dict[str, Any], folder: Path) -> list[Any]:
    if isinstance(content := message.get("content"), str):
        return [{"type": "text", "text": content}]
    paths = [image_path(part) for part in parts_of(message)]
    return [
        part if path is None else {"type": "image", "image": _load_image(folder / path)}
        for part, path in zip(parts_of(message), paths, strict=True)
    ]


def _load_image(path: Path) -> Any:
    """transformers turns it as its camera says, and gives it three colours."""
    from PIL import Image

    with Image.open(path) as image:
        return load_image(image)


def _chat_ids(tokenizer: Any, messages: list[Any], /, **arguments: Any) -> list[int]:
    text = tokenizer.apply_chat_template(messages, **arguments, tokenize=False)
    if any(
        isinstance(parts := each.get("content"), list) and parts and str(parts) in text for each in messages
    ):
        raise ValueError('the chat template takes a "content" of text, and no list of parts')
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def continues(fields: dict[str, Any]) -> bool:
    """Whether the answer goes on from the record's own text, rather than beginning a turn."""
    return fields.get("messages") is None or fields["messages"][-1]["role"] == "assistant"


def decode(tokenizer: Any, context: list[int], answer: list[int]) -> str:
    """What `answer` adds to `context`. Decoded alone, it could lose its first space."""
    before, whole, alone = (
        tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        for ids in (context, context + answer, answer)
    )
    return whole[len(before) :] if whole.startswith(before) else alone


def end_tokens(checkpoint: Checkpoint) -> list[int]:
    """The checkpoint's, the tokenizer's, and the special token with which its template ends an answer."""
    tokenizer, ends = checkpoint.tokenizer, checkpoint.model.generation_config.eos_token_id
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
    owner = (tokenizer.chat_template is None and checkpoint.processor) or tokenizer
    chat = SAMPLE_CHAT if checkpoint.takes_text else _in_parts(SAMPLE_CHAT, Path())
    _, answer, after = rendered(owner, chat).rpartition(SAMPLE_CHAT[-1]["content"])
    special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    ends |= {i for i, text in special.items() if answer and after.lstrip().startswith(text)}
    return sorted(ends - {None})


def _adds_start(tokenizer: Any) -> bool:
    return tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]

"""Tokenizes a record into a prompt, and detokenizes an answer, for kvops-generate."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from kvops.hf.command.chats import parse_if_json
from kvops.hf.command.loading import LoadedModel
from kvops.hf.command.records import TEMPLATE_ARGUMENTS, Record, parts_of, without_nulls


def encode(loaded: LoadedModel, record: Record, folder: Path, defaults: dict[str, Any]) -> dict[str, Any]:
    """The model's inputs for a record: `input_ids` as a list, or the processor's tensors for a batch of one.

    Image paths are relative to `folder`. `defaults` are the chat template's arguments, which the record's own
    override.
    """
    fields, tokenizer, continues = record.fields, loaded.tokenizer, record.is_continued()
    if isinstance(record.prompt, str):
        ids = tokenizer(record.prompt)["input_ids"]
        # A prompt that spells out the BOS token gets a second one from some tokenizers.
        bos = [tokenizer.bos_token_id]
        starts_twice = ids[:2] == bos * 2 and tokenizer("")["input_ids"][:1] == bos
        return {"input_ids": ids[starts_twice:]}
    messages = record.prompt
    if continues and messages[-1].get("tool_calls"):
        raise ValueError("its last message has a tool call: add the tool's result, or remove that message")
    own = without_nulls(fields.get(TEMPLATE_ARGUMENTS) or {})
    arguments = {"tools": parse_if_json(fields.get("tools"), '"tools"'), **defaults, **own}
    turn = {"add_generation_prompt": not continues, "continue_final_message": continues}
    if not record.images() and (tokenizer.chat_template is not None or loaded.processor is None):
        chat = [loaded.chat_format.adapted(message, folder) for message in messages]
        return {"input_ids": _chat_ids(tokenizer, chat, **arguments, **turn)}
    if loaded.processor is None:
        raise ValueError("it has an image, and the model takes only text")
    # A processor looks for media in each message's list of parts.
    in_parts = loaded.chat_format._replace(strings=False, null_content=False)
    chat = [in_parts.adapted(message, folder) for message in messages]
    arguments |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    try:
        return dict(loaded.processor.apply_chat_template(chat, **arguments, **turn))
    except StopIteration:  # from transformers 5.17, with no message
        raise ValueError(f"it has more of {loaded.processor.image_token} than it has images") from None


def _chat_ids(tokenizer: PreTrainedTokenizerBase, messages: list[Any], /, **arguments: Any) -> list[int]:
    """Renders a chat and tokenizes it. Refuses a template that printed content as a Python list."""
    text = tokenizer.apply_chat_template(messages, **arguments, tokenize=False)
    if any(parts and str(parts) in text for parts in map(parts_of, messages)):
        raise ValueError('the chat template takes a "content" of text, and no list of parts')
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def decode(tokenizer: PreTrainedTokenizerBase, context: list[int], answer: list[int]) -> str:
    """The text that the `answer` tokens add to `context`. Decoded alone, they could lose a leading space."""
    before, whole, alone = (
        tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        for ids in (context, context + answer, answer)
    )
    return whole[len(before) :] if whole.startswith(before) else alone


def end_tokens(loaded: LoadedModel) -> list[int]:
    """The stop token ids: the model's EOS, the tokenizer's, and the chat template's end of turn."""
    tokenizer, ends = loaded.tokenizer, loaded.model.generation_config.eos_token_id
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
    special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    ends |= {i for i, text in special.items() if loaded.chat_format.after_answer.startswith(text)}
    return sorted(ends - {None})

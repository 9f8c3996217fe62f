"""From a record to a prompt's tokens, and from an answer's tokens back to text."""

from __future__ import annotations

import contextlib
from typing import Any

import jinja2

TEMPLATE_ERRORS = (ValueError, TypeError, jinja2.TemplateError)


def encode(tokenizer: Any, fields: dict[str, Any]) -> list[int]:
    if (messages := fields.get("messages")) is None:
        ids = tokenizer(fields["prompt"])["input_ids"]
        return ids[1:] if ids[:2] == [tokenizer.bos_token_id] * 2 and _adds_start(tokenizer) else ids
    text = tokenizer.apply_chat_template(
        messages,
        tools=fields.get("tools"),
        add_generation_prompt=not continues(fields),
        continue_final_message=continues(fields),
        tokenize=False,
    )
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


def end_tokens(tokenizer: Any, generation_config: Any) -> list[int]:
    """The checkpoint's, the tokenizer's, and the special token with which its template ends an answer."""
    ends = generation_config.eos_token_id
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
    chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
    with contextlib.suppress(*TEMPLATE_ERRORS):  # there may be no template
        after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("Answer")[2].lstrip()
        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        ends |= {i for i, text in special.items() if after.startswith(text)}
    return sorted(ends - {None})


def _adds_start(tokenizer: Any) -> bool:
    return tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]

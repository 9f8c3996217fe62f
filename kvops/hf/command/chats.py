"""Converts a stored chat, in OpenAI's form or a dataset's, to the form that the chat template takes."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple, Self

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from kvops.hf.command import images
from kvops.hf.command.records import Message, image_path, without_nulls

SAMPLE_CHAT = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
SAMPLE_IN_PARTS = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in SAMPLE_CHAT]
CALL_ID = "123456789"  # Mistral's templates insist on nine characters
_PRINTED_PART = re.compile(r"""['"]text['"]:""")  # a part that a template printed as a repr or as JSON


class ChatFormat(NamedTuple):
    """The forms of message that one chat template accepts.

    Given another form, many templates raise no error, but print the value's repr or drop it.
    """

    strings: bool  # whether a message's content may be a string
    roles_with_parts: set[str]  # the roles whose content may also be a list of parts
    null_content: bool  # whether to pass None as the content beside tool calls, as some templates need
    string_arguments: bool  # whether a tool call's arguments have to be a JSON string, as for DeepSeek-V3
    after_answer: str  # what the template writes after an assistant's message, such as "<|im_end|>"

    @classmethod
    def of(cls, renderer: PreTrainedTokenizerBase | ProcessorMixin) -> Self:
        """Finds the format of a tokenizer's or a processor's template, by rendering sample chats with it."""

        question, answer = SAMPLE_CHAT

        def with_call(content: str | None, arguments: Any) -> list[Message]:
            """A sample chat that ends in an assistant's tool call."""
            call = {"id": CALL_ID, "type": "function", "function": {"name": "search", "arguments": arguments}}
            return [question, answer | {"content": content, "tool_calls": [call]}]

        in_strings, in_parts = (_try_render(renderer, chat) for chat in (SAMPLE_CHAT, SAMPLE_IN_PARTS))
        strings = question["content"] in in_strings or question["content"] not in in_parts
        _, found, after = (in_strings if strings else in_parts).rpartition(answer["content"])

        parts = {"content": [{"type": "text", "text": "Sample"}]}
        by_role: dict[str, list[Any]] = {
            "system": [parts | {"role": "system"}, question],
            "user": [question | parts],
            "assistant": [question, answer | parts],
            "tool": [*with_call("", {}), parts | {"role": "tool", "tool_call_id": CALL_ID}],
        }
        texts = {role: _try_render(renderer, chat) for role, chat in by_role.items()}
        roles = {role for role, text in texts.items() if "Sample" in text and not _PRINTED_PART.search(text)}

        by_objects = [_try_render(renderer, with_call(content, {})) for content in (None, "")]
        by_strings = [_try_render(renderer, with_call(content, "{}")) for content in (None, "")]
        string_arguments = by_objects.count("") > by_strings.count("")  # "" is a refusal
        with_null, with_empty = by_strings if string_arguments else by_objects
        null_content = bool(with_null) and with_null.count("None") <= with_empty.count("None")
        return cls(strings, roles, null_content, string_arguments, after.lstrip() if found else "")

    def adapted(self, message: Message, folder: Path) -> Message:
        """A copy of `message` in this format. Its images are loaded, from paths relative to `folder`."""
        message = without_nulls(message)
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [self._tool_call(call) for call in calls]
            if self.null_content and "content" not in message:
                return message | {"content": None}
        return message | {"content": self._content(message, folder)}

    def _content(self, message: Message, folder: Path) -> str | list[Any]:
        """The message's content as a string or as a list of parts, whichever the template takes."""
        content = message.get("content", "")
        if not isinstance(content, list):
            return content if self.strings else [{"type": "text", "text": content}]
        if not self.strings or message["role"] in self.roles_with_parts:
            return [_adapted_part(part, folder) for part in content]
        if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            return "".join(part["text"] for part in content)
        if message["role"] == "tool":  # a result may be a list of any values
            return content
        raise ValueError('the chat template takes a "content" of text, and a message has other parts')

    def _tool_call(self, call: Any) -> Any:
        """The tool call with its arguments as an object or as a JSON string, whichever the template takes."""
        if not isinstance(call, dict):
            raise ValueError('expected "tool_calls" to be a list of objects')
        if isinstance(call.get("function"), dict):
            return call | {"function": self._tool_call(call["function"])}
        if "arguments" not in call:
            return call
        stored = call["arguments"] or "{}"  # a call with no arguments may have "" or null
        arguments = parse_if_json(stored, 'a tool call\'s "arguments"')
        if self.string_arguments:
            arguments = stored if isinstance(stored, str) else json.dumps(stored, ensure_ascii=False)
        return call | {"arguments": arguments}


def parse_if_json(value: Any, name: str) -> Any:
    """Parses `value` if it is stored as a JSON string. `name` says what the value is, for an error."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"expected JSON in {name}: {error}") from None


def _try_render(renderer: PreTrainedTokenizerBase | ProcessorMixin, chat: list[Any]) -> str:
    """The chat as the template renders it, or "" if there is no template or it refuses this chat."""
    try:
        return renderer.apply_chat_template(chat, tokenize=False)
    except Exception:  # a template is a program, and may raise anything
        return ""


def _adapted_part(part: Any, folder: Path) -> Any:
    """One part of a message's content, with its image loaded or its null fields dropped."""
    if (path := image_path(part)) is not None:
        return {"type": "image", "image": images.load(folder / path)}
    return without_nulls(part) if isinstance(part, dict) else part

"""From a chat as it is stored, in OpenAI's form or a table's, to the form that its template takes."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple, Self

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from kvops.hf.command import images
from kvops.hf.command.records import image_path, without_nulls

Message = dict[str, Any]

SAMPLE_CHAT = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
SAMPLE_IN_PARTS = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in SAMPLE_CHAT]
CALL_ID = "123456789"  # Mistral's templates insist on nine characters
_PRINTED_PART = re.compile(r"""['"]text['"]:""")  # as a repr or as JSON


class ChatFormat(NamedTuple):
    """What a template takes. Given another form, many print its repr or drop it, and raise no error."""

    strings: bool  # as a message's content
    roles_with_parts: set[str]  # the roles whose content may also be a list of parts
    null_content: bool  # beside tool calls. Some templates render the calls only then
    string_arguments: bool  # whether a tool call's arguments have to be a JSON string, as for DeepSeek-V3
    after_answer: str  # what the template writes after an assistant's message, such as "<|im_end|>"

    @classmethod
    def of(cls, renderer: PreTrainedTokenizerBase | ProcessorMixin) -> Self:
        """Found by rendering samples with `renderer`, a tokenizer or a processor."""

        question, answer = SAMPLE_CHAT

        def with_call(content: str | None, arguments: Any) -> list[Message]:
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
        """Images are loaded, from `folder`."""
        message = without_nulls(message)
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [self._tool_call(call) for call in calls]
            if self.null_content and "content" not in message:
                return message | {"content": None}
        return message | {"content": self._content(message, folder)}

    def _content(self, message: Message, folder: Path) -> str | list[Any]:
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
    """A value that may be stored as a JSON string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"expected JSON in {name}: {error}") from None


def _try_render(renderer: PreTrainedTokenizerBase | ProcessorMixin, chat: list[Any]) -> str:
    """Empty if the tokenizer or processor has no template that takes this chat."""
    try:
        return renderer.apply_chat_template(chat, tokenize=False)
    except Exception:  # a template is a program, and may raise anything
        return ""


def _adapted_part(part: Any, folder: Path) -> Any:
    if (path := image_path(part)) is not None:
        return {"type": "image", "image": images.load(folder / path)}
    return without_nulls(part) if isinstance(part, dict) else part

"""Reads and validates kvops-generate's input records, and formats its output lines."""

import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

LOGPROBS = "logprobs"  # the output's field for --logprobs
# The output's counts. Data sets often have fields of these names, and then keep their own.
COUNTS = ("prompt_tokens", "completion_tokens")
OPTIONS, TEMPLATE_ARGUMENTS = "generation_options", "chat_template_kwargs"
PROMPT_FIELDS, LISTED_IMAGES = ["prompt", "messages"], ("images", "image")
MEDIA = ("image", "images", "image_url", "audio", "video")  # keys of a message, or of a part of one

Message = dict[str, Any]


class BadFile(ValueError):
    """A problem with the input or output file, reported to the user without a traceback."""


class BadRecord(BadFile):
    """A problem with one line of the input file."""

    def __init__(self, source: Path, line: int, cause: str) -> None:
        super().__init__(f"{source}, line {line}: {cause}")
        self.cause = cause


class Record(NamedTuple):
    """One line of the input."""

    line: int  # from 1
    text: str  # its JSON
    fields: dict[str, Any]
    prompt: str | list[Message]  # a chat has any top-level images placed in it

    def completed(self, results: dict[str, Any]) -> bytes:
        """The output line. It extends the record's original text, so no number in the record is rounded."""
        results = {name: x for name, x in results.items() if name not in self.fields}
        added = json.dumps({"line": self.line, **results}, ensure_ascii=False)
        return f"{self.text[:-1].rstrip()}, {added[1:]}\n".encode()

    def images(self) -> list[str]:
        """The paths of the record's images, as the record spells them."""
        return [] if isinstance(self.prompt, str) else _image_paths(self.prompt)

    def is_continued(self) -> bool:
        """Whether the answer continues the record's own text, rather than beginning an assistant's turn."""
        return isinstance(self.prompt, str) or self.prompt[-1]["role"] == "assistant"


class Source(NamedTuple):
    """The input file, and how to find a record's prompt."""

    path: Path
    prompt_field: str | None = None  # None for whichever of PROMPT_FIELDS a record has
    chat: bool = False  # whether a text is a user's message

    def records(self, added: tuple[str, ...] = ()) -> Iterator[Record]:
        """Yields the file's records, and raises `BadRecord` at the first invalid one.

        `added` names the fields that the output will add, which a record may therefore not have.
        """
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line, text in enumerate(map(str.strip, file), 1):
                try:
                    if text:
                        fields = _parse(text, added)
                        yield Record(line, text, fields, self._prompt_of(fields))
                except (ValueError, RecursionError) as error:
                    raise BadRecord(self.path, line, str(error)) from None

    def _prompt_of(self, fields: dict[str, Any]) -> str | list[Message]:
        """The record's checked text or chat."""
        name = self._field_of(without_nulls(fields))
        if not _is_unicode(json.dumps(prompt := fields[name], ensure_ascii=False)):
            raise ValueError("its text has half of a surrogate pair")
        if isinstance(prompt, str) and name != "messages":
            if not prompt:
                raise ValueError(f'expected "{name}" to be text, and not empty')
            if not self.chat:
                if needs_chat := [x for x in (TEMPLATE_ARGUMENTS, *LISTED_IMAGES) if fields.get(x)]:
                    raise ValueError(
                        f'"{needs_chat[0]}" needs a chat, since a text has no template: pass --chat. '
                        "Rename a field that is not an input"
                    )
                return prompt
            prompt = [{"role": "user", "content": prompt}]
        if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
            or_text = "" if name == "messages" else "text, or "
            raise ValueError(
                f'expected "{name}" to be {or_text}a list of objects, each with a "role" and a "content"'
            )
        messages = _with_listed_images(prompt, fields)
        if kind := next(filter(None, map(_unsupported_media, messages)), None):
            raise ValueError(f'a message holds "{kind}": expected only text, and parts of the type "image"')
        return messages

    def _field_of(self, fields: dict[str, Any]) -> str:
        wanted = PROMPT_FIELDS if self.prompt_field is None else [self.prompt_field]
        if len(found := [name for name in wanted if name in fields]) > 1:
            raise ValueError('it has both "prompt" and "messages": choose one with --prompt-field')
        if not found:
            others = ", ".join(map(json.dumps, fields)) or "none"
            raise ValueError(
                f"it has no {' or '.join(map(json.dumps, wanted))}. Its fields are {others}: "
                "name the prompt's with --prompt-field"
            )
        return found[0]


def added_fields(logprobs: bool) -> tuple[str, ...]:
    """The names of the fields that every output line adds to its record."""
    return ("line", "completions", "finish_reasons", *[LOGPROBS] * logprobs)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops the fields that are None. Datasets fill gaps with nulls, and templates test for a key."""
    return {name: x for name, x in fields.items() if x is not None}


def parts_of(message: Message) -> list[Any]:
    """The parts of a message's content. Empty if the content is not a list."""
    return content if isinstance(content := message.get("content"), list) else []


def image_path(part: Any) -> str | None:
    """The file path in a message's image part, in transformers' or OpenAI's form. None for other parts."""
    if not _is_image(part):
        return None
    path = _image_source(part)
    path = _image_source(path) if isinstance(path, dict) else path
    if not isinstance(path, str):
        raise ValueError('an image has no "path"')
    if re.match(r"data:|\w+://", path):
        raise ValueError("an image is a URL: expected a path, relative to the input file")
    return path


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _image_source(image: dict[str, Any]) -> Any:
    """An image part's path or URL, under whichever key it is stored. None for a bare placeholder."""
    return next(filter(None, map(image.get, ("path", "image", "url", "image_url"))), None)


def _image_paths(messages: list[Message]) -> list[str]:
    return [path for message in messages for part in parts_of(message) if (path := image_path(part))]


def _with_listed_images(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    """A record's `messages`, with its top-level "images" or "image" placed in them as TRL places them.

    The images fill the messages' image placeholders, or else go before the text of the only user message.
    """
    if fields.get("images") and fields.get("image"):
        raise ValueError('it has both "images" and "image": expected one of them')
    if not (listed := fields.get("images") or fields.get("image")):
        return messages
    given = [{"type": "image", "image": x} for x in (listed if isinstance(listed, list) else [listed])]
    messages = copy.deepcopy(messages)
    parts = [part for message in messages for part in parts_of(message) if _is_image(part)]
    placeholders = [part for part in parts if _image_source(part) is None]
    users = [message for message in messages if message["role"] == "user"]
    if len(placeholders) == len(given):
        for placeholder, image in zip(placeholders, given, strict=True):
            placeholder.update(image)
    elif not parts and len(users) == 1:
        content = users[0].get("content") or []
        own_parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        users[0]["content"] = given + own_parts
    elif placeholders or _image_paths(messages) != list(map(image_path, given)):
        raise ValueError(
            f'its "images" or "image" has {len(given)}, and its messages have {len(placeholders)} parts '
            '{"type": "image"} with no path: expected one for each image. Rename a field that is not an input'
        )
    return messages


def _parse(text: str, added: tuple[str, ...]) -> dict[str, Any]:
    """Parses and validates one input line. The ValueError for a bad one says how to fix it."""
    if "\0" in text or not _is_unicode(text):
        raise ValueError("it is not UTF-8 text: save the file as UTF-8")
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg}, column {error.colno}): expected one object a line"
        ) from None
    if not isinstance(fields, dict):
        raise ValueError(f"it is a JSON {type(fields).__name__}: expected one object a line")
    for name in (OPTIONS, TEMPLATE_ARGUMENTS):
        if not isinstance(fields.get(name), dict | None):
            raise ValueError(f'expected "{name}" to be an object')
    for name in added:
        if name in fields:
            raise ValueError(f'it has a field "{name}", which the output would overwrite: rename it')
    return fields


def _is_message(x: Any) -> bool:
    has_content = isinstance(x, dict) and (isinstance(x.get("content"), str | list) or "tool_calls" in x)
    return has_content and isinstance(x.get("role"), str)


def _unsupported_media(message: Message) -> str | None:
    """The first kind of media in the message that is not an image part, such as audio. Else None."""
    parts = [x for x in parts_of(message) if isinstance(x, dict) and image_path(x) is None]
    kinds = [name for x in (message, *parts) for name in MEDIA if x.get(name)]
    types = [str(x.get("type")) for x in parts]
    return next(iter([kind for kind in types if re.search("image|audio|video|file", kind)] + kinds), None)


def _is_unicode(text: str) -> bool:
    """Whether `text` has no lone surrogate, which undecodable bytes and bad JSON escapes both leave."""
    return text.encode(errors="replace").decode() == text

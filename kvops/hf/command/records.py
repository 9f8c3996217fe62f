"""The input file, and what an output line is."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ADDED_FIELDS = ("line", "completions")
MEDIA = ("image", "images", "image_url", "audio", "video")  # keys of a message, or of a part of one


class BadFile(ValueError):
    """A problem with the input or output file, reported to the user without a traceback."""


class Record(NamedTuple):
    line: int
    text: str
    fields: dict[str, Any]

    def completed(self, completions: list[str]) -> bytes:
        """The output line. It extends the record's original text, so no number in the record is rounded."""
        added = json.dumps(dict(zip(ADDED_FIELDS, (self.line, completions), strict=True)), ensure_ascii=False)
        return f"{self.text[:-1].rstrip()}, {added[1:]}\n".encode()


def read_records(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for line, text in enumerate(map(str.strip, file), 1):
            try:
                if text:
                    yield Record(line, text, _parse(text))
            except (ValueError, RecursionError) as error:
                raise BadFile(f"{path}, line {line}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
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
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if (prompt is None) == (messages is None):
        raise ValueError('expected either "prompt" or "messages"')
    if messages is None and not (isinstance(prompt, str) and prompt):
        raise ValueError('expected "prompt" to be text, and not empty')
    if prompt is None and not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError('expected "messages" to be a list of objects, each with a "role" and a "content"')
    if kind := next(filter(None, map(_other_than_text, messages or ())), None):
        raise ValueError(f'a message holds "{kind}", and this command takes only text')
    if not _is_unicode(json.dumps([prompt, messages], ensure_ascii=False)):
        raise ValueError("its text has half of a surrogate pair")
    for name in ADDED_FIELDS:
        if name in fields:
            raise ValueError(f'it has a field "{name}", which the output would overwrite: rename it')
    return fields


def _is_message(x: Any) -> bool:
    has_content = isinstance(x, dict) and (isinstance(x.get("content"), str | list) or "tool_calls" in x)
    return has_content and isinstance(x.get("role"), str)


def _other_than_text(message: dict[str, Any]) -> str | None:
    parts = content if isinstance(content := message.get("content"), list) else ()
    kinds = [name for x in (message, *parts) if isinstance(x, dict) for name in MEDIA if x.get(name)]
    types = [str(x.get("type")) for x in parts if isinstance(x, dict)]
    return next(iter([kind for kind in types if re.search("image|audio|video|file", kind)] + kinds), None)


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text

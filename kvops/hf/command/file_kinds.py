"""Recognises the files that people pass for JSONL, and says how to convert each."""

import json
import re
import shlex
from pathlib import Path

from kvops.hf.command.records import BadFile

HEAD_BYTES = 1 << 20  # in which to look for a file's kind
_PRINT_EACH = "import csv, json, sys; [print(json.dumps(x)) for x in {}]"
_FROM_PARQUET = (
    "import json, sys, pyarrow.parquet as pq; "
    "[print(json.dumps(x, default=str)) for x in pq.read_table(sys.argv[1]).to_pylist()]"
)


def refuse_other_kinds(path: Path) -> None:
    """Raises `BadFile` for a parquet, gzip, CSV or JSON-array file, with a command that converts it."""
    with path.open("rb") as file:
        found = _kind_of(file.read(HEAD_BYTES), path.suffix.lower())
    if found:
        kind, command = found
        converted = path.with_name(f"{path.name.partition('.')[0]}.converted.jsonl")
        raise BadFile(
            f"{path} is {kind}: expected JSONL, one object a line. To convert it: "
            f"{command} {shlex.quote(str(path))} > {shlex.quote(str(converted))}"
        )


def _kind_of(head: bytes, suffix: str) -> tuple[str, str] | None:
    """The kind of a file that begins with `head`, and a command that prints it as JSONL."""
    if head.startswith(b"PAR1"):
        return "a parquet file", _python(_FROM_PARQUET)
    if head.startswith(b"\x1f\x8b"):
        return "compressed by gzip", "gzip -dc <"
    text = head.decode("utf-8-sig", errors="replace").strip()
    if not text or text.startswith("{") or "\0" in text:
        return None
    if text.startswith("["):
        in_array = _PRINT_EACH.format("json.load(open(sys.argv[1], 'rb'))")
        return None if _has_several_values(text) else ("one JSON array", _python(in_array))
    header = text.splitlines()[0]
    delimiter = max(",;\t", key=header.count)
    if suffix in (".csv", ".tsv") or re.fullmatch(r'"?\w+"?([,;\t]"?\w+"?)+', header):
        rows = f"csv.DictReader(open(sys.argv[1], encoding='utf-8-sig', newline=''), delimiter={delimiter!r})"
        return "a CSV file", _python(_PRINT_EACH.format(rows))
    return None


def _has_several_values(text: str) -> bool:
    try:
        return json.JSONDecoder().raw_decode(text)[1] < len(text)
    except (ValueError, RecursionError):
        return False


def _python(program: str) -> str:
    return f'python -c "{program}"'

"""kvops-generate's flags, and the generation options that come from the flags or from a record."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from kvops.hf.command.records import OPTIONS, without_nulls
from kvops.hf.engine.media import comes_with_media
from kvops.hf.engine.other_names import OURS

DESCRIPTION = """Complete each record of a JSONL file. The same command resumes it. torchrun's ranks share it.

A record has "prompt" (text or a chat) or "messages" (a chat), and any "generation_options" and
"chat_template_kwargs" of its own. Its output keeps its fields, and gains "line", "completions",
"finish_reasons", "prompt_tokens" and "completion_tokens". Options that are not given come from the model's
generation config.
"""
NUMERIC_FLAGS = {
    int: ("max_new_tokens", "min_new_tokens", "num_return_sequences", "top_k"),
    float: ("temperature", "top_p", "min_p", "repetition_penalty"),
}
DRAFTS = {"true": True, "false": False, "lookup": "lookup", "self": "self"}
SAMPLING_OPTIONS = {"temperature", "top_k", "top_p", "min_p"}
FLAGS = (*NUMERIC_FLAGS[int], *NUMERIC_FLAGS[float], "do_sample", "stop_strings", "json_schema")
# Top-level fields of a record that look like generation options, by our names or others'. They have no
# effect there, so the command warns of them.
_NO_FLAGS = (
    "seed max_length presence_penalty frequency_penalty top_logprobs generation_config generation_kwargs"
)
OPTION_LIKE_FIELDS = {*FLAGS, *_NO_FLAGS.split(), *OURS}
_NOT_IN_A_RECORD = {"input_ids", "attention_mask", "return_logprobs", "top_logprobs", "record_timestamps"}


def parse(argv: list[str] | None) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Parses the command line. Returns all its arguments, and the generation options that it sets."""
    parser = argparse.ArgumentParser("kvops-generate", description=DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder, of a model or a PEFT adapter")
    parser.add_argument("input", metavar="INPUT.jsonl", type=Path)
    parser.add_argument("output", metavar="OUTPUT.jsonl", type=Path)
    parser.add_argument("--prompt-field", metavar="NAME", help="the field with each record's text or chat")
    parser.add_argument("--chat", action="store_true", help="send a text as a user's message")
    for kind, names in NUMERIC_FLAGS.items():
        for name in names:
            parser.add_argument(_flag(name), type=kind, metavar="N" if kind is int else "X")
    parser.add_argument(
        "--do-sample",
        action=argparse.BooleanOptionalAction,
        help="a temperature or a filter turns it on, and a temperature of 0 off",
    )
    parser.add_argument("--stop-strings", action="extend", nargs="+", metavar="TEXT")
    parser.add_argument("--json-schema", type=_json_file, metavar="FILE", help="hold every answer to it")
    parser.add_argument("--chat-template-kwargs", type=_json_object, default={}, metavar="JSON")
    parser.add_argument("--logprobs", action="store_true", help="add the model's own, for each token")
    parser.add_argument("--seed", type=int, metavar="N", help="a line's draws then depend on nothing else")
    parser.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="by default the model's, or float32 on a CPU",
    )
    parser.add_argument("--kv-dtype", choices=["int8", "float8_e4m3fn", "int4"])
    parser.add_argument("--max-bytes", type=int, metavar="N", help="for keys and values")
    parser.add_argument(
        "--host-memory",
        type=_size,
        default=0,
        metavar="SIZE",
        help="for prefixes and preempted requests that the GPU has no room for, such as 26GB or 24GiB",
    )
    parser.add_argument(
        "--drafts",
        type=str.lower,
        choices=DRAFTS,
        default="true",
        help="check several guessed tokens in a step, which changes no token. true is where that pays",
    )
    for other, ours in (OURS | {"kv_offloading_size": "host_memory"}).items():
        # --stop needs no hint, since argparse takes it as short for --stop-strings.
        if ours in (*FLAGS, "kv_dtype", "max_bytes", "host_memory", "drafts") and other != "stop":
            parser.add_argument(_flag(other), type=_refusal(ours), help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    return args, _infer_do_sample(without_nulls({name: getattr(args, name) for name in FLAGS}))


def options_of(fields: dict[str, Any]) -> dict[str, Any]:
    """The generation options that a record's `fields` set for that record alone. Nulls count as unset."""
    options = without_nulls(fields.get(OPTIONS) or {})
    if unknown := [name for name in options if name in _NOT_IN_A_RECORD or comes_with_media(name)]:
        raise ValueError(f"a record has no option called {', '.join(unknown)}")
    return _infer_do_sample(options)


def _infer_do_sample(options: dict[str, Any]) -> dict[str, Any]:
    """Fills in `do_sample` as users of other servers expect, unless it is given.

    A temperature of 0 means greedy decoding. Any other temperature, or a filter such as `top_p`, means
    sampling.
    """
    if options.get("temperature") == 0 and not options.get("do_sample"):
        return {name: x for name, x in options.items() if name != "temperature"} | {"do_sample": False}
    return {"do_sample": True} | options if SAMPLING_OPTIONS & options.keys() else options


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _refusal(ours: str) -> Callable[[str], NoReturn]:
    """An argparse type for a flag by vLLM's or OpenAI's name, which says ours."""

    def refuse(text: str) -> NoReturn:
        raise argparse.ArgumentTypeError(f"use {_flag(ours)}")

    return refuse


def _size(text: str) -> int:
    """An argparse type: a number of bytes, with or without a unit."""
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(i?))?B?", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no size: expected bytes, or a size such as 26GB or 24GiB"
        )
    number, unit, is_binary = found.groups("")
    return int(float(number) * (1024 if is_binary else 1000) ** ("", *"KMGT").index(unit.upper()))


def _json_object(text: str | bytes) -> dict[str, Any]:
    """An argparse type: a JSON object, given inline."""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"it is a JSON {type(value).__name__}: expected an object")
    return value


def _json_file(path: str) -> dict[str, Any]:
    """An argparse type: a JSON object, given as the path of its file."""
    try:
        return _json_object(Path(path).read_bytes())
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None

"""Complete each record of a JSONL file. The same command resumes it; under torchrun, ranks share it.

A record has "prompt" (text) or "messages" (a chat). Its output keeps its fields, and gains "line" and
"completions". Options that are not given come from the model's generation config.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from kvops.hf.api.job import Job
from kvops.hf.command import text
from kvops.hf.command.records import BadFile, Record, read_records
from kvops.hf.command.team import Team
from kvops.hf.engine.request import Request
from kvops.hf.model.weights import checksum

INTERRUPTED = 130  # as a shell reports it
NUMBERS = {
    int: ("max_new_tokens", "min_new_tokens", "num_return_sequences", "top_k"),
    float: ("temperature", "top_p", "min_p", "repetition_penalty"),
}
FILTERS = {"temperature", "top_k", "top_p", "min_p"}


def parse(argv: list[str] | None) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The arguments, and the generation options among them."""
    parser = argparse.ArgumentParser("kvops-generate", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("input", metavar="INPUT.jsonl", type=Path)
    parser.add_argument("output", metavar="OUTPUT.jsonl", type=Path)
    for kind, names in NUMBERS.items():
        for name in names:
            parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X")
    parser.add_argument(
        "--do-sample",
        action=argparse.BooleanOptionalAction,
        help="a temperature or a filter turns it on, and a temperature of 0 off",
    )
    parser.add_argument("--stop-strings", action="extend", nargs="+", metavar="TEXT")
    parser.add_argument("--seed", type=int, metavar="N", help="a line's draws then depend on nothing else")
    parser.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="by default the model's, or float32 on a CPU",
    )
    parser.add_argument("--kv-dtype", choices=["int8", "float8_e4m3fn"])
    parser.add_argument("--max-bytes", type=int, metavar="N", help="for keys and values")
    args = parser.parse_args(argv)

    flags = [*NUMBERS[int], *NUMBERS[float], "do_sample", "stop_strings"]
    options = {name: getattr(args, name) for name in flags if getattr(args, name) is not None}
    if options.get("temperature") == 0 and not args.do_sample:
        del options["temperature"]
        options["do_sample"] = False
    elif FILTERS & options.keys():
        options.setdefault("do_sample", True)
    return args, options


def main(argv: list[str] | None = None) -> None:
    args, options = parse(argv)
    try:
        complete_file(args, options)
    except KeyboardInterrupt:
        _fail("interrupted. Run the same command to go on", INTERRUPTED)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> None:
    print(f"\nkvops-generate: {message}", file=sys.stderr, flush=True)
    if torch.distributed.is_initialized():
        os._exit(status)  # threads are waiting for other ranks, and would abort an orderly exit
    sys.exit(status)


def complete_file(args: argparse.Namespace, options: dict[str, Any]) -> None:
    if not args.input.is_file():
        raise BadFile(f"{args.input} is not a file")
    if args.output.exists() and (args.output.samefile(args.input) or not args.output.is_file()):
        raise BadFile(f"{args.output} has to be a file, and another than the input")
    total = sum(1 for _ in read_records(args.input))  # a bad record is found before the model is loaded

    with Team(args.output) as team:
        model, tokenizer = _load(args.model, args.dtype, team.device)
        kv_dtype = args.kv_dtype and getattr(torch, args.kv_dtype)
        ends = text.end_tokens(tokenizer, model.generation_config)
        own = {"seed": args.seed, "tokenizer": tokenizer, "max_bytes": args.max_bytes, "kv_dtype": kv_dtype}
        name = functools.partial(_name, args.input)
        job = Job(model, None, options | own | {"eos_token_id": ends or None}, name=name)
        done = team.start(args.input, _identity(model, tokenizer, job, args), total)

        def remaining() -> Iterator[Record]:
            return (record for record in read_records(args.input) if record.line not in done)

        job.check((x.line - 1, _prompt(tokenizer, x, args.input)) for x in remaining())
        for line in _completed(job, tokenizer, islice(remaining(), team.rank, None, team.size), args.input):
            team.write(line)


def _load(name: str, dtype: str | None, device: torch.device) -> tuple[Any, Any]:
    try:
        has_encoder = AutoConfig.from_pretrained(name).is_encoder_decoder
        kind = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
        model = kind.from_pretrained(name, dtype=dtype or ("float32" if device.type == "cpu" else "auto"))
        return model.to(device), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load {name}: {error}") from None


def _identity(model: Any, tokenizer: Any, job: Job, args: argparse.Namespace) -> dict[str, Any]:
    """What identifies a job for resuming. The model is known by its contents, not by its path."""
    config = sorted((model.config.to_diff_dict() | {"transformers_version": None}).items())
    contents = (
        checksum(model.parameters()),
        config,
        sorted(tokenizer.get_vocab().items()),
        tokenizer.chat_template,
    )
    return {
        "model": hashlib.sha256(repr(contents).encode()).hexdigest()[:16],
        "dtype": str(model.dtype),
        "kv_dtype": args.kv_dtype,
        "seed": args.seed,
        **job.options.in_effect(),
        "eos_token_id": model.generation_config.eos_token_id,
        "end_tokens": sorted(job.options.end_tokens),
    }


def _completed(job: Job, tokenizer: Any, records: Iterator[Record], source: Path) -> Iterator[bytes]:
    """Output lines, as they finish. A prompt's index is its line, so resuming does not change its draws."""
    open_records, finished = dict[int, Record](), defaultdict[int, list[Request]](list)

    def prompts() -> Iterator[tuple[int, list[int]]]:
        for record in records:
            open_records[record.line - 1] = record
            yield record.line - 1, _prompt(tokenizer, record, source)

    with contextlib.closing(job.run(prompts(), lazy=True, watched=False)) as requests:
        for request in requests:
            finished[place := request.place].append(request)
            if len(finished[place]) == job.options.num_sequences:
                record, in_order = open_records.pop(place), sorted(finished.pop(place), key=lambda x: x.index)
                yield record.completed([_completion(job, tokenizer, record, x) for x in in_order])


def _name(source: Path, place: int) -> str:
    return f"{source}, line {place + 1}: it"


def _prompt(tokenizer: Any, record: Record, source: Path) -> list[int]:
    try:
        return text.encode(tokenizer, record.fields)
    except text.TEMPLATE_ERRORS as error:
        raise BadFile(f"{_name(source, record.line - 1)} cannot be made a prompt: {error}") from None


def _completion(job: Job, tokenizer: Any, record: Record, request: Request) -> str:
    context, answer = request.tokens[: request.start].tolist(), request.answer
    goes_on = text.continues(record.fields) and context == request.prompt_ids  # not after an encoder
    ended = answer[-1] in job.options.end_tokens
    return text.decode(tokenizer, context if goes_on else [], answer[:-1] if ended else answer)

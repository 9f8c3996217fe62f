"""kvops-generate's entry point: turns the unfinished records into requests, and those into output lines."""

import argparse
import contextlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from kvops.hf.api import loop
from kvops.hf.api.engine import Engine, Mode
from kvops.hf.api.stats import totals_of
from kvops.hf.command import loading, text
from kvops.hf.command.arguments import DRAFTS, OPTION_LIKE_FIELDS, options_of, parse
from kvops.hf.command.file_kinds import refuse_other_kinds
from kvops.hf.command.images import checked_digest
from kvops.hf.command.loading import LoadedModel
from kvops.hf.command.output import count_answers
from kvops.hf.command.rank_group import Failed, Finished, RankGroup, log_once
from kvops.hf.command.records import (
    COUNTS,
    LOGPROBS,
    OPTIONS,
    BadFile,
    BadRecord,
    Record,
    Source,
    added_fields,
)
from kvops.hf.engine.pages import PagedCache
from kvops.hf.engine.request import Request

INTERRUPTED = 130  # the exit status for Ctrl-C, as a shell reports it
MAX_FAILURES_NAMED = 100


def main(argv: list[str] | None = None) -> None:
    """Runs the command. An expected failure is reported as one message, with no traceback."""
    args, options = parse(argv)
    try:
        complete_file(args, options)
    except KeyboardInterrupt:
        _exit_with("interrupted. Run the same command to go on", INTERRUPTED)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        _exit_with(str(error), 1)


def _exit_with(message: str, status: int) -> None:
    """Prints an error message, and ends the process with this exit status."""
    print(f"\nkvops-generate: {message}", file=sys.stderr, flush=True)
    if torch.distributed.is_initialized():
        os._exit(status)  # threads are waiting for other ranks, and would abort an orderly exit
    sys.exit(status)


def complete_file(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """Completes each input record that the output file lacks. `options` are the flags' generation options.

    Every record is checked before any is generated. Records that fail later are raised together at the end.
    """
    if not args.input.is_file():
        raise BadFile(f"{args.input} is not a file")
    if args.output.exists() and (args.output.samefile(args.input) or not args.output.is_file()):
        raise BadFile(f"{args.output} has to be a file, and another than the input")
    refuse_other_kinds(args.input)
    source = Source(args.input, args.prompt_field, args.chat)
    total, images = _scan_input(source, args.logprobs)  # a bad record is found before the model is loaded

    with RankGroup(args.output) as ranks:
        loaded = loading.load(args.model, args.dtype, ranks.device, with_images=bool(images))
        if loaded.dropped:
            log_once(f"running without {', '.join(loaded.dropped)}, which the model's generation config has")
        engine = _engine(loaded, args, options)
        done = ranks.start(source, _job_identity(loaded, engine, args), images, total)

        def remaining() -> Iterator[Record]:
            return (record for record in source.records() if record.line not in done)

        try:
            loop.check(engine, (_numbered(loaded, record, args) for record in remaining()))
        except (TypeError, ValueError) as error:  # drop `_numbered`'s "it" where an option is the subject
            raise BadFile(str(error).replace(": it: ", ": ", 1)) from None
        _complete(engine, loaded, islice(remaining(), ranks.rank, None, ranks.size), args, ranks)
    if ranks.failures:
        raise BadFile(_failure_summary(args.input, ranks.failures))


def _scan_input(source: Source, logprobs: bool) -> tuple[int, dict[str, str]]:
    """Validates the input file. Returns the number of records, and each image's digest by its path."""
    total, images, names = 0, dict[str, str](), set[str]()
    for record in source.records(added_fields(logprobs)):
        total += 1
        names.update(record.fields)
        for path in set(record.images()) - images.keys():
            try:
                images[path] = checked_digest(source.path.parent / path)
            except (OSError, ValueError) as error:
                raise BadRecord(source.path, record.line, f"its image cannot be read: {error}") from None
    if kept := names.intersection(COUNTS):
        log_once(
            f"warning: records keep their own {' and '.join(sorted(kept))}. Rename that to get the counts"
        )
    if stray := names & OPTION_LIKE_FIELDS:
        log_once(f'warning: the fields {", ".join(sorted(stray))} are only copied. Options go in "{OPTIONS}"')
    return total, images


def _engine(loaded: LoadedModel, args: argparse.Namespace, options: dict[str, Any]) -> Engine:
    """Sets up the engine for the whole run, with the flags' options as every record's defaults."""
    own = {
        "seed": args.seed,
        "tokenizer": loaded.tokenizer,
        "max_bytes": args.max_bytes,
        "kv_dtype": args.kv_dtype,
        "drafts": DRAFTS[args.drafts],
        "return_logprobs": args.logprobs and "raw",
        "eos_token_id": text.end_tokens(loaded) or None,
    }
    if args.host_memory:
        sizes = {"max_bytes": args.max_bytes, "host_bytes": args.host_memory}
        own["cache"] = PagedCache(loaded.model, kv_dtype=args.kv_dtype, **sizes)
    mode = Mode(watched=False, caches_answers=False, resumable=True)
    return Engine(loaded.model, _mode=mode, **options | own)


def _job_identity(loaded: LoadedModel, engine: Engine, args: argparse.Namespace) -> dict[str, Any]:
    """All that decides the output, beside the records and their images.

    The `.job` file stores this, so that an output is resumed only with the same model and options.
    """
    options = loop.default_options(engine)
    return {
        "model": loaded.digest(),
        "buffers": loaded.buffers_digest(),
        "dtype": str(loaded.model.dtype),
        "kv_dtype": args.kv_dtype,
        "seed": args.seed,
        **options.in_effect(),
        "eos_token_id": loaded.model.generation_config.eos_token_id,
        "end_tokens": sorted(options.end_tokens),
        "processor": loaded.processor_digest(),
        "prompt_field": args.prompt_field,
        "chat": args.chat or None,
        "chat_template_kwargs": args.chat_template_kwargs or None,
        "json_schema": None if args.json_schema is None else json.dumps(args.json_schema),  # its order counts
        LOGPROBS: args.logprobs or None,
    }


def _complete(
    engine: Engine, loaded: LoadedModel, records: Iterator[Record], args: argparse.Namespace, ranks: RankGroup
) -> None:
    """Generates the answers to `records`, and reports each record to `ranks` as it finishes or fails.

    A prompt's index, which seeds its draws, is its line in the input, so resuming does not change them.
    """
    in_flight, finished = dict[int, Record](), defaultdict[int, list[Request]](list)

    def prompts() -> Iterator[loop.Numbered]:
        """Yields prompts as the engine asks for more, and keeps each record until it finishes."""
        for record in records:
            try:
                prompt = _numbered(loaded, record, args)
            except BadRecord as error:  # its image has changed since the check
                ranks.report(Failed(record.line, error.cause))
            else:
                in_flight[record.line - 1] = record
                yield prompt

    with contextlib.closing(loop.run(engine, loop.read(engine, prompts()), lazy=True)) as requests:
        for request in requests:
            finished[index := request.prompt_index].append(request)
            if len(finished[index]) == request.options.num_sequences:
                in_order = sorted(finished.pop(index), key=lambda x: x.index)
                ranks.report(_result(loaded.tokenizer, in_flight.pop(index), in_order))


def _numbered(loaded: LoadedModel, record: Record, args: argparse.Namespace) -> loop.Numbered:
    """The record's prompt, with its index and the name that the engine's error messages give it."""
    return record.line - 1, _prompt(loaded, record, args), f"{args.input}, line {record.line}: it", {}


def _prompt(loaded: LoadedModel, record: Record, args: argparse.Namespace) -> dict[str, Any]:
    """The record as the engine takes a prompt: the model's inputs, and the record's own options."""
    try:
        inputs = text.encode(loaded, record, args.input.parent, args.chat_template_kwargs)
        return inputs | options_of(record.fields)
    except Exception as error:  # a template, a processor or an image's decoder may raise anything
        cause = f"it cannot be made a prompt: {str(error) or repr(error)}"
        raise BadRecord(args.input, record.line, cause) from None


def _failure_summary(source: Path, failures: list[Failed]) -> str:
    """The closing error message: one line that lists the failed records, grouped by cause."""
    by_cause = defaultdict[str, list[str]](list)
    for line, cause in sorted(failures)[:MAX_FAILURES_NAMED]:
        by_cause[" ".join(cause.split())].append(f"line {line}")
    named = [f"{', '.join(lines)}: {cause}" for cause, lines in by_cause.items()]
    if len(failures) > MAX_FAILURES_NAMED:
        named.append(f"and {len(failures) - MAX_FAILURES_NAMED} more")
    return f"{source}, {'; '.join(named)}. All other records are written. Run the same command to retry"


def _result(tokenizer: PreTrainedTokenizerBase, record: Record, requests: list[Request]) -> Finished | Failed:
    """The output line for a record whose `requests` (one for each sample) have all ended, or its failure."""
    for request in requests:
        if request.error is not None:
            cause = str(request.error).replace(request.name, "its answer")  # the user never sees request ids
            return Failed(record.line, cause or repr(request.error))
    first = requests[0]
    context = first.tokens[: first.prompt_len].tolist()
    continues = record.is_continued() and context == first.prompt.tolist()  # not after an encoder
    answers = [
        x.output_ids[: len(x.output_ids) - (x.output_ids[-1] in x.options.end_tokens)] for x in requests
    ]
    results: dict[str, Any] = {
        "completions": [text.decode(tokenizer, context if continues else [], answer) for answer in answers],
        "finish_reasons": [request.finish_reason for request in requests],
        "prompt_tokens": len(first.prompt),
        "completion_tokens": list(map(len, answers)),
    }
    if first.options.return_logprobs:
        results[LOGPROBS] = [x.logprobs[: len(answer)] for x, answer in zip(requests, answers, strict=True)]
    counts = count_answers(results["completions"], results["finish_reasons"])
    return Finished(record.completed(results), counts, totals_of(requests))

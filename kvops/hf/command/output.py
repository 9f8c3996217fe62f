"""kvops-generate's output file, from which an interrupted job can be resumed.

A `.job` file beside the output records the model and the options that wrote it.
"""

import fcntl
import json
import os
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from kvops.hf.command.records import COUNTS, LOGPROBS, BadFile, Source, added_fields, without_nulls

FORMAT = 3  # of the `.job` file. Format 1 has no number, and formats 1 and 2 have no digest of the buffers
FORMAT_1_NEW_TOKENS = 20  # format 1's max_new_tokens, where neither a flag nor the model gave one


class Output:
    """The output file, locked against other jobs. Nothing in it changes until `resume` has checked it all."""

    def __init__(self, path: Path) -> None:
        self._path, self._job_path = path, path.with_name(f"{path.name}.job")
        self.answers = Counter[str]()  # of the whole file, as `count_answers` counts them
        self._file, self._lock = path.open("a+b"), threading.Lock()
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadFile(f"another job is writing {path}") from None

    def resume(self, source: Source, job: dict[str, Any], images: dict[str, str]) -> set[int]:
        """Prepares the output for appending, and returns the line numbers of `source` that are already done.

        `job` has the model's digests and the options, and `images` each image's digest by its path. Raises
        `BadFile` if existing output came from another job or other input. Otherwise it drops a half-written
        last line, and brings the `.job` file up to date.
        """
        job, done = without_nulls(job), dict[int, int]()
        if os.fstat(self._file.fileno()).st_size:
            format, before = self._check_job(json.loads(json.dumps(job)))
            done, valid_bytes = self._read_finished(added_fields(LOGPROBS in job))
            self._check_input(source, done, {x for x in images if images[x] != before.get(x)})
            self._file.truncate(valid_bytes)
            if images == before and format == FORMAT:
                return set(done)
        temporary = self._job_path.with_name(f"{self._job_path.name}.new")
        with temporary.open("w") as file:
            json.dump(job | {"images": images, "format": FORMAT}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self._job_path)
        return set(done)

    def write(self, line: bytes, answers: Counter[str]) -> None:
        """Appends one record's line, and counts its `answers`. Any thread may call this."""
        with self._lock:
            self.answers.update(answers)
            self._file.write(line)
            self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _check_input(self, source: Source, done: dict[int, int], changed_images: set[str]) -> None:
        """Raises `BadFile` unless each finished record, and each of its images, is unchanged in `source`."""
        unmatched = dict(done)
        for record in source.records():
            same_fields = unmatched.get(record.line) == _record_hash(record.fields)
            if same_fields and changed_images.isdisjoint(record.images()):
                del unmatched[record.line]
        if unmatched:
            raise self._refusal(
                f"is of other input: line {min(unmatched)} of {source.path}, or its image, is not what it was"
            )

    def _check_job(self, job: dict[str, Any]) -> tuple[int, dict[str, str]]:
        """Raises `BadFile` unless the `.job` file describes `job`, allowing for what older formats lack.

        Returns that file's format number, and its images' digests.
        """
        try:
            before = dict(json.loads(self._job_path.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise self._refusal(f"is not empty, and {self._job_path} does not say what wrote it") from None
        format, images = before.pop("format", 1), before.pop("images", {})
        if format not in range(1, FORMAT + 1):
            raise self._refusal(
                f"has a job of format {format}, and this kvops reads format {FORMAT}: upgrade kvops"
            )
        if format < 3:
            before["buffers"] = job["buffers"]
        if format == 1:
            before["end_tokens"] = job["end_tokens"]
            if not {"max_new_tokens", "max_length"} & before.keys():
                before["max_new_tokens"] = FORMAT_1_NEW_TOKENS
        if differing := sorted(name for name in job | before if job.get(name) != before.get(name)):
            listed = ", ".join(f"{x} was {before.get(x)!r} and is {job.get(x)!r}" for x in differing)
            if "max_new_tokens" in differing and "max_new_tokens" in before:
                listed += f". To resume it, pass --max-new-tokens {before['max_new_tokens']}"
            raise self._refusal(f"is of another model or other options: {listed}")
        return format, images

    def _read_finished(self, added: tuple[str, ...]) -> tuple[dict[int, int], int]:
        """Reads the existing output, whose lines have the `added` fields beside the record's own.

        Returns each finished record's hash by its input line, and the bytes before any half-written last
        line.
        """
        done, valid_bytes = dict[int, int](), 0
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n"):
                break
            valid_bytes += len(text)
            if not text.strip():
                continue
            try:
                fields = dict(json.loads(text))
                line, completions, reasons, *_ = (fields.pop(name, None) for name in added)
                if type(line) is not int or line in done or completions is None:
                    raise ValueError
                self.answers.update(count_answers(completions, reasons or []))  # format 1 has no reasons
            except (ValueError, TypeError, AttributeError):
                raise self._refusal(f"is damaged at its line {number}") from None
            done[line] = _record_hash(fields)
        return done, valid_bytes

    def _refusal(self, cause: str) -> BadFile:
        """The error for an output file that cannot be resumed."""
        return BadFile(f"{self._path} {cause}. Name another output, or delete this one to start over")


def count_answers(completions: list[str], finish_reasons: list[str]) -> Counter[str]:
    return Counter(all=len(completions), cut=finish_reasons.count("length"), empty=completions.count(""))


def _record_hash(fields: dict[str, Any]) -> int:
    """A hash of a record that ignores its COUNTS and its fields' order. It is valid only in this process."""
    return hash(json.dumps(fields | dict.fromkeys(COUNTS), sort_keys=True))

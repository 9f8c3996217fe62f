"""The output file, which a job can be resumed from. A second file beside it says which job that is."""

from __future__ import annotations

import fcntl
import json
import os
import threading
from pathlib import Path
from typing import Any

from kvops.hf.command.records import ADDED_FIELDS, BadFile, read_records

FORMAT = 2  # of the job's file. Format 1 has no number
FORMAT_1_NEW_TOKENS = 20  # its length, where neither a flag nor the checkpoint gave one


class Output:
    """The locked output file. Its contents are not changed until `resume` has checked them all."""

    def __init__(self, path: Path) -> None:
        self._path, self._job_path = path, path.with_name(f"{path.name}.job")
        self._file, self._lock = path.open("a+b"), threading.Lock()
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadFile(f"another job is writing {path}") from None

    def resume(self, source: Path, job: dict[str, Any]) -> set[int]:
        """The lines of `source` that are done. `job` has all else that decides the completions."""
        if not os.fstat(self._file.fileno()).st_size:
            with self._job_path.open("w") as file:
                json.dump(job | {"format": FORMAT}, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            return set()
        self._check_job(json.loads(json.dumps(job)))
        done, whole_bytes = self._read()
        unmatched = dict(done)
        for record in read_records(source):
            if unmatched.get(record.line) == _digest(record.fields):
                del unmatched[record.line]
        if unmatched:
            raise self._refusal(f"is of other input: line {min(unmatched)} of {source} is not what it was")
        self._file.truncate(whole_bytes)
        return set(done)

    def write(self, line: bytes) -> None:
        with self._lock:
            self._file.write(line)
            self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _check_job(self, job: dict[str, Any]) -> None:
        try:
            before = dict(json.loads(self._job_path.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise self._refusal(f"is not empty, and {self._job_path} does not say what wrote it") from None
        format = before.pop("format", 1)
        if format not in (1, FORMAT):
            raise self._refusal(
                f"has a job of format {format}, and this kvops reads format {FORMAT}: upgrade kvops"
            )
        if format == 1:
            before["end_tokens"] = job["end_tokens"]
            if not {"max_new_tokens", "max_length"} & before.keys():
                before["max_new_tokens"] = FORMAT_1_NEW_TOKENS
        if differing := sorted(name for name in job | before if job.get(name) != before.get(name)):
            listed = ", ".join(
                f"{name} was {before.get(name)!r} and is {job.get(name)!r}" for name in differing
            )
            if "max_new_tokens" in differing and "max_new_tokens" in before:
                listed += f". To resume it, pass --max-new-tokens {before['max_new_tokens']}"
            raise self._refusal(f"is of another model or other options: {listed}")

    def _read(self) -> tuple[dict[int, int], int]:
        """A digest of each finished line's record, and the bytes before any half-written last line."""
        done, whole_bytes = dict[int, int](), 0
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n"):
                break
            whole_bytes += len(text)
            if not text.strip():
                continue
            try:
                fields = dict(json.loads(text))
                line, _ = (fields.pop(name) for name in ADDED_FIELDS)
                if type(line) is not int or line in done:
                    raise ValueError
            except (ValueError, TypeError, KeyError):
                raise self._refusal(f"is damaged at its line {number}") from None
            done[line] = _digest(fields)
        return done, whole_bytes

    def _refusal(self, cause: str) -> BadFile:
        return BadFile(f"{self._path} {cause}. Name another output, or delete this one to start over")


def _digest(fields: dict[str, Any]) -> int:
    return hash(json.dumps(fields, sort_keys=True))

"""The processes that share one kvops-generate job: torchrun's ranks, or a single process.

Each rank generates its share of the records with its own copy of the model. Rank 0 alone writes the output.
"""

import datetime
import os
import sys
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import distributed
from tqdm import tqdm

from kvops.hf.api.stats import savings
from kvops.hf.command.output import Output
from kvops.hf.command.records import Source

# Long enough for any slow rank. A dead rank needs no timeout: torchrun then ends the other ranks.
RANK_TIMEOUT = datetime.timedelta(days=30)


class Finished(NamedTuple):
    """A record whose answers are all complete."""

    text: bytes  # the output line
    answers: Counter[str]  # by `count_answers`
    totals: Counter[str]  # of its requests, as in `engine.stats`


class Failed(NamedTuple):
    """A record that could not be completed."""

    line: int  # of the input
    cause: str


def log_once(message: str) -> None:
    """Prints a message to stderr, on rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        print(f"kvops-generate: {message}", file=sys.stderr)


class RankGroup:
    """This process's rank and device, and its way to the output file at `path`. Use it in a `with` block."""

    def __init__(self, path: Path) -> None:
        self.rank, self.size = 0, 1
        if distributed.is_torchelastic_launched():
            distributed.init_process_group("gloo", timeout=RANK_TIMEOUT)  # only finished text travels
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            self.device = torch.device("cuda", local_rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self._output = Output(path) if self.rank == 0 else None
        self._progress = tqdm(disable=True)
        self._receivers: list[Future[None]] = []
        self.failures: list[Failed] = []  # rank 0 collects every rank's

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        """Unless the block raised, waits for every rank's results and prints a summary. Closes the output."""
        if error is None:
            if self._output is None:
                distributed.send_object_list([None], 0)
            for receiver in self._receivers:
                receiver.result()
            if distributed.is_torchelastic_launched():
                distributed.barrier()
                distributed.destroy_process_group()
            if self._output is not None:
                self._progress.close()
                answers = "{cut} of {all} answers were cut at their length limit, and {empty} were empty"
                log_once(f"{answers.format_map(self._output.answers)}; {savings(self._totals)}")
        if self._output is not None:
            self._progress.close()  # or the bar would be drawn once more, below an error's message
            self._output.close()

    def start(self, source: Source, job: dict[str, Any], images: dict[str, str], total: int) -> set[int]:
        """Resumes the output, and returns on every rank the input's line numbers that are already done.

        Rank 0 also starts the progress bar for `total` records, and a thread to receive from each other rank.
        The other arguments are those of `Output.resume`.
        """
        done: list[Any] = [None if self._output is None else self._output.resume(source, job, images)]
        if self.size > 1:
            distributed.broadcast_object_list(done, 0)
        if self._output is not None:
            self._progress = tqdm(total=total, initial=len(done[0]), unit="record")
            self._totals, self._start_time = Counter[str](), time.perf_counter()
            threads = ThreadPoolExecutor(self.size)
            self._receivers = [threads.submit(self._receive, rank) for rank in range(1, self.size)]
        return done[0]

    def report(self, result: Finished | Failed) -> None:
        """Writes a finished record or notes a failed one. Other ranks send the result to rank 0 for that."""
        if self._output is None:
            distributed.send_object_list([result], 0)
        elif isinstance(result, Failed):
            self.failures.append(result)
        else:
            self._output.write(result.text, result.answers)
            self._totals.update(result.totals)
            rate = self._totals["generated_tokens"] / (time.perf_counter() - self._start_time)
            self._progress.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
            self._progress.update()

    def _receive(self, rank: int) -> None:
        """On rank 0, reports the results that `rank` sends, until it sends None."""
        while True:
            message: list[Any] = [None]
            distributed.recv_object_list(message, rank)
            if message[0] is None:
                return
            self.report(message[0])

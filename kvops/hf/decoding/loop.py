"""The greedy and sampling loop of `generate`, on any kind of rows."""

from collections.abc import Iterator

from kvops.hf.decoding.progress import Progress
from kvops.hf.decoding.rows import Rows


def decode(rows: Rows, progress: Progress) -> Iterator[None]:
    """Decode until every row has finished. It yields after each token, before any pass that follows."""
    rows.prefill(progress.input_ids)
    while True:
        progress.extend(*rows.take_logits())
        yield
        if progress.users_scoring:
            rows.follow_changes()

        # The GPU starts on the next step while the host learns whether it is wanted. Only
        # the forward pass runs ahead, so processors and the random generator never see it.
        ahead = progress.input_ids.shape[1] < progress.max_length and rows.may_run_ahead()
        if ahead:
            rows.step(progress.input_ids)
        wanted = False
        try:
            newest, unfinished = progress.wait()
            wanted = not progress.stream(rows, ahead) and any(unfinished)
        finally:
            if ahead and not wanted:
                rows.roll_back()
        rows = rows.go_on(progress.input_ids, newest, unfinished)
        if not any(unfinished):
            return
        if not (ahead and wanted):
            rows.step(progress.input_ids)

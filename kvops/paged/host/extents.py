"""A first-fit allocator of byte ranges, since the tables that share the host's memory differ in page size."""

import bisect
from collections.abc import Iterable


class Extents:
    """The free bytes among the first `size`, when the (offset, nbytes) ranges `taken` are not."""

    def __init__(self, size: int, taken: Iterable[tuple[int, int]] = ()) -> None:
        self.size, self.nbytes = size, 0  # `nbytes` are taken
        self._holes: list[tuple[int, int]] = []  # (start, stop), in order; none touches the next
        start = 0
        for offset, nbytes in sorted(taken):
            assert offset >= start, "two pages overlap in host memory"
            self._holes += [(start, offset)] * (offset > start)
            start, self.nbytes = offset + nbytes, self.nbytes + nbytes
        self._holes += [(start, size)] * (size > start)

    def allocate(self, nbytes: int) -> int | None:
        """The offset of the lowest free range of `nbytes`, which is now taken. None if there is none."""
        for i, (start, stop) in enumerate(self._holes):
            if start + nbytes <= min(stop, self.size):
                self._holes[i : i + 1] = [(start + nbytes, stop)] * (start + nbytes < stop)
                self.nbytes += nbytes
                return start
        return None

    def free(self, offset: int, nbytes: int) -> None:
        start, stop, holes = offset, offset + nbytes, self._holes
        first = last = bisect.bisect(holes, (start, stop))
        if first and holes[first - 1][1] == start:
            first, start = first - 1, holes[first - 1][0]
        if last < len(holes) and holes[last][0] == stop:
            last, stop = last + 1, holes[last][1]
        holes[first:last] = [(start, stop)]
        self.nbytes -= nbytes

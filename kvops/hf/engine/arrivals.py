"""When a request whose prefix is on its way from the host joins the batch: by counts, not by a clock."""

from kvops.hf.engine.request import Request

# An H100 reads its own memory so many times faster than the host's. Only the speed depends on these two.
LINK_RATIO = 58
BOUND_TOKENS = 128  # from so many tokens on, a step's time grows with them


class Arrivals:
    """The requests that wait for a copy. The copies take turns, and each step lets some bytes through.

    `weight_bytes` are the model's, which every step reads.
    """

    def __init__(self, weight_bytes: int) -> None:
        self._weight_bytes, self._copied, self._queued = weight_bytes, 0, 0
        self._due: dict[Request, int] = {}  # the value of `_copied` at which each joins, in order
        self.found_on_device: dict[Request, int] = {}  # tokens of each prefix that need no copy

    def __contains__(self, request: Request) -> bool:
        return request in self._due

    def __bool__(self) -> bool:
        return bool(self._due)

    def add(self, request: Request, nbytes: int, found_on_device: int) -> None:
        self._queued = max(self._queued, self._copied) + nbytes
        self._due[request], self.found_on_device[request] = self._queued, found_on_device

    def discard(self, request: Request) -> None:
        self._due.pop(request, None)
        self.found_on_device.pop(request, None)

    def pass_step(self, cache_bytes: int, tokens: int) -> None:
        """Count a step of so many `tokens`, which reads the weights and `cache_bytes`."""
        step_bytes = self._weight_bytes * max(tokens, BOUND_TOKENS) // BOUND_TOKENS + cache_bytes
        self._let_through(self._copied + step_bytes // LINK_RATIO)

    def wait_for_first(self) -> None:
        """With nothing else to run, the next step may as well wait for the first copy."""
        self._let_through(next(iter(self._due.values())))

    def _let_through(self, copied: int) -> None:
        self._copied = copied
        for request in [request for request, due in self._due.items() if due <= copied]:
            self.discard(request)

"""transformers' continuous-batching manager for an enabled model: a thread and queues around an engine."""

import asyncio
import contextlib
import copy
import logging
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvops.hf.api import method
from kvops.hf.api.engine import Engine, Mode
from kvops.hf.api.outputs import Output, outputs_of
from kvops.hf.engine.request import Group, Request
from kvops.hf.model import internals
from kvops.hf.model.types import UserModel

logger = logging.getLogger("kvops")


class Manager:
    """The methods and meanings of transformers' `ContinuousBatchingManager`, for any number of threads."""

    def __init__(self, model: UserModel, generation_config: Any, options: dict[str, Any]) -> None:
        self.model, self.warmed_up = model, False
        config, mode = method.as_transformers(model, generation_config, options, Mode())
        self._engine = Engine(model, config, _mode=mode, **options)
        self.generation_config = copy.deepcopy(self._engine._defaults.config)
        self._thread: threading.Thread | None = None

        # This guards all that follows. Only the thread steps the engine, and it does so without the lock.
        self._changed = threading.Condition()
        self._running = self._stopping = self._stopping_hard = self._parked = False
        self._pauses = Counter[int]()  # by thread
        self._added = self._numbered = 0  # all prompts, and those that were given no id
        self._most_sequences = 1  # of any prompt so far, which bounds the ids of a request's children
        self._arrivals: list[Group] = []
        self._cancelled: list[Request] = []
        self._live: dict[str, tuple[Request, bool]] = {}  # with whether each is streamed
        self._results: OrderedDict[str, deque[Output]] = OrderedDict()
        self._handlers: dict[str, tuple[Callable[[Output], Any], asyncio.AbstractEventLoop]] = {}

    def warmup(self) -> None:
        with self._changed:
            if not self._running:
                self._engine._current_backend()
            self.warmed_up = True

    def is_running(self) -> bool:
        return self._running

    def start(self) -> None:
        with self._changed:
            if not self._running:
                self._running, self._stopping, self._stopping_hard = True, False, False
                mode = torch.is_inference_mode_enabled()
                self._thread = threading.Thread(target=self._serve, args=[mode], name="kvops", daemon=True)
                self._thread.start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Stop the thread. It finishes its requests first, or with `hard_stop` fails them."""
        with self._changed:
            if self._thread is None:
                self._engine.release()  # whatever `warmup` took
                return
            if self._pauses[threading.get_ident()]:
                raise RuntimeError("cannot stop the manager from inside a pause: it would wait for ever")
            self._stopping, self._stopping_hard = True, self._stopping_hard or hard_stop
            self._changed.notify_all()
        if keep_for_next_session:
            vars(self.model)[internals.KEPT_MANAGER] = self
        if block:
            self.join(timeout=timeout)

    def join(self, stop_trigger_time: float | None = None, timeout: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def destroy(self) -> None:
        self.stop()

    @contextlib.contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """A block in which no step runs. With `release_memory` it yields the number of bytes freed."""
        mine = Counter([threading.get_ident()])
        with self._changed:
            self._pauses += mine
        try:
            with self._changed:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._parked or not self._running)
                if not self._running:
                    raise RuntimeError("cannot pause the manager: it is not running")
                released = getattr(self._engine._backend, "nbytes", 0) if release_memory else None
                if release_memory:
                    self._engine.release()
            yield released
        finally:
            with self._changed:
                self._pauses -= mine
                self._changed.notify_all()

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **options: Any,
    ) -> str | None:
        """Queue a prompt. Returns its id, or None once the manager has been stopped or has failed."""
        options |= {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id}
        options = {name: x for name, x in options.items() if x is not None}
        options |= {"record_timestamps": True} if record_timestamps else {}
        with self._changed:
            if self._stopping:
                logger.warning("the manager has stopped, so a request is dropped")
                return None
            name = f"req_{self._numbered}" if request_id is None else request_id
            group = self._engine._reader.read(self._added, input_ids, name, options)
            for request, own_name in zip(group, method.names(name, len(group)), strict=True):
                if own_name in self._live:
                    raise ValueError(f"request_id is {own_name!r}, and a request with that id has not ended")
                request.name = own_name
            self._added, self._numbered = self._added + 1, self._numbered + (request_id is None)
            self._most_sequences = max(self._most_sequences, len(group))
            self._live |= {request.name: (request, streaming) for request in group}
            self._arrivals.append(self._engine._reader.accept(group))
            self._changed.notify_all()
        return name

    def add_requests(
        self,
        inputs: list[list[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **options: Any,
    ) -> list[str | None]:
        """Queue several prompts together. If one is refused, none runs."""
        with self._changed:
            before = len(self._arrivals)
            try:
                return [
                    self.add_request(x, None, max_new_tokens, streaming, record_timestamps, **options)
                    for x in self._engine._reader.prompts_of(inputs)
                ]
            except BaseException:
                for group in self._arrivals[before:]:
                    self.cancel_request(group[-1].name)
                raise

    def cancel_request(self, request_id: str) -> None:
        """The request and its other sequences give no further result, not even one that is queued."""
        with self._changed:
            for name in method.names(request_id, self._most_sequences):
                if name in self._live:
                    self._cancelled.append(self._live.pop(name)[0])
                self._results.pop(name, None)
                self._handlers.pop(name, None)
            self._changed.notify_all()

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> Output | None:
        """The next result, of any request or of that one. None after `timeout`, or if none can come."""

        def ready() -> bool:
            return bool(self._results) if request_id is None else request_id in self._results

        def in_vain() -> bool:
            has_ended = request_id is not None and request_id not in self._live
            return not self._running or (has_ended and timeout is None)

        with self._changed:
            self._changed.wait_for(lambda: ready() or in_vain(), timeout)
            if not ready():
                return None
            name = next(iter(self._results)) if request_id is None else request_id
            output = (results := self._results.pop(name)).popleft()
            if results:
                self._results[name] = results
            return output

    def __iter__(self) -> Iterator[Output]:
        while (output := self.get_result()) is not None:
            yield output

    def request_id_iter(self, request_id: str) -> Iterator[Output]:
        while (output := self.get_result(request_id)) is not None:
            yield output
            if output.is_finished():
                return

    def register_result_handler(self, request_id: str, callback: Callable[[Output], Any]) -> None:
        """The request's results go to `callback`, on the running asyncio loop."""
        with self._changed:
            self._handlers[request_id] = callback, asyncio.get_running_loop()
            for output in self._results.pop(request_id, ()):
                self._deliver(output)

    def _serve(self, inference_mode: bool) -> None:
        """The manager's thread: it steps the engine and publishes the results until it is stopped."""
        failure: BaseException = RuntimeError("the manager was stopped before this request ended")
        device = self.model.device
        try:
            with (
                torch.inference_mode(inference_mode),
                torch.cuda.device(device if device.type == "cuda" else -1),
            ):
                while self._take_work():
                    self._publish(list(map(self._engine._report, self._engine._step())))
        except BaseException as error:
            logger.exception("the manager's thread has failed")
            failure = error
        finally:
            self._end(failure)

    def _take_work(self) -> bool:
        """Wait for work, and hand the engine its new requests and cancels. False if the thread should end."""
        with self._changed:
            while self._pauses or not (self._live or self._cancelled or self._stopping):
                self._parked = True
                self._changed.notify_all()
                self._changed.wait()
            self._parked = False
            if self._stopping_hard or (self._stopping and not self._live):
                return False
            arrivals, cancelled, self._arrivals, self._cancelled = self._arrivals, self._cancelled, [], []
        for group in arrivals:
            self._admit(group)
        for request in cancelled:
            self._engine.cancel(request.id)
        return True

    def _admit(self, group: Group) -> None:
        """Give the engine a prompt's requests, or fail them if they can never fit in memory."""
        try:
            self._engine._current_backend().check(group[0])
        except ValueError as error:
            for request in group:
                request.fail(error)
            self._publish(group)
        else:
            self._engine._enqueue(group)

    def _publish(self, requests: list[Request]) -> None:
        """Deliver an output for each request that has ended and each streamed token, unless cancelled."""

        def is_wanted(request: Request) -> bool:
            live, streaming = self._live.get(request.name, (None, False))
            return live is request and (streaming or bool(request.finish_reason))

        with self._changed:
            for output in outputs_of(list(filter(is_wanted, requests))):
                streaming = self._live[output.request_id][1]
                if output.finish_reason:
                    del self._live[output.request_id]
                if streaming or output.finish_reason:
                    self._deliver(output)
                    self._changed.notify_all()

    def _deliver(self, output: Output) -> None:
        """Pass the output to its request's handler, or else queue it for `get_result`."""
        name = output.request_id
        if name not in self._handlers:
            self._results.setdefault(name, deque()).append(output)
            return
        callback, loop = self._handlers.pop(name) if output.is_finished() else self._handlers[name]
        with contextlib.suppress(RuntimeError):  # its loop has closed, so nobody is listening
            loop.call_soon_threadsafe(callback, output)

    def _end(self, failure: Any) -> None:
        """Every request that is left fails, the memory goes back, and every waiter wakes."""
        with self._changed:
            try:
                left = [request for request, _ in self._live.values()]
                for request in left:
                    request.fail(failure)
                self._publish(left)
                self._engine.close()  # which bars only its public methods, so the manager can start again
            finally:
                self._running, self._stopping, self._arrivals, self._cancelled = False, True, [], []
                self._changed.notify_all()

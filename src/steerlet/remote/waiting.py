"""Requests run on threads of their own, and whoever waits for them can give up at any moment.

A server that is down may refuse a connection, or leave it hanging for minutes. Neither may delay a stop. So these
threads are daemons: Python would wait for those of a `ThreadPoolExecutor` before it exits.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
_SECONDS_BETWEEN_POLLS = 0.25

_poll: ContextVar[Callable[[], None]] = ContextVar("poll", default=lambda: None)


@contextmanager
def polling(poll: Callable[[], None]) -> Iterator[None]:
    """A context in which a waiting `results_of` calls `poll` a few times a second. `poll` raises to end the wait."""
    token = _poll.set(poll)
    try:
        yield
    finally:
        _poll.reset(token)


def results_of(futures: Sequence[Future[T]]) -> list[T]:
    """The results of all the futures, once they are done. The first that fails raises its error at once."""
    while True:
        done, pending = wait(futures, _SECONDS_BETWEEN_POLLS, return_when="FIRST_EXCEPTION")
        for future in done:
            future.result()  # It raises what the call raised.
        if not pending:
            return [future.result() for future in futures]
        poll = _poll.get()
        poll()


class Workers:
    """Up to `most` threads, which take calls in the order they came. A thread ends when no call is left."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._running = 0
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Queue a call, and start a thread if there is room for another."""
        future: Future[T] = Future()
        with self._lock:
            self._calls.append((future, partial(function, *arguments)))
            if self._running < self._most:
                self._running += 1
                threading.Thread(target=self._work, name="server", daemon=True).start()
        return future

    def drop_queued(self) -> None:
        """Forget the calls that have not begun. Their futures never finish, so no one may wait for them."""
        with self._lock:
            self._calls.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._running -= 1
                    return
                future, call = self._calls.popleft()
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

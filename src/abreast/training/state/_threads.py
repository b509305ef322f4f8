"""The threads that keep every core busy. Compiled calls from different threads run side by side."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

from abreast.programs import THREAD_SETTINGS, count_cores
from abreast.trees import PyTree

T = TypeVar("T")


def in_callers_settings() -> Callable[[Callable[[], T]], T]:
    """A function that makes calls, on any thread, under the JAX settings that hold here and now."""
    values = [(setting, setting.value) for setting in THREAD_SETTINGS]
    variables = contextvars.copy_context()

    def call(work: Callable[[], T]) -> T:
        with contextlib.ExitStack() as stack:
            for setting, value in values:
                if setting.value != value:
                    stack.enter_context(setting(value))
            return variables.copy().run(work)

    return call


class ThreadPool:
    """Takes work in the order given, on one thread a core. `close` drops what has not begun."""

    def __init__(self) -> None:
        self.count = count_cores()
        self._pool = ThreadPoolExecutor(self.count, "abreast")
        self._in_settings = in_callers_settings()
        self._held, self._freed = 0, threading.Condition()

    def start(self, work: Callable[[], T]) -> Future[T]:
        return self._pool.submit(self._in_settings, work)

    def compute(
        self, work: Callable[[], PyTree], scratch: int, budget: float, after: Future[PyTree] | None
    ) -> Future[PyTree]:
        """Starts `work` once `after` is done, and `budget` has room for its bytes of `scratch`."""

        def in_turn() -> PyTree:
            if after is not None:
                after.result()  # it came earlier in the queue, so it has a thread
            with self._room_for(scratch, budget):
                return jax.block_until_ready(work())

        return self.start(in_turn)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def _room_for(self, scratch: int, budget: float) -> Iterator[None]:
        with self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + scratch <= budget)
            self._held += scratch
        try:
            yield
        finally:
            with self._freed:
                self._held -= scratch
                self._freed.notify_all()

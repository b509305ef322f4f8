"""Holding back Ctrl-C and SIGTERM until a run has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NoReturn

_CHILD_ENDED: signal.Signals | None = getattr(signal, "SIGCHLD", None)  # Windows has none


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives a list, in which the first signal is noted. A second acts at once."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    previous = {n: h for n, h in handlers.items() if h is not None and h != signal.SIG_IGN}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def defer(number: int, frame: FrameType | None) -> None:
        received.append(number)
        restore()
        # A signal to the whole job ends a loader's workers too. PyTorch then raises an error from
        # its handler for SIGCHLD, wherever the main thread is, such as in the save.
        if _CHILD_ENDED and callable(handler := signal.getsignal(_CHILD_ENDED)):
            previous[_CHILD_ENDED] = handler
            signal.signal(_CHILD_ENDED, lambda *_: None)

    for number in previous:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()


def end_as_signalled(received: Sequence[int], message: str) -> NoReturn:
    """Ends the run as the signal would have; a host that got none ends as for SIGTERM."""
    if signal.SIGINT in received:
        raise KeyboardInterrupt(message)
    if callable(handler := signal.getsignal(signal.SIGTERM)):
        handler(signal.SIGTERM, None)
    raise SystemExit(128 + signal.SIGTERM)

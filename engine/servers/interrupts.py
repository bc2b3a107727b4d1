"""Holds SIGINT and SIGTERM back, so that neither can strand a program that llmtop started, or tear its last records."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)

held_back: list[int] = []


def treat_hangup_as_termination() -> None:
    """Have a closed terminal end llmtop as SIGTERM does. Under nohup, SIGHUP stays ignored."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return
    terminals = [descriptor for descriptor in (0, 1, 2) if os.isatty(descriptor)]

    def hang_up(number: int, _frame: object) -> None:
        """The shell and the system each send a SIGHUP, and the second must not cut the orderly end short."""
        signal.signal(number, lambda _number, _frame: None)
        for descriptor in terminals:
            if not os.isatty(descriptor):  # Every write to it would fail.
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGHUP, hang_up)


def note(number: int, _frame: object) -> None:
    held_back.append(number)


def hold() -> None:
    """From now on only note these signals. A blocked signal would stay blocked in the program, so they are caught."""
    for number in SIGNALS:
        signal.signal(number, note)


def release() -> None:
    """Have these signals raise KeyboardInterrupt again, and forget those that were noted."""
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler)
    held_back.clear()


@contextmanager
def allowed() -> Iterator[None]:
    """Let these signals interrupt a block, and hold them back after it.

    Where they are not held back, as in the Python API, the handlers are somebody else's and are left alone.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not note:
        yield
        return
    try:
        release()
        yield
    finally:
        hold()


@contextmanager
def deferred() -> Iterator[None]:
    """Deliver these signals only at the end of a block, to whatever handlers they have.

    An interrupt inside `Popen` loses the process that it has just started. So a program is started in such a block,
    which also arranges for its end.
    """
    if threading.current_thread() is not threading.main_thread():  # Python runs handlers in the main thread alone.
        yield
        return
    arrived: list[int] = []
    handlers = {number: signal.getsignal(number) for number in SIGNALS if callable(signal.getsignal(number))}
    try:
        for number in handlers:
            signal.signal(number, lambda number, _frame: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for arrival in arrived:
            signal.raise_signal(arrival)

"""Holds SIGINT and SIGTERM back, so that neither can strand a program that llmtop started, or tear its last records."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)

held_back: list[int] = []


def hold() -> None:
    """From now on only note these signals. A blocked signal would stay blocked in the program, so they are caught."""
    for number in SIGNALS:
        signal.signal(number, lambda arrived, _: held_back.append(arrived))


def release() -> None:
    """Have these signals raise KeyboardInterrupt again, and forget those that were noted."""
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler)
    held_back.clear()


@contextmanager
def allowed() -> Iterator[None]:
    """Let these signals interrupt a block, and hold them back after it."""
    try:
        release()
        yield
    finally:
        hold()

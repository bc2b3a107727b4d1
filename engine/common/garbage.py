"""Keeps Python's garbage collector from slowing a start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

NEW_OBJECTS_BETWEEN_COLLECTIONS = 200_000
ALL_BUT_THE_OLDEST = 1  # generations


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Use this while importing and loading, which make many objects and little garbage.

    The new objects are collected once at the end, so that this work does not land in a timed step later.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(NEW_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
        gc.collect(ALL_BUT_THE_OLDEST)
    finally:
        gc.set_threshold(*thresholds)

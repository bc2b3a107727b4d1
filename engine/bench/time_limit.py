"""Limits the whole time of a blocking request. An HTTP client limits only the wait for each next byte."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float, request: Callable[[], T]) -> T:
    """Give a request's result, or raise a TimeoutError. One that never ends does not keep llmtop from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(seconds)

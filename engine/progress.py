"""How slow work tells of its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # what is being done, how much is done, of how much (0 if unknown)


def silent(_what: str, _done: int, _total: int) -> None:
    """For callers who do not listen."""

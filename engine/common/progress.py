"""How slow work tells of its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # what is being done, how much is done, of how much (0 if unknown)


class ByteCount(int):
    """A total that counts bytes. Given to a `Progress`, it is shown as a size, such as "1.20 GB of 4.92 GB"."""


def silent(_what: str, _done: int, _total: int) -> None:
    """For callers who do not listen."""

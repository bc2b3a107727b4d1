"""Makes the words of findings and notes agree with their numbers."""


def counted(count: float, singular: str, plural: str = "") -> str:
    """Write a count with the words that follow it, as in "1 thread" and "8 threads", or "1 pass was"."""
    number = f"{count:g}" if isinstance(count, float) else f"{count:,}"
    words = singular if number == "1" else plural or f"{singular}s"
    return f"{number} {words}"


def in_seconds(seconds: float) -> str:
    """Give a time with about three digits, such as "0.42 s" or "214 s"."""
    return f"{seconds:,.{2 if seconds < 1 else 1 if seconds < 100 else 0}f} s"

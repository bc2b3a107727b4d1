"""Figures and foreign text as they are shown to people."""

from functools import lru_cache

MISSING = "n/a"
VARIATION_SELECTORS = dict.fromkeys(range(0xFE00, 0xFE10))  # terminals disagree on the width that they give
VISIBLE_SPACES = str.maketrans({" ": "·", "\n": "↵", "\t": "→"})


def printable(text: str) -> str:
    """Make one line that cannot move the cursor, by spelling out control and invisible characters."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return text.translate(VARIATION_SELECTORS)


@lru_cache(maxsize=4096)
def token_text(text: str) -> str:
    """Show a token so that its spaces and line breaks can be seen, and an empty one too."""
    return printable(text.translate(VISIBLE_SPACES)) or "∅"


def number(value: float | None, decimals: int = 1, unit: str = "") -> str:
    if value is None:
        return MISSING
    digits = f"{value:,.{decimals}f}"
    return f"{digits} {unit}" if unit else digits


def figure(value: float | None, unit: str = "") -> str:
    """Write a value with about three significant digits."""
    magnitude = abs(value or 0)
    if 0 < magnitude < 0.1:
        decimals = 3
    elif magnitude < 9.995:  # The bounds are where rounding would add a digit.
        decimals = 2
    elif magnitude < 99.95:
        decimals = 1
    else:
        decimals = 0
    return number(value, decimals, unit)


def percent(share: float | None, decimals: int = 0, sign: str = "") -> str:
    return MISSING if share is None else f"{share:{sign}z.{decimals}%}"


def scaled(value: float | None, unit: str, prefixes: tuple[str, ...] = ("", "k", "M", "G", "T")) -> str:
    """Write a value with the prefix that brings it below a thousand."""
    if value is None:
        return MISSING
    power = 0
    while power < len(prefixes) - 1 and abs(value) >= 999.5 * 1000**power:
        power += 1
    digits = figure(value / 1000**power) if power or value != int(value) else str(int(value))
    return f"{digits} {prefixes[power]}{unit}".strip()


def size(count: float | None) -> str:
    """Write a number of bytes."""
    return scaled(count, "B")


def megabytes(mb: float | None) -> str:
    return size(None if mb is None else mb * 1e6)


def parameters(count: int) -> str:
    return scaled(count, "", ("", "K", "M", "B", "T")).replace(" ", "")

"""Figures and foreign text as they are shown to people."""

from functools import lru_cache

MISSING = "n/a"
VARIATION_SELECTORS = dict.fromkeys(range(0xFE00, 0xFE10))  # terminals disagree on the width that they give
VISIBLE_SPACES = str.maketrans({" ": "·", "\n": "↵", "\t": "→"})


def printable(text: str) -> str:
    """One line that cannot move the cursor: control and invisible characters are spelled out."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return text.translate(VARIATION_SELECTORS)


@lru_cache(maxsize=4096)
def token_text(text: str) -> str:
    return printable(text.translate(VISIBLE_SPACES)) or "∅"


def number(value: float | None, decimals: int = 1, unit: str = "") -> str:
    return MISSING if value is None else f"{value:,.{decimals}f}{unit and ' '}{unit}"


def figure(value: float | None, unit: str = "") -> str:
    """About three significant digits."""
    size = abs(value or 0)
    decimals = sum(size < limit for limit in (99.95, 9.995, 0.1)) if size else 2
    return number(value, decimals, unit)


def percent(share: float | None, decimals: int = 0, sign: str = "") -> str:
    return MISSING if share is None else f"{share:{sign}z.{decimals}%}"


def scaled(value: float | None, unit: str, prefixes: tuple[str, ...] = ("", "k", "M", "G", "T")) -> str:
    if value is None:
        return MISSING
    power = sum(abs(value) >= 999.5 * 1000**step for step in range(len(prefixes) - 1))
    digits = figure(value / 1000**power) if power or value != int(value) else str(int(value))
    return f"{digits} {prefixes[power]}{unit}".strip()


def size(count: float | None) -> str:
    return scaled(count, "B")


def megabytes(mb: float | None) -> str:
    return size(None if mb is None else mb * 1e6)


def parameters(count: int) -> str:
    return scaled(count, "", ("", "K", "M", "B", "T")).replace(" ", "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

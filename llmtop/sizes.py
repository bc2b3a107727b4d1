"""Sizes as people write them: counts of tokens such as 8k, and amounts of memory such as 16GiB."""

import re

from llmtop.engine.common.errors import InputError

# Contexts come in powers of two, so a model of "128k" holds 131,072 tokens.
TOKEN_UNITS = {"k": 1 << 10, "m": 1 << 20}
TOKEN_COUNT = re.compile(r"\s*(\d{1,9}(?:\.\d{1,3})?)([km])\s*", re.IGNORECASE)
PLAIN_COUNT = re.compile(r"\d{1,9}", re.ASCII)
MEMORY_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
MEMORY_AMOUNT = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([kmgt])(i?)b?", re.IGNORECASE | re.ASCII)


def expand_size(given: object) -> object:
    """Turn a size such as "8k", "1.5K" or "512" into its number. Anything else is left for the caller to check."""
    if isinstance(given, str) and PLAIN_COUNT.fullmatch(given):
        return int(given)
    match = TOKEN_COUNT.fullmatch(given) if isinstance(given, str) else None
    if match is None:
        return given
    number, unit = match.groups()
    return round(float(number) * TOKEN_UNITS[unit.lower()])


def memory_bytes(given: int | str) -> int:
    """Give the bytes of an amount. G and GB are 10⁹ bytes, as in all that llmtop prints, and GiB is 2³⁰.

    Text needs a unit, because "8" is far likelier to mean gigabytes than bytes.
    """
    count = 0
    if type(given) is int:
        count = given
    elif isinstance(given, str) and (match := MEMORY_AMOUNT.fullmatch(given.strip())):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        count = round(float(number) * base ** MEMORY_POWERS[prefix.lower()])
    if count <= 0:
        raise InputError(f"{given!r} is no amount of memory. Give one with its unit, such as 8G, 16GiB or 500M.")
    return count

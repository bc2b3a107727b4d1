"""Amounts of memory as people write them, such as 8G or 16GiB."""

import re

from engine.errors import InputError

POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
AMOUNT = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([kmgt])(i?)b?", re.IGNORECASE | re.ASCII)


def memory_bytes(given: int | str) -> int:
    """Give the bytes of an amount. G and GB are 10⁹ bytes, as in all that llmtop prints, and GiB is 2³⁰.

    Text needs a unit, because "8" is far likelier to mean gigabytes than bytes.
    """
    count = 0
    if type(given) is int:
        count = given
    elif isinstance(given, str) and (match := AMOUNT.fullmatch(given.strip())):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        count = round(float(number) * base ** POWERS[prefix.lower()])
    if count <= 0:
        raise InputError(f"{given!r} is no amount of memory. Give one with its unit, such as 8G, 16GiB or 500M.")
    return count

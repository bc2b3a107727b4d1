"""Counts of tokens as people write them, such as 8k."""

import re

# Contexts come in powers of two, so a model of "128k" holds 131,072 tokens.
UNITS = {"k": 1 << 10, "m": 1 << 20}
SIZE = re.compile(r"\s*(\d{1,9}(?:\.\d{1,3})?)([km])\s*", re.IGNORECASE)


def expand_size(given: object) -> object:
    """Turn a size such as "8k" or "1.5K" into its number. Anything else is given back, for the caller to check."""
    match = SIZE.fullmatch(given) if isinstance(given, str) else None
    if match is None:
        return given
    number, unit = match.groups()
    return round(float(number) * UNITS[unit.lower()])

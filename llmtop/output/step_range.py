"""The range of steps that an export covers, as --steps gives it."""

import re
from typing import NamedTuple

from llmtop.engine.common.errors import InputError

# The other formats hold figures of whole runs and requests, such as TTFT, which a cut through one would falsify.
FORMATS_WITH_STEPS = ("trace", "flamegraph", "csv")
RANGE = re.compile(r"(?P<first>[0-9]{1,12})(?P<dash>-(?P<last>[0-9]{1,12})?)?")


class StepRange(NamedTuple):
    """Measured steps count from 1, and both ends belong to the range."""

    first: int
    last: int | None  # None stands for the end.


def parse_step_range(text: str, form: str) -> StepRange:
    """Read `A-B`, `A-` or `A`, for an export in the format `form`."""
    if form not in FORMATS_WITH_STEPS:
        raise InputError("--steps is for a trace, a flame graph or a CSV. Add -o NAME.trace.json, or leave it out.")
    if match := RANGE.fullmatch(text):
        first = int(match["first"])
        last = int(match["last"]) if match["last"] else None
        if not match["dash"]:
            last = first
        if first >= 1 and (last is None or last >= first):
            return StepRange(first, last)
    raise InputError(f"{text!r} is no range of steps. Count from 1, as in 101-200, or 101- for all the rest.")

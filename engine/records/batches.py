"""The quick way to decode steps: their stage times are cut out of their JSON, and parsed for many steps at once.

It takes only steps that are whole and laid out as llmtop writes them. It leaves all else to the reader, which says what
is wrong with it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from llmtop.engine.records.numbers import parse_lists
from llmtop.engine.records.steps import Step, compact

BATCH_RECORDS = 48  # enough to spread the cost of numpy's calls, and so few that the arrays stay in the cache
LARGE_BLOCK_BYTES = 16 << 20
TIMES_KEY = b'"stage_ns":['
# This mark takes the list's place. It reaches `Step.stage_ns` only if the list was the step's own, not a nested one.
MARK = "cut out"
MARKED_KEY = b'"stage_ns":"%s"' % MARK.encode()
MARKED = np.empty(0, np.int32)


def accept_mark(_kind: type, value: Any) -> np.ndarray:
    """Decode the mark that stands for a step's stage times."""
    if value != MARK:
        raise ValueError("These are not the stage times that were cut out")
    return MARKED


decode_marked_step = msgspec.json.Decoder(Step, dec_hook=accept_mark, strict=False).decode


def split_step(text: bytes) -> tuple[Step, bytes] | None:
    """Decode a step but for its stage times, and give their text beside it. Any other record gives None."""
    key = text.find(TIMES_KEY)
    end = text.find(b"]", key)
    if key < 0 or end < 0:
        return None
    try:
        step = decode_marked_step(text[:key] + MARKED_KEY + text[end + 1 :])
    except (ValueError, OverflowError, RecursionError):
        return None
    return (step, text[key + len(TIMES_KEY) : end]) if step.stage_ns is MARKED else None


def decode_batch(texts: Sequence[bytes]) -> list[Step | None]:
    """Give the step of each text, or None where the reader must decode it."""
    splits = [split_step(text) for text in texts]
    traced = [split for split in splits if split]
    parsed = parse_lists([times for _, times in traced])
    if parsed is None:
        return [None] * len(texts)
    numbers, ends = parsed
    numbers = compact(numbers)
    is_compact = numbers.dtype == np.int32
    start = 0
    for (step, _), end in zip(traced, ends, strict=True):
        # One very slow stage must not double the memory of the other steps.
        step.stage_ns = numbers[start:end] if is_compact else compact(numbers[start:end].copy())
        start = end
    return [split[0] if split else None for split in splits]


def keep_freed_memory() -> None:
    """Make glibc keep a batch's arrays for the next batch. Fetching their pages anew takes longer than the parsing.

    glibc returns freed memory to the system beyond twice the largest block that it has seen freed (see
    M_MMAP_THRESHOLD in `man mallopt`). This block is never touched, so it takes no memory.
    """
    np.empty(LARGE_BLOCK_BYTES, np.uint8)


def with_steps(texts: Iterable[bytes]) -> Iterator[tuple[bytes, Step | None]]:
    """Give each record's text with its step, or with None where the reader must decode it."""
    keep_freed_memory()
    remaining = iter(texts)
    while batch := list(islice(remaining, BATCH_RECORDS)):
        yield from zip(batch, decode_batch(batch), strict=True)

"""What a longer context costs in memory and in speed, counted from a model's shapes."""

from bisect import bisect_right
from collections.abc import Iterable

from msgspec import Struct

from llmtop.engine.common.settings import MAX_CONTEXT
from llmtop.engine.model.footprint import Footprint
from llmtop.engine.records.descriptions import Peaks

USUAL_LENGTHS = (1 << 10, 4 << 10, 8 << 10, 32 << 10, 128 << 10)


class ContextCost(Struct, frozen=True, kw_only=True):
    """The cost of one length of context."""

    context: int  # in tokens
    state_bytes: int  # of KV cache and recurrent state, as llama.cpp keeps them
    needed_bytes: int  # the state and the weights
    fits: bool
    bytes_read: int  # of weights and state, by a token at the end of the context
    ceiling_tok_s: float | None  # the measured bandwidth ÷ `bytes_read`
    past_trained_context: bool


def ceiling(peaks: Peaks | None, bytes_read: int) -> float | None:
    """Give the tokens a second at which reading these bytes for each would take all the time."""
    return peaks.gb_s * 1e9 / bytes_read if peaks and bytes_read else None


def lengths_to_show(trained_contexts: Iterable[int | None]) -> list[int]:
    """Give the usual lengths that any of these models was trained for, and the longest such length."""
    longest = max(trained or USUAL_LENGTHS[-1] for trained in trained_contexts)
    shorter = [length for length in USUAL_LENGTHS if length < longest]
    return [*shorter, longest]


def largest_context(sizes: Footprint, room_bytes: int, trained_context: int | None) -> int:
    """Give the most tokens whose state fits in `room_bytes`, up to the trained context. It is 0 if none does.

    Sliding windows stop growing once they are full, so the answer takes a search and not a division.
    """
    lengths = range(1, min(trained_context or MAX_CONTEXT, MAX_CONTEXT) + 1)
    return bisect_right(lengths, room_bytes, key=sizes.state_at)

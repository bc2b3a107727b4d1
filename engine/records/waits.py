"""The ledger's entries: where the time of a request went, and why its prompt was not in the cache."""

from typing import Literal

from msgspec import Struct

from llmtop.engine.records.stages import Count

PARTS = ("load", "queue", "reread", "prefill", "stalled", "decode", "unseen")  # in the order in which a request waits
LONG_STALL_NS = 500_000_000  # A reader notices such a pause in a stream.
Cause = Literal["volatile", "reordered", "edited", "rewritten", "evicted", "no_rollback"]


class Booked(Struct, omit_defaults=True, kw_only=True, gc=False):
    """The nanoseconds of one request that were seen in passes or in polls. The rest of its time is queue or unseen."""

    prompt_ns: Count = 0  # in which its own prompt was computed
    stalled_ns: Count = 0  # in which it had a slot, and waited for another request's prompt
    decode_ns: Count = 0
    long_stall_ns: Count = 0  # the part of `stalled_ns` that came in pauses which a reader notices


class Miss(Struct, frozen=True, kw_only=True, gc=False):
    """Prompt tokens that the server computed although it had computed them before."""

    cause: Cause | None  # None if the prompt's tokens could not be seen
    position: Count  # of the first token that differs from the earlier prompt, counted from 0
    message: Count | None = None  # the chat message that holds that token, counted from 0
    reread_tokens: Count


class Repeat(Struct, frozen=True, array_like=True, gc=False):
    """A stretch of a prompt that stood in an earlier request's prompt or answer."""

    request: Count
    source: Count  # the position of its first token there
    start: Count  # and here
    tokens: Count

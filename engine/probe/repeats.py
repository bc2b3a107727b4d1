"""Finds the stretches of earlier conversations that a prompt repeats, from the hashes of their tokens.

Each hash stands for the `WINDOW` tokens that end at its position. They stay in memory, and reach no record.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from llmtop.engine.records.waits import Repeat

WINDOW = 8  # as in c/prompts.c
STRIDE = 8  # Only every so many hashes are indexed, so a stretch is surely found from WINDOW + STRIDE tokens.
PREFIX_STRIDE = 32
SHORTEST_REPEAT = WINDOW + STRIDE
FIRST_COMPARISON = 64  # hashes; each further comparison takes twice as many
MOST_TOKENS = 2_000_000  # that are remembered, which takes about 40 MB
MOST_CONVERSATIONS = 20_000
UNKNOWN_HASH = 0


@dataclass(eq=False)
class Conversation:
    """The prompt and the answer of one request."""

    request: int
    hashes: np.ndarray
    prompt_tokens: int
    ended_ns: int
    text: bytes = b""  # of the prompt, only with --show-prompts


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Count the hashes at the start that are equal, in a time that grows with the result.

    The second may lack a few, where its cache was entered in the middle. Those count as equal.
    """
    limit = min(len(first), len(second))
    length = 0
    size = FIRST_COMPARISON
    while length < limit:
        end = min(limit, length + size)
        differs = (first[length:end] != second[length:end]) & (second[length:end] != UNKNOWN_HASH)
        if differs.any():
            return length + int(differs.argmax())
        length = end
        size *= 2
    return limit


def prefix_keys(hashes: np.ndarray) -> list[int]:
    """Give a number for each of the prefixes whose lengths are multiples of the stride."""
    weighted = hashes.astype(np.uint64) * np.arange(1, len(hashes) + 1, dtype=np.uint64)
    keys: list[int] = weighted.cumsum()[PREFIX_STRIDE - 1 :: PREFIX_STRIDE].tolist()
    return keys


def repeats_after(start: int, prompt: np.ndarray, earlier: Conversation) -> list[Repeat]:
    """List the stretches of a prompt, from a position on, that stand anywhere in one earlier conversation."""
    known = earlier.hashes
    indexed = known[::STRIDE].tolist()
    # Of equal windows, the first one after the common start is the likeliest to begin a long stretch.
    order = sorted(range(len(indexed)), key=lambda place: (place * STRIDE < start, place), reverse=True)
    places = {indexed[place]: place * STRIDE for place in order}
    places.pop(UNKNOWN_HASH, None)
    hashes = prompt.tolist()

    def stretch_through(position: int, floor: int) -> Repeat:
        source = places[hashes[position]]
        before = common_length(prompt[floor:position][::-1], known[:source][::-1])
        before = min(before + WINDOW - 1, position - floor, source)
        tokens = before + common_length(prompt[position:], known[source:])
        return Repeat(earlier.request, source - before, position - before, tokens)

    repeats = []
    floor = position = start
    while position < len(hashes):
        if hashes[position] in places:
            nearby = range(position, min(len(hashes), position + 2 * STRIDE))
            found = (stretch_through(each, floor) for each in nearby if hashes[each] in places)
            longest = max(found, key=lambda repeat: repeat.tokens)
            if longest.tokens >= SHORTEST_REPEAT:
                repeats.append(longest)
                floor = position = longest.start + longest.tokens
                continue
        position += 1
    return repeats


class Conversations:
    """The latest conversations of one model. Looking a prompt up takes no longer if there are many."""

    def __init__(self) -> None:
        self.by_request: dict[int, Conversation] = {}  # the oldest first
        self.by_prefix: dict[int, Conversation] = {}  # the latest that has it
        self.by_window: dict[int, Conversation] = {}  # likewise
        self.tokens = 0

    def add(self, conversation: Conversation) -> None:
        """Remember a conversation in place of its request's earlier state, and forget the oldest if need be."""
        self.forget(conversation.request)
        self.by_request[conversation.request] = conversation
        self.by_prefix.update(dict.fromkeys(prefix_keys(conversation.hashes), conversation))
        self.by_window.update(dict.fromkeys(conversation.hashes[::STRIDE].tolist(), conversation))
        self.by_window.pop(UNKNOWN_HASH, None)
        self.tokens += len(conversation.hashes)
        while self.tokens > MOST_TOKENS or len(self.by_request) > MOST_CONVERSATIONS:
            self.forget(next(iter(self.by_request)))

    def forget(self, request: int) -> None:
        conversation = self.by_request.pop(request, None)
        if conversation is None:
            return
        self.tokens -= len(conversation.hashes)
        for index, keys in (
            (self.by_prefix, prefix_keys(conversation.hashes)),
            (self.by_window, conversation.hashes[::STRIDE].tolist()),
        ):
            for key in keys:
                if index.get(key) is conversation:
                    del index[key]

    def with_longest_prefix(self, prompt: np.ndarray) -> Conversation | None:
        """Find the conversation whose start is most like a prompt's."""
        return next((self.by_prefix[key] for key in reversed(prefix_keys(prompt)) if key in self.by_prefix), None)

    def with_most_of(self, hashes: np.ndarray, count: int) -> list[Conversation]:
        """Find the conversations that hold most of some windows."""
        votes = Counter(filter(None, map(self.by_window.get, hashes.tolist())))
        return [conversation for conversation, _ in votes.most_common(count)]

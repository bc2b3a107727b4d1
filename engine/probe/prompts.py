"""Gives each request its tokenized prompt, and from that its arrival and what it missed in the cache."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llmtop.engine.probe.misses import LEAST_REREAD_TOKENS, Likeness, compare
from llmtop.engine.probe.records import NO_HASHES, Prompt
from llmtop.engine.probe.repeats import UNKNOWN_HASH, WINDOW, Conversation, Conversations
from llmtop.engine.records.requests import Request
from llmtop.engine.records.waits import Cause, Miss, Repeat
from llmtop.engine.stream.messages import Difference

MOST_WAITING_PROMPTS = 4096
MOST_WAITING_TOKENS = 4_000_000
MOST_REPEATS = 64  # in a record
MOST_TEXTS = 32  # that --show-prompts keeps
BYTES_BEFORE = 20  # a difference, that are shown
BYTES_AFTER = 48
# A server that has room takes a request up within this time, even if it must first save or restore a cache.
LONGEST_ADMISSION_NS = 2_000_000_000


class Arrivals:
    """The texts that one process has tokenized, and that no request has claimed.

    Some never are: /tokenize calls the same function, and so does the server for texts of its own.
    """

    def __init__(self) -> None:
        self.prompts: deque[Prompt] = deque()
        self.tokens = 0

    def add(self, prompt: Prompt) -> None:
        self.prompts.append(prompt)
        self.tokens += len(prompt.hashes) + len(prompt.text)
        while len(self.prompts) > MOST_WAITING_PROMPTS or self.tokens > MOST_WAITING_TOKENS:
            self.remove(self.prompts[0])

    def remove(self, prompt: Prompt) -> None:
        self.prompts.remove(prompt)
        self.tokens -= len(prompt.hashes) + len(prompt.text)


@dataclass
class Trail:
    """What the batches have shown of one request's tokens."""

    started: int  # its first batch, by the probe's clock
    had_room_at: int  # the last time before that at which no request can have been waiting
    slot_held: int | None  # the request that its slot served before
    check: tuple[int, int] | None = None  # a position in its prompt, and the hash there
    pieces: list[np.ndarray] | None = None  # of its prompt's hashes, in a program whose tokenizer cannot be seen
    prompt: Prompt | None = None
    is_settled: bool = False
    answer: dict[int, int] = field(default_factory=dict)  # hashes by position

    def note_prompt(self, position: int, hashes: np.ndarray) -> None:
        """Keep a hash by which to recognise the prompt. Those at a span's start may cover another prompt's tokens.

        The furthest one counts. A batch that failed is tried again in parts, down to a token that begins every prompt.
        """
        if self.pieces is not None:
            self.pieces.append(hashes)
        if (len(hashes) >= WINDOW or (position == 0 and len(hashes))) and hashes[-1] != UNKNOWN_HASH:
            check = position + len(hashes) - 1, int(hashes[-1])
            self.check = max(check, self.check or check)

    def fits(self, prompt: Prompt, tokens: int, *, is_whole: bool) -> bool:
        """Tell whether a text can be the prompt, of which so many tokens have been seen."""
        length = len(prompt.hashes)
        if prompt.arrival > self.started or (length != tokens if is_whole else length < tokens):
            return False
        if self.check is None:
            return is_whole
        position, value = self.check
        return position < length and bool(prompt.hashes[position] == value)


class CacheKind(NamedTuple):
    """What decides whether a server can go back to a prefix."""

    rolls_back: bool = True  # A hybrid or windowed model cannot, except to a checkpoint.
    keeps_idle_conversations: bool = True
    serves_prefixes: bool = True  # An embedding is made of all its input, however much of that was read before.


def words_around(earlier: bytes, now: bytes) -> tuple[str, str]:
    """Give each of two texts around the first place at which they differ."""
    length = min(len(earlier), len(now))
    differs = np.frombuffer(earlier, np.uint8, length) != np.frombuffer(now, np.uint8, length)
    place = int(differs.argmax()) if differs.any() else length
    shown = slice(max(0, place - BYTES_BEFORE), place + BYTES_AFTER)
    return earlier[shown].decode(errors="ignore"), now[shown].decode(errors="ignore")


class PromptMatcher:
    """Knows the prompts and the answers of one model."""

    def __init__(self, arrivals: Arrivals, origin_ns: int, cache: CacheKind) -> None:
        self.arrivals = arrivals
        self.origin_ns = origin_ns
        self.cache = cache
        self.conversations = Conversations()
        self.with_text: deque[Conversation] = deque()
        self.differences: list[Difference] = []  # that have not been shown

    def settle(self, request: Request, trail: Trail, *, is_whole: bool) -> None:
        """Find a request's prompt, once all of it has been computed or the request has ended."""
        if trail.pieces is not None:
            self.piece_together(request, trail, trail.pieces)
            return
        fitting = [
            prompt
            for prompt in self.arrivals.prompts
            if trail.fits(prompt, request.prompt_tokens or 0, is_whole=is_whole)
        ]
        trail.is_settled = is_whole or bool(fitting)
        if not fitting:
            return
        # Equal prompts are served in their order. An older text is no request's, but its tokens are right.
        waiting = [prompt for prompt in fitting if prompt.arrival >= trail.had_room_at - LONGEST_ADMISSION_NS]
        trail.prompt = waiting[0] if waiting else fitting[-1]
        self.arrivals.remove(trail.prompt)
        request.unread_tokens = len(trail.prompt.hashes) - (request.prompt_tokens or 0)
        if len(trail.prompt.message_ends) > 1:
            request.first_message_tokens = int(trail.prompt.message_ends[0]) + 1
        if waiting and trail.prompt.arrival >= self.origin_ns:
            request.started_ns = request.arrived_ns
            request.arrived_ns = trail.prompt.arrival - self.origin_ns
        self.judge(request, trail, trail.prompt)

    def piece_together(self, request: Request, trail: Trail, pieces: list[np.ndarray]) -> None:
        """Make a prompt of what its slot held and of what was computed, as for Ollama before 0.30."""
        trail.is_settled = True
        cached = request.cached_tokens or 0
        held = self.conversations.by_request.get(-1 if trail.slot_held is None else trail.slot_held)
        start = held.hashes[:cached] if held else NO_HASHES
        if len(start) < cached:  # These hashes match no other conversation.
            start = np.random.default_rng().integers(1, 1 << 32, cached, np.uint32)
        hashes = np.concatenate([start, *pieces])
        if len(hashes) == request.prompt_tokens and hashes[cached:].any():
            trail.prompt = Prompt(trail.started, hashes, message_ends=NO_HASHES)
            self.judge(request, trail, trail.prompt)

    def judge(self, request: Request, trail: Trail, prompt: Prompt) -> None:
        """Note what a prompt repeats, and why the server computed that again."""
        cached = request.cached_tokens or 0
        longest, changed = compare(prompt.hashes, cached, self.conversations)
        prefix = longest.prefix if longest else 0
        repeats = [Repeat(longest.earlier.request, 0, 0, prefix)] if longest else []
        later = [each for each in changed.later if each.start + each.tokens > prefix] if changed else []
        request.repeats = tuple([*repeats, *later][:MOST_REPEATS])

        computed = request.prompt_tokens or 0
        # The last token is always computed. A conversation that is still being served cannot give its cache away.
        is_in_use = longest is not None and longest.earlier.ended_ns > request.began_ns
        lost = 0 if is_in_use else max(0, min(prefix, computed - 1) - cached)
        moved = changed.tokens_after(max(cached, prefix)) - changed.tokens_after(computed) if changed else 0
        if lost + moved < LEAST_REREAD_TOKENS or not self.cache.serves_prefixes:
            return
        cause = self.cause_of_loss(longest, trail) if longest and lost else None
        position = prefix
        if changed and (moved > lost or (cause == "no_rollback" and changed.forced_a_rollback(moved, lost))):
            cause = changed.change()
            position = max(prefix, changed.prefix)
            if changed.earlier.text and prompt.text:
                self.differences.append(Difference(request.id, *words_around(changed.earlier.text, prompt.text)))
        if trail.pieces is not None and position < cached + WINDOW:  # The first hashes after the cache are unknown.
            position = min(position, cached)
        message = int(np.searchsorted(prompt.message_ends, position)) if len(prompt.message_ends) else None
        request.miss = Miss(cause=cause, position=position, message=message, reread_tokens=lost + moved)

    def cause_of_loss(self, longest: Likeness, trail: Trail) -> Cause:
        """Tell why the server did not use a prefix that it had computed."""
        needs_rollback = longest.prefix < len(longest.earlier.hashes)
        is_in_its_slot = trail.slot_held == longest.earlier.request
        was_at_hand = is_in_its_slot or (needs_rollback and self.cache.keeps_idle_conversations)
        return "no_rollback" if was_at_hand and not self.cache.rolls_back else "evicted"

    def remember(self, request: Request, trail: Trail) -> None:
        """Keep what has been computed of a request, for later prompts to be compared with."""
        if trail.prompt is None:
            return
        computed = request.prompt_tokens or 0
        answer = [
            trail.answer.get(position, UNKNOWN_HASH) for position in range(computed, computed + len(trail.answer))
        ]
        if UNKNOWN_HASH in answer[WINDOW:]:  # A long run of them would match any prompt.
            del answer[answer.index(UNKNOWN_HASH, WINDOW) :]
        hashes = np.concatenate([trail.prompt.hashes[:computed], np.array(answer, np.uint32)])
        conversation = Conversation(request.id, hashes, computed, request.at_ns, trail.prompt.text)
        self.conversations.add(conversation)
        if conversation.text:
            self.with_text.append(conversation)
            if len(self.with_text) > MOST_TEXTS:
                self.with_text.popleft().text = b""

"""Gathers what happened from the start of one batch of tokens until its context's next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from llmtop.engine.probe.graphs import KnownGraph
from llmtop.engine.probe.records import NO_HASHES, Pass, RawSpan, Transfer

MOST_WARM_UP_TOKENS = 2
UNKNOWN_SEQUENCE = -1
UNKNOWN_POSITION = -1
# From a batch's spans, the tokens that each has left, and the size of the next pass, to what it takes from each.
Rule = Callable[[list[RawSpan], list[int], int], list[int]]


class Draw(NamedTuple):
    """One sampled token, without the token."""

    span: int  # its place among the batch's spans
    position: int  # of the row of logits that it came from
    sampler: int  # the same number for a sampler and its clones, and a new one after a reset
    start: int
    end: int
    is_last: bool  # the token ends a generation
    is_first: bool = False  # its sampler was seen to be made ready for a request, and has drawn nothing since


@dataclass
class Batch:
    """One call of llama_decode, and the sampling after it. Where that call cannot be hooked, it is one pass."""

    start: int
    spans: list[RawSpan]
    threads: int
    is_hooked: bool  # if not, its spans are inferred from the graph
    has_new_sampler: bool = False  # one was reset or replaced since the batch before, as for a new request
    end: int | None = None  # None while the call lasts
    passes: list[tuple[Pass, KnownGraph]] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    hashes: np.ndarray = field(default_factory=lambda: NO_HASHES)  # one for each token

    @property
    def tokens(self) -> int:
        return sum(span.tokens for span in self.spans)

    @property
    def last_event(self) -> int:
        """The time at which the last known work on this batch ended."""
        ends = [self.end or self.start]
        if self.draws:
            ends.append(self.draws[-1].end)
        if self.transfers:
            ends.append(self.transfers[-1].end)
        return max(ends)

    @property
    def is_warm_up(self) -> bool:
        """llama.cpp warms a model up, and tries its cache out, with a token or two whose logits nobody reads."""
        is_from_the_start = all(span.position == 0 for span in self.spans)
        return self.is_hooked and not self.draws and self.tokens <= MOST_WARM_UP_TOKENS and is_from_the_start

    def hashes_by_span(self) -> list[np.ndarray]:
        ends = accumulate(span.tokens for span in self.spans)
        return [self.hashes[end - span.tokens : end] for span, end in zip(self.spans, ends, strict=True)]

    def locate(self, row: int) -> tuple[int, int] | None:
        """Give the span and the position of a row. A negative row counts back through those that give logits."""
        if row < 0:
            for place, span in reversed(list(enumerate(self.spans))):
                if -row <= span.outputs:
                    return place, span.position + span.tokens + row
                row += span.outputs
            return None
        ends = accumulate(span.tokens for span in self.spans)
        for place, (span, end) in enumerate(zip(self.spans, ends, strict=True)):
            if row < end:
                return place, span.position + row - (end - span.tokens)
        return None


def infer_spans(one: Pass) -> list[RawSpan]:
    """Make the spans of a pass outside llama_decode, whose graph may not show sequences or positions."""
    spans = one.spans or [RawSpan(UNKNOWN_SEQUENCE, UNKNOWN_POSITION, one.tokens, 0)]
    # Programs put generated tokens first, each with an output. Any other outputs are those of the last prompt.
    inferred = []
    outputs_left = one.outputs
    for span in spans:
        outputs = min(outputs_left, span.tokens if span is spans[-1] else 1)
        inferred.append(span._replace(outputs=outputs))
        outputs_left -= outputs
    return inferred


def take_in_order(spans: list[RawSpan], left: list[int], tokens: int) -> list[int]:
    """With one shared KV cache, a pass takes the batch's next tokens."""
    taken = []
    for count in left:
        taken.append(min(count, tokens))
        tokens -= taken[-1]
    return taken


def take_equally(spans: list[RawSpan], left: list[int], tokens: int) -> list[int]:
    """With a state for each sequence, a pass takes as many tokens from each sequence that has any left."""
    return share_out([place for place, count in enumerate(left) if count], left, tokens)


def take_from_neighbours(spans: list[RawSpan], left: list[int], tokens: int) -> list[int]:
    """With a KV cache for each sequence, a pass takes as many tokens from each of some consecutive sequences."""
    chosen: list[int] = []
    for place, span in enumerate(spans):
        if left[place] and (not chosen or span.sequence == spans[chosen[-1]].sequence + 1):
            chosen.append(place)
    return share_out(chosen, left, tokens)


def share_out(chosen: list[int], left: list[int], tokens: int) -> list[int]:
    """Take the same number of tokens from each chosen span, and none from the others."""
    each = tokens // max(1, len(chosen))
    return [min(each, count) if place in chosen else 0 for place, count in enumerate(left)]


def divide_by(rule: Rule, batch: Batch) -> list[list[int]] | None:
    """Give what each pass takes from each span under a rule, or None if that does not fit the passes' sizes."""
    left = [span.tokens for span in batch.spans]
    shares = []
    for one, _ in batch.passes:
        taken = rule(batch.spans, left, one.tokens)
        if sum(taken) != one.tokens or one.tokens == 0:
            return None
        shares.append(taken)
        left = [count - took for count, took in zip(left, taken, strict=True)]
    return None if any(left) else shares


def divide_among_passes(batch: Batch, *, equally: bool) -> list[list[int]] | None:
    """Count the tokens that each pass took from each span, as [pass][span].

    llama.cpp has three rules for that. The first that gives every pass its measured size is taken, or else none.
    """
    if equally:
        rules = (take_from_neighbours, take_equally, take_in_order)
    else:
        rules = (take_in_order, take_from_neighbours, take_equally)
    for rule in rules:
        if shares := divide_by(rule, batch):
            return shares
    return None

"""Requests and steps from hand-made records of the probe. Every expected time is worked out by hand."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from llmtop.engine.ggml.graph import Graph
from llmtop.engine.probe.batches import Batch, Draw, divide_among_passes
from llmtop.engine.probe.graphs import KnownGraph
from llmtop.engine.probe.prompts import Arrivals, CacheKind, PromptMatcher
from llmtop.engine.probe.records import GraphDescribed, Pass, RawSpan, Split
from llmtop.engine.probe.requests import Requests
from llmtop.engine.probe.steps import StepMaker, parts_of
from llmtop.engine.probe.timing import Timing
from llmtop.engine.records.steps import Span


def pass_of(start, end, tokens):
    """Returns a pass that is one split on a device, which needs no graph."""
    split = Split(start, end, 0, 1, np.zeros(0, np.int64), False, "CUDA0")
    return Pass(1, 1, 1, start, end, tokens, 1, 1, [split], []), KnownGraph(GraphDescribed(1, "", Graph([], []), []))


def batch_of(start, position, tokens, outputs, sampled=(), sampler=0):
    """Returns a batch of one span that lasts 100 ns. Each position in `sampled` then takes 10 ns."""
    end = start + 100
    draws = [Draw(0, at, sampler, end + 10 * turn, end + 10 * turn + 10, False) for turn, at in enumerate(sampled)]
    return Batch(start, [RawSpan(0, position, tokens, outputs)], 1, is_hooked=True, end=end, draws=draws)


def requests_of(*batches, is_after_gap=False):
    requests = Requests(1, count(), PromptMatcher(Arrivals(), 1000, CacheKind()), is_after_gap=is_after_gap)
    for batch in batches:
        requests.follow(batch)
    requests.end_all()
    return requests.news()


def counts(requests):
    return [(each.prompt_tokens, each.cached_tokens, each.generated_tokens) for each in requests]


def test_a_requests_counts_and_times():
    (request,) = requests_of(batch_of(2000, 4, 8, 0), batch_of(2200, 12, 3, 1, [14]), batch_of(2400, 15, 1, 1, [15]))
    assert counts([request]) == [(15, 4, 2)]
    assert (request.arrived_ns, request.first_token_ns, request.ended_ns) == (1000, 1310, 1510)


def test_another_sampler_is_another_request():
    batches = batch_of(2000, 0, 8, 1, [7]), batch_of(2200, 8, 1, 1, [8], sampler=1)
    assert counts(requests_of(*batches)) == [(8, 0, 1), (9, 8, 1)]


def test_a_draft_of_four_tokens_of_which_two_are_accepted():
    (request,) = requests_of(batch_of(2000, 0, 8, 1, [7]), batch_of(2200, 8, 5, 5, [8, 9, 10]))
    assert (request.generated_tokens, request.drafted_tokens, request.accepted_tokens) == (4, 4, 2)


def test_a_request_that_began_in_a_gap_is_not_published():
    batches = batch_of(2000, 30, 1, 1, [30]), batch_of(2200, 31, 1, 1, [31]), batch_of(2400, 0, 8, 1, [7], sampler=1)
    assert counts(requests_of(*batches, is_after_gap=True)) == [(8, 0, 1)]


@pytest.mark.parametrize(
    ("sequences", "sizes", "equally", "expected"),
    [
        ((0, 1), (4, 4), False, [[2, 2], [0, 4]]),
        ((0, 2), (2, 6), True, [[2, 0], [0, 6]]),
        ((0, 1), (2, 2, 4), True, [[1, 1], [1, 1], [0, 4]]),
        ((0, 1), (4, 3), False, None),
    ],
)
def test_two_and_six_tokens_are_divided_among_passes(sequences, sizes, equally, expected):
    spans = [RawSpan(sequences[0], 0, 2, 1), RawSpan(sequences[1], 0, 6, 1)]
    batch = Batch(0, spans, 1, is_hooked=True, passes=[pass_of(0, 1, size) for size in sizes])
    assert divide_among_passes(batch, equally=equally) == expected


def test_rows_are_located_from_either_end():
    batch = Batch(0, [RawSpan(0, 50, 1, 1), RawSpan(1, 10, 6, 1)], 1, is_hooked=True)
    assert [batch.locate(row) for row in (0, 6, 7, -1, -2, -3)] == [(0, 50), (1, 15), None, (1, 15), (0, 50), None]


def test_two_passes_a_draft_and_a_sample_cover_all_the_time():
    """The last step ended at 1500. A draft ran for 300 ns, and llama_decode from 2000 to 2900."""
    batch = Batch(2000, [RawSpan(0, 0, 6, 1)], 1, is_hooked=True, end=2900)
    batch.passes = [pass_of(2050, 2400, 4), pass_of(2430, 2880, 2)]
    batch.draws = [Draw(0, 5, 0, 2940, 3000, False)]
    model = SimpleNamespace(id=1, timing=Timing({}), take_changes=lambda *_: {}, take_disturbance=bool)
    parts = parts_of(batch, [Span(0, 0, 6, 1, False)], equally=False)
    steps = list(StepMaker(batch, model, [(1600, 1900)], 1000).steps(parts, 1500))

    assert [(step.start_ns, step.wall_ns, step.position, step.tokens) for step in steps] == [
        (500, 900, 0, 4),
        (1400, 600, 4, 2),
    ]
    names = [stage.name for stage in model.timing.table.stages]
    first, second = ({name: ns for name, ns in zip(names, step.stage_ns, strict=False) if ns} for step in steps)
    assert first == {"server": 200, "draft": 300, "graph_setup": 50, "device_graph": 350}
    assert second == {"graph_setup": 50, "device_graph": 450, "sample": 60, "server": 40}


@pytest.mark.parametrize(("has_new_sampler", "expected"), [(False, []), (True, [(72, 64, 1)])])
def test_after_a_gap_the_rest_of_a_prompt_is_no_cache_hit(has_new_sampler, expected):
    batch = batch_of(2000, 64, 8, 1, [71])
    batch.has_new_sampler = has_new_sampler
    assert counts(requests_of(batch, is_after_gap=True)) == expected

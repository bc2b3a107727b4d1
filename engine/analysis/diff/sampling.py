"""Cuts a recording into samples of the time for a token. Their scatter tells a change from noise."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from llmtop.engine.analysis.diff.drift import Pace
from llmtop.engine.analysis.phases import by_run, shares_passes, undisturbed
from llmtop.engine.analysis.polled import polled_decode
from llmtop.engine.analysis.report import Analysis, real_time_factor
from llmtop.engine.common.settings import ENOUGH_RUNS
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.steps import GENERATING_PHASES, Step

T = TypeVar("T")
Times = dict[str, list[float]]  # by phase: the time for a token in each sample

PIECES = 8  # into which the tokens are cut when there are too few runs


def cut_into_pieces(records: Sequence[T]) -> list[Sequence[T]]:
    """Cut records into `PIECES` stretches of nearly equal length, or into single ones if there are fewer."""
    bounds = [len(records) * piece // PIECES for piece in range(PIECES + 1)]
    return [records[start:end] for start, end in pairwise(bounds) if end > start]


def samples(steps: Sequence[Step], phase: str) -> Sequence[Sequence[Step]]:
    """Give one sample for each run. If runs are few, generated tokens are cut into pieces instead.

    So are passes that requests shared, since those belong to no single run.
    """
    runs = by_run(steps)
    if not shares_passes(steps) and (len(runs) >= ENOUGH_RUNS or phase not in GENERATING_PHASES):
        return runs
    return cut_into_pieces(steps)


def ns_per_token(steps: Sequence[Step]) -> float:
    """Give the mean time for a token. A phase without tokens, such as encoding sound, counts as one token."""
    return sum(step.wall_ns for step in steps) / max(1, sum(step.tokens for step in steps))


def unit_of(steps: Sequence[Step], pace: Pace | None) -> float:
    """Give what the time of some steps is divided by: that of the fixed work around their runs, if it is known."""
    return statistics.fmean(pace[step.run] for step in steps) if pace else 1


def times_of_steps(side: Analysis, pace: Pace | None) -> Times:
    """Give the time for a token in each sample, by phase."""
    times = {}
    for phase, steps in side.steps.items():
        pieces = samples(undisturbed(side.header, steps), phase)
        times[phase] = [ns_per_token(piece) / unit_of(piece, pace) for piece in pieces if piece]
    return {phase: found for phase, found in times.items() if found}


def times_of_polls(side: Analysis) -> Times:
    """Give the time for a token in some pieces of a polled server's work. Polls are too coarse to time prompts."""
    live = [each for each in side.polls if each.server and each.server.progress and each.server.progress.decode_ns]
    working = live or [each for each in side.polls if polled_decode([each]).tok_s]
    speeds = [polled_decode(piece).tok_s for piece in cut_into_pieces(working)]
    times = [1e9 / speed for speed in speeds if speed]
    return {"decode": times} if times else {}


def times_of_requests(recording: Recording) -> Times:
    """Give the time for a token in each request, by phase, for a server whose passes were not seen."""
    times: Times = {}

    def add(phase: str, start_ns: int | None, end_ns: int | None, tokens: int) -> None:
        if start_ns is not None and end_ns is not None and end_ns > start_ns and tokens > 0:
            times.setdefault(phase, []).append((end_ns - start_ns) / tokens)

    main_model = recording.main_model()
    of_main_model = [request for request in recording.requests if request.model == main_model]
    for request in of_main_model or recording.requests:  # a server may not say which model served a request
        if request.is_polled:  # Its times are those of the polls that saw it.
            continue
        processed = (request.prompt_tokens or 0) - (request.cached_tokens or 0)
        add("prefill", request.began_ns, request.first_token_ns, processed)
        add("decode", request.first_token_ns, request.ended_ns, (request.generated_tokens or 0) - 1)
    return times


def real_time_factors(side: Analysis, pace: Pace | None) -> list[float]:
    """Give the time for a second of sound in each run."""
    runs = by_run(side.measured)
    return [factor / unit_of(run, pace) for run in runs if (factor := real_time_factor(run))]

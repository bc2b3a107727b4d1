"""Which models ran, and how many of their passes were measured."""

from collections import Counter

from llmtop.engine.analysis.polled import polled_decode, polled_prefill
from llmtop.engine.analysis.report_format import ModelRow, Passes
from llmtop.engine.analysis.served_model import loads_of
from llmtop.engine.analysis.serving import ended_requests
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.steps import SETUP_PHASES


def model_rows(recording: Recording) -> list[ModelRow]:
    """List the models without their stages and speeds, which take far longer to sum."""
    passes: Counter[int] = Counter()  # by model
    times_ns: Counter[int] = Counter()
    for step in recording.steps:
        if step.phase not in SETUP_PHASES:
            passes[step.model] += 1
            times_ns[step.model] += step.wall_ns
    for sums in recording.earlier.passes:
        passes[sums.model] += sums.passes
        times_ns[sums.model] += sums.wall_ns
    return [
        ModelRow(
            id=loaded.id,
            role=loaded.role,
            name=loaded.description.name,
            short_name=loaded.description.short_name,
            path=loaded.description.path,
            flags=loaded.flags,
            passes=passes[loaded.id],
            total_ms=times_ns[loaded.id] / 1e6,
        )
        for loaded in loads_of(recording)
    ]


def add_requests(rows: list[ModelRow], recording: Recording) -> None:
    """Count each main model's requests that ended, if the source shows requests."""
    if "requests" not in recording.header.provides:
        return
    ended = Counter(request.model for request in ended_requests(recording.requests))
    ended.update({model: sums.requests for model, sums in recording.earlier.requests.items()})
    for row in rows:
        if row.role == "main":
            row.requests = ended[row.id]


def add_polled_speeds(row: ModelRow, readings: list[Reading]) -> None:
    """Take the speeds of one load from the polls of its own time."""
    polls = [reading for reading in readings if reading.model == row.id]
    row.prefill_tok_s = polled_prefill(polls).tok_s
    row.decode_tok_s = polled_decode(polls).tok_s


def count_passes(recording: Recording) -> Passes:
    """Count the passes of all models, and those that were lost."""
    measured = [step for step in recording.steps if step.phase not in SETUP_PHASES]
    traced = [step for step in measured if step.stage_ns is not None]
    dropped = sum(reading.dropped_passes for reading in recording.readings)
    earlier = recording.earlier.passes
    return Passes(
        total=len(measured) + sum(sums.passes for sums in earlier) + dropped,
        attributed=len(traced) + sum(sums.passes for sums in earlier if sums.is_traced),
        dropped=dropped,
    )

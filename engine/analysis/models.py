"""Which models ran, and how many of their passes were measured."""

from collections import defaultdict

from engine.analysis.results import ModelRow, Passes
from engine.records.header import ModelLoaded
from engine.records.recording import Recording
from engine.records.steps import SETUP_PHASES


def model_rows(recording: Recording) -> list[ModelRow]:
    """List the models without their stages, which take far longer to sum."""
    times_ns: defaultdict[int, list[int]] = defaultdict(list)  # of each model's passes
    for step in recording.steps:
        if step.phase not in SETUP_PHASES:
            times_ns[step.model].append(step.wall_ns)
    models = recording.models
    if recording.header.source.kind == "own":
        models = [ModelLoaded(id=0, description=recording.header.model), *models]
    return [
        ModelRow(
            id=loaded.id,
            role=loaded.role,
            name=loaded.description.name,
            short_name=loaded.description.short_name,
            path=loaded.description.path,
            flags=loaded.flags,
            passes=len(times_ns[loaded.id]),
            total_ms=sum(times_ns[loaded.id]) / 1e6,
        )
        for loaded in models
    ]


def count_passes(recording: Recording) -> Passes:
    """Count the passes of all models, and those that were lost."""
    measured = [step for step in recording.steps if step.phase not in SETUP_PHASES]
    traced = [step for step in measured if step.stage_ns is not None]
    dropped = sum(reading.dropped_passes for reading in recording.readings)
    forgotten = recording.forgotten
    dropped += forgotten.dropped
    total = len(measured) + forgotten.passes + dropped
    return Passes(total=total, attributed=len(traced) + forgotten.attributed, dropped=dropped)

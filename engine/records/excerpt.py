"""Cuts a range of steps out of a recording."""

from llmtop.engine.common.errors import InputError
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.steps import SETUP_PHASES


def excerpt(recording: Recording, first: int, last: int | None) -> Recording:
    """Keep the measured steps from `first` to `last`, which count from 1, and the other records of their time.

    Loading and warm-up are not counted. A `last` that is None or too large stands for the end.
    """
    measured = [index for index, step in enumerate(recording.steps) if step.phase not in SETUP_PHASES]
    if first > len(measured):
        remedy = "Start the range earlier" if measured else "Leave the range out"
        verb = "was" if len(measured) == 1 else "were"
        raise InputError(f"There is no step {first:,}, as only {len(measured):,} {verb} measured. {remedy}.")
    chosen = measured[first - 1 : last]
    steps = recording.steps[chosen[0] : chosen[-1] + 1]

    # A step is read with all the changes that came before it, so those of the earlier steps go into the headers.
    headers = {0: recording.header} | {loaded.id: recording.header_of(loaded.id) for loaded in recording.models}
    for step in recording.steps[: chosen[0]]:
        headers[step.model] = headers[step.model].after(step)
    models = [loaded.as_in(headers[loaded.id]) for loaded in recording.models]

    start_ns = min(step.start_ns for step in steps)
    end_ns = max(step.at_ns for step in steps)
    latest = {request.id: request for request in recording.requests}.values()
    requests = [each for each in latest if each.arrived_ns < end_ns and (each.ended_ns or end_ns) > start_ns]
    readings = [reading for reading in recording.readings if start_ns <= reading.at_ns <= end_ns]
    return Recording(headers[0], steps, models=models, requests=requests, readings=readings)

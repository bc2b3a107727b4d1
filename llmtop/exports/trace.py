"""Chrome trace events, which Perfetto and speedscope open.

A step's start and length are measured, and so is each stage's length. A recording holds no start for a stage, so a
step's stages are laid end to end in the order of their first use. Events on one track must nest, so whatever can
run at the same time has a track of its own. So has each device, once a model uses more than the processor.
"""

from collections import defaultdict
from collections.abc import Iterator

import msgspec
from msgspec import to_builtins
from msgspec.structs import asdict

from llmtop.engine.analysis.focus import in_focus
from llmtop.engine.analysis.ledger import waits_of
from llmtop.engine.analysis.report_format import Report
from llmtop.engine.analysis.serving import latest_of_each
from llmtop.engine.records.header import Header
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.stages import HOST
from llmtop.engine.records.steps import Step

Event = dict[str, object]
PROCESS = 1
SAMPLED_STEPS = 40  # of each kind, for the estimate of a trace's size
TICKS_PER_MICROSECOND = 4096
BEFORE_THE_GRAPH = {"server": 0, "draft": 1, "graph_setup": 2}  # in the order in which a server's step has them


def microseconds(ns: int) -> float:
    """Convert a time so that neither viewer sees an event's end pass the next one's start.

    speedscope adds `ts` and `dur` as floats, which is exact for multiples of a power of two. Perfetto cuts each of
    them down to whole nanoseconds, so a time is rounded up, by less than a quarter of a nanosecond.
    """
    ticks, remainder = divmod(ns * TICKS_PER_MICROSECOND, 1000)
    if remainder:
        ticks += 1
    return ticks / TICKS_PER_MICROSECOND


def interval(name: str, category: str, track: int, start_ns: int, end_ns: int) -> Event:
    """Make an event that has a length."""
    start = microseconds(start_ns)
    length = microseconds(end_ns) - start
    return {"name": name, "cat": category, "ph": "X", "pid": PROCESS, "tid": track, "ts": start, "dur": length}


def marker(step: Step, track: int) -> Event:
    """Make the instant event that tells a step from the others.

    speedscope adds up only those intervals whose `args` are equal, and passes over instant events.
    """
    arguments: dict[str, object] = {"run": step.run, "position": step.position, "text": step.text}
    if step.spans:
        arguments = {"spans": [asdict(span) for span in step.spans]}
    return {
        "name": step.phase,
        "cat": "step",
        "ph": "i",
        "pid": PROCESS,
        "tid": track,
        "ts": microseconds(step.start_ns),
        "args": arguments,
    }


class Tracks:
    """Numbers the tracks of a trace, which the format calls threads, in the order of their first use."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[int, str], int] = {}  # by model id and name

    def number(self, model: int, name: str) -> int:
        return self.numbers.setdefault((model, name), len(self.numbers) + 1)

    def names(self) -> Iterator[Event]:
        for (_model, name), number in self.numbers.items():
            yield {"name": "thread_name", "ph": "M", "pid": PROCESS, "tid": number, "args": {"name": name}}


def events_of(step: Step, header: Header, role: str, focus: str, tracks: Tracks) -> Iterator[Event]:
    """Give a step's interval, its marker and its stages."""
    model_name = header.model.short_name if role == "main" else f"{header.model.short_name} ({role})"
    step_track = tracks.number(step.model, model_name)
    yield interval(step.phase, "step", step_track, step.start_ns, step.at_ns) | {"args": {}}
    yield marker(step, tracks.number(step.model, f"{model_name}: tokens"))
    if step.stage_ns is None:
        return

    lengths = step.stage_ns.tolist()
    devices_overlap = sum(lengths) > step.wall_ns
    has_devices = any(stage.device != HOST for stage in header.stages)
    last_ns = step.at_ns - 1  # Perfetto may read the step as a nanosecond shorter, and its stages must still fit
    next_start: dict[int, int] = {}  # by track
    timed = list(zip(header.stages, lengths, strict=False))
    timed.sort(key=lambda pair: BEFORE_THE_GRAPH.get(pair[0].name, len(BEFORE_THE_GRAPH)))
    for stage, length in timed:
        if not length:
            continue
        track = tracks.number(step.model, f"{model_name}: {stage.device}") if has_devices else step_track
        clock = track if devices_overlap else step_track  # Devices that took turns share one.
        start = next_start.get(clock, step.start_ns)
        end = min(start + length, last_ns)
        next_start[clock] = end
        if end > start and in_focus(stage, focus):
            yield interval(stage.label, stage.group, track, start, end) | {"args": {"layer": stage.layer}}


def request_events(requests: list[Request], tracks: Tracks) -> Iterator[Event]:
    """Give each request's interval, on the first track of requests that is free when it arrives."""
    free_from: list[int] = []  # by track of requests
    for request in sorted(latest_of_each(requests), key=lambda request: request.arrived_ns):
        if request.at_ns <= request.arrived_ns:
            continue
        lane = next((lane for lane, ns in enumerate(free_from) if ns <= request.arrived_ns), len(free_from))
        if lane == len(free_from):
            free_from.append(request.at_ns)
        else:
            free_from[lane] = request.at_ns
        track = tracks.number(0, f"requests {lane + 1}")
        event = interval(f"request {request.id}", "request", track, request.arrived_ns, request.at_ns)
        waits = waits_of(request)
        yield event | {"args": to_builtins(request) | {"waits": asdict(waits)}}
        # Each part is drawn in one piece, although stalls lie among the tokens.
        start_ns = request.arrived_ns
        for part, seconds in waits.by_part().items():
            end_ns = min(request.at_ns, start_ns + round(seconds * 1e9))
            if end_ns > start_ns:
                yield interval(part, "wait", track, start_ns, end_ns)
            start_ns = end_ns


def first_headers(recording: Recording) -> dict[int, Header]:
    """Give each model's header as it was before its first step, by the model's id."""
    return {0: recording.header} | {loaded.id: recording.header_of(loaded.id) for loaded in recording.models}


def estimate_bytes(recording: Recording, focus: str) -> int:
    """Estimate a trace's size from a sample of its steps. Traced ones are far larger, so they are sampled apart."""
    headers = first_headers(recording)
    kinds: dict[tuple[int, bool], list[Step]] = defaultdict(list)  # by model, and by whether they were traced
    for step in recording.steps:
        headers[step.model] = headers[step.model].after(step)
        kinds[step.model, step.stage_ns is not None].append(step)
    total = 0.0
    for steps in kinds.values():
        sample = steps[:: max(1, len(steps) // SAMPLED_STEPS)]
        events = [event for step in sample for event in events_of(step, headers[step.model], "main", focus, Tracks())]
        total += len(msgspec.json.encode(events)) * len(steps) / len(sample)
    return round(total)


def export(report: Report, recording: Recording) -> Iterator[str]:
    """Give the trace's text, a step at a time."""
    headers = first_headers(recording)
    roles = {loaded.id: loaded.role for loaded in recording.models}
    tracks = Tracks()
    name = f"{report.model.short_name} on {report.engine_info.title}"
    process = {"name": "process_name", "ph": "M", "pid": PROCESS, "tid": 1, "args": {"name": name}}
    yield '{"displayTimeUnit":"ms","traceEvents":[\n' + msgspec.json.encode(process).decode()
    for step in recording.steps:
        headers[step.model] = headers[step.model].after(step)
        events = list(events_of(step, headers[step.model], roles.get(step.model, "main"), report.focus, tracks))
        yield ",\n" + msgspec.json.encode(events).decode()[1:-1]  # without the list's brackets
    for event in request_events(recording.requests, tracks):
        yield ",\n" + msgspec.json.encode(event).decode()
    for event in tracks.names():
        yield ",\n" + msgspec.json.encode(event).decode()
    yield "\n]}\n"

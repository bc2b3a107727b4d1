"""Chrome trace events, which Perfetto and speedscope open.

A step's start and length are measured, and so is each stage's length. A recording holds no start for a stage, so a
step's stages are laid end to end in the order of their first use.
"""

from collections.abc import Iterator

import msgspec

from engine.analysis.focus import in_focus
from engine.analysis.results import Report
from engine.records.recording import Recording


def event(name: str, category: str, start_ns: int, ns: int, **details: object) -> dict[str, object]:
    # Multiples of 1/1024 µs add exactly in binary, so no viewer sees a rounded end pass the next start.
    start, end = (round(time * 1.024) / 1024 for time in (start_ns, start_ns + ns))
    return {
        "name": name,
        "cat": category,
        "ph": "X",
        "pid": 1,
        "tid": 1,
        "ts": start,
        "dur": end - start,
        "args": details,
    }


def export(report: Report, recording: Recording) -> Iterator[str]:
    headers = {0: recording.header} | {loaded.id: recording.header_of(loaded.id) for loaded in recording.models}
    name = f"{report.model.name} on {report.engine_info.title}"
    process = {"name": "process_name", "ph": "M", "pid": 1, "tid": 1, "args": {"name": name}}
    yield '{"displayTimeUnit":"ms","traceEvents":[\n' + msgspec.json.encode(process).decode()
    for step in recording.steps:
        header = headers[step.model].after(step)
        headers[step.model] = header
        start = step.start_ns
        events = [event(step.phase, "step", start, step.wall_ns, run=step.run, position=step.position, text=step.text)]
        for stage, ns in zip(header.stages, () if step.stage_ns is None else step.stage_ns.tolist(), strict=False):
            if ns and in_focus(stage, report.focus):
                events.append(event(stage.label, stage.group, start, ns, layer=stage.layer))
            start += ns
        yield ",\n" + msgspec.json.encode(events).decode()[1:-1]
    yield "\n]}\n"

"""Judges a server by its latest records, so that a finding comes soon after its cause and goes soon after it."""

from collections.abc import Sequence

from msgspec.structs import replace

from llmtop.engine.analysis.diagnosis import diagnose
from llmtop.engine.analysis.findings import in_order
from llmtop.engine.analysis.report import Analysis
from llmtop.engine.analysis.report_format import Report
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.steps import Step

RECENT_NS = 15 * 10**9  # how far back the findings on screen look
# These causes show only from one request to the next, and a slow server needs minutes for a few requests.
SLOW_FINDINGS = ("prompt_cache_miss", "reloads", "failed_requests")
REQUESTS_FOR_SLOW_FINDINGS = 6
LONGEST_LOOK_BACK_NS = 120 * 10**9  # even if that holds fewer requests


def loads_between(models: Sequence[ModelLoaded], since_ns: int, now_ns: int) -> list[ModelLoaded]:
    """Keep every model, since records name them, but let only the loads of this time count as reloads.

    The last earlier load of each model counts too, since it is what a reload replaces. Any other load is marked as a
    restart, which the finding about reloads passes over.
    """
    last_earlier_load = {}  # its id, by the model's path or name
    for model in models:
        if model.at_ns < since_ns:
            last_earlier_load[model.description.path or model.description.name] = model.id
    loads = []
    for model in models:
        counts = since_ns <= model.at_ns <= now_ns or model.id in last_earlier_load.values()
        loads.append(model if counts else replace(model, is_restart=True))
    return loads


def cut(stream: Recording, steps: Sequence[Step], since_ns: int, now_ns: int) -> Recording:
    """Keep the records of one stretch of time. It starts where a reading does, so that shares of it are right."""
    readings = [reading for reading in stream.readings if reading.at_ns > since_ns]
    has_earlier_readings = len(readings) < len(stream.readings)
    if readings and has_earlier_readings:
        first = readings[0]
        since_ns = first.at_ns - first.since_ns  # A reading's `since_ns` is the length of the time that it covers.
    return Recording(
        stream.header,
        steps=[step for step in steps if step.at_ns > since_ns],
        models=loads_between(stream.models, since_ns, now_ns),
        requests=[request for request in stream.requests if request.ended_ns is None or request.ended_ns > since_ns],
        readings=readings,
    )


def judge(header: Header, model: int, stream: Recording, steps: Sequence[Step], since_ns: int, now_ns: int) -> Analysis:
    """Analyse the time since `since_ns`. `steps` are those of all models, and none of that time may be missing."""
    recent = cut(stream, steps, since_ns, now_ns)
    analysis = Analysis(header, [step for step in recent.steps if step.model == model], stream=recent, is_brief=True)
    longer_since_ns = start_for_slow_findings(stream, now_ns)
    if longer_since_ns < since_ns:
        renew_slow_findings(analysis.report, cut(stream, [], longer_since_ns, now_ns))
    return analysis


def start_for_slow_findings(stream: Recording, now_ns: int) -> int:
    """Give the time at which the last few requests began, but look back no further than the limit."""
    earliest_ns = now_ns - LONGEST_LOOK_BACK_NS
    if len(stream.requests) < REQUESTS_FOR_SLOW_FINDINGS:
        return earliest_ns
    return max(earliest_ns, stream.requests[-REQUESTS_FOR_SLOW_FINDINGS].arrived_ns)


def renew_slow_findings(report: Report, longer: Recording) -> None:
    """Replace the report's slow findings with those of a longer time."""
    of_longer = replace(report, serving=replace(report.serving))
    diagnose(of_longer, longer, [])
    slow = [finding for finding in of_longer.findings if finding.name in SLOW_FINDINGS]
    report.findings = in_order([*slow, *(finding for finding in report.findings if finding.name not in SLOW_FINDINGS)])

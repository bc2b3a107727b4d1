"""Completes a report by its ledger, its findings, its incidents and its verdict."""

from collections.abc import Sequence
from dataclasses import replace

from llmtop.engine.analysis.findings import find, in_order, machine
from llmtop.engine.analysis.findings.case import Case
from llmtop.engine.analysis.incidents import slow_stretches
from llmtop.engine.analysis.ledger import Ledger, client_waits, clock_time
from llmtop.engine.analysis.report_format import Finding, Incident, Latency, Report
from llmtop.engine.analysis.symptoms import measure_symptoms, symptoms_of_own_loop
from llmtop.engine.analysis.verdict import verdict_on
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.steps import Step
from llmtop.engine.records.sums import SlowStretch

MOST_INCIDENTS = 100  # The costliest are kept.
RULES_OF_A_MOMENT = (machine.busy_machine, machine.paging, machine.too_many_threads)


def explain(stretch: SlowStretch, case: Case, stream: Recording) -> Finding | None:
    """Find an incident's cause in the readings of its own time."""
    own = case._replace(symptoms=measure_symptoms(replace(stream, readings=stretch.readings, requests=[]), []))
    return next(iter(in_order(rule(own) for rule in RULES_OF_A_MOMENT)), None)


def add_incidents(case: Case, stream: Recording) -> None:
    """List the incidents. A cause that shows only in them becomes a finding, with the seconds that they lost."""
    report = case.report
    found_before = stream.earlier.slow_stretches
    stretches = slow_stretches(stream.readings) if found_before is None else found_before
    costliest = sorted(stretches, key=lambda stretch: -stretch.lost_s)[:MOST_INCIDENTS]
    known = {finding.name for finding in report.findings}
    added: dict[str, Finding] = {}
    for stretch in costliest:
        finding = explain(stretch, case, stream)
        start, end = (clock_time(stream.header, ns) for ns in (stretch.start_ns, stretch.end_ns))
        name = finding.name if finding else None
        report.incidents.append(
            Incident(start=start, end=end, slowdown=stretch.slowdown, seconds=stretch.lost_s, finding=name)
        )
        if finding and finding.name not in known:
            finding.seconds = 0
            first = added.setdefault(finding.name, finding)
            first.seconds += stretch.lost_s
            first.gain = case.ledger.share(first.seconds)
    report.incidents.sort(key=lambda incident: incident.start)
    report.findings = in_order([*report.findings, *added.values()])


def diagnose(report: Report, stream: Recording, steps: Sequence[Step]) -> None:
    """Say why the work took its time. `steps` are the measured ones of the report's model."""
    ledger = Ledger(stream)
    if report.source.kind == "own":
        report.findings = find(Case(report, symptoms_of_own_loop(report), ledger))
        return
    clients = client_waits(stream.readings)
    if clients and clients.streams:  # Only the connections show Ollama's queue and its loading.
        report.ttft_ms = clients.first_byte_ns / clients.streams / 1e6
        report.serving.ttft_ms = Latency(mean=report.ttft_ms)
    report.symptoms = measure_symptoms(stream, steps)
    report.waits = ledger.waits
    report.slowest_requests = ledger.slowest_requests()
    report.incidents = []
    case = Case(report, report.symptoms, ledger)
    report.findings = find(case)
    add_incidents(case, stream)
    report.verdict = verdict_on(case)

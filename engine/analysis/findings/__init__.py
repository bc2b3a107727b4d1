"""What holds decode back, and what to try. Each rule reads a report and gives a finding or None."""

from engine.analysis.findings import engine, machine, model
from engine.analysis.results import Finding, Report

RULES = (
    model.not_finite,
    model.bound_by_bandwidth,
    model.large_head,
    model.attention_overtakes,
    machine.paging,
    machine.busy_machine,
    machine.too_many_threads,
    engine.far_under_the_roof,
    engine.slow_build,
)


def find(report: Report) -> list[Finding]:
    found = (rule(report) for rule in RULES) if report.decode.tokens else ()
    return sorted(filter(None, found), key=lambda finding: -finding.gain)

"""What holds decode back, and what to try. Each rule reads a report, and gives a finding or None.

To add a finding, write its rule and list it in one of these:

    RULES            for llmtop's own loop; a rule takes the report
    SERVER_RULES     for a watched server; a rule takes the report and the `Symptoms` that symptoms.py measures
    offload.RULES    for both, about work that is split between devices
    gpus.RULES       for both, about what a GPU's sensors say

A finding's `gain` is a rough share of the time that its remedy could save. It orders the findings.
"""

from llmtop.engine.analysis.findings import engine, machine, model, offload, server_machine, server_traffic
from llmtop.engine.analysis.findings.gpus import find_gpu_faults
from llmtop.engine.analysis.report_format import Finding, Report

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
# A server's findings are faults with a remedy. What only explains a healthy server's speed is in its verdict.
SERVER_RULES = (
    server_machine.too_many_threads,
    server_machine.busy_machine,
    server_machine.paging,
    server_machine.numa,
    server_machine.slow_build,
    server_traffic.queueing,
    server_traffic.prompt_cache_miss,
    server_traffic.prefill_stalls,
    server_traffic.slow_sampling,
    server_traffic.draft_loss,
    server_traffic.reloads,
)


def find(report: Report) -> list[Finding]:
    """List the findings, the one with the most at stake first."""
    found = []
    if report.symptoms:
        found = [rule(report, report.symptoms) for rule in SERVER_RULES]
    elif report.decode.tokens:
        found = [rule(report) for rule in RULES]
    if report.symptoms or report.decode.tokens:
        found += [rule(report) for rule in offload.RULES]
    found += find_gpu_faults(report)
    return sorted(filter(None, found), key=lambda finding: -finding.gain)

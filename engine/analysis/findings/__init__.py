"""Why the work took its time, and what to try. Each rule gives a finding or None.

To add a finding, write its rule and list it in one of these:

    waiting.RULES, generating.RULES    for a watched server; a rule takes a `Case`, which holds the ledger
    machine.RULES                      for a server and for llmtop's own loop; a rule takes a `Case`
    OWN_RULES                          for llmtop's own loop; a rule takes the report, and gives a share as its `gain`
    offload.RULES, gpus.RULES          for both, about devices; likewise
"""

from collections.abc import Iterable

from llmtop.engine.analysis.findings import engine, generating, machine, model, offload, waiting
from llmtop.engine.analysis.findings.case import NO_PRICE, Case
from llmtop.engine.analysis.findings.gpus import find_gpu_faults
from llmtop.engine.analysis.report_format import Finding

# What only explains a healthy server's speed is in its verdict, and no finding.
OWN_RULES = (
    model.not_finite,
    model.bound_by_bandwidth,
    model.large_head,
    model.attention_overtakes,
    engine.far_under_the_roof,
)


def in_order(findings: Iterable[Finding | None]) -> list[Finding]:
    """Put the finding with the most seconds first. Failed requests come before all, since they got no answer."""
    return sorted(filter(None, findings), key=lambda each: (each.name != "failed_requests", -each.seconds, -each.gain))


def find(case: Case) -> list[Finding]:
    """List the findings."""
    report = case.report
    is_server = report.source.kind != "own"
    by_share: list[Finding | None] = [*find_gpu_faults(report)]
    found = []
    if is_server or report.decode.tokens:
        found += [rule(case) for rule in machine.RULES]
        by_share += [rule(report) for rule in offload.RULES]
    if is_server:
        found += [rule(case) for rule in (*waiting.RULES, *generating.RULES)]
    elif report.decode.tokens:
        by_share += [rule(report) for rule in OWN_RULES]
    for finding in filter(None, by_share):
        finding.seconds = min(1, finding.gain) * case.computing_s
        finding.price = finding.price or NO_PRICE
    return in_order([*found, *by_share])

"""The words of findings agree with their numbers."""

import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.findings.machine import busy_machine, too_many_threads
from llmtop.engine.analysis.report import build_report
from llmtop.engine.analysis.wording import counted
from llmtop.engine.records.recording import Recording
from tests.synthetic import SERVER_HEADER, own_case


@pytest.mark.parametrize(
    ("count", "words"),
    [(0, "0 cores"), (1, "1 core"), (1.0, "1 core"), (1.5, "1.5 cores"), (2.0, "2 cores"), (1200, "1,200 cores")],
)
def test_only_one_is_singular(count, words):
    assert counted(count, "core") == words


def test_findings_on_one_core_and_one_thread():
    report = build_report(Recording(SERVER_HEADER, []))
    report = replace(report, machine=replace(report.machine, cores=1), others_load=0.9)
    evidence = busy_machine(own_case(report, threads=1)).evidence
    assert evidence == "They kept 0.9 of 1 core busy beside the server's one thread."
    assert too_many_threads(own_case(report, threads=2)).summary == "2 threads share 1 physical core."

"""Findings about the machine that the model ran on."""

from llmtop.engine.analysis.report_format import Finding, Report
from llmtop.engine.analysis.wording import counted

LEAST_MAJOR_FAULTS = 10  # A few come from libraries that are read for the first time.
BUSY_NEIGHBOUR_CORES = 0.4  # from which the load of other processes is more than a desktop's background


def paging(report: Report) -> Finding | None:
    """Find weights that are read from disk, which shows as a major page fault or more for each token."""
    faults = report.memory.major_faults or 0
    if faults < max(LEAST_MAJOR_FAULTS, report.decode.tokens):
        return None
    evidence = f"There were {faults:,} major page faults in {counted(report.decode.tokens, 'token')}"
    if report.memory.weights_resident_mb is not None:
        evidence += f"; {report.memory.weights_resident_mb:,.0f} MB of weights are resident"
    return Finding(
        name="paging",
        engine=report.engine,
        gain=0.9,
        summary="The model is being read from disk while it decodes.",
        evidence=f"{evidence}.",
        advice="Free some memory, or use a smaller quantization or context.",
    )


def busy_machine(report: Report) -> Finding | None:
    """Find other processes whose load, with the engine's threads, is more than the cores can run."""
    others = report.others_load or 0
    cores = report.logical_cores or report.machine.cores
    wanted = min(report.threads, cores) + others
    if others < BUSY_NEIGHBOUR_CORES or wanted < cores + BUSY_NEIGHBOUR_CORES:
        return None
    threads = counted(report.threads, "thread")
    return Finding(
        name="busy_machine",
        engine=report.engine,
        gain=0.25 + (wanted - cores) / wanted,
        summary="Other processes compete for the cores, so these figures are low.",
        evidence=f"They kept {others:.1f} of {counted(cores, 'core')} busy beside the engine's {threads}.",
        advice="Stop them, or use fewer threads.",
    )


def too_many_threads(report: Report) -> Finding | None:
    """Find more threads than physical cores."""
    cores = report.machine.cores
    if report.threads <= cores:
        return None
    evidence = "Threads wait for each other at every stage"
    if switches := report.memory.involuntary_switches:
        evidence += f"; they were switched out {counted(switches, 'time')}"
    return Finding(
        name="too_many_threads",
        engine=report.engine,
        gain=1 - cores / report.threads,
        summary=f"{report.threads} threads share {counted(cores, 'physical core')}.",
        evidence=f"{evidence}.",
        advice=f"Try --threads {report.machine.performance_cores or cores}.",
    )

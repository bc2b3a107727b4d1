"""Findings about the machine that the model ran on."""

from engine.analysis.results import Finding, Report


def paging(report: Report) -> Finding | None:
    faults, memory = report.memory.major_faults or 0, report.memory
    if faults < max(10, report.decode.tokens):
        return None
    resident = (
        "" if memory.weights_resident_mb is None else f"; {memory.weights_resident_mb:,.0f} MB of weights are resident"
    )
    return Finding(
        name="paging",
        engine=report.engine,
        gain=0.9,
        summary="The model is being read from disk while it decodes.",
        evidence=f"There were {faults:,} major page faults in {report.decode.tokens:,} tokens{resident}.",
        advice="Free some memory, or use a smaller quantization or context.",
    )


def busy_machine(report: Report) -> Finding | None:
    others = report.others_load or 0
    cores = report.logical_cores or report.machine.cores
    wanted = min(report.threads, cores) + others
    if others < 0.4 or wanted < cores + 0.4:
        return None
    return Finding(
        name="busy_machine",
        engine=report.engine,
        gain=0.25 + (wanted - cores) / wanted,
        summary="Other processes compete for the cores, so these figures are low.",
        evidence=f"They kept {others:.1f} of {cores} cores busy beside the engine's {report.threads} threads.",
        advice="Stop them, or use fewer threads.",
    )


def too_many_threads(report: Report) -> Finding | None:
    cores = report.machine.cores
    if report.threads <= cores:
        return None
    switches = report.memory.involuntary_switches
    return Finding(
        name="too_many_threads",
        engine=report.engine,
        gain=1 - cores / report.threads,
        summary=f"{report.threads} threads share {cores} physical cores.",
        evidence="Threads wait for each other at every stage"
        + (f"; they were switched out {switches:,} times." if switches else "."),
        advice=f"Try --threads {report.machine.performance_cores or cores}.",
    )

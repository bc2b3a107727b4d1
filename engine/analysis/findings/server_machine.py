"""Findings about how the machine runs a server."""

import math

from engine.analysis.findings.offload import processor_matters
from engine.analysis.findings.remedies import for_server
from engine.analysis.results import Finding, Report, Symptoms

LEAST_BUSY_READINGS = 2
TELLING_WAIT_SHARE = 0.1
BUSY_NEIGHBOUR_CORES = 0.4
REMOTE_PAGE_SHARE = 0.3


def threads_advice(report: Report, threads: int) -> str:
    return for_server(
        report,
        llama=f"start it with -t {threads} -tb {threads}",
        ollama=f"set PARAMETER num_thread {threads} in the Modelfile",
        other=f"give it {threads} threads",
    )


def usable_cores(symptoms: Symptoms) -> float:
    return min(symptoms.allowed_cores or math.inf, symptoms.quota_cores or math.inf)


def too_many_threads(report: Report, symptoms: Symptoms) -> Finding | None:
    cores = usable_cores(symptoms)
    waited = symptoms.wait_share or 0
    threads = symptoms.busy_threads or 0
    if report.threads > cores and processor_matters(report):  # Beside a GPU, most threads may never run.
        threads = report.threads
    if report.engine_info.device and 0 < report.threads <= cores:  # The others are the driver's, which no flag sets.
        return None
    # Threads that share a physical core do not wait for it, so there only their number tells.
    has_evidence = waited >= TELLING_WAIT_SHARE or (symptoms.busy_threads or 0) > cores
    if symptoms.busy_readings < LEAST_BUSY_READINGS or threads <= max(1, cores) or not has_evidence:
        return None
    limit = f"{cores:g} physical {'core' if cores == 1 else 'cores'}"
    fast_cores = min(cores, report.machine.performance_cores or cores)
    advice = threads_advice(report, max(1, int(fast_cores)))
    if cores == symptoms.quota_cores:
        limit = f"a container's quota of {cores:g} cores"
        advice = f"raise the quota, or {advice}"
    elif cores < report.machine.cores:
        limit = f"the {cores:g} of {report.machine.cores} cores that its affinity mask allows"
        advice = f"widen the mask (taskset, CPUAffinity, cpuset), or {advice}"
    evidence = f"Its threads waited for a core {waited:.0%} of the time, and they wait for each other at every node."
    if waited < TELLING_WAIT_SHARE:
        evidence = f"{symptoms.busy_threads} threads worked at once, and they wait for each other at every node."
    if symptoms.throttled_s:
        evidence += f" The quota held it back for {symptoms.throttled_s:.1f} s."
    return Finding(
        name="too_many_threads",
        engine=report.engine,
        gain=min(0.95, 0.1 + 1.5 * waited),  # One thread's wait holds up all the others.
        summary=f"{threads} threads share {limit}.",
        evidence=evidence,
        advice=f"{advice[0].upper()}{advice[1:]}.",
    )


def busy_machine(report: Report, symptoms: Symptoms) -> Finding | None:
    others = symptoms.others_load or 0
    cores = report.logical_cores or report.machine.cores
    threads = symptoms.busy_threads or report.threads
    if symptoms.busy_readings < LEAST_BUSY_READINGS or others < BUSY_NEIGHBOUR_CORES:
        return None
    waited = symptoms.wait_share
    is_crowded = threads + others >= cores + BUSY_NEIGHBOUR_CORES if waited is None else waited >= TELLING_WAIT_SHARE
    if not is_crowded:
        return None
    own = "one thread" if threads == 1 else f"{threads} threads"
    evidence = f"They kept {others:.1f} of {cores} cores busy beside the server's {own}."
    if waited is not None:
        evidence += f" The server waited for a core {waited:.0%} of the time."
    # Where the server's threads also wait for each other, no more is blamed on the others than they took.
    taken = others / cores / 2 if waited is None else min(waited, others / cores)
    adjustable = report.threads or threads  # A driver's threads are busy too, and no flag changes those.
    fewer = max(1, min(adjustable - 1, round(cores - others)))
    return Finding(
        name="busy_machine",
        engine=report.engine,
        gain=min(0.9, 0.2 + 1.5 * taken),
        summary="Other processes take the server's cores.",
        evidence=evidence,
        advice=f"Stop them, or {threads_advice(report, fewer)}." if adjustable > 1 else "Stop them, or move them away.",
    )


def paging(report: Report, symptoms: Symptoms) -> Finding | None:
    if symptoms.paging_readings < max(3, symptoms.busy_readings / 2):
        return None
    evidence = f"It had {symptoms.major_faults:,} major page faults in {symptoms.busy_s:.0f} s of work"
    if symptoms.cores_used is not None:
        evidence += f", and used {symptoms.cores_used:.1f} cores meanwhile"
    evidence += f"; {symptoms.swap_mb:,.0f} MB of it are in swap." if symptoms.swap_mb else "."
    cache = " or a smaller --cache-ram" if "--cache-ram" in report.spellings else ""
    return Finding(
        name="paging",
        engine=report.engine,
        gain=0.9,
        summary="The model is read from disk again and again, because it does not fit in memory.",
        evidence=evidence,
        advice=for_server(
            report,
            llama=f"Free some memory, or use a smaller quantization, a smaller -c{cache}.",
            ollama="Free some memory, or use a smaller quantization, a smaller num_ctx or OLLAMA_MAX_LOADED_MODELS=1.",
            other="Free some memory, or use a smaller model.",
        ),
    )


def numa(report: Report, symptoms: Symptoms) -> Finding | None:
    remote = symptoms.remote_page_share or 0
    if remote < REMOTE_PAGE_SHARE or symptoms.busy_readings < LEAST_BUSY_READINGS or not processor_matters(report):
        return None
    one_node = "run it under numactl --cpunodebind=0 --membind=0"
    return Finding(
        name="numa",
        engine=report.engine,
        gain=0.4 * remote,
        summary="The weights lie on another NUMA node than the threads that read them.",
        evidence=f"{remote:.0%} of its pages would have to move for each node to hold as much as it computes.",
        advice=for_server(
            report,
            llama=f"Drop the page cache and start it with --numa distribute, or {one_node}.",
            ollama=f"Drop the page cache, and {one_node}.",
            other=f"Drop the page cache, and {one_node}.",
        ),
    )


def slow_build(report: Report, symptoms: Symptoms) -> Finding | None:
    missing = report.engine_info.missing_instructions
    if not missing or not processor_matters(report):
        return None
    evidence = f"The processor has {', '.join(missing)}, and the build's ggml does not use it."
    if report.roofline.efficiency:
        evidence += f" Decode reaches {report.roofline.efficiency:.0%} of this machine's limit."
    return Finding(
        name="slow_build",
        engine=report.engine,
        gain=0.6 if {"AVX2", "NEON", "DOTPROD"} & set(missing) else 0.1,
        summary=f"This build of {report.engine} leaves the processor's vector instructions unused.",
        evidence=evidence,
        advice=for_server(
            report,
            llama="Use an official release, or build it on this machine with -DGGML_NATIVE=ON.",
            ollama="Use Ollama's official release, which has a library for each kind of processor.",
            other="Build ggml on this machine with -DGGML_NATIVE=ON.",
        ),
    )

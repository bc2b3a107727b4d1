"""Findings about how the machine runs a server."""

import math

from llmtop.engine.analysis.findings.machine import BUSY_NEIGHBOUR_CORES
from llmtop.engine.analysis.findings.offload import processor_matters
from llmtop.engine.analysis.findings.remedies import for_server
from llmtop.engine.analysis.report_format import Finding, Report, Symptoms
from llmtop.engine.analysis.wording import counted

LEAST_BUSY_READINGS = 2  # A single one may be a passing disturbance.
LEAST_PAGING_READINGS = 3
TELLING_WAIT_SHARE = 0.1  # of the threads' time, in which they were ready and had no core
COST_OF_A_WAIT = 1.5  # for its length, since one thread's wait holds up all the others
REMOTE_PAGE_SHARE = 0.3
ESSENTIAL_INSTRUCTIONS = {"AVX2", "NEON", "DOTPROD"}  # Without these, quantized products are several times slower.


def threads_advice(report: Report, threads: int) -> str:
    """Say how to set this server's threads, as a clause in lower case."""
    return for_server(
        report,
        llama=f"start it with -t {threads} -tb {threads}",
        ollama=f"set PARAMETER num_thread {threads} in the Modelfile",
        other=f"give it {counted(threads, 'thread')}",
    )


def usable_cores(symptoms: Symptoms) -> float:
    """Give the cores that the affinity mask and a container's quota allow, or infinity if neither is known."""
    return min(symptoms.allowed_cores or math.inf, symptoms.quota_cores or math.inf)


def core_limit(report: Report, symptoms: Symptoms) -> tuple[str, str]:
    """Name what limits the server's cores, and say how to lift that limit or to keep within it."""
    cores = usable_cores(symptoms)
    fast_cores = min(cores, report.machine.performance_cores or cores)
    fewer_threads = threads_advice(report, max(1, int(fast_cores)))
    if cores == symptoms.quota_cores:
        return f"a container's quota of {counted(cores, 'core')}", f"raise the quota, or {fewer_threads}"
    if cores < report.machine.cores:
        limit = f"the {cores:g} of {report.machine.cores} cores that the server's affinity mask allows"
        return limit, f"widen the mask (taskset, CPUAffinity, cpuset), or {fewer_threads}"
    return counted(cores, "physical core"), fewer_threads


def too_many_threads(report: Report, symptoms: Symptoms) -> Finding | None:
    """Find more threads than the cores that the server may use."""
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
    limit, advice = core_limit(report, symptoms)
    evidence = f"Its threads waited for a core {waited:.0%} of the time, and they wait for each other at every node."
    if waited < TELLING_WAIT_SHARE:
        evidence = f"{symptoms.busy_threads} threads worked at once, and they wait for each other at every node."
    if symptoms.throttled_s:
        evidence += f" The quota held it back for {symptoms.throttled_s:.1f} s."
    return Finding(
        name="too_many_threads",
        engine=report.engine,
        gain=min(0.95, 0.1 + COST_OF_A_WAIT * waited),
        summary=f"{threads} threads share {limit}.",
        evidence=evidence,
        advice=f"{advice[0].upper()}{advice[1:]}.",
    )


def busy_machine(report: Report, symptoms: Symptoms) -> Finding | None:
    """Find other processes that keep the server's threads waiting for a core."""
    others = symptoms.others_load or 0
    cores = report.logical_cores or report.machine.cores
    threads = symptoms.busy_threads or report.threads
    if symptoms.busy_readings < LEAST_BUSY_READINGS or others < BUSY_NEIGHBOUR_CORES:
        return None
    waited = symptoms.wait_share
    wants_more_cores = threads + others >= cores + BUSY_NEIGHBOUR_CORES
    is_crowded = wants_more_cores if waited is None else waited >= TELLING_WAIT_SHARE  # Only Linux tells the waits.
    if not is_crowded:
        return None
    own = "one thread" if threads == 1 else f"{threads} threads"
    evidence = f"They kept {others:.1f} of {counted(cores, 'core')} busy beside the server's {own}."
    if waited is not None:
        evidence += f" The server waited for a core {waited:.0%} of the time."
    # Where the server's threads also wait for each other, no more is blamed on the others than they took.
    taken = others / cores / 2 if waited is None else min(waited, others / cores)
    adjustable = report.threads or threads  # A driver's threads are busy too, and no flag changes those.
    fewer = max(1, min(adjustable - 1, round(cores - others)))
    advice = f"Stop them, or {threads_advice(report, fewer)}."
    if adjustable <= 1 or too_many_threads(report, symptoms):  # That finding names a count, and two would disagree.
        advice = "Stop them, or move them away."
    return Finding(
        name="busy_machine",
        engine=report.engine,
        gain=min(0.9, 0.2 + COST_OF_A_WAIT * taken),
        summary="Other processes take the server's cores.",
        evidence=evidence,
        advice=advice,
    )


def paging(report: Report, symptoms: Symptoms) -> Finding | None:
    """Find a server that reads its weights from disk for most of the time that it works."""
    if symptoms.paging_readings < max(LEAST_PAGING_READINGS, symptoms.busy_readings / 2):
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
    """Find weights that lie in the memory of another NUMA node than the threads that read them."""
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
    """Find a server that was compiled without some of this processor's vector instructions."""
    missing = report.engine_info.missing_instructions
    if not missing or not processor_matters(report):
        return None
    evidence = f"The processor has {', '.join(missing)}, and the build's ggml does not use it."
    if report.roofline.efficiency:
        evidence += f" Decode reaches {report.roofline.efficiency:.0%} of this machine's limit."
    return Finding(
        name="slow_build",
        engine=report.engine,
        gain=0.6 if ESSENTIAL_INSTRUCTIONS & set(missing) else 0.1,
        summary=f"This build of {report.engine} leaves the processor's vector instructions unused.",
        evidence=evidence,
        advice=for_server(
            report,
            llama="Use an official release, or build it on this machine with -DGGML_NATIVE=ON.",
            ollama="Use Ollama's official release, which has a library for each kind of processor.",
            other="Build ggml on this machine with -DGGML_NATIVE=ON.",
        ),
    )

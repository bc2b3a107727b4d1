"""Findings about how the machine runs a model. Each accounts for a share of the time in which it computed."""

import math

from llmtop.engine.adapters.adapter import Remedy
from llmtop.engine.analysis.findings.case import Case
from llmtop.engine.analysis.findings.offload import processor_matters
from llmtop.engine.analysis.report_format import Finding, Symptoms
from llmtop.engine.analysis.wording import counted

LEAST_BUSY_READINGS = 2  # A single one may be a passing disturbance.
LEAST_PAGING_READINGS = 3
BUSY_NEIGHBOUR_CORES = 0.4  # from which the load of other processes is more than a desktop's background
TELLING_WAIT_SHARE = 0.1  # of the threads' time, in which they were ready and had no core
COST_OF_A_WAIT = 1.5  # for its length, since one thread's wait holds up all the others
REMOTE_PAGE_SHARE = 0.3
ESSENTIAL_INSTRUCTIONS = {"AVX2", "NEON", "DOTPROD"}  # Without these, quantized products are several times slower.


def usable_cores(symptoms: Symptoms) -> float:
    """Give the cores that the affinity mask and a container's quota allow, or infinity if neither is known."""
    return min(symptoms.allowed_cores or math.inf, symptoms.quota_cores or math.inf)


def with_alternative(first: str, remedy: Remedy) -> Remedy:
    """Put another way out before a remedy's own."""
    return remedy._replace(advice=f"{first}, or {remedy.advice[0].lower()}{remedy.advice[1:]}")


def core_limit(case: Case) -> tuple[str, Remedy]:
    """Name what limits the cores, and say how to lift that limit or to keep within it."""
    machine = case.report.machine
    cores = usable_cores(case.symptoms)
    fewer = case.remedy("threads", threads=max(1, int(min(cores, machine.performance_cores or cores))))
    if cores == case.symptoms.quota_cores:
        return f"a container's quota of {counted(cores, 'core')}", with_alternative("Raise the quota", fewer)
    if cores < machine.cores:
        limit = f"the {cores:g} of {machine.cores} cores that the server's affinity mask allows"
        return limit, with_alternative("Widen the mask (taskset, CPUAffinity, cpuset)", fewer)
    return counted(cores, "physical core"), fewer


def too_many_threads(case: Case) -> Finding | None:
    """Find more threads than the cores that may be used."""
    report, symptoms, _ = case
    cores = usable_cores(symptoms)
    waited = symptoms.wait_share or 0
    busy = symptoms.busy_threads or 0
    if 0 < report.threads <= cores and (report.engine_info.device or busy <= report.threads + 1):
        return None  # The others are a driver's or answer HTTP, and no flag for threads changes those.
    # Beside a GPU, most threads may never run.
    is_set_too_high = report.threads > cores and processor_matters(report)
    threads = report.threads if is_set_too_high else busy
    # Threads that share a physical core do not wait for it, so there only their number tells.
    has_evidence = waited >= TELLING_WAIT_SHARE or busy > cores
    if symptoms.busy_readings < (1 if is_set_too_high else LEAST_BUSY_READINGS):
        return None
    if threads <= max(1, cores) or not has_evidence:
        return None
    limit, remedy = core_limit(case)
    evidence = f"Its threads waited for a core {waited:.0%} of the time, and they wait for each other at every node."
    if waited < TELLING_WAIT_SHARE:
        evidence = f"{busy} threads worked at once, and they wait for each other at every node."
    if symptoms.throttled_s:
        evidence += f" The quota held it back for {symptoms.throttled_s:.1f} s."
    share = 1 - cores / threads if symptoms.wait_share is None else min(0.95, 0.1 + COST_OF_A_WAIT * waited)
    return case.finding(
        "too_many_threads", share * case.computing_s, f"{threads} threads share {limit}.", evidence, remedy
    )


def busy_machine(case: Case) -> Finding | None:
    """Find other processes that keep the model's threads waiting for a core."""
    report, symptoms, _ = case
    others = symptoms.others_load or 0
    cores = report.logical_cores or report.machine.cores
    threads = symptoms.busy_threads or report.threads
    if symptoms.busy_readings < LEAST_BUSY_READINGS or others < BUSY_NEIGHBOUR_CORES:
        return None
    waited = symptoms.wait_share
    wants_more_cores = min(threads, cores) + others >= cores + BUSY_NEIGHBOUR_CORES
    is_crowded = wants_more_cores if waited is None else waited >= TELLING_WAIT_SHARE  # Only Linux tells the waits.
    if not is_crowded:
        return None
    whose = "engine" if report.source.kind == "own" else "server"
    own = "one thread" if threads == 1 else f"{threads} threads"
    evidence = f"They kept {others:.1f} of {counted(cores, 'core')} busy beside the {whose}'s {own}."
    if waited is not None:
        evidence += f" The {whose} waited for a core {waited:.0%} of the time."
    # Where the threads also wait for each other, no more is blamed on the others than they took.
    taken = others / cores / 2 if waited is None else min(waited, others / cores)
    adjustable = report.threads or threads  # A driver's threads are busy too, and no flag changes those.
    fewer = max(1, min(adjustable - 1, round(cores - others)))
    remedy = with_alternative("Stop them", case.remedy("threads", threads=fewer))
    if adjustable <= 1 or too_many_threads(case):  # That finding names a count, and two would disagree.
        remedy = Remedy("Stop them, or move them away.")
    seconds = min(0.9, 0.2 + COST_OF_A_WAIT * taken) * case.computing_s
    return case.finding("busy_machine", seconds, f"Other processes take the {whose}'s cores.", evidence, remedy)


def paging(case: Case) -> Finding | None:
    """Find weights that are read from disk for most of the time of the work."""
    symptoms = case.symptoms
    if symptoms.paging_readings < max(LEAST_PAGING_READINGS, symptoms.busy_readings / 2):
        return None
    evidence = f"It had {symptoms.major_faults:,} major page faults in {symptoms.busy_s:.0f} s of work"
    if symptoms.cores_used is not None:
        evidence += f", and used {symptoms.cores_used:.1f} cores meanwhile"
    evidence += f"; {symptoms.swap_mb:,.0f} MB of it are in swap." if symptoms.swap_mb else "."
    summary = "The model is read from disk again and again, because it does not fit in memory."
    cache = " or a smaller --cache-ram" if "--cache-ram" in case.report.spellings else ""
    return case.finding("paging", 0.9 * case.computing_s, summary, evidence, case.remedy("paging", cache=cache))


def numa(case: Case) -> Finding | None:
    """Find weights that lie in the memory of another NUMA node than the threads that read them."""
    remote = case.symptoms.remote_page_share or 0
    has_worked = case.symptoms.busy_readings >= LEAST_BUSY_READINGS
    if remote < REMOTE_PAGE_SHARE or not has_worked or not processor_matters(case.report):
        return None
    summary = "The weights lie on another NUMA node than the threads that read them."
    evidence = f"{remote:.0%} of its pages would have to move for each node to hold as much as it computes."
    return case.finding("numa", 0.4 * remote * case.computing_s, summary, evidence, case.remedy("numa"))


def slow_build(case: Case) -> Finding | None:
    """Find a build that was compiled without some of this processor's vector instructions."""
    report = case.report
    missing = report.engine_info.missing_instructions
    if not missing or not processor_matters(report):
        return None
    summary = f"This build of {report.engine} leaves the processor's vector instructions unused."
    evidence = f"The processor has {', '.join(missing)}, and the build's ggml does not use it."
    if report.roofline.efficiency:
        evidence += f" Decode reaches {report.roofline.efficiency:.0%} of this machine's limit."
    share = 0.6 if ESSENTIAL_INSTRUCTIONS & set(missing) else 0.1
    return case.finding("slow_build", share * case.computing_s, summary, evidence, case.remedy("build"))


RULES = (too_many_threads, busy_machine, paging, numa, slow_build)

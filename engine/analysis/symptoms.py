"""Measures what findings rest on, besides the ledger. Each figure is None or 0 where it could not be measured."""

import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

from llmtop.engine.adapters.ollama import ADAPTER as OLLAMA
from llmtop.engine.analysis.polled import is_serving, total_counted
from llmtop.engine.analysis.report_format import Report, Symptoms
from llmtop.engine.analysis.serving import latest_of_each
from llmtop.engine.analysis.totals import known_sum, ratio
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Step

BUSY_CORES = 0.2  # from which a process counts as at work
FAULTS_OF_PAGING = 20  # major ones in a reading
PAGE_BYTES = 4096
LEAST_MAJOR_FAULTS = 10  # A few come from libraries that are read for the first time.
READINGS_OF_A_RUN = 3
GROWTH_STEP_BYTES = 2_000_000
LEAST_GROWTH_STEPS = 4
LEAST_GROWTH_SHARE = 0.4
LEAST_GROWTH_REQUESTS = 12  # Fewer only fill the slots.
UNTELLING_FLAGS = ("--port", "--host", "--alias", "--media-path")  # They differ between any two runners.
NAMED_RELOAD_CAUSES = 3
NAMED_SAMPLING_SETTINGS = 4


def is_busy(reading: Reading) -> bool:
    """Tell whether the server worked on requests in the time of a reading."""
    if reading.server and reading.server.state in ("loading", "gone"):
        return False
    if reading.server and reading.server.running:
        return True
    if reading.server and reading.server.counts_live:  # SGLang keeps a core busy while it waits for requests.
        return is_serving(reading)
    if not reading.process or not reading.since_ns:
        return False
    # A process may be at work for all the time between two polls that find it idle.
    return (reading.process.cpu_ns or 0) >= BUSY_CORES * reading.since_ns


def measure_scheduling(symptoms: Symptoms, busy: Sequence[Reading]) -> None:
    """Sum up how the system ran the server's threads, and what else it ran meanwhile."""
    samples = [reading.scheduling for reading in busy if reading.scheduling]
    others = [each.system.others_load for each in busy if each.system and each.system.others_load is not None]
    symptoms.others_load = statistics.median(others) if others else None
    if not samples:
        return
    wait_ns = sum(sample.wait_ns for sample in samples)
    symptoms.busy_threads = statistics.median_high(sample.busy_threads for sample in samples)
    ready_ns = wait_ns + sum(sample.run_ns for sample in samples)
    symptoms.wait_share = wait_ns / ready_ns if ready_ns else None  # Only Linux tells.
    symptoms.throttled_s = sum(sample.throttled_ns for sample in samples) / 1e9
    symptoms.allowed_cores = samples[-1].allowed_cores
    symptoms.quota_cores = samples[-1].quota_cores
    symptoms.swap_mb = ratio(samples[-1].swap_bytes, 1e6)


def measure_paging(symptoms: Symptoms, busy: Sequence[Reading]) -> None:
    """While a model is read for the first time, each fault makes the process larger. In paging, it does not."""
    samples = [reading.process for reading in busy if reading.process]
    symptoms.major_faults = sum(sample.major_faults or 0 for sample in samples)
    paging = [sample for sample in samples if (sample.major_faults or 0) >= FAULTS_OF_PAGING]
    keeps_growing = all(
        (now.rss or 0) - (then.rss or 0) >= (now.major_faults or 0) * PAGE_BYTES / 2 for then, now in pairwise(paging)
    )
    symptoms.paging_readings = 0 if keeps_growing else len(paging)
    symptoms.cores_used = ratio(known_sum(sample.cpu_ns for sample in samples), symptoms.busy_s, 1e-9)


def measure_load(symptoms: Symptoms, readings: Sequence[Reading]) -> None:
    """Note how many slots the server has, and how many clients wanted them."""
    servers = [reading.server for reading in readings if reading.server]
    symptoms.slots = next((server.slots for server in reversed(servers) if server.slots), None)
    running = [server.running for server in servers if server.running]
    symptoms.mean_running = statistics.fmean(running) if running else None
    symptoms.was_full = max(running, default=1) >= (symptoms.slots or 1)
    by_counters = [(server.running or 0) + server.queued for server in servers if server.queued]
    by_connections = [server.clients.most_waiting for server in servers if server.clients]
    symptoms.preemptions = sum(server.counted.preemptions or 0 for server in servers if server.counted)
    symptoms.queued_s = sum((each.server.queued or 0) * each.since_ns for each in readings if each.server) / 1e9
    symptoms.most_clients = max([*by_counters, *by_connections], default=0)


def measure_growth(symptoms: Symptoms, busy: Sequence[Reading]) -> None:
    """The first work reads the weights and fills the buffers. What comes later, and in many steps, is kept for good."""
    sizes = [each.process.rss for each in busy if each.process and each.process.rss and each.model == busy[-1].model][
        1:
    ]
    peaks = list(accumulate(sizes, max))
    steps = [after - before for before, after in pairwise(peaks) if after - before >= GROWTH_STEP_BYTES]
    if len(steps) >= LEAST_GROWTH_STEPS and (growth := sizes[-1] - sizes[0]) >= LEAST_GROWTH_SHARE * sizes[0]:
        symptoms.growth_mb = growth / 1e6


def count_drafts(steps: Sequence[Step]) -> dict[str, int]:
    """Count drafted and accepted tokens. A round's first token was sampled by the main model."""
    rounds = [span for step in steps for span in step.spans if span.generated and span.tokens > 1]
    return {
        "drafts": len(rounds),
        "drafted_tokens": sum(span.tokens - 1 for span in rounds),
        "accepted_tokens": sum(max(0, span.kept - 1) for span in rounds),
    }


def measure_drafts(symptoms: Symptoms, steps: Sequence[Step], stream: Recording) -> None:
    """Take the drafts from the passes, or else from the server's own counters."""
    counted = total_counted(stream.readings)
    for name, count in count_drafts(steps).items():
        setattr(symptoms, name, count + stream.earlier.symptoms[name] or getattr(counted, name, None) or 0)


def differences(before: ModelLoaded, after: ModelLoaded) -> list[str]:
    """List the options in which two loads of one model differ."""
    changed = []
    if before.settings and after.settings:
        for name, option in (("context", "num_ctx"), ("threads", "num_thread")):
            old = getattr(before.settings, name)
            new = getattr(after.settings, name)
            if old and new and old != new:
                changed.append(f"{option} {min(old, new)} and {max(old, new)}")
    flags = [flag for flag in before.flags | after.flags if flag not in UNTELLING_FLAGS]
    return changed or [flag for flag in flags if before.flags.get(flag) != after.flags.get(flag)]


def measure_reloads(symptoms: Symptoms, stream: Recording) -> None:
    """A model that appears again in another runner of the same server was reloaded."""
    latest: dict[str, ModelLoaded] = {}
    causes: Counter[str] = Counter()
    for loaded in stream.models:
        is_ollama = loaded.engine is not None and loaded.engine.name == OLLAMA.engine
        is_in_a_runner = is_ollama or loaded.pid not in (None, stream.header.source.pid)
        if loaded.role != "main" or not is_in_a_runner or loaded.is_restart:
            continue
        # A router may keep several presets of one file loaded, each under its own alias.
        name = loaded.flags.get("--alias") or loaded.description.path or loaded.description.name
        if name in latest:
            symptoms.reloads += 1
            symptoms.reload_s += (loaded.load_ns or 0) / 1e9
            symptoms.reloaded_model = loaded.description.name
            causes.update(differences(latest[name], loaded))
        latest[name] = loaded
    symptoms.reload_causes = [cause for cause, _ in causes.most_common(NAMED_RELOAD_CAUSES)]


def measure_sampling(symptoms: Symptoms, requests: Sequence[Request]) -> None:
    """Count the requests whose settings make each sample expensive, and name some of those settings."""
    heavy = [request for request in requests if request.heavy_sampling]
    settings = {setting for request in heavy for setting in request.heavy_sampling}
    symptoms.heavy_sampling = sorted(settings)[:NAMED_SAMPLING_SETTINGS]
    symptoms.heavy_sampling_share = len(heavy) / len(requests) if requests else 0.0


def symptoms_of_own_loop(report: Report) -> Symptoms:
    """llmtop's own loop takes no readings, and so its whole run stands for a few that are alike."""
    faults = report.memory.major_faults or 0
    busy_s = report.passes_ms() / 1000
    return Symptoms(
        state=None,
        watched_s=busy_s,
        busy_s=busy_s,
        busy_readings=READINGS_OF_A_RUN,
        busy_threads=report.threads,
        allowed_cores=report.machine.cores,
        others_load=report.others_load,
        major_faults=faults,
        paging_readings=READINGS_OF_A_RUN if faults >= max(LEAST_MAJOR_FAULTS, report.decode.tokens) else 0,
    )


def measure_symptoms(stream: Recording, steps: Sequence[Step]) -> Symptoms:
    """Measure all symptoms of a watched server. `steps` are the main model's measured ones."""
    readings = stream.readings
    loaded_at = min((loaded.at_ns for loaded in stream.models), default=0)
    busy = [reading for reading in readings if reading.at_ns > loaded_at and is_busy(reading)]
    requests = latest_of_each(stream.requests)
    symptoms = Symptoms(
        state=readings[-1].server.state if readings and readings[-1].server else None,
        watched_s=sum(reading.since_ns for reading in readings) / 1e9,
        busy_s=sum(reading.since_ns for reading in busy) / 1e9,
        busy_readings=len(busy),
    )
    measure_scheduling(symptoms, busy)
    measure_paging(symptoms, busy)
    measure_load(symptoms, readings)
    if len(requests) >= LEAST_GROWTH_REQUESTS or stream.earlier.requests:
        measure_growth(symptoms, busy)
    measure_drafts(symptoms, steps, stream)
    symptoms.has_sliding_windows = any(loaded.has_sliding_windows for loaded in stream.models)
    measure_reloads(symptoms, stream)
    placed = [reading.scheduling.remote_page_share for reading in readings if reading.scheduling]
    symptoms.remote_page_share = next((share for share in reversed(placed) if share is not None), None)
    measure_sampling(symptoms, requests)
    return symptoms

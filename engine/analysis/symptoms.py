"""Measures what a server's findings rest on. Each figure is None or 0 where it could not be measured."""

import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from llmtop.engine.analysis.polled import progress_in, total_counted
from llmtop.engine.analysis.report_format import Symptoms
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
LONG_PROMPT_TOKENS = 128
SIMILAR_LENGTHS = (0.85, 1.6)  # of a prompt, against the one before: alike, or grown by a turn
LEAST_SIGHTINGS = 3  # of a free slot; fewer may be the moments between two requests
LEAST_CACHED_SHARE = 0.3  # of a prompt; with less, it missed the cache
STALL_TIMES_THE_USUAL = 8  # against the median decode pass
SHORTEST_STALL_NS = 400_000_000
UNTELLING_FLAGS = ("--port", "--host", "--alias", "--media-path")  # They differ between any two runners.
NAMED_RELOAD_CAUSES = 3
NAMED_SAMPLING_SETTINGS = 4
COUNTED_SYMPTOMS = (
    "long_prompts",
    "similar_prompts",
    "missed_prompts",
    "missed_tokens",
    "missed_s",
    "stalled_s",
    "drafts",
    "drafted_tokens",
    "accepted_tokens",
)


def is_busy(reading: Reading) -> bool:
    """Tell whether the server worked on requests in the time of a reading."""
    if reading.server and reading.server.state in ("loading", "gone"):
        return False
    if reading.server and reading.server.running:
        return True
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
    symptoms.wait_share = wait_ns / max(1, wait_ns + sum(sample.run_ns for sample in samples))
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


def idle_connections(readings: Sequence[Reading]) -> int:
    """Count the connections that clients keep open without a request. They show while a slot is free."""
    spare = []
    for reading in readings:
        server = reading.server
        if server is None or server.connections is None or server.state or not reading.since_ns:
            continue
        if not is_busy(reading):
            spare.append(server.connections)
        elif server.running is not None and 0 < server.running < (server.slots or 0):
            spare.append(max(0, server.connections - server.running))
    return statistics.median_low(spare) if len(spare) >= LEAST_SIGHTINGS else 0


def measure_queue(symptoms: Symptoms, busy: Sequence[Reading], idle: int) -> None:
    """Without a count of its own, a queue shows as more connections than slots while every slot is taken."""
    servers = [reading.server for reading in busy if reading.server]
    symptoms.slots = next((server.slots for server in reversed(servers) if server.slots), None)
    waiting = [(each.server.queued, each.since_ns) for each in busy if each.server and each.server.queued is not None]
    symptoms.queue_is_counted = bool(waiting)
    if not waiting:
        for reading in busy:
            server = reading.server
            if server and server.connections is not None and server.slots:
                is_full = server.running is None or server.running >= server.slots
                waiting.append((max(0, server.connections - idle - server.slots) if is_full else 0, reading.since_ns))
    if total_ns := sum(ns for _, ns in waiting):
        symptoms.queued_share = sum(ns for count, ns in waiting if count) / total_ns
        symptoms.mean_queued = sum(count * ns for count, ns in waiting) / total_ns
    running = [server.running for server in servers if server.running]
    symptoms.mean_running = statistics.fmean(running) if running else None


def measure_cache(symptoms: Symptoms, requests: Sequence[Request], prefill_tok_s: float | None) -> None:
    """A miss is a long prompt that is about as long as the one before, and was mostly computed again."""
    read = [each for each in requests if each.cached_tokens is not None and (each.first_token_ns or each.ended_ns)]
    read = [each for each in read if (each.prompt_tokens or 0) >= LONG_PROMPT_TOKENS]
    symptoms.long_prompts = max(0, len(read) - 1)
    shortest, longest = SIMILAR_LENGTHS
    for before, request in pairwise(read):
        length = request.prompt_tokens or 0
        cached = request.cached_tokens or 0
        if not shortest <= length / (before.prompt_tokens or 1) <= longest:
            continue
        symptoms.similar_prompts += 1
        if cached < LEAST_CACHED_SHARE * length:
            symptoms.missed_prompts += 1
            symptoms.missed_tokens += length - cached
            symptoms.missed_s += ((request.first_token_ns or request.at_ns) - request.arrived_ns) / 1e9
    if prefill_tok_s and any(request.is_polled for request in read):
        symptoms.missed_s = symptoms.missed_tokens / prefill_tok_s


def measure_stalls(symptoms: Symptoms, steps: Sequence[Step], readings: Sequence[Reading]) -> None:
    """A stall is a long wait for a request's next token, during which prompt tokens were computed."""
    decode_ns = [step.wall_ns for step in steps if step.phase == "decode"]
    least_ns = max(SHORTEST_STALL_NS, STALL_TIMES_THE_USUAL * statistics.median(decode_ns or [0]))
    token_at: dict[int | None, int] = {}  # by request
    prompt_at = 0  # the end of the latest pass with prompt tokens
    counted_until = 0  # so that a wait which several requests share counts once
    stalls = []
    for step in steps:
        if step.phase != "decode":
            prompt_at = step.at_ns
        for span in step.spans:
            before = token_at.get(span.request)
            if span.generated and before is not None and before < prompt_at and step.at_ns - before >= least_ns:
                stalls.append(step.at_ns - max(before, counted_until))
                counted_until = step.at_ns
            if span.outputs:
                token_at[span.request] = step.at_ns
    symptoms.longest_stall_s = max(stalls) / 1e9 if stalls else None
    symptoms.stalled_s = (sum(stalls) + sum(progress.stalled_ns for progress in progress_in(readings))) / 1e9


def measure_drafts(symptoms: Symptoms, steps: Sequence[Step], readings: Sequence[Reading]) -> None:
    """Count drafted and accepted tokens, from the passes or else from the server's own counters."""
    rounds = [span for step in steps for span in step.spans if span.generated and span.tokens > 1]
    if rounds:
        # A round's first token was sampled by the main model, and the others are the draft.
        symptoms.drafts = len(rounds)
        symptoms.drafted_tokens = sum(span.tokens - 1 for span in rounds)
        symptoms.accepted_tokens = sum(max(0, span.kept - 1) for span in rounds)
    elif counted := total_counted(readings):
        symptoms.drafts = counted.drafts or 0
        symptoms.drafted_tokens = counted.drafted_tokens or 0
        symptoms.accepted_tokens = counted.accepted_tokens or 0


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
        is_ollama = loaded.engine is not None and loaded.engine.name == "Ollama"
        is_in_a_runner = is_ollama or loaded.pid not in (None, stream.header.source.pid)
        if loaded.role != "main" or not is_in_a_runner or loaded.is_restart:
            continue
        name = loaded.description.path or loaded.description.name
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


def counted_symptoms(steps: Sequence[Step], requests: Sequence[Request]) -> dict[str, int]:
    """Measure the symptoms of some passes and requests that can be added to those of later ones."""
    symptoms = Symptoms(state=None, watched_s=0, busy_s=0, busy_readings=0)
    measure_cache(symptoms, requests, None)
    measure_stalls(symptoms, steps, [])
    measure_drafts(symptoms, steps, [])
    return {name: getattr(symptoms, name) for name in COUNTED_SYMPTOMS}


def measure_symptoms(stream: Recording, steps: Sequence[Step], prefill_tok_s: float | None) -> Symptoms:
    """Measure all symptoms of a watched server. `steps` are the main model's measured ones."""
    readings = stream.readings
    loaded_at = min((loaded.at_ns for loaded in stream.models), default=0)
    busy = [reading for reading in readings if reading.at_ns > loaded_at and is_busy(reading)]
    requests = sorted(latest_of_each(stream.requests), key=lambda request: request.arrived_ns)
    symptoms = Symptoms(
        state=readings[-1].server.state if readings and readings[-1].server else None,
        watched_s=sum(reading.since_ns for reading in readings) / 1e9,
        busy_s=sum(reading.since_ns for reading in busy) / 1e9,
        busy_readings=len(busy),
    )
    measure_scheduling(symptoms, busy)
    measure_paging(symptoms, busy)
    measure_queue(symptoms, busy, idle_connections(readings))
    measure_cache(symptoms, requests, prefill_tok_s)
    measure_stalls(symptoms, steps, readings)
    measure_drafts(symptoms, steps, readings)
    for name, earlier in stream.earlier.symptoms.items():
        setattr(symptoms, name, getattr(symptoms, name) + earlier)
    measure_reloads(symptoms, stream)
    placed = [reading.scheduling.remote_page_share for reading in readings if reading.scheduling]
    symptoms.remote_page_share = next((share for share in reversed(placed) if share is not None), None)
    measure_sampling(symptoms, requests)
    return symptoms

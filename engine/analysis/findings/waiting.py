"""Findings that explain the parts of the ledger in which a request did not advance."""

import math

from llmtop.engine.adapters import BY_ENGINE
from llmtop.engine.adapters.adapter import Remedy
from llmtop.engine.adapters.llama_server import CACHE_RAM
from llmtop.engine.analysis.findings.case import Case
from llmtop.engine.analysis.findings.remedies import flag_value, spelled
from llmtop.engine.analysis.ledger import crowding
from llmtop.engine.analysis.report_format import Finding, Report
from llmtop.engine.analysis.wording import counted, in_seconds
from llmtop.engine.records.waits import LONG_STALL_NS, Cause, Miss

TELLING_SHARE = 0.1  # of all that clients waited
TELLING_STALL_SHARE = 0.15  # Clients that begin together stall each other for a tenth.
LEAST_SECONDS = 0.25
SMALLEST_BATCH = 32  # tokens
USUAL_BATCH = 64  # where the speed of prefill is not known
SMALLEST_CONTEXT = 4096  # that advice names
CONTEXT_STEP = 1024
DEFAULT_CACHE_MIB = 8192
LEAST_GROWTH_MB = 100
SUMMARY_OF_CAUSE: dict[Cause | None, str] = {
    "volatile": "A short stretch of each prompt changes, so all that follows it is read again.",
    "reordered": "The same blocks come in another order, so the prompt is read again.",
    "edited": "Old messages are dropped or changed, so the rest of the prompt is read again.",
    "rewritten": "The model's answers come back in another form, so they are read again.",
    "evicted": "Conversations push each other out of the cache.",
    "no_rollback": "This model cannot go back to a prefix in its cache, so the prompt is read again.",
    None: "Each turn of a conversation differs early, so the rest is read again.",
}


def is_telling(case: Case, seconds: float, least_share: float = TELLING_SHARE) -> bool:
    return seconds >= LEAST_SECONDS and case.ledger.share(seconds) >= least_share


def place_of(miss: Miss) -> str:
    """Say where a prompt first differs. Messages are numbered as in the request's list, from 0."""
    return f"token {miss.position:,}" + ("" if miss.message is None else f", in messages[{miss.message}]")


def stalls_by_rereads(case: Case) -> float:
    """Give the seconds of the long stalls that went to other requests' rereads. They end with the misses."""
    ledger = case.ledger
    prompts_s = ledger.of("reread", "prefill")
    return ledger.sums.long_stall_s * ledger.of("reread") / prompts_s if prompts_s else 0


def for_want_of_a_slot(case: Case) -> tuple[float, int]:
    """Give the seconds of the queue in which every slot was taken, and the most clients at once."""
    ledger = case.ledger
    seconds = ledger.of("queue")
    timed = [request for request in ledger.requests if request.started_ns is not None]
    if timed and case.symptoms.slots:
        share, most = crowding(timed, case.symptoms.slots)
        with_a_free_slot_s = (1 - share) * ledger.sums.seconds["queue"]
        return seconds - with_a_free_slot_s, max(most, case.symptoms.most_clients)
    return seconds, case.symptoms.most_clients


def whole_context(case: Case) -> int:
    """Without -np, llama-server's slots share one KV cache. With it, they divide -c among them unless -kvu is given."""
    report = case.report
    has_set_slots = (flag_value(report, "-np", "--parallel", "LLAMA_ARG_N_PARALLEL") or "-1") != "-1"
    is_shared = flag_value(report, "-kvu", "--kv-unified", "LLAMA_ARG_KV_UNIFIED") is not None
    is_divided = has_set_slots and not is_shared
    return report.settings.context * ((case.symptoms.slots or 1) if is_divided else 1)


def context_for(tokens: float) -> int:
    """Give a round context that holds so many tokens."""
    return math.ceil(tokens / CONTEXT_STEP) * CONTEXT_STEP


def more_slots(case: Case, slots: int) -> Remedy:
    """Advise slots that share one KV cache, so that they take no more memory. Only an old build must divide it."""
    report = case.report
    adapter = BY_ENGINE.get(report.engine)
    if adapter and report.model.architecture in adapter.serial_architectures:
        return case.remedy("serial_model", slots=slots, architecture=report.model.architecture)
    context = report.settings.context
    if not context or not case.knows("slots_and_context"):
        return case.remedy("slots", slots=slots)
    if spelled(report, "--kv-unified") is None:
        return case.remedy("divided_slots", slots=slots, context=context * slots)
    lengths = sorted((request.prompt_tokens or 0) + request.generated_tokens for request in case.ledger.requests)
    needed = sum(lengths[-slots:])  # When a shared cache is full, every request in it fails.
    if needed <= whole_context(case):
        return case.remedy("slots", slots=slots)
    return case.remedy("slots_and_context", slots=slots, context=context_for(needed))


def queueing(case: Case) -> Finding | None:
    """Find requests that wait because every slot is taken."""
    seconds, most = for_want_of_a_slot(case)
    if case.symptoms.preemptions or not is_telling(case, seconds):  # With a full KV cache, more slots would not help.
        return None
    slots = case.symptoms.slots
    room = f"its {counted(slots, 'slot')}" if slots else "it serves"
    summary = f"There are more clients than {room}."
    evidence = f"Requests waited {in_seconds(seconds)} for a slot" + (f", with up to {most} at once." if most else ".")
    return case.finding("queueing", seconds, summary, evidence, more_slots(case, max(most, (slots or 0) + 1)))


def cache_limit_mib(report: Report) -> str:
    """Give the memory that llama-server may fill with idle conversations, as it was typed."""
    return flag_value(report, *CACHE_RAM) or str(DEFAULT_CACHE_MIB)


def remedy_for_a_miss(case: Case, cause: Cause | None) -> Remedy:
    report = case.report
    if cause == "evicted":
        mib = cache_limit_mib(report)
        if spelled(report, "--cache-ram") is None:
            return more_slots(case, (case.symptoms.slots or 1) + 1)
        return case.remedy(cause, mib=max(DEFAULT_CACHE_MIB, 2 * int(mib) if mib.isdecimal() else 0))
    if cause == "no_rollback" and case.symptoms.has_sliding_windows and case.knows("whole_windows"):
        return case.remedy("whole_windows")
    checkpoints = (spelled(report, "--ctx-checkpoints", "--swa-checkpoints") or "--ctx-checkpoints").split()[0]
    kept = flag_value(report, "-ctxcp", "--ctx-checkpoints", "--swa-checkpoints", "LLAMA_ARG_CTX_CHECKPOINTS")
    if cause == "no_rollback" and kept != "0":  # It has its checkpoints, and none lay at that place.
        return case.remedy("nearer_checkpoint")
    return case.remedy(cause or "unknown_miss", checkpoints=checkpoints)


def prompt_cache_miss(case: Case) -> Finding | None:
    """Find prompt tokens that the server computed although it had computed them before."""
    sums = case.ledger.sums
    reread_s = case.ledger.of("reread")
    stalled_s = stalls_by_rereads(case)
    seconds = reread_s + stalled_s
    if not is_telling(case, seconds):
        return None
    cause = max(sums.reread_s, key=lambda cause: sums.reread_s[cause])
    prompts = counted(sums.misses.total(), "prompt")
    evidence = f"{sums.reread_tokens.total():,} tokens of {prompts} were read again, in {in_seconds(reread_s)}."
    if stalled_s:
        evidence += f" That stalled other requests for {in_seconds(stalled_s)}."
    requests = [*case.ledger.requests, *sums.slowest]
    if misses := [request.miss for request in requests if request.miss and request.miss.cause == cause]:
        worst = max(misses, key=lambda miss: miss.reread_tokens)
        if cause not in ("evicted", "no_rollback"):
            evidence += f" The largest miss first differs at {place_of(worst)}."
    if others := [
        f"{other} {in_seconds(took)}" for other, took in sums.reread_s.most_common() if other not in (cause, None)
    ]:
        evidence += f" Other causes: {', '.join(others)}."
    remedy = remedy_for_a_miss(case, cause)
    finding = case.finding("prompt_cache_miss", seconds, SUMMARY_OF_CAUSE[cause], evidence, remedy)
    finding.cause = cause
    return finding


def smaller_batch(report: Report) -> int:
    """Choose a batch that takes half of a pause which a reader notices."""
    tok_s = report.prefill.tok_s or report.mixed.tok_s
    fitting = 2 ** int(math.log2(max(1, tok_s * LONG_STALL_NS / 2e9))) if tok_s else USUAL_BATCH
    batch = flag_value(report, "-b", "--batch-size", "LLAMA_ARG_BATCH") or ""
    return max(SMALLEST_BATCH, min(fitting, int(batch) // 2) if batch.isdecimal() else fitting)


def prefill_stalls(case: Case) -> Finding | None:
    """Find generating requests that stand still while another request's prompt is computed."""
    seconds = case.ledger.sums.long_stall_s - stalls_by_rereads(case)
    if not is_telling(case, seconds, TELLING_STALL_SHARE):
        return None
    evidence = f"Generating requests stood still for {in_seconds(seconds)}, in pauses of over {LONG_STALL_NS / 1e9:g} s"
    if longest_ms := case.report.serving.itl_ms.max:
        evidence += f" and up to {longest_ms / 1000:.1f} s"
    remedy = case.remedy("batch", batch=smaller_batch(case.report))
    return case.finding(
        "prefill_stalls", seconds, "One request's long prompt stalls the others' tokens.", f"{evidence}.", remedy
    )


def failed_requests(case: Case) -> Finding | None:
    """Find requests that the server gave up. All their time was for nothing."""
    sums = case.ledger.sums
    if not sums.failed:
        return None
    context = case.report.settings.context
    summary = f"{counted(sums.failed, 'request')} failed, because the model could not compute a batch."
    evidence = "That happens when the KV cache is full, and then every request in it fails."
    if context:
        evidence += f" It holds {context:,} tokens."
    sharing = max(2, case.symptoms.slots or 1, case.report.most_requests_in_a_pass)  # Polls may miss the slots.
    remedy = case.remedy("context", context=max(SMALLEST_CONTEXT, context * sharing))
    return case.finding("failed_requests", sums.failed_s, summary, evidence, remedy)


def reloads(case: Case) -> Finding | None:
    """Find a model that is unloaded and loaded again between requests."""
    symptoms = case.symptoms
    count = symptoms.reloads
    is_repeated = count > 1  # One reload without a changed option is only a keep-alive that ran out.
    if not count or not (is_repeated or symptoms.reload_causes):
        return None
    evidence = f"It was loaded again {'once' if count == 1 else f'{count} times'} in {symptoms.watched_s:.0f} s"
    if symptoms.reload_s:
        evidence += f", which took {symptoms.reload_s:.1f} s and emptied its cache"
    if symptoms.reload_causes:
        evidence += f". Its runners differ in {'; '.join(symptoms.reload_causes)}"
    summary = f"{symptoms.reloaded_model} is unloaded and loaded again between requests."
    remedy = case.remedy("options" if symptoms.reload_causes else "reloads")
    return case.finding("reloads", symptoms.reload_s, summary, f"{evidence}.", remedy)


def kv_preemption(case: Case) -> Finding | None:
    """Find running requests that were set aside because the KV cache was full. They are computed again later."""
    preemptions = case.symptoms.preemptions
    if not preemptions:
        return None
    # The server's gauge of waiting requests holds those that were set aside, and those that found no room.
    seconds = max(case.symptoms.queued_s, case.ledger.of("queue"))
    set_aside = counted(preemptions, "request was", "requests were")
    evidence = f"{set_aside} set aside, and requests waited about {in_seconds(seconds)} for room."
    summary = "The KV cache is too small for the requests that run together."
    return case.finding("kv_preemption", seconds, summary, evidence, case.remedy("preemption"))


def memory_growth(case: Case) -> Finding | None:
    """Find memory that grows with each conversation. It costs no time until the machine pages."""
    growth_mb = case.symptoms.growth_mb or 0
    if growth_mb < LEAST_GROWTH_MB:
        return None
    evidence = f"It grew by {growth_mb:,.0f} MB in several steps."
    limit = cache_limit_mib(case.report)
    if case.knows("kept_conversations"):
        if limit == "0":
            return None
        evidence += f" That is no leak: the server keeps idle conversations in memory, up to --cache-ram {limit} MiB."
    remedy = case.remedy("kept_conversations", mib=2 ** int(math.log2(growth_mb / 2)))
    return case.finding("memory_growth", 0, "Its memory grows with each new conversation.", evidence, remedy)


RULES = (failed_requests, queueing, prompt_cache_miss, prefill_stalls, reloads, kv_preemption, memory_growth)

"""Findings about how a server's settings meet its requests."""

import math

from llmtop.engine.analysis.findings.remedies import flag_value, for_server, spelled
from llmtop.engine.analysis.findings.server_machine import LEAST_BUSY_READINGS
from llmtop.engine.analysis.report_format import Finding, Report, Symptoms
from llmtop.engine.analysis.symptoms import LEAST_CACHED_SHARE
from llmtop.engine.analysis.wording import counted

LEAST_QUEUED_SHARE = 0.3  # of the readings in which it worked
LEAST_CROWDED_SHARE = 0.6  # the same, where only connections show, since a client may keep an idle one open
LEAST_MISSES = 2
LEAST_MISSED_SHARE = 0.6  # of the long prompts; fewer unrelated ones than that are alike in length by chance
SORT_NS = 100  # at most, for each token of the vocabulary
TELLING_SHARE = 0.1  # of the time
LEAST_DRAFTS = 10
LEAST_GAIN_OF_A_DRAFT = 0.25  # accepted tokens; below it, no draft is cheap enough
LEAST_DRAFT_LOSS = 0.05  # of a token's time
LONG_DRAFT_TOKENS = 2  # from which checking a draft costs clearly more than a pass of one token
LEAST_STALLED_S = 1
SLOW_SAMPLE_MS = 0.5  # In a tiny model, even quick sampling is a large share of a token.
LEAST_HEAVY_SAMPLING_SHARE = 0.5  # of the requests
# These are the batches that advice names, in tokens.
SMALLER_BATCH = 64
SMALLEST_BATCH = 32
SMALLER_GPU_BATCH = 512
DRAFT_MODEL_FLAGS = ("-md", "--model-draft", "--spec-draft-model")


def queueing(report: Report, symptoms: Symptoms) -> Finding | None:
    """Find requests that wait because every slot is taken."""
    share = symptoms.queued_share or 0
    least = LEAST_QUEUED_SHARE if symptoms.queue_is_counted else LEAST_CROWDED_SHARE
    if share < least or symptoms.busy_readings < LEAST_BUSY_READINGS:
        return None
    waiting = symptoms.mean_queued or 0
    if not symptoms.queue_is_counted and waiting <= 1:  # One more connection may be a client that keeps it alive.
        return None
    served = symptoms.mean_running or symptoms.slots or 1
    waited = waiting / (waiting + served)  # By Little's law, this is a request's share of time in the queue.
    wanted = math.ceil(served + waiting)
    evidence = f"{waiting:.1f} requests waited on average while {served:.1f} were served"
    if not symptoms.queue_is_counted:
        evidence = f"With every slot taken, {waiting:.1f} more connections were open on average"
    slots = f"its {counted(symptoms.slots, 'slot')}" if symptoms.slots else "it serves"
    context = f" -c {report.settings.context * wanted}" if report.settings.context else ""
    return Finding(
        name="queueing",
        engine=report.engine,
        gain=min(0.9, waited),
        summary=f"There are more clients than {slots}.",
        evidence=f"{evidence}, so a request spends about {waited:.0%} of its time in the queue.",
        advice=for_server(
            report,
            llama=f"Start it with -np {wanted}{context}, if the KV cache then still fits.",
            ollama=f"Set OLLAMA_NUM_PARALLEL={wanted}, which multiplies the KV cache.",
            other=f"Raise {'--max-num-seqs' if report.engine == 'vLLM' else '--max-running-requests'} or the KV cache.",
        ),
    )


def share_of_work(seconds: float, symptoms: Symptoms) -> float:
    """Give some seconds as a share of the time in which the server worked."""
    return min(1.0, seconds / symptoms.busy_s) if symptoms.busy_s else 0


def prompt_cache_miss(report: Report, symptoms: Symptoms) -> Finding | None:
    """Find long prompts that were computed again, although they look like the prompt before."""
    missed = symptoms.missed_prompts
    share = share_of_work(symptoms.missed_s, symptoms)
    if missed < max(LEAST_MISSES, LEAST_MISSED_SHARE * symptoms.long_prompts) or share < TELLING_SHARE:
        return None
    advice = "If they share their start, move times and counters to the prompt's end."
    checkpoints = spelled(report, "--ctx-checkpoints", "--swa-checkpoints")
    keeps_more = [flag for flag in (checkpoints, spelled(report, "--swa-full")) if flag]
    if report.engine == "llama.cpp" and keeps_more:
        advice += f" If the model is hybrid or has a sliding window, try {' or '.join(keeps_more)}."
    return Finding(
        name="prompt_cache_miss",
        engine=report.engine,
        gain=0.8 * share,
        summary="Long prompts are computed again from their start. Should they have been in the cache?",
        evidence=(
            f"{missed} of {symptoms.long_prompts} long prompts were about as long as the one before, and were under "
            f"{LEAST_CACHED_SHARE:.0%} cached. Their {symptoms.missed_tokens:,} tokens took about "
            f"{symptoms.missed_s:.1f} s, {share:.0%} of its work."
        ),
        advice=advice,
    )


def smaller_batch(report: Report) -> int:
    """Choose a batch that is short enough for other requests' tokens to come between the parts of a prompt."""
    if report.engine_info.device:
        return SMALLER_GPU_BATCH
    batch = flag_value(report, "-b", "--batch-size", "LLAMA_ARG_BATCH") or ""
    if not batch.isdecimal():
        return SMALLER_BATCH
    return min(SMALLER_BATCH, max(SMALLEST_BATCH, int(batch) // 2))


def prefill_stalls(report: Report, symptoms: Symptoms) -> Finding | None:
    """Find generating requests that stand still while another request's prompt is computed."""
    share = share_of_work(symptoms.stalled_s, symptoms)
    if symptoms.stalled_s < LEAST_STALLED_S or share < TELLING_SHARE:
        return None
    evidence = f"Generating requests stood still for {symptoms.stalled_s:.1f} s, {share:.0%} of its work"
    if symptoms.longest_stall_s:
        evidence += f", and for up to {symptoms.longest_stall_s:.1f} s at a time"
    smaller = smaller_batch(report)
    return Finding(
        name="prefill_stalls",
        engine=report.engine,
        gain=0.85 * share,
        summary="One request's long prompt stalls the others' tokens.",
        evidence=f"{evidence}.",
        advice=for_server(
            report,
            llama=f"Start it with -b {smaller}, so that tokens come between the parts of a prompt.",
            ollama=f"Set PARAMETER num_batch {smaller} in the Modelfile.",
            other="Lower the number of prompt tokens in a batch.",
        ),
    )


def could_sampling_tell(report: Report) -> bool:
    """Where a token takes long, even a sort of the whole vocabulary is a small part of it."""
    if not report.model.vocabulary or not report.decode.tok_s:
        return True
    return report.model.vocabulary * SORT_NS / 1e9 * report.decode.tok_s >= TELLING_SHARE


def slow_sampling(report: Report, symptoms: Symptoms) -> Finding | None:
    """Find expensive sampling, from its measured time or else from the settings that clients send."""
    advice = "Have the clients send a top_k of 20 to 100, and no penalties or grammar unless they need them."
    if flag_value(report, "--top-k", "LLAMA_ARG_TOP_K"):
        advice = f"Start it with --top-k 40. {advice}"
    sampling = next((row for row in report.stages if row.name == "sample"), None)
    if sampling and sampling.share >= TELLING_SHARE and (sampling.ms_per_token or 0) >= SLOW_SAMPLE_MS:
        gain = sampling.share
        summary = "The sampler's settings make each token expensive."
        evidence = f"Choosing a token takes {sampling.ms_per_token:.1f} ms, {sampling.share:.0%} of its time."
    elif symptoms.heavy_sampling_share >= LEAST_HEAVY_SAMPLING_SHARE and could_sampling_tell(report):
        gain = 0.15
        summary = "The sampler's settings may make each token expensive."
        evidence = (
            f"{symptoms.heavy_sampling_share:.0%} of the requests ask for {', '.join(symptoms.heavy_sampling)}, which "
            "goes through the whole vocabulary for each token. Only `llmtop run` can measure what that costs."
        )
    else:
        return None
    return Finding(
        name="slow_sampling",
        engine=report.engine,
        gain=gain,
        summary=summary,
        evidence=evidence,
        advice=advice,
    )


def draft_loss(report: Report, symptoms: Symptoms) -> Finding | None:
    """Find speculative decoding whose accepted tokens do not pay for its drafts."""
    drafted = symptoms.drafted_tokens
    accepted = symptoms.accepted_tokens
    if symptoms.drafts < LEAST_DRAFTS or not drafted:
        return None
    gained = accepted / symptoms.drafts
    drafting = sum(row.share for row in report.stages if row.name == "draft")
    evidence = f"{accepted:,} of {drafted:,} drafted tokens were accepted, {gained:.2f} for each draft."
    # Without drafts, each token would take a pass of its own, which is no slower than one that checks a draft.
    least_loss = 1 - (1 - drafting) * (1 + gained)
    if drafting and least_loss >= LEAST_DRAFT_LOSS:
        gain = least_loss
        evidence += (
            f" Drafting takes {drafting:.0%} of the time, so tokens would take at least {gain:.0%} less without."
        )
    elif gained < LEAST_GAIN_OF_A_DRAFT and drafted / symptoms.drafts >= LONG_DRAFT_TOKENS:
        gain = 0.5
        evidence += f" So a pass computes {1 + drafted / symptoms.drafts:.1f} tokens, and keeps {1 + gained:.1f}."
    else:
        return None
    flag = spelled(report, "--spec-draft-n-max", "--draft-max") or "draft"
    source = "the draft model (-md)" if flag_value(report, *DRAFT_MODEL_FLAGS) else "speculative decoding"
    return Finding(
        name="draft_loss",
        engine=report.engine,
        gain=gain,
        summary="Drafts cost more than they save.",
        evidence=evidence,
        advice=for_server(
            report,
            llama=f"Start it without {source}, or with a smaller {flag}.",
            ollama="Use the model without its draft.",
            other="Turn speculative decoding off, or draft fewer tokens.",
        ),
    )


def reloads(report: Report, symptoms: Symptoms) -> Finding | None:
    """Find a model that is unloaded and loaded again between requests."""
    count = symptoms.reloads
    is_repeated = count > 1  # One reload without a changed option is only a keep-alive that ran out.
    if not count or not (is_repeated or symptoms.reload_causes):
        return None
    evidence = f"It was loaded again {'once' if count == 1 else f'{count} times'} in {symptoms.watched_s:.0f} s"
    if symptoms.reload_s:
        evidence += f", which took {symptoms.reload_s:.1f} s and emptied its cache"
    advice = "Raise OLLAMA_KEEP_ALIVE, and OLLAMA_MAX_LOADED_MODELS if several models take turns."
    if symptoms.reload_causes:
        evidence += f". Its runners differ in {'; '.join(symptoms.reload_causes)}"
        advice = "Have all clients send the same options, or none."
    if any(cause.startswith("num_ctx") for cause in symptoms.reload_causes):
        advice += " Set OLLAMA_CONTEXT_LENGTH in place of num_ctx."
    return Finding(
        name="reloads",
        engine=report.engine,
        gain=min(0.9, 0.3 + symptoms.reload_s / max(symptoms.watched_s, 1)),
        summary=f"{symptoms.reloaded_model} is unloaded and loaded again between requests.",
        evidence=f"{evidence}.",
        advice=for_server(report, llama="Raise --models-max, if the models fit together.", ollama=advice, other=advice),
    )

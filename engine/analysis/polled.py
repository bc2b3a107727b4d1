"""Speeds and totals of a server that was polled, and so has readings and no steps."""

from collections.abc import Sequence

from llmtop.engine.adapters import uses_ggml
from llmtop.engine.analysis.report_format import Phase, Roofline, Serving
from llmtop.engine.analysis.roofline import GRADES, grade_of
from llmtop.engine.analysis.totals import known_sum, ratio
from llmtop.engine.records.header import Header
from llmtop.engine.records.readings import Counted, PolledProgress, Reading

NO_PEAKS = "This machine's peaks are not known. Run `llmtop attach --measure-peaks` while the server is idle."
DECODE_OF_ONE = "Decode is the speed of one request by the server's counters, and not the sum over its slots."
ESTIMATED_DECODE = "Decode is an estimate, since prompts came too often for the polls to time the tokens alone."
LEAST_SCRAPED_TOKENS = 40
MOSTLY_TIMED = 0.9  # of the generated tokens
LEAST_PROMPTS = 5  # With fewer, the first of a conversation weighs too much.
LONG_PROMPT_TOKENS = 500
LITTLE_REUSE = 0.2  # of the prompts' tokens
TELLING_PROMPT_SHARE = 0.25  # of all that clients waited
WAITED_SHARE = 0.5  # of a reading's time


def total_counted(readings: Sequence[Reading]) -> Counted | None:
    """Sum the growth of a server's own counters. Give None if it has none."""
    counted = [reading.server.counted for reading in readings if reading.server and reading.server.counted]
    if not counted:
        return None
    return Counted(**{name: known_sum(getattr(each, name) for each in counted) for name in Counted.__struct_fields__})


def progress_in(readings: Sequence[Reading]) -> list[PolledProgress]:
    return [reading.server.progress for reading in readings if reading.server and reading.server.progress]


def timed_generation(counted: Counted) -> tuple[int, int | None]:
    """Give the tokens that followed the requests' first ones, and their nanoseconds summed over the requests.

    SGLang does not time the first 50 tokens of an answer that is not streamed. Then the whole requests' time tells.
    """
    tokens = max(0, (counted.generated_tokens or 0) - (counted.requests or 0))
    if counted.request_ns and (counted.timed_generated_tokens or 0) < MOSTLY_TIMED * tokens:
        return tokens, max(0, counted.request_ns - (counted.first_token_ns or 0))
    return counted.timed_generated_tokens or tokens, counted.generation_ns


def polls_caught_decoding(readings: Sequence[Reading]) -> bool:
    """Tell whether the polls give a speed. A few tokens between scrapes are a worse guide than a server's own times."""
    counts_live = any(reading.server and reading.server.counts_live for reading in readings)
    return sum(each.decoded_tokens for each in progress_in(readings)) >= (LEAST_SCRAPED_TOKENS if counts_live else 1)


def most_decoding_together(readings: Sequence[Reading]) -> int:
    """Give the most requests that a server ran at once, if it sums their times. Otherwise give 1."""
    servers = [reading.server for reading in readings if reading.server and reading.server.counts_live]
    return max([1, *(server.running or 0 for server in servers)])


def estimated_decode_ns(readings: Sequence[Reading], summed_ns: int) -> int:
    """Estimate for how long any request generated, where answers were too short for the scrapes to time them.

    That is the time of serving without the prompts'. Readings are coarse, so the requests' own sum bounds it.
    """
    without_prompts_ns = serving_ns(readings) - round((polled_prefill(readings).total_ms or 0) * 1e6)
    return min(summed_ns, max(without_prompts_ns, summed_ns // most_decoding_together(readings)))


def polled_decode(readings: Sequence[Reading]) -> Phase:
    """Give the speed of all slots together. If no poll caught them decoding, the counters stand in."""
    progress = progress_in(readings)
    tokens = sum(each.decoded_tokens for each in progress)
    ns = sum(each.decode_ns for each in progress)
    size = sum(each.decode_bytes for each in progress)
    if not polls_caught_decoding(readings) and (counted := total_counted(readings)):
        tokens, summed_ns = timed_generation(counted)
        ns = estimated_decode_ns(readings, summed_ns or 0)
    if not tokens or not ns:
        return Phase()
    positions = [each.position for each in progress if each.position is not None]
    return Phase(
        tokens=tokens,
        generated_tokens=tokens,
        total_ms=ns / 1e6,
        first_position=min(positions, default=None),
        last_position=max(positions, default=None),
        tok_s=ratio(tokens, ns, 1e9),
        bytes_per_token=ratio(size, tokens),
        gb_s=ratio(size, ns),
    )


def prompts_in_a_pass(readings: Sequence[Reading]) -> float:
    """Tell how many times over a server's time for prompts holds each pass, since it is summed over the requests."""
    progress = progress_in(readings)
    return ratio(sum(each.waited_tokens for each in progress), sum(each.read_tokens for each in progress)) or 1


def polled_prefill(readings: Sequence[Reading]) -> Phase:
    """Give the speed of prompts. The server's counters come first, since a poll sees only whole batches."""
    counted = total_counted(readings) or Counted()
    tokens = counted.timed_prompt_tokens or counted.prompt_tokens
    ns = round((counted.prompt_ns or 0) / prompts_in_a_pass(readings))
    if not tokens or not ns:
        tokens = sum(each.prefilled_tokens for each in progress_in(readings))
        ns = sum(each.prefill_ns for each in progress_in(readings))
    return Phase(tokens=tokens, total_ms=ns / 1e6, tok_s=ratio(tokens, ns, 1e9)) if tokens and ns else Phase()


def polled_roofline(header: Header, decode: Phase) -> Roofline:
    """Set the speed against the time that reading a token's bytes would take."""
    roof = Roofline(gb_s=decode.gb_s, grade_thresholds=GRADES)
    if header.engine.device:
        roof.note = "The server uses a GPU, to which the processor's roofs do not apply."
    elif header.engine.may_use_gpu:
        roof.note = "Whether the server uses a GPU cannot be seen, so its limit is not known."
    elif decode.gb_s and decode.tok_s and header.peaks:
        roof.peak_gb_s = header.peaks.gb_s
        roof.efficiency = decode.gb_s / header.peaks.gb_s
        roof.ceiling_tok_s = decode.tok_s / roof.efficiency
        roof.grade = grade_of(roof.efficiency)
        if decode.last_position is None:
            roof.note = "This build does not tell the depth of its slots, so the limit leaves the prompts' cache out."
    elif decode.gb_s:
        roof.note = NO_PEAKS
    return roof


def correct_by_counters(served: Serving, readings: Sequence[Reading]) -> None:
    """Put a server's own totals in place of those of the requests that the polls saw."""
    uses = [reading.server.cache_use for reading in readings if reading.server]
    served.most_cache_use = max((use for use in uses if use is not None), default=None)
    earlier = sum(each.earlier_tokens for each in progress_in(readings))
    seen = served.generated_tokens or 0
    counted = total_counted(readings)
    if counted is None:
        if earlier and seen:
            served.generated_tokens = max(0, seen - earlier)
            served.output_tok_s = ratio(served.generated_tokens, serving_ns(readings), 1e9)
        return
    if counted.requests is not None:
        served.requests = counted.requests
        served.ttft_ms.mean = ratio(counted.first_token_ns, counted.requests, 1e-6)
    # The counters lack cancelled requests in some builds, and all since the last scrape of a server that went away.
    cancelled = sum(each.cancelled_tokens for each in progress_in(readings))
    generated = known_sum([counted.generated_tokens, cancelled or None])
    served.is_counted = not cancelled and (generated or 0) >= seen and not has_lost_counts(readings)
    if generated is not None:
        served.generated_tokens = max(0, max(generated, seen) - earlier)
    prompt_tokens = known_sum([counted.prompt_tokens, counted.cached_tokens])
    if served.is_counted or (prompt_tokens or 0) >= (served.prompt_tokens or 0):
        served.prompt_tokens = prompt_tokens
        served.cached_tokens = counted.cached_tokens
    served.drafted_tokens = counted.drafted_tokens
    served.accepted_tokens = counted.accepted_tokens
    if served.tpot_ms.mean is None:
        tokens, ns = timed_generation(counted)
        served.tpot_ms.mean = ratio(ns, tokens, 1e-6)
    served.output_tok_s = ratio(served.generated_tokens, serving_ns(readings), 1e9)


def serving_ns(readings: Sequence[Reading]) -> int:
    return sum(reading.since_ns for reading in readings if is_serving(reading))


def has_lost_counts(readings: Sequence[Reading]) -> bool:
    """Tell whether a server served after its counters were last read, and then went away or slept to the end."""
    has_unread_work = False
    for reading in readings:
        server = reading.server
        if server is None:
            continue
        if server.state == "gone" and (has_unread_work or is_serving(reading)):
            return True
        has_unread_work = not server.counted and (has_unread_work or is_serving(reading))
    return has_unread_work


def note_on_little_reuse(counted: Counted) -> str | None:
    """Point out long prompts that took much of the wait and found little in the cache.

    Totals cannot tell new prompts from those that missed the cache, so this is no finding and books no seconds.
    """
    requests = counted.requests or 0
    cached = counted.cached_tokens or 0
    tokens = (counted.prompt_tokens or 0) + cached
    if requests < LEAST_PROMPTS or tokens < LONG_PROMPT_TOKENS * requests or cached > LITTLE_REUSE * tokens:
        return None
    waited_ns = (counted.first_token_ns or 0) + (timed_generation(counted)[1] or 0)
    if not counted.prompt_ns or counted.prompt_ns < TELLING_PROMPT_SHARE * waited_ns:
        return None
    return (
        f"The prefix cache held {cached / tokens:.0%} of {requests:,} prompts of {tokens / requests:,.0f} tokens on "
        f"average, and reading the rest took {counted.prompt_ns / 1e9:,.1f} s. The counters cannot tell whether they "
        "were new. If they continue conversations, look for something that changes near their start, such as a clock, "
        "and check that the cache is on and large enough."
    )


def polled_notes(header: Header, readings: Sequence[Reading]) -> list[str]:
    """Say what the figures of a polled server mean, where that is not what their names suggest."""
    counted = total_counted(readings)
    if counted is None or not counted.generated_tokens:
        return []
    notes = []
    if all(timed_generation(counted)) and not polls_caught_decoding(readings):
        notes.append(ESTIMATED_DECODE if most_decoding_together(readings) > 1 else DECODE_OF_ONE)
    if uses_ggml(header.engine.name):
        notes.append("llama-server may round its counters to six digits, so totals are exact only below a million.")
        if counted.cached_tokens is None:
            notes.append("This build has no counter of cached tokens, so its reuse of the cache is not totalled.")
    return notes


def is_serving(reading: Reading) -> bool:
    """Tell whether a request was running at a reading, or ended or generated tokens since the one before."""
    server = reading.server
    if server is None:
        return False
    if server.counts_live and server.clients and server.clients.waited_ns > WAITED_SHARE * reading.since_ns:
        return True  # No counter moves while a prompt is read, so only its client shows that.
    has_ended_one = server.progress and server.progress.ended_requests
    return bool(server.running or has_ended_one or (server.counted and server.counted.generated_tokens))

"""Reads the Prometheus metrics of llama-server, vLLM and SGLang."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from llmtop.engine.records.readings import Counted
from llmtop.engine.servers.discovery import Kind

# Larger numbers come only from a faulty server, and would not fit into a record.
LARGEST_COUNT = 1 << 62
LARGEST_SAMPLE = 1e15
# SGLang's ranks that share a batch can each report it.
RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")
PREFIXES: dict[Kind, str] = {"llama-server": "llamacpp:", "vLLM": "vllm:", "SGLang": "sglang:"}
Series = frozenset[tuple[str, str]]  # the labels of a sample


class Names(NamedTuple):
    """What one server calls its metrics, without their prefix. Of several names for a thing, the first found counts."""

    counters: Mapping[str, tuple[str, ...]]  # by the field of `Counted`; those of times are in seconds
    running: tuple[str, ...]
    queued: tuple[str, ...]
    cache_use: tuple[str, ...] = ()
    decoded: tuple[str, ...] = ()  # a counter that grows with each token, and not only when a request ends
    prompts_hold_cached: bool = False  # its count of prompt tokens includes the cached ones


NAMES: dict[Kind, Names] = {
    "llama-server": Names(
        counters={
            "prompt_tokens": ("prompt_tokens_total",),
            "cached_tokens": ("prompt_tokens_cached_total",),
            "generated_tokens": ("tokens_predicted_total",),
            "drafted_tokens": ("spec_decode_num_draft_tokens_total",),
            "accepted_tokens": ("spec_decode_num_accepted_tokens_total",),
            "drafts": ("spec_decode_num_drafts_total",),
            "prompt_ns": ("prompt_seconds_total",),
            "generation_ns": ("tokens_predicted_seconds_total",),
        },
        running=("requests_processing",),
        queued=("requests_deferred",),
    ),
    "vLLM": Names(
        counters={
            "requests": ("time_to_first_token_seconds_count",),
            "prompt_tokens": ("prompt_tokens_total",),
            "cached_tokens": ("prefix_cache_hits_total",),
            "generated_tokens": ("generation_tokens_total",),
            "drafted_tokens": ("spec_decode_num_draft_tokens_total",),
            "accepted_tokens": ("spec_decode_num_accepted_tokens_total",),
            "drafts": ("spec_decode_num_drafts_total",),
            "prompt_ns": ("request_prefill_time_seconds_sum",),
            "generation_ns": ("inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum"),
            "first_token_ns": ("time_to_first_token_seconds_sum",),
            "queue_ns": ("request_queue_time_seconds_sum",),
        },
        running=("num_requests_running",),
        queued=("num_requests_waiting",),
        cache_use=("kv_cache_usage_perc", "gpu_cache_usage_perc"),
        decoded=("generation_tokens_total",),
        prompts_hold_cached=True,
    ),
    "SGLang": Names(
        counters={
            "requests": ("time_to_first_token_seconds_count",),
            "prompt_tokens": ("prompt_tokens_total",),
            "cached_tokens": ("cached_tokens_total",),
            "generated_tokens": ("generation_tokens_total",),
            "generation_ns": ("inter_token_latency_seconds_sum",),
            "first_token_ns": ("time_to_first_token_seconds_sum",),
            "queue_ns": ("queue_time_seconds_sum",),
        },
        running=("num_running_reqs",),
        queued=("num_queue_reqs",),
        cache_use=("token_usage",),
        decoded=("realtime_tokens_total/decode",),
        prompts_hold_cached=True,
    ),
}


class Scrape(NamedTuple):
    """One answer of /metrics. Counters are totals since the server began."""

    counters: dict[str, float]
    running: int | None
    queued: int | None
    cache_use: float | None
    model: str | None
    decoded: float | None = None


def kind_of_metrics(body: bytes) -> Kind | None:
    """Tell a server by the prefix of its metrics."""
    return next((kind for kind, prefix in PREFIXES.items() if b"\n" + prefix.encode() in b"\n" + body), None)


def place_of(name: str, labels: Mapping[str, str]) -> tuple[str, Series]:
    """Give a sample's metric, with its mode if it has one, and the labels that set it apart from others to add."""
    repeats = set(RANK_LABELS)
    if name.endswith("_reqs"):  # SGLang gives these for each priority, and again for all together.
        repeats.add("priority")
    series = frozenset((label, value) for label, value in labels.items() if label not in repeats)
    return (f"{name}/{labels['mode']}" if "mode" in labels else name), series


def read_samples(body: bytes, prefix: str) -> tuple[dict[str, dict[Series, float]], str | None]:
    """Give the value of each series by its metric's name, and the model that the labels name."""
    # Without the comments, each sample keeps its own name. Histograms' buckets are most of the text, and not needed.
    lines = [line for line in body.decode(errors="replace").splitlines() if line.startswith(prefix)]
    wanted = "\n".join(line for line in lines if "_bucket{" not in line)
    values: dict[str, dict[Series, float]] = defaultdict(dict)
    model = None
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if 0 <= sample.value < LARGEST_SAMPLE:
                name, series = place_of(sample.name.removeprefix(prefix), sample.labels)
                values[name][series] = max(sample.value, values[name].get(series, 0))
                model = model or sample.labels.get("model_name")
    return values, model


def parse_metrics(body: bytes, kind: Kind) -> Scrape | None:
    """Sum each metric over its labels. Give None for text that holds none of this server's metrics."""
    names = NAMES[kind]
    try:
        values, model = read_samples(body, PREFIXES[kind])
    except (ValueError, IndexError):
        return None
    if not values:
        return None

    def first_of(candidates: tuple[str, ...]) -> list[float]:
        """Give the values of the first of these metrics that the server has."""
        return next((list(values[name].values()) for name in candidates if name in values), [])

    running = first_of(names.running)
    queued = first_of(names.queued)
    decoded = first_of(names.decoded)
    return Scrape(
        counters={field: sum(found) for field, each in names.counters.items() if (found := first_of(each))},
        running=round(sum(running)) if running else None,
        queued=round(sum(queued)) if queued else None,
        cache_use=max(first_of(names.cache_use), default=None),
        model=model,
        decoded=sum(decoded) if decoded else None,
    )


class CounterGrowth:
    """Turns totals into their growth, across restarts."""

    def __init__(self, kind: Kind, *, starts_from_zero: bool) -> None:
        """The counters of a server that began after llmtop did count from zero, and others from the first scrape."""
        self.prompts_hold_cached = NAMES[kind].prompts_hold_cached
        self.totals: dict[str, float] | None = {} if starts_from_zero else None
        self.grown: dict[str, float] = {}

    def restart(self) -> None:
        """Count the next scrape from zero."""
        self.totals = {}

    def add(self, totals: dict[str, float]) -> None:
        """Take a scrape's totals. A counter that it lacks keeps its total, so that it is not counted twice."""
        before = totals if self.totals is None else self.totals
        if any(total < before.get(field, 0) for field, total in totals.items()):  # The server has restarted.
            before = {}
        self.totals = before | totals
        for field, total in totals.items():
            self.grown[field] = self.grown.get(field, 0) + total - before.get(field, 0)

    def take(self) -> Counted | None:
        """Give the growth since the last call."""
        grown = self.grown
        self.grown = {}
        if not grown:
            return None
        if self.prompts_hold_cached and "prompt_tokens" in grown:
            # The cache's counter may move before the prompt's. What is ahead waits for the next call.
            computed = grown["prompt_tokens"] - grown.get("cached_tokens", 0)
            grown["prompt_tokens"] = max(0, computed)
            if computed < 0:
                grown["cached_tokens"] += computed
                self.grown["cached_tokens"] = -computed
        scaled = {field: value * 1e9 if field.endswith("_ns") else value for field, value in grown.items()}
        return Counted(**{field: min(round(value), LARGEST_COUNT) for field, value in scaled.items()})

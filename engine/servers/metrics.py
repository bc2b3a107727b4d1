"""Reads the Prometheus metrics of a server."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from llmtop.engine.adapters.adapter import MetricNames
from llmtop.engine.records.readings import Counted

# Larger numbers come only from a faulty server, and would not fit into a record.
LARGEST_COUNT = 1 << 62
LARGEST_SAMPLE = 1e15
# SGLang's ranks that share a batch can each report it.
RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")
# These labels tell the metrics of one name apart, which are then called NAME/VALUE.
KIND_LABELS = ("mode", "stage", "source", "le")
SIZES_OF_PASSES = "iteration_tokens_total_bucket"  # vLLM's histogram of the tokens in a pass
Series = frozenset[tuple[str, str]]  # the labels of a sample


class Scrape(NamedTuple):
    """One answer of /metrics. Counters are totals since the server began."""

    counters: dict[str, float]
    running: int | None
    queued: int | None
    cache_use: float | None
    model: str | None
    decoded: float | None = None
    passes_up_to: Mapping[float, float] = {}  # how many passes held at most so many tokens


def has_metrics(body: bytes, names: MetricNames) -> bool:
    """Tell whether an answer of /metrics is that of one kind of server."""
    return b"\n" + names.prefix.encode() in b"\n" + body


def place_of(name: str, labels: Mapping[str, str]) -> tuple[str, Series]:
    """Give a sample's metric, with its kind if it has one, and the labels that set it apart from others to add."""
    repeats = set(RANK_LABELS)
    if name.endswith("_reqs"):  # SGLang gives these for each priority, and again for all together.
        repeats.add("priority")
    series = frozenset((label, value) for label, value in labels.items() if label not in repeats)
    return "/".join([name, *(labels[label] for label in KIND_LABELS if label in labels)]), series


def read_samples(body: bytes, prefix: str) -> tuple[dict[str, dict[Series, float]], str | None]:
    """Give the value of each series by its metric's name, and the model that the labels name."""
    # Without the comments, each sample keeps its own name. Histograms' buckets are most of the text, and few matter.
    lines = [line for line in body.decode(errors="replace").splitlines() if line.startswith(prefix)]
    wanted = "\n".join(line for line in lines if "_bucket{" not in line or SIZES_OF_PASSES in line)
    values: dict[str, dict[Series, float]] = defaultdict(dict)
    model = None
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if 0 <= sample.value < LARGEST_SAMPLE:
                name, series = place_of(sample.name.removeprefix(prefix), sample.labels)
                values[name][series] = max(sample.value, values[name].get(series, 0))
                model = model or sample.labels.get("model_name")
    return values, model


def passes_by_size(values: Mapping[str, Mapping[Series, float]]) -> dict[float, float]:
    """Give the histogram of the passes' sizes by its bounds, if the server has one."""
    buckets = {name: series for name, series in values.items() if name.startswith(f"{SIZES_OF_PASSES}/")}
    return {float(name.rpartition("/")[2]): sum(series.values()) for name, series in buckets.items()}


def parse_metrics(body: bytes, names: MetricNames) -> Scrape | None:
    """Sum each metric over its labels. Give None for text that holds none of this server's metrics."""
    try:
        values, model = read_samples(body, names.prefix)
        passes_up_to = passes_by_size(values)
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
        passes_up_to=passes_up_to,
    )


class CounterGrowth:
    """Turns totals into their growth, across restarts."""

    def __init__(self, names: MetricNames, *, starts_from_zero: bool) -> None:
        """The counters of a server that began after llmtop did count from zero, and others from the first scrape."""
        self.prompts_hold_cached = names.prompts_hold_cached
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
        grown = {field: value for field, value in self.grown.items() if field in Counted.__struct_fields__}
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

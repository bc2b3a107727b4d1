"""The monitor's Prometheus metrics. Latencies have the names and buckets of OpenTelemetry's conventions."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, start_http_server
from prometheus_client.metrics import MetricWrapperBase

from llmtop.engine.common.errors import InputError
from llmtop.engine.monitor.growth import Growth
from llmtop.engine.monitor.summary import Update
from llmtop.engine.records.waits import PARTS

LABELS = ("server", "model")
MOST_MODELS = 64  # of all servers. Beyond that, the series of the one that worked longest ago are dropped.
DURATION_BUCKETS = tuple(0.01 * 2**power for power in range(14))
FIRST_TOKEN_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0)
PER_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5)


class Metrics:
    """Every series has the labels `server` and `model`. No label holds anything that a client sent."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"gen_ai_server_{name}_seconds", meaning, LABELS, registry=registry, buckets=buckets)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"llmtop_{name}", meaning, (*LABELS, *labels), registry=registry)

        self.duration = histogram("request_duration", "From a request's arrival to its last token.", DURATION_BUCKETS)
        self.first_token = histogram("time_to_first_token", "From arrival to first token.", FIRST_TOKEN_BUCKETS)
        self.per_token = histogram("time_per_output_token", "For each token after the first.", PER_TOKEN_BUCKETS)
        self.tokens = counter("tokens", "Tokens of requests that ended. The prompt's include the cached ones.", "kind")
        self.waits = counter("wait_seconds", "The time that clients waited, by the ledger's part.", "part")
        self.stages = counter("stage_seconds", "The time of passes, by the probe.", "group", "device")
        self.up = Gauge("llmtop_up", "Whether the server is there.", LABELS, registry=registry)
        meaning = "1 for each finding on the last five minutes."
        self.finding = Gauge("llmtop_finding", meaning, (*LABELS, "name"), registry=registry)
        self.models: dict[tuple[str, str], None] = {}  # that have series, the one that worked longest ago first
        self.model_of_server: dict[str, str] = {}

    def serve(self, host: str, port: int) -> Callable[[], None]:
        """Answer scrapes on a thread of its own, and give the function that ends that."""
        try:
            server, _ = start_http_server(port, host, self.registry)
        except OSError as error:
            remedy = "If another monitor runs, stop it or give --listen another port"
            raise InputError(f"Cannot serve metrics at {host}:{port}: {error.strerror}. {remedy}.") from None
        return server.shutdown

    def make_room_for(self, server: str, model: str) -> None:
        self.models.pop((server, model), None)
        self.models[server, model] = None
        if len(self.models) > MOST_MODELS:
            oldest = next(iter(self.models))
            del self.models[oldest]
            every: tuple[MetricWrapperBase, ...] = (
                self.duration, self.first_token, self.per_token, self.tokens, self.waits, self.stages, self.up,
                self.finding,
            )  # fmt: skip
            for metric in every:
                metric.remove_by_labels(dict(zip(LABELS, oldest, strict=True)))
            if self.model_of_server.get(oldest[0]) == oldest[1]:
                del self.model_of_server[oldest[0]]

    def grow(self, server: str, model: str, growth: Growth) -> None:
        """Each counter begins at 0, or Prometheus would miss its first rise."""
        self.make_room_for(server, model)
        latencies = (
            (self.duration, growth.durations),
            (self.first_token, growth.first_tokens),
            (self.per_token, growth.per_token),
        )
        for histogram, values in latencies:
            series = histogram.labels(server, model)
            for seconds in values:
                series.observe(seconds)
        for kind in ("prompt", "cached", "generated"):
            self.tokens.labels(server, model, kind).inc(growth.tokens[kind])
        for part in PARTS:
            self.waits.labels(server, model, part).inc(growth.waits[part])
        for (group, device), seconds in growth.stages.items():
            self.stages.labels(server, model, group, device).inc(seconds)

    def set_up(self, server: str, model: str, *, is_up: bool) -> None:
        """A server has one such series. One that is gone keeps the name of its last model."""
        model = model or self.model_of_server.get(server, "")
        if self.model_of_server.get(server) != model:
            self.up.remove_by_labels({"server": server})
        self.model_of_server[server] = model
        self.make_room_for(server, model)
        self.up.labels(server, model).set(is_up)

    def take(self, server: str, update: Update) -> None:
        for model, growth in update.growths.items():
            if model or any(growth.waits.values()):
                self.grow(server, model, growth)
        self.set_up(server, update.model, is_up=update.is_up)
        if update.findings is not None:
            self.finding.remove_by_labels({"server": server})
            for name in update.findings if update.is_up else ():
                self.finding.labels(server, self.model_of_server[server], name).set(1)

"""All that llmtop knows about one server program."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

# How a server is asked: by llama-server's /props and /slots, by Ollama's /api and through its runners, or by /metrics.
# One that has only OpenAI's API is not asked at all.
Api = Literal["slots", "ollama", "metrics", "openai"]


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class MetricNames(NamedTuple):
    """What a server calls its metrics, without their prefix. Of several names for a thing, the first found counts."""

    prefix: str
    counters: Mapping[str, tuple[str, ...]]  # by a field of `Counted`, or a name in metrics_progress.py; in seconds
    running: tuple[str, ...]
    queued: tuple[str, ...]
    cache_use: tuple[str, ...] = ()
    decoded: tuple[str, ...] = ()  # a counter that grows with each token, and not only when a request ends
    prompts_hold_cached: bool = False  # its count of prompt tokens includes the cached ones


class Remedy(NamedTuple):
    """What to change. Its text and its flags may hold fields such as {threads}, which the finding fills in."""

    advice: str
    flags: Mapping[str, str | None] = {}  # a value, "" for a switch, or None for a flag to remove
    price: str | None = None  # in memory, quality or another latency


class Adapter(NamedTuple):
    """How to recognise a server program, what to ask it, and what may be written down of it."""

    name: str
    engine: str  # what computes, as reports name it
    word: str  # that the names of all its programs hold
    started_as: str  # a pattern for the program's name and its first argument, with a space between them
    ports: tuple[int, ...]  # that it listens on by default
    api: Api
    # Those that take a value which is no secret. A flag whose values are always small numbers needs no entry.
    public_flags: frozenset[str]
    variable_prefixes: tuple[str, ...] = ()  # of the variables that stand for its flags
    metrics: MetricNames | None = None
    metrics_flag: str | None = None  # without which it gives no /metrics
    owner: str | None = None  # of its models in /v1/models. Such a server takes `ignore_eos` in a request.
    probe_command: str | None = None  # to give to `llmtop run`, if the program uses ggml
    is_often_a_service: bool = False  # Its installer makes it one.
    starts_servers: bool = False  # It has only OpenAI's API, and may run its models in llama-servers.
    serial_unless: tuple[str, ...] | None = None  # It serves one request at a time, unless it has one of these flags.
    serial_architectures: frozenset[str] = frozenset()  # of the models that get one slot, whatever is asked for
    remedies: Mapping[str, Remedy] = {}  # by topic, in place of those in analysis/findings/case.py

    @property
    def probe_advice(self) -> str:
        """The end of a sentence that says how the program gets the probe."""
        advice = f"llmtop run -- {self.probe_command}"
        return (
            f"{advice} (for a service, see --install-probe in llmtop run --help)" if self.is_often_a_service else advice
        )

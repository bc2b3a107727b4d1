"""The result of `bench`, which is also its JSON format."""

from typing import Literal

from msgspec import Struct

from llmtop.engine.analysis.intervals import Verdict
from llmtop.engine.analysis.report_format import Finding, Latency, Waits
from llmtop.engine.records.descriptions import Machine

Phase = Literal["decode", "prefill", "transcription"]


class Latencies(Struct, kw_only=True):
    """What a server's clients waited for, in milliseconds."""

    ttft_ms: Latency
    tpot_ms: Latency
    itl_ms: Latency
    request_ms: Latency  # from sending to the end of the answer


class Result(Struct, kw_only=True):
    """One cell. Its settings are those that took effect, and null where an outside program does not report one."""

    model: str
    engine: str
    program: str | None  # an outside program's path or model, or the folder of a llama.cpp build
    threads: int | None
    depth: int
    prompt_tokens: int | None
    flash_attn: bool | None
    cache_type: str | None
    batch: int | None
    gpu_layers: int | None
    delay: str | None
    runs: int
    decode_tok_s: float | None = None
    decode_deviation: float | None = None
    decode_samples: list[float] = []
    forward_tok_s: float | None = None
    prefill_tok_s: float | None = None
    prefill_deviation: float | None = None
    prefill_samples: list[float] = []
    ttft_ms: float | None = None
    peak_rss_mb: float | None = None
    rtf: float | None = None
    ratio: float | None = None  # its speed ÷ the first cell's, paired by round: of decode, or for speech of whole runs
    ratio_interval: tuple[float, float] | None = None
    weight_bytes: int | None = None
    types: str | None = None
    kl_mean: float | None = None
    top1_agreement: float | None = None
    version: str = ""
    includes: str = ""
    same_weights: bool | None = None
    error: str | None = None
    flags: dict[str, str] = {}  # further flags that an outside program was given, with their values
    context: int | None = None
    device: str | None = None  # what an outside program says of where it ran
    concurrency: int | None = None  # This and the following are those of a load on a server.
    rate: float | None = None
    requests: int | None = None  # of all rounds, with those that failed
    failed: int | None = None
    failures: dict[str, int] = {}  # by cause
    seconds: float | None = None
    cached_tokens: int | None = None  # of a mean prompt
    output_tokens: int | None = None
    output_tok_s: float | None = None
    goodput: float | None = None  # requests a second that met every stated limit
    latency: Latencies | None = None
    server: str | None = None  # A for the first URL, B for the second, and so on
    depth_s: float | None = None  # that llmtop's engine took to read the tokens of `depth`, once


def is_speech(results: list[Result]) -> bool:
    """Says whether a benchmark transcribed sound."""
    return any(result.rtf for result in results)


class Gate(Struct):
    """The verdict on B against A in one phase, or for speech in whole runs."""

    verdict: Verdict
    ratio: float  # B's time for a token ÷ A's
    interval: tuple[float, float] | None
    smallest_detectable_change: float | None
    threshold: float
    method: str
    pairs: int

    @property
    def rules_out_a_slowdown(self) -> bool:
        """Whether the whole interval lies within the threshold. To have found no slowdown is not enough."""
        return self.interval is not None and self.interval[1] <= 1 + self.threshold


class Leader(Struct, kw_only=True):
    """The fastest cell in one phase under one load. Cells are given by their index in `results`.

    It leads clearly if no cell is tied with it and none is undecided.
    """

    phase: Phase
    fastest: int
    runner_up: int
    lead: float  # its speed ÷ the runner-up's, paired by round
    lead_interval: tuple[float, float] | None
    tied: list[int]  # the cells that are shown to be within 3% of it
    undecided: list[int]  # the cells that noise leaves neither slower nor tied
    rounds_needed: int | None  # an estimate of the rounds that would decide those


class Point(Struct):
    """One cell of a sweep. Its speed-up is against the sweep's first cell."""

    value: int
    decode_tok_s: float
    speedup: float
    efficiency: float | None  # speed-up ÷ the growth in threads
    rtf: float | None = None
    speedup_interval: tuple[float, float] | None = None


class Sweep(Struct):
    """The speed along one axis. The label names the settings that its cells share."""

    axis: str
    label: str
    points: list[Point]
    explanation: str


class ServerView(Struct, kw_only=True):
    """Why a server took its time under all loads of a test, as the report on its recording says."""

    verdict: str
    waits: Waits | None
    findings: list[Finding]


class Benchmark(Struct, kw_only=True):
    """A whole benchmark, with a row in `results` for each cell."""

    results: list[Result]
    machine: Machine
    sweeps: list[Sweep] = []
    recommendation: str | None = None
    gate: Gate | None = None
    verdict: Verdict | None = None  # the gate's; "slower" if either phase is, or with `failed_requests`
    quality_reference: str | None = None
    warnings: list[str] = []
    interrupted: bool = False
    capacity: list[str] = []  # how many users each server holds
    prefill_gate: Gate | None = None
    leaders: list[Leader] = []
    failed_requests: bool = False  # whether server B failed the gate by failing more requests than A
    outcome: Literal["passed", "failed", "undecided"] | None = None  # of the gate
    server: ServerView | None = None  # with --record

    def judge(self, gate: Gate | None, prefill_gate: Gate | None) -> None:
        """Takes the verdicts on the phases, and concludes from them and from `failed_requests`."""
        gates = [each for each in (gate, prefill_gate) if gate and each]
        self.gate = gate
        self.prefill_gate = prefill_gate if gate else None
        if self.failed_requests or any(each.verdict == "slower" for each in gates):
            self.verdict = "slower"
            self.outcome = "failed"
        elif gate:
            self.verdict = gate.verdict
            self.outcome = "passed" if all(each.rules_out_a_slowdown for each in gates) else "undecided"

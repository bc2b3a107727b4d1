"""The report, which is also its JSON format. Shares run from 0 to 1; a figure that cannot be had is None.

Times are measured. Bytes, MACs and FLOPs are counted from shapes and types. MB and GB are powers of ten.
"""

from typing import Literal

from msgspec import Struct, field

from engine.records.descriptions import EngineInfo, Machine, ModelInfo
from engine.settings import Settings

Bound = Literal["memory", "compute", "overhead"]


class Hotspot(Struct, kw_only=True):
    """One stage, or the sum of several. A call is one layer's stage in one step."""

    name: str
    group: str
    matmul: bool
    calls: int
    total_ms: float
    ms_per_token: float | None
    share: float
    mean_us: float
    min_us: float
    max_us: float
    bytes_per_token: float | None
    macs_per_token: float | None
    gb_s: float | None
    gflop_s: float | None
    ns_per_weight: float | None
    intensity: float | None  # FLOPs for each byte
    bound: Bound | None
    efficiency: float | None  # the time that its roof allows ÷ the time that it took
    kernel: str
    device: str
    types: list[str]
    parts: list[str]


class Layer(Struct, kw_only=True):
    stack: str
    layer: int
    ms_per_token: float | None
    share: float
    gb_s: float | None
    deviation: float | None  # from the median of the same stages in other layers
    outlier: bool


class Latency(Struct, kw_only=True):
    """A percentile is the sample at that rank, never an interpolation."""

    mean: float | None = None
    min: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None
    samples: int = 0
    too_few_for: list[str] = []  # percentiles that are no more than the maximum


class Phase(Struct, kw_only=True):
    tokens: int = 0
    traced_tokens: int = 0
    total_ms: float | None = None
    first_position: int | None = None
    last_position: int | None = None
    tok_s: float | None = None
    forward_tok_s: float | None = None
    runs_tok_s: list[float] = []
    tok_s_mean: float | None = None
    tok_s_deviation: float | None = None
    latency_ms: Latency = field(default_factory=Latency)
    stages: list[Hotspot] = []
    groups: list[Hotspot] = []
    layers: list[Layer] = []
    unattributed_share: float | None = None
    bytes_per_token: float | None = None
    intensity: float | None = None
    gb_s: float | None = None
    gflop_s: float | None = None


class MemoryUse(Struct, kw_only=True):
    peak_rss_mb: float | None
    rss_mb: float | None
    weights_mapped_mb: float
    weights_resident_mb: float | None
    kv_cache_mb: float | None  # in use, with recurrent state
    scratch_mb: float | None
    free_mb: float | None
    minor_faults: int | None  # in the measured steps
    major_faults: int | None
    involuntary_switches: int | None


class Roofline(Struct, kw_only=True):
    """Of decode. The ceiling is the tok/s at which its bytes, or its FLOPs, would take all the time."""

    peak_gb_s: float | None = None
    peak_gflop_s: float | None = None
    peak_integer_gop_s: float | None = None
    gb_s: float | None = None
    gflop_s: float | None = None
    intensity: float | None = None
    ridge: float | None = None
    bound: Bound | None = None
    efficiency: float | None = None
    ceiling_tok_s: float | None = None
    grade: str | None = None
    grade_thresholds: dict[str, float] = {}
    fits_in_cache: bool | None = None
    note: str | None = None


class SlowToken(Struct, kw_only=True):
    run: int
    position: int
    text: str
    ms: float
    times_median: float
    stage: str | None  # that grew most against the median token
    stage_extra_ms: float | None
    minor_faults: int | None
    major_faults: int | None
    involuntary_switches: int | None


class Finding(Struct, kw_only=True):
    name: str
    engine: str
    gain: float  # the share of a token's time that is at stake; it orders the findings
    summary: str
    evidence: str
    advice: str


class Assertion(Struct, kw_only=True):
    name: str
    comparison: Literal[">=", "<="]
    expected: float
    actual: float | None
    unit: str
    passed: bool


class Report(Struct, kw_only=True):
    report_version: int = 1
    engine: str
    threads: int
    model: ModelInfo
    engine_info: EngineInfo
    settings: Settings
    machine: Machine
    focus: str
    runs: int
    load_s: float | None
    compile_s: float | None
    warmup_s: float | None
    ttft_ms: float | None
    prefill: Phase
    decode: Phase
    other_phases: dict[str, Phase]
    phases: dict[str, float | None]  # `<phase>_ms`: the mean time of a run in each phase
    stages: list[Hotspot]  # decode's
    unattributed_share: float | None
    overhead_share: float | None
    others_load: float | None  # cores kept busy by other processes
    logical_cores: int | None
    memory: MemoryUse
    roofline: Roofline
    text: str  # of the last run
    audio_s: float | None
    rtf: float | None
    slowest: list[SlowToken] = []
    findings: list[Finding] = []
    assertions: list[Assertion] = []
    passed: bool = True
    notes: list[str] = []

    def measured_phases(self) -> dict[str, Phase]:
        phases = {**self.other_phases, "prefill": self.prefill, "decode": self.decode}
        return {name: phase for name, phase in phases.items() if phase.total_ms}

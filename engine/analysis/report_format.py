"""The report, which is also its JSON format. Shares run from 0 to 1; a figure that cannot be had is None.

Times are measured. Bytes, MACs and FLOPs are counted from shapes and types. MB and GB are powers of ten.
"""

from typing import Literal

from msgspec import Struct, field

from llmtop.engine.common.settings import Settings
from llmtop.engine.records.descriptions import EngineInfo, Machine, ModelInfo
from llmtop.engine.records.header import Source
from llmtop.engine.records.steps import NotFinite
from llmtop.engine.records.waits import PARTS, Cause, Miss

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
    """The sum of one layer's stages."""

    stack: str
    layer: int
    ms_per_token: float | None
    share: float
    gb_s: float | None
    deviation: float | None  # of its median time, from the median of the same stages in other layers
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
    """The passes of one kind. A mixed pass's time is never divided, so its speed counts both kinds of token."""

    tokens: int = 0
    generated_tokens: int = 0  # the rest are prompt tokens
    passes: int = 0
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
    unattributed_share: float | None = None  # in which no stage ran on any device
    device_shares: dict[str, float] = {}  # devices can work at the same time, so these may add up to more than 1
    bytes_per_token: float | None = None
    intensity: float | None = None
    gb_s: float | None = None
    gflop_s: float | None = None

    @property
    def generated_tok_s(self) -> float | None:
        """The generated tokens ÷ the whole time of the passes."""
        return 1000 * self.generated_tokens / self.total_ms if self.generated_tokens and self.total_ms else None


class MemoryUse(Struct, kw_only=True):
    """The memory of the process that ran the model."""

    peak_rss_mb: float | None
    rss_mb: float | None
    weights_mapped_mb: float
    weights_resident_mb: float | None
    kv_cache_mb: float | None  # with recurrent state: in use, or for a server, allocated
    scratch_mb: float | None
    free_mb: float | None
    minor_faults: int | None  # in the measured steps
    major_faults: int | None
    involuntary_switches: int | None


class Roofline(Struct, kw_only=True):
    """How near decode comes to the machine's limits.

    The ceiling is the tok/s at which each stage would take only the time of its bytes, or of its FLOPs.
    """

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
    # Where the rest of a token's time goes, as shares of it: arithmetic, small_calls, waits and outside_the_model.
    distance: dict[str, float] = {}
    grade: str | None = None
    grade_thresholds: dict[str, float] = {}
    fits_in_cache: bool | None = None
    note: str | None = None


class SlowToken(Struct, kw_only=True):
    """One of the slowest tokens, and what may explain it."""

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
    requests: list[int] = []  # that had tokens in its pass
    generated_tokens: int = 1  # in its pass, with itself
    prompt_tokens: int = 0
    rejected_tokens: int = 0  # drafted, computed and thrown away


class Finding(Struct, kw_only=True):
    """A cause of slowness, the figures that show it, and what to change."""

    name: str
    engine: str
    gain: float  # the share of the time that is at stake
    seconds: float = 0.0  # that it accounts for; they order the findings
    summary: str
    evidence: str
    advice: str
    flags: dict[str, str | None] = {}  # that would help: a value, "" for a switch, or None for a flag to remove
    price: str | None = None  # of the remedy, in memory, quality or another latency
    cause: Cause | None = None  # of prompt_cache_miss: the largest


class Assertion(Struct, kw_only=True):
    """The outcome of one gate."""

    name: str
    comparison: Literal[">=", "<="]
    expected: float
    actual: float | None
    unit: str
    passed: bool


class ModelRow(Struct, kw_only=True):
    """One load of a model. Its stages are those of its decode passes."""

    id: int
    role: str
    name: str
    path: str
    flags: dict[str, str]
    passes: int
    total_ms: float
    stages: list[Hotspot] = []
    short_name: str = ""  # what the user calls it
    requests: int | None = None  # that ended
    prefill_tok_s: float | None = None
    decode_tok_s: float | None = None
    is_described: bool = False  # by the rest of the report


class Passes(Struct, kw_only=True):
    """The measured passes of all models. A dropped pass is known only by its count."""

    total: int
    attributed: int  # whose stages were timed
    dropped: int


class Device(Struct, kw_only=True):
    """A device's share of a token, and its memory and power."""

    name: str  # as ggml has it: CPU, CUDA0, Vulkan0, RPC0
    share: float | None
    weights_mb: float | None
    used_mb: float | None
    total_mb: float | None
    watts: float | None
    joules_per_token: float | None
    description: str = ""
    is_integrated: bool | None = None
    copy_share: float | None = None  # of a token, in copies to and from it; `share` leaves those out
    layers: list[int] = []
    expert_layers: list[int] = []
    has_head: bool = False
    embedding_mb: float | None = None  # a part of the weights, as is the next
    experts_mb: float | None = None
    kv_cache_mb: float | None = None
    scratch_mb: float | None = None
    process_mb: float | None = None  # by the device's own sensor, as are the rest
    spilled_mb: float | None = None
    busy_share: float | None = None
    clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    throttle_reasons: list[str] = []
    gb_s: float | None = None  # the bytes of its stages, counted from shapes, ÷ their time
    rated_gb_s: float | None = None  # its memory's bandwidth, from its driver's figures; this is not measured


class Stepping(Struct, kw_only=True):
    """What it cost to time the stages on devices."""

    passes: int  # that were stepped through
    disturbed_passes: int  # those, and the ones just after them; they count in no speed
    times_slower: float | None  # the median stepped pass ÷ the median undisturbed one
    share_of_time: float | None  # that stepping added


class Stamping(Struct, kw_only=True):
    """What it cost that a device timed its own kernels. Both figures are None until enough passes were compared."""

    passes: int  # that had timestamps
    cost_of_a_pass: float | None  # the share by which they lengthen a decode pass; noise can make it negative
    share_of_time: float | None  # that they added to decoding


class Serving(Struct, kw_only=True):
    """The requests that ended."""

    requests: int
    prompt_tokens: int | None  # with the cached ones
    cached_tokens: int | None
    generated_tokens: int | None
    drafted_tokens: int | None
    accepted_tokens: int | None
    output_tok_s: float | None  # generated tokens ÷ the time in which any request was being served
    ttft_ms: Latency
    tpot_ms: Latency
    most_queued: int | None
    itl_ms: Latency = field(default_factory=Latency)  # each gap between the passes that gave one request its tokens
    failed: int | None = None  # that the server gave up; only the probe sees that
    is_counted: bool = False  # the totals of tokens come from the server's own counters
    most_cache_use: float | None = None  # the largest share of the KV cache that was filled, if the server tells it


class Waits(Struct, kw_only=True):
    """The seconds from requests' arrivals to their last tokens. A part that was not measured is None."""

    total_s: float
    load_s: float | None = None
    queue_s: float | None = None
    reread_s: float | None = None
    prefill_s: float | None = None
    stalled_s: float | None = None
    decode_s: float | None = None
    unseen_s: float | None = None

    def by_part(self) -> dict[str, float]:
        """Give the seconds of each part that took any, in the order in which a request waits."""
        return {part: seconds for part in PARTS if (seconds := getattr(self, f"{part}_s"))}


class SlowRequest(Struct, kw_only=True):
    """One of the requests that took longest."""

    id: int
    arrived: str  # in ISO 8601
    prompt_tokens: int | None
    cached_tokens: int | None
    generated_tokens: int
    waits: Waits
    miss: Miss | None
    failed: bool


class Incident(Struct, kw_only=True):
    """A time in which the server was much slower than at other times for the same kind of work."""

    start: str  # in ISO 8601
    end: str
    slowdown: float  # a pass's time ÷ the usual one
    seconds: float  # that clients lost
    finding: str | None  # the name of the finding that explains it


class Overall(Struct, kw_only=True):
    """The figures that gates judge. They cover every main model and every setting of the whole run."""

    decode_tok_s: float | None = None
    prefill_tok_s: float | None = None
    itl_ms: Latency = field(default_factory=Latency)


class Symptoms(Struct, kw_only=True):
    """What a server's findings rest on. Shares and means cover the readings in which it worked."""

    state: str | None  # at the end: loading, sleeping, unanswering or gone
    watched_s: float
    busy_s: float
    busy_readings: int
    cores_used: float | None = None
    busy_threads: int | None = None
    allowed_cores: int | None = None
    quota_cores: float | None = None
    wait_share: float | None = None  # of its threads' time, in which they were ready and had no core
    throttled_s: float = 0.0
    others_load: float | None = None
    major_faults: int = 0
    paging_readings: int = 0
    swap_mb: float | None = None
    remote_page_share: float | None = None
    slots: int | None = None
    mean_running: float | None = None
    was_full: bool = False  # Every slot was taken at some time, or the slots are not known.
    has_sliding_windows: bool = False
    preemptions: int = 0
    queued_s: float = 0.0  # summed over the requests, by the server's gauge
    most_clients: int = 0  # that waited at once
    growth_mb: float | None = None  # of its memory, in steps, after its first work
    heavy_sampling: list[str] = []
    heavy_sampling_share: float = 0.0  # of the requests
    drafts: int = 0
    drafted_tokens: int = 0  # in those drafts, also of requests that have not ended
    accepted_tokens: int = 0
    reloads: int = 0
    reload_s: float = 0.0
    reloaded_model: str | None = None
    reload_causes: list[str] = []


class Change(Struct, kw_only=True):
    """A server's model, its build or one of its flags became another."""

    at: str  # in ISO 8601
    what: str  # model, build or a flag
    before: str
    after: str


class HistorySpan(Struct, kw_only=True):
    """The time of one server that a report from the history covers."""

    server: str
    since: str  # in ISO 8601
    until: str
    changes: list[Change]


class Report(Struct, kw_only=True):
    """Where several models ran, all but `models`, `passes`, `serving` and `overall` describe the main one."""

    report_version: int = 1
    source: Source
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
    stages: list[Hotspot]  # of decode, or of the mixed passes if no pass only decoded
    unattributed_share: float | None
    overhead_share: float | None
    others_load: float | None  # cores kept busy by other processes
    logical_cores: int | None
    memory: MemoryUse
    roofline: Roofline
    text: str  # of the last run
    audio_s: float | None
    rtf: float | None
    models: list[ModelRow]
    passes: Passes
    devices: list[Device]
    serving: Serving
    overall: Overall = field(default_factory=Overall)
    stepping: Stepping | None = None
    stamping: Stamping | None = None
    flags: dict[str, str] = {}  # of the program that ran the main model
    spellings: tuple[str, ...] = ()  # the flags that advice may name, of those that its build knows
    verdict: str | None = None  # of a server
    symptoms: Symptoms | None = None  # likewise, as are the next three
    waits: Waits | None = None
    slowest_requests: list[SlowRequest] = []
    incidents: list[Incident] = []
    history: HistorySpan | None = None  # of a report from the history
    most_requests_in_a_pass: int = 0
    not_finite: NotFinite | None = None  # where the numbers first became NaN or infinite
    not_finite_steps: int = 0
    slowest: list[SlowToken] = []
    findings: list[Finding] = []
    assertions: list[Assertion] = []
    passed: bool = True
    notes: list[str] = []

    @property
    def mixed(self) -> Phase:
        """The passes that held both prompt tokens and generated ones."""
        return self.other_phases.get("mixed", Phase())

    @property
    def has_several_models(self) -> bool:
        """Whether more than one model was loaded, or one more than once. Drafts and projectors do not count."""
        return len([row for row in self.models if row.role == "main"]) > 1

    def measured_phases(self) -> dict[str, Phase]:
        phases = {**self.other_phases, "prefill": self.prefill, "decode": self.decode}
        return {name: phase for name, phase in phases.items() if phase.total_ms}

    def passes_ms(self) -> float:
        """Add up the time of all measured phases."""
        return sum(phase.total_ms or 0 for phase in self.measured_phases().values())


class History(Struct):
    """The result of `history`."""

    servers: list[Report]

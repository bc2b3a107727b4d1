"""Counters of a process, a server or a device at one moment."""

from msgspec import Struct

from llmtop.engine.records.stages import Count


class Counters(Struct, omit_defaults=True, gc=False):
    """What the system counts for the process that runs the model.

    Sizes are as of now. Faults, switches and CPU time are those since the sample before.
    """

    rss: Count | None = None
    peak_rss: Count | None = None
    state_bytes: Count | None = None  # KV cache and recurrent state: in use, or for a server, allocated
    scratch_bytes: Count | None = None
    minor_faults: Count | None = None
    major_faults: Count | None = None
    involuntary_switches: Count | None = None
    cpu_ns: Count | None = None


class DeviceCounters(Struct, omit_defaults=True, kw_only=True, gc=False):
    """What the sensors of one device say. What has no sensor is None."""

    name: str  # as ggml has it: CPU, CUDA0, Vulkan0, RPC0; a GPU that the process does not use is GPU0, GPU1
    former_name: str = ""  # its number, under which it was listed until the process began to use it
    description: str = ""  # its maker's name for it
    is_integrated: bool | None = None
    weight_bytes: Count | None = None  # only where no `Placement` tells
    used_bytes: Count | None = None  # by all processes
    total_bytes: Count | None = None
    process_bytes: Count | None = None  # by the process that runs the model
    spilled_bytes: Count | None = None  # of system memory that the driver uses in place of the device's own
    busy_share: float | None = None
    clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    rated_gb_s: float | None = None  # the bandwidth of its memory, from its bus's width and its highest clock
    throttle_reasons: tuple[str, ...] = ()
    watts: float | None = None
    joules: float | None = None  # since the sample before


class SystemLoad(Struct, omit_defaults=True, gc=False):
    """What else goes on in the machine. It costs too much to sample at every step."""

    free_bytes: Count | None = None
    weights_resident: Count | None = None
    core_load: list[float] = []  # from 0 to 1, of each logical core that the process may use
    others_load: float | None = None  # cores' worth of that which came from other processes
    devices: list[DeviceCounters] = []  # on the steps of llmtop's own loop, which has no readings


class Scheduling(Struct, omit_defaults=True, kw_only=True, gc=False):
    """How the system ran a process's threads since the reading before, and what it allows them. This needs Linux."""

    busy_threads: Count = 0  # that ran, or waited for a core, for a good part of the time
    run_ns: Count = 0  # summed over all threads
    wait_ns: Count = 0  # in which they were ready to run, and had no core
    throttled_ns: Count = 0  # for which a container's quota held the process back
    allowed_cores: Count | None = None  # physical ones in its affinity mask
    quota_cores: float | None = None
    swap_bytes: Count | None = None
    remote_page_share: float | None = None  # of its pages, on other NUMA nodes than its threads run on


class Counted(Struct, omit_defaults=True, kw_only=True, gc=False):
    """The growth of a server's own counters since the reading before. A counter that it lacks is None."""

    requests: Count | None = None
    prompt_tokens: Count | None = None  # that were computed, so without the cached ones
    cached_tokens: Count | None = None
    generated_tokens: Count | None = None
    drafted_tokens: Count | None = None
    accepted_tokens: Count | None = None
    drafts: Count | None = None  # rounds of drafting
    preemptions: Count | None = None  # of running requests, for want of KV cache
    prompt_ns: Count | None = None
    generation_ns: Count | None = None  # summed over the requests, as are the next two
    first_token_ns: Count | None = None
    queue_ns: Count | None = None
    timed_prompt_tokens: Count | None = None  # that `prompt_ns` covers, if the two do not grow with `prompt_tokens`
    timed_generated_tokens: Count | None = None  # likewise for `generation_ns`
    request_ns: Count | None = None  # from arrival to end, if `generation_ns` may leave tokens out


class PolledProgress(Struct, omit_defaults=True, kw_only=True, gc=False):
    """How a server's requests advanced between polls, since the reading before."""

    decoded_tokens: Count = 0  # between polls at which every busy slot was generating
    decode_ns: Count = 0  # the time between those polls
    decode_bytes: Count = 0  # that those tokens read, counted from shapes; 0 if the model file is not known
    position: Count | None = None  # the deepest of those tokens, if the server tells it
    prefilled_tokens: Count = 0  # between polls at which every busy slot was reading its prompt
    prefill_ns: Count = 0
    decode_passes: Count = 0  # that gave the decoded tokens
    stalled_ns: Count = 0  # in which generating slots stood still while another read its prompt
    ended_requests: Count = 0
    cancelled_tokens: Count = 0  # of those that were cancelled, in a build whose counters leave them out
    earlier_tokens: Count = 0  # that those requests had generated before the watch began
    read_tokens: Count = 0  # of prompts, by a server that times each request, however many share a pass
    waited_tokens: Count = 0  # the same, with each counted once for every prompt in its pass


class ClientWaits(Struct, omit_defaults=True, kw_only=True, gc=False):
    """What the clients' connections showed since the reading before. Times are summed over the clients."""

    waited_ns: Count = 0
    unanswered_ns: Count = 0  # the part of that before an answer's first byte
    beyond_slots_ns: Count = 0  # the part of that in which more clients waited than there are slots
    most_waiting: Count = 0
    streams: Count = 0  # answers that began, where their first byte is their first token
    first_byte_ns: Count = 0  # that those took


class Pace(Struct, omit_defaults=True, kw_only=True, gc=False):
    """The passes since the reading before that only generated tokens."""

    passes: Count = 0
    tokens: Count = 0  # one for each request in each of them
    decode_ns: Count = 0
    position: Count = 0  # the deepest


class ServerCounters(Struct, omit_defaults=True, kw_only=True, gc=False):
    """What a server says of its own work, and what its sockets show."""

    state: str | None = None  # loading, sleeping, unanswering or gone; None while it serves
    running: Count | None = None  # requests that are being served
    queued: Count | None = None  # requests that wait for a slot
    slots: Count | None = None
    connections: Count | None = None  # that clients hold open, without llmtop's
    cache_use: float | None = None  # the share of the KV cache that is filled
    counts_live: bool = (
        False  # Its counters grow with each pass, so they tell when it works, and its CPU load does not.
    )
    counted: Counted | None = None
    progress: PolledProgress | None = None
    clients: ClientWaits | None = None


class Reading(Struct, tag_field="kind", tag="reading", omit_defaults=True, kw_only=True):
    """Counters that are sampled on a clock of their own. An idle server has readings and no steps."""

    at_ns: Count
    since_ns: Count = 0  # the time since the reading before
    model: Count | None = None  # whose process this is a reading of
    process: Counters | None = None
    scheduling: Scheduling | None = None
    system: SystemLoad | None = None
    server: ServerCounters | None = None
    devices: list[DeviceCounters] = []
    pace: Pace | None = None
    dropped_passes: Count = 0  # that ran since the reading before, and of which no step was kept

"""Counters of a process, a server or a device at one moment."""

from msgspec import Struct

from engine.records.stages import Count


class Counters(Struct, omit_defaults=True, gc=False):
    """What the system counts for the process that runs the model.

    Sizes are as of now. Faults, switches and CPU time are those since the sample before.
    """

    rss: Count | None = None
    peak_rss: Count | None = None
    state_bytes: Count | None = None  # KV cache in use, and recurrent state
    scratch_bytes: Count | None = None
    minor_faults: Count | None = None
    major_faults: Count | None = None
    involuntary_switches: Count | None = None
    cpu_ns: Count | None = None


class SystemLoad(Struct, omit_defaults=True, gc=False):
    """What else goes on in the machine. It costs too much to sample at every step."""

    free_bytes: Count | None = None
    weights_resident: Count | None = None
    core_load: list[float] = []  # from 0 to 1, of each logical core that the process may use
    others_load: float | None = None  # cores' worth of that which came from other processes


class ServerCounters(Struct, omit_defaults=True, kw_only=True, gc=False):
    """What a server says of its own work."""

    running: Count | None = None  # requests that are being served
    queued: Count | None = None  # requests that wait for a slot


class DeviceCounters(Struct, omit_defaults=True, kw_only=True, gc=False):
    """The memory and power of one device. What has no sensor is None."""

    name: str  # as ggml has it: CPU, CUDA0, Vulkan0, RPC0
    weight_bytes: Count | None = None
    used_bytes: Count | None = None
    total_bytes: Count | None = None
    watts: float | None = None
    joules: float | None = None  # since the reading before


class Reading(Struct, tag_field="kind", tag="reading", omit_defaults=True, kw_only=True):
    """Counters that are sampled on a clock of their own. An idle server has readings and no steps."""

    at_ns: Count
    process: Counters | None = None
    system: SystemLoad | None = None
    server: ServerCounters | None = None
    devices: list[DeviceCounters] = []
    dropped_passes: Count = 0  # that ran since the reading before, and of which no step was kept

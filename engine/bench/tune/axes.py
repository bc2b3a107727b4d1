"""Decides which flags are worth trying, with which values, and in which order."""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmtop.engine.analysis.report_format import Finding, Report
from llmtop.engine.bench.tune.measuring import Goal
from llmtop.engine.bench.tune.usage import Command, Usage
from llmtop.engine.machine.facts import default_threads, usable_cores
from llmtop.engine.servers.llama_server import Props

Changes = dict[str, str]  # a value for each flag that is to change
DEFAULT_BATCH = 2048  # This and the next are llama-server's own defaults.
DEFAULT_MICRO_BATCH = 512
MICRO_BATCHES = (DEFAULT_MICRO_BATCH, 1024, 2048, 256, 128)
SMALL_BATCHES = (512, 128, 32)
DRAFT_LENGTHS = (3, 0, 1, 6, 12)
ALL_LAYERS = 999  # for -ngl, when the model's number of layers is unknown
NEGLIGIBLE_SHARE = 0.03  # of the time; no setting can gain more than its stages take
# The flags that each finding points to. They are tried first, and not dropped after one trial.
FLAGS_OF_FINDING = {
    "too_many_threads": ("-t", "-tb"),
    "busy_machine": ("-t", "-tb"),
    "queueing": ("-np",),
    "prefill_stalls": ("-b",),
    "draft_loss": ("--spec-draft-n-max", "--draft-max"),
    "partial_offload": ("-ngl", "-ncmoe"),
    "gpu_unused": ("-ngl",),
    "cpu_fallback": ("-fa",),
    "slow_copies": ("-ub",),
}


class Axis(NamedTuple):
    """One flag and its candidates, the likeliest first. A candidate may set other flags that must go with it."""

    flag: str
    candidates: list[Changes]
    is_a_slope: bool = False  # The candidates lead away from the likeliest, so a clear loss ends the axis.


class Skipped(NamedTuple):
    """A flag that cannot matter, and why."""

    flag: str
    reason: str


class Facts(NamedTuple):
    """What is known after the first trial, and the best command so far."""

    usage: Usage
    command: Command
    goal: Goal
    props: Props  # of the user's own command
    report: Report | None  # likewise
    has_gpu: bool

    def number(self, flag: str, default: int) -> int:
        """Give the positive number that the command gives a flag, or else the default."""
        value = self.usage.value_in(self.command, flag) or ""
        return int(value) if value.isdecimal() and int(value) > 0 else default

    @property
    def threads(self) -> int:
        """The threads of the command, or those that the profile saw, or 0 if neither is known.

        llama-server's default cannot be assumed, because it takes no account of a container's limit.
        """
        seen = self.report.settings.threads if self.report else None
        return self.number("-t", seen or 0)

    @property
    def clients(self) -> int:
        """The most requests that can be open at once."""
        goal = self.goal
        return (goal.level.concurrency or goal.requests) * (goal.shape.most_at_once if goal.shape else 1)

    @property
    def findings(self) -> list[Finding]:
        """Those on the user's command, and then the others on the recording whose traffic is sent."""
        own = self.report.findings if self.report else []
        return [*own, *(each for each in self.goal.findings if each.name not in [finding.name for finding in own])]

    def share_of(self, is_wanted: Callable[[str, str], bool]) -> float | None:
        """Give the largest share that some stages, chosen by name and device, have in a phase that counts."""
        if self.report is None:
            return None
        shares = []
        for name, phase in self.report.measured_phases().items():
            counts = self.goal.objective in (name, "throughput", "wait")  # Those two depend on every phase.
            if counts and phase.stages:
                shares.append(sum(row.share for row in phase.stages if is_wanted(row.name, row.device)))
        return max(shares, default=None)


def values_of(flag: str, values: list[int], present: int) -> list[Changes]:
    """Make a candidate of each positive value, once, unless it is the present one."""
    return [{flag: str(value)} for value in dict.fromkeys(values) if value > 0 and value != present]


def thread_counts() -> list[int]:
    """List the thread counts worth trying. Efficiency cores help some models, so one count includes them."""
    cores = default_threads()
    all_cores = usable_cores()
    logical = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or cores
    return [cores, cores - 1 if cores > 4 else 0, cores * 3 // 4, cores // 2, all_cores, min(logical, 2 * all_cores)]


def server_thread_counts(facts: Facts) -> list[int]:
    """List the thread counts for the server's cores. Under taskset, those may be fewer than llmtop's own."""
    counts = thread_counts()
    symptoms = facts.report.symptoms if facts.report else None
    allowed = symptoms.allowed_cores if symptoms else None
    if allowed and allowed < max(counts):
        return [allowed, allowed * 3 // 4, allowed // 2]
    return counts


def threads(facts: Facts) -> Axis | Skipped:
    """Try other thread counts (-t), unless nearly all the work is on a GPU."""
    on_processor = facts.share_of(lambda _, device: "cpu" in device)
    if on_processor is not None and on_processor < NEGLIGIBLE_SHARE:
        return Skipped("-t", f"the processor's stages take {on_processor:.1%} of the time")
    return Axis("-t", values_of("-t", server_thread_counts(facts), facts.threads))


def batch_threads(facts: Facts) -> Axis | Skipped:
    """Try other thread counts for passes of several tokens (-tb)."""
    if facts.goal.objective == "decode" and facts.clients == 1:
        return Skipped("-tb", "one request's decode does not use it")
    if facts.goal.objective == "prefill" and facts.usage.value_in(facts.command, "-tb") is None:
        return Skipped("-tb", "it follows -t")
    return Axis("-tb", values_of("-tb", server_thread_counts(facts), facts.number("-tb", facts.threads)))


def micro_batch(facts: Facts) -> Axis | Skipped:
    """Try other sizes of one forward pass (-ub). Sizes above the tokens that are ever there at once all act alike."""
    present = facts.number("-ub", DEFAULT_MICRO_BATCH)
    if facts.goal.objective == "decode" and present >= 2 * facts.clients:
        return Skipped("-ub", "a decode pass is smaller than any micro-batch")
    most_tokens = facts.goal.prompt_tokens * facts.clients
    batch = facts.number("-b", DEFAULT_BATCH)
    effective_sizes = {min(present, batch, most_tokens)}
    candidates = []
    for size in MICRO_BATCHES:
        effective = min(size, most_tokens)
        if effective in effective_sizes:
            continue
        effective_sizes.add(effective)
        changes = {"-ub": str(size)}
        if batch < size:  # The batch caps the micro-batch, so it must grow too.
            changes["-b"] = str(max(size, DEFAULT_BATCH))
        candidates.append(changes)
    return Axis("-ub", candidates)


def batch(facts: Facts) -> Axis | Skipped:
    """Try smaller batches (-b), which let other requests' tokens come between the parts of a prompt."""
    has_limit = facts.goal.limits.tpot_ms is not None or facts.goal.objective in ("decode", "wait")
    if facts.clients == 1 or not has_limit:
        return Skipped("-b", "it only decides how long other requests wait for a prompt")
    sizes = [size for size in SMALL_BATCHES if size < facts.goal.prompt_tokens * facts.clients]
    return Axis("-b", values_of("-b", sizes, facts.number("-b", DEFAULT_BATCH)))


def flash_attention(facts: Facts) -> Axis | Skipped:
    """Try flash attention (-fa) the other way, or both ways if the present one is unknown."""
    attention = facts.share_of(lambda name, _: name in ("attn_core", "kv_store", "device_graph"))
    if attention is not None and attention < NEGLIGIBLE_SHARE:
        return Skipped("-fa", f"attention takes {attention:.1%} of the time")
    present = facts.usage.value_in(facts.command, "-fa")
    if present is None and "-fa" in facts.usage.flags and not facts.usage.flags["-fa"].takes_value:
        present = "off"  # In older builds it is a switch.
    if present not in ("on", "off") and facts.report and facts.report.settings.flash_attention is not None:
        present = "on" if facts.report.settings.flash_attention else "off"
    return Axis("-fa", [{"-fa": value} for value in ("on", "off") if value != present])


def slot_changes(facts: Facts, count: int) -> Changes:
    """Give the flags for so many slots. They share one cache (-kvu). An old build divides it, so there -c must grow."""
    if "-kvu" in facts.usage.flags:
        return {"-np": str(count), "-kvu": "on"}
    return {"-np": str(count), "-c": str(count * facts.props.default_generation_settings.n_ctx)}


def asked_for(facts: Facts, flag: str, values: Sequence[str]) -> Axis:
    """Make the axis of a --try."""
    is_slots = "-np" in facts.usage.flags[flag].names
    candidates = []
    for value in values:
        if is_slots and value.isdecimal():
            candidates.append(slot_changes(facts, int(value)))
        else:
            candidates.append({flag: value})
    return Axis(flag, candidates)


def slots(facts: Facts) -> Axis | Skipped:
    """Try a slot (-np) for each client, and then for every second one."""
    if facts.clients == 1:
        return Skipped("-np", "one client needs one slot")
    present = facts.number("-np", facts.props.total_slots)
    counts = [count for count in (facts.clients, math.ceil(facts.clients / 2)) if count != present]
    candidates = [slot_changes(facts, count) for count in dict.fromkeys(counts)]
    return Axis("-np", candidates, is_a_slope=True)


def gpu_layers(facts: Facts) -> Axis | Skipped:
    """Try all layers on the GPU (-ngl), and then fewer. llama.cpp counts the head as one more layer."""
    layers = facts.report.model.layers if facts.report else None
    if not facts.has_gpu:
        return Skipped("-ngl", "this binary finds no GPU")
    counts = [layers + 1, layers * 9 // 10, layers * 3 // 4, layers // 2] if layers else [ALL_LAYERS]
    return Axis("-ngl", values_of("-ngl", counts, facts.number("-ngl", 0)), is_a_slope=True)


def experts_on_processor(facts: Facts) -> Axis | Skipped:
    """Try all layers on the GPU, with the experts of fewer and fewer of them left on the processor (-ncmoe)."""
    model = facts.report.model if facts.report else None
    if not facts.has_gpu or model is None or not model.experts or not model.layers:
        return Skipped("-ncmoe", "it needs a GPU and a model with experts")
    counts = dict.fromkeys([model.layers, model.layers * 3 // 4, model.layers // 2, model.layers // 4, 0])
    return Axis("-ncmoe", [{"-ncmoe": str(count), "-ngl": str(model.layers + 1)} for count in counts])


def draft_length(facts: Facts) -> Axis | Skipped:
    """Try other numbers of drafted tokens, if the command decodes speculatively."""
    flag = facts.usage.first_known("--spec-draft-n-max", "--draft-max") or "--draft-max"
    drafts = any(facts.usage.value_in(facts.command, name) for name in ("-md", "-hfd", "--spec-type"))
    if not drafts or facts.goal.objective == "prefill":
        return Skipped(flag, "nothing is drafted")
    present = facts.usage.value_in(facts.command, flag)
    return Axis(flag, [{flag: str(length)} for length in DRAFT_LENGTHS if str(length) != present])


# In the order in which they are tried, where no finding says otherwise.
AXES: tuple[Callable[[Facts], Axis | Skipped], ...] = (
    gpu_layers, experts_on_processor, slots, threads, micro_batch, draft_length, flash_attention, batch_threads, batch,
)  # fmt: skip


def suspected_flags(facts: Facts) -> list[str]:
    """List the flags that the findings or the load itself point to, the likeliest first."""
    flags = [flag for finding in facts.findings for flag in FLAGS_OF_FINDING.get(finding.name, ())]
    if facts.goal.objective == "prefill" and facts.number("-ub", DEFAULT_MICRO_BATCH) < facts.goal.prompt_tokens // 4:
        flags.append("-ub")
    # The profile of a short load can have too few readings to find the queue.
    if facts.goal.objective == "throughput" and 0 < facts.props.total_slots < facts.clients:
        flags.append("-np")
    return flags


def in_order(facts: Facts) -> list[Callable[[Facts], Axis | Skipped]]:
    """Put the axes that the findings point to first."""
    first = suspected_flags(facts)

    def rank(make_axis: Callable[[Facts], Axis | Skipped]) -> int:
        flag = make_axis(facts).flag
        return first.index(flag) if flag in first else len(first)

    return sorted(AXES, key=rank)

"""Decides which flags are worth trying, with which values, and in which order."""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.analysis.results import Report
from engine.bench.tune.measuring import Goal
from engine.bench.tune.usage import Command, Usage
from engine.machine import default_threads, usable_cores
from engine.servers.llama_server import Props

Changes = dict[str, str]
DEFAULT_BATCH = 2048
DEFAULT_MICRO_BATCH = 512
MICRO_BATCHES = (DEFAULT_MICRO_BATCH, 1024, 2048, 256, 128)
NEGLIGIBLE_SHARE = 0.03  # of the time; no setting can gain more than its stages take
# The flags that each finding points to. They are tried first.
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
        value = self.usage.value_in(self.command, flag) or ""
        return int(value) if value.isdecimal() and int(value) > 0 else default

    @property
    def threads(self) -> int:
        """Give 0 if it is unknown. llama-server's default takes no account of a container's limit."""
        seen = self.report.settings.threads if self.report else None
        return self.number("-t", seen or 0)

    @property
    def clients(self) -> int:
        return self.goal.level.concurrency or self.goal.requests

    def share_of(self, is_wanted: Callable[[str, str], bool]) -> float | None:
        """Give the largest share that some stages, chosen by name and device, have in a phase that counts."""
        if self.report is None:
            return None
        phases = self.report.measured_phases()
        counted = [
            phase for name, phase in phases.items() if self.goal.objective in (name, "throughput") and phase.stages
        ]
        shares = (sum(row.share for row in phase.stages if is_wanted(row.name, row.device)) for phase in counted)
        return max(shares, default=None)


def values_of(flag: str, values: list[int], present: int) -> list[Changes]:
    return [{flag: str(value)} for value in dict.fromkeys(values) if value > 0 and value != present]


def thread_counts() -> list[int]:
    """List the thread counts worth trying. Efficiency cores help some models, so one count includes them."""
    cores = default_threads()
    all_cores = usable_cores()
    logical = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or cores
    return [cores, cores - 1 if cores > 4 else 0, cores * 3 // 4, cores // 2, all_cores, min(logical, 2 * all_cores)]


def threads(facts: Facts) -> Axis | Skipped:
    on_processor = facts.share_of(lambda _, device: "cpu" in device)
    if on_processor is not None and on_processor < NEGLIGIBLE_SHARE:
        return Skipped("-t", f"the processor's stages take {on_processor:.1%} of the time")
    return Axis("-t", values_of("-t", thread_counts(), facts.threads))


def batch_threads(facts: Facts) -> Axis | Skipped:
    if facts.goal.objective == "decode" and facts.clients == 1:
        return Skipped("-tb", "one request's decode does not use it")
    if facts.goal.objective == "prefill" and facts.usage.value_in(facts.command, "-tb") is None:
        return Skipped("-tb", "it follows -t")
    return Axis("-tb", values_of("-tb", thread_counts(), facts.number("-tb", facts.threads)))


def micro_batch(facts: Facts) -> Axis | Skipped:
    """Sizes above the tokens that are ever there at once all act alike."""
    present = facts.number("-ub", DEFAULT_MICRO_BATCH)
    if facts.goal.objective == "decode" and present >= 2 * facts.clients:
        return Skipped("-ub", "a decode pass is smaller than any micro-batch")
    most = facts.goal.prompt_tokens * facts.clients
    batch = facts.number("-b", DEFAULT_BATCH)
    acting = {min(present, batch, most)}
    candidates = []
    for size in MICRO_BATCHES:
        if min(size, most) not in acting:
            acting.add(min(size, most))
            candidates.append({"-ub": str(size)} | ({"-b": str(max(size, DEFAULT_BATCH))} if batch < size else {}))
    return Axis("-ub", candidates)


def batch(facts: Facts) -> Axis | Skipped:
    """A smaller batch lets tokens come between the parts of a prompt."""
    has_limit = facts.goal.max_tpot_ms is not None or facts.goal.objective == "decode"
    if facts.clients == 1 or not has_limit:
        return Skipped("-b", "it only decides how long other requests wait for a prompt")
    sizes = [size for size in (512, 128, 32) if size < facts.goal.prompt_tokens * facts.clients]
    return Axis("-b", values_of("-b", sizes, facts.number("-b", DEFAULT_BATCH)))


def flash_attention(facts: Facts) -> Axis | Skipped:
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
    """-c is shared out among the slots, so it grows with them."""
    return {"-np": str(count), "-c": str(count * facts.props.default_generation_settings.n_ctx)}


def asked_for(facts: Facts, flag: str, values: Sequence[str]) -> Axis:
    """Make the axis of a --try."""
    is_slots = "-np" in facts.usage.flags[flag].names
    candidates = [
        slot_changes(facts, int(value)) if is_slots and value.isdecimal() else {flag: value} for value in values
    ]
    return Axis(flag, candidates)


def slots(facts: Facts) -> Axis | Skipped:
    if facts.clients == 1:
        return Skipped("-np", "one client needs one slot")
    present = facts.number("-np", facts.props.total_slots)
    counts = [count for count in (facts.clients, math.ceil(facts.clients / 2)) if count != present]
    candidates = [slot_changes(facts, count) for count in dict.fromkeys(counts)]
    return Axis("-np", candidates, is_a_slope=True)


def gpu_layers(facts: Facts) -> Axis | Skipped:
    layers = facts.report.model.layers if facts.report else None
    if not facts.has_gpu:
        return Skipped("-ngl", "this binary finds no GPU")
    counts = [layers + 1, layers * 9 // 10, layers * 3 // 4, layers // 2] if layers else [999]
    return Axis("-ngl", values_of("-ngl", counts, facts.number("-ngl", 0)), is_a_slope=True)


def experts_on_processor(facts: Facts) -> Axis | Skipped:
    model = facts.report.model if facts.report else None
    if not facts.has_gpu or model is None or not model.experts or not model.layers:
        return Skipped("-ncmoe", "it needs a GPU and a model with experts")
    counts = dict.fromkeys([model.layers, model.layers * 3 // 4, model.layers // 2, model.layers // 4, 0])
    return Axis("-ncmoe", [{"-ncmoe": str(count), "-ngl": str(model.layers + 1)} for count in counts])


def draft_length(facts: Facts) -> Axis | Skipped:
    flag = facts.usage.first_known("--spec-draft-n-max", "--draft-max") or "--draft-max"
    drafts = any(facts.usage.value_in(facts.command, name) for name in ("-md", "-hfd", "--spec-type"))
    if not drafts or facts.goal.objective == "prefill":
        return Skipped(flag, "nothing is drafted")
    present = facts.usage.value_in(facts.command, flag)
    return Axis(flag, [{flag: str(length)} for length in (3, 0, 1, 6, 12) if str(length) != present])


# In the order in which they are tried, where no finding says otherwise.
AXES: tuple[Callable[[Facts], Axis | Skipped], ...] = (
    gpu_layers, experts_on_processor, slots, threads, micro_batch, draft_length, flash_attention, batch_threads, batch,
)  # fmt: skip


def in_order(facts: Facts) -> list[Callable[[Facts], Axis | Skipped]]:
    """Put the axes that the findings point to first."""
    findings = facts.report.findings if facts.report else []
    first = [flag for finding in findings for flag in FLAGS_OF_FINDING.get(finding.name, ())]
    if facts.goal.objective == "prefill" and facts.number("-ub", DEFAULT_MICRO_BATCH) < facts.goal.prompt_tokens // 4:
        first.append("-ub")
    return sorted(AXES, key=lambda make: first.index(make(facts).flag) if make(facts).flag in first else len(first))

"""Describes the models that a probed process runs."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import CACHE_TYPES, MAX_BATCH, MAX_CONTEXT, MAX_THREADS, UNKNOWN_ROLE, Settings
from llmtop.engine.ggml.placement import PROCESSOR, Inventory
from llmtop.engine.machine.instructions import best_instructions, unused_instructions
from llmtop.engine.meters.peaks import known_peaks
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.summary import describe_model
from llmtop.engine.model.windows import sliding_windows
from llmtop.engine.probe.graphs import KnownGraph
from llmtop.engine.probe.records import Build, Context, DeviceDescribed
from llmtop.engine.probe.sweeps import flags_of_test
from llmtop.engine.probe.timing import Timing
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo, Placement
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.stamping import StampCost
from llmtop.engine.records.steps import Changes
from llmtop.engine.servers.commands import CommandLine

logger = logging.getLogger(__name__)

MOST_INVENTORIED_GRAPHS = 1024
CAPTURING_BACKENDS = ("CUDA", "ROCm", "MUSA")  # These replay a captured graph.
PASSES_TO_CAPTURE = 2
STATE_NAMES = ("cache_r_l", "cache_s_l")  # of a recurrent layer's tensors
PROCESSOR_PART_ONLY = "Only the processor's part of each pass shows in this program. The rest counts as `server`."


class Circumstances(NamedTuple):
    """What is known of a process and a context when a model first runs there."""

    command: CommandLine
    build: Build | None
    context: Context | None
    threads: int
    devices: Mapping[str, DeviceDescribed]  # by name; it grows as the process uses more of them


def open_model_file(graph: KnownGraph, role: str, command: CommandLine) -> ModelFile | None:
    """Open the file that the weights are mapped from, or else the one that the command line names."""
    path = Path(graph.path) if graph.path else command.model_path(role)
    if path is None or not graph.is_language_model:
        return None
    with suppress(InputError):
        return ModelFile(command.file_at(path))
    logger.info("Cannot read %s, so the model is described by its graph", path)
    return None


def describe_engine(graph: KnownGraph, circumstances: Circumstances, placements: list[Placement]) -> EngineInfo:
    """Describe the program's ggml: its version, its instruction sets, and the devices that hold weights."""
    holders = [each for each in placements if each.device != PROCESSOR and each.weight_bytes]
    build = circumstances.build
    used = [name.upper() for name, has in build.features.items() if has] if build else []
    is_whole = graph.has_head or not graph.is_language_model or circumstances.context is not None
    return EngineInfo(
        name=circumstances.command.engine,
        version=f"ggml {build.version}" if build and build.version else "",
        instructions=best_instructions(used) if build else "",
        features=" ".join(used),
        missing_instructions=unused_instructions(used) if build else (),
        device=" + ".join(holder.device for holder in holders) or None,
        notes=() if is_whole else (PROCESSOR_PART_ONLY,),
    )


def describe_settings(graph: KnownGraph, circumstances: Circumstances) -> Settings:
    """Give the settings that the context and the graph show. A size that is not known is 0."""
    context = circumstances.context
    return Settings(
        engine="llama.cpp",
        threads=min(circumstances.threads, MAX_THREADS),
        context=min(context.positions, MAX_CONTEXT) if context else 0,
        batch=min(context.micro_batch, MAX_BATCH) if context else 0,
        flash_attention=graph.uses_flash_attention,
        cache_type=next((name for name in CACHE_TYPES if name == graph.cache_type), "f16"),
        trace_every=1,
    )


class ProbedModel:
    """A model as the stream of records knows it, and what has changed since it was last told."""

    def __init__(self, model_id: int, role: str, graph: KnownGraph, circumstances: Circumstances, at_ns: int) -> None:
        self.id = model_id
        self.role = role
        self.fingerprint = graph.fingerprint
        self.file = open_model_file(graph, role, circumstances.command)
        windows = sliding_windows(self.file) if self.file else {}
        self.timing = Timing(windows)
        has_state = any(tensor.name.startswith(STATE_NAMES) for tensor in graph.graph.tensors)
        keeps_whole_windows = circumstances.command.value("--swa-full", "LLAMA_ARG_SWA_FULL") is not None
        self.rolls_back = not has_state and (not windows or keeps_whole_windows)  # to any prefix in its cache
        self.settings = describe_settings(graph, circumstances)
        self.stages_told = 0
        self.devices = circumstances.devices
        self.inventory = Inventory()
        self.inventory.add(graph.graph, graph.buffers)
        self.inventoried = {graph.id}
        self.placements = self.find_placements()
        self.stamp_cost = StampCost()
        self.passes_to_recover = 0  # from the latest stepped one
        flags = circumstances.command.flags
        if circumstances.command.is_llama_bench:
            flags = flags_of_test(circumstances.command, graph, self.settings, self.placements)
        self.loaded = ModelLoaded(
            id=model_id,
            has_sliding_windows=bool(windows),
            at_ns=at_ns,
            role=role,
            description=self.describe(graph, circumstances.command),
            engine=describe_engine(graph, circumstances, self.placements),
            placements=self.placements,
            settings=self.settings,
            peaks=known_peaks(self.settings.threads),
            flags=flags,
        )

    def describe(self, graph: KnownGraph, command: CommandLine) -> ModelInfo:
        """Describe the model by its file, or by its graph if the file cannot be read."""
        if self.file:
            return describe_model(self.file)
        if self.role == UNKNOWN_ROLE:
            return replace(graph.describe_model(f"graph {self.id}", graph.path), heads=None, kv_heads=None)
        name = Path(graph.path).stem or f"{command.program}'s {self.role} model"
        description = graph.describe_model(name, graph.path)
        # A warm-up runs every expert, so it does not tell how many a token uses.
        if description.experts_used == description.experts:
            return replace(description, experts_used=None)
        return description

    def find_placements(self) -> list[Placement]:
        """List what each device holds of the model, with what ggml says of that device."""
        placements = []
        for placement in self.inventory.placements():
            device = self.devices.get(placement.device) or DeviceDescribed(placement.device, "", None)
            placements.append(replace(placement, description=device.description, total_bytes=device.total_bytes))
        return placements

    def take_placements(self, graphs: list[KnownGraph]) -> list[Placement] | None:
        """Give the placements if these graphs change them."""
        new_graphs = [graph for graph in graphs if graph.id not in self.inventoried]
        if not new_graphs:
            return None
        if len(self.inventoried) >= MOST_INVENTORIED_GRAPHS:
            self.inventoried.clear()
        for graph in new_graphs:
            self.inventory.add(graph.graph, graph.buffers)
            self.inventoried.add(graph.id)
        before = self.placements
        self.placements = self.find_placements()
        return None if self.placements == before else self.placements

    def take_disturbance(self, stepped_devices: set[str]) -> bool:
        """Tell whether stepping slowed the next step. Some backends must capture their graph again after it."""
        is_disturbed = bool(stepped_devices) or self.passes_to_recover > 0
        self.passes_to_recover = max(0, self.passes_to_recover - 1)
        if any(device.startswith(CAPTURING_BACKENDS) for device in stepped_devices):
            self.passes_to_recover = PASSES_TO_CAPTURE
        return is_disturbed

    def take_changes(self, threads: int, graphs: list[KnownGraph]) -> Changes | None:
        """Give what the next step must announce: new stages, new placements, and another number of threads."""
        placements = self.take_placements(graphs)
        stages = self.timing.table.stages
        threads = min(threads, MAX_THREADS) or self.settings.threads
        if len(stages) == self.stages_told and threads == self.settings.threads and placements is None:
            return None
        changes = Changes(stages=stages[self.stages_told :], placements=placements)
        self.stages_told = len(stages)
        if threads != self.settings.threads:
            self.settings = replace(self.settings, threads=threads)
            changes.settings = self.settings
            changes.peaks = known_peaks(threads)
        return changes

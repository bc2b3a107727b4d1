"""Runs a model on llama.cpp.

On the processor, tracing only reads the clock after each node, so every step is traced. Other backends have no place
for that. Their stages are timed by stopping the scheduler after each node, which is done only in some steps. With a
model on a device, the other steps are still timed split by split.
"""

import time
from functools import partial

import numpy as np
from msgspec.structs import replace

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress, silent
from llmtop.engine.common.settings import Settings
from llmtop.engine.ggml.stages import NO_STAGE
from llmtop.engine.ggml.table import StageTable
from llmtop.engine.inference.backends.interface import Memory, Trace
from llmtop.engine.inference.backends.llamacpp.context import Context
from llmtop.engine.inference.backends.llamacpp.description import describe_engine, read_placements
from llmtop.engine.inference.backends.llamacpp.graphs import Graphs, NamedGraph
from llmtop.engine.inference.backends.llamacpp.library import load_library
from llmtop.engine.inference.backends.llamacpp.nodes import read_values, wait_for_result
from llmtop.engine.inference.backends.llamacpp.tracer import NO_ERRANDS, Integers, Tracer
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.program import Tap
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import footprint
from llmtop.engine.records.descriptions import Placement

DEFAULT_BATCH = 512
STEPPED_TRACE_EVERY = 8  # the default where tracing stops the scheduler
NAP_SECONDS = 0.005
MAX_NAPS = 50
IDLE_CORES = 0.25  # A process that keeps fewer busy during a nap has no spinning thread.


class LlamaCppBackend:
    """The `Backend` that runs llama.cpp in this process. It chooses how each pass is timed, and sums the times."""

    def __init__(self, file: ModelFile, settings: Settings, progress: Progress = silent) -> None:
        if settings.kernels != "vector":
            raise InputError("--kernels is for the numpy engine. Leave it out, or use --engine numpy.")
        self.library = load_library(settings.library)
        self.library.connect(settings.rpc)
        gpu = self.library.gpu() if settings.gpu_layers else None
        self.settings = replace(
            settings,
            batch=min(settings.batch or DEFAULT_BATCH, settings.context),
            gpu_layers=settings.gpu_layers if gpu else 0,
            trace_every=1 if settings.trace_every is None else settings.trace_every,
        )
        self.info = describe_engine(self.library, settings, gpu)

        self.chosen_trace_every = settings.trace_every
        if gpu or self.library.has_accelerator():
            self.trace_by_stepping()
        self.placements: list[Placement] = []
        self.was_stepped = False  # in the last pass
        self.table = StageTable()
        self.stages = self.table.stages
        needs_callbacks = self.settings.trace_every or settings.delay
        self.tracer = Tracer(self.library, on_host=not gpu) if needs_callbacks else None
        self.graphs = Graphs(self.library, file, self.table, settings.delay) if needs_callbacks else None
        self.token_errands: Integers | None = None  # from the last pass of a single token that was traced
        self.footprint = footprint(file, settings.cache_type, batch=self.settings.batch)

        self.context = Context(self.library, file, self.settings, self.tracer, progress)
        self.settings = replace(self.settings, batch=self.context.batch_size)

    @property
    def position(self) -> int:
        return self.context.position

    def trace_by_stepping(self) -> None:
        """Give up the abort callback, because it does not see every node or its readings cannot be placed."""
        if self.settings.delay:
            raise InputError(
                "--delay needs a llama.cpp that runs every node on its CPU backend, in an order that llmtop knows. "
                "Leave out --delay or -ngl, or use --engine numpy."
            )
        if not self.info.device:  # With a device, all steps are traced, and those that were stepped through say so.
            self.info = replace(self.info, tracing_is_free=False)
        if self.chosen_trace_every is None:
            self.settings = replace(self.settings, trace_every=STEPPED_TRACE_EVERY)

    def compile(self, batches: bool) -> None:
        """Trace one token, which tells the stages, the cost of tracing and whether llama.cpp chose flash attention."""
        if not self.tracer or self.stages or self.position:
            return
        empty = self.snapshot()
        self.forward([0], traced=not self.info.device)
        self.trace()
        if self.info.device:
            self.placements = read_placements(self.library, self.tracer.nodes().tolist())
            self.info = replace(self.info, timer_ns=self.tracer.stamping_cost_ns(NO_ERRANDS))
        elif self.token_errands is None:
            self.trace_by_stepping()
        else:
            self.info = replace(self.info, timer_ns=self.tracer.stamping_cost_ns(self.token_errands))
        self.restore(empty)
        flash = any("flash_attn" in stage.kernel for stage in self.stages)
        self.settings = replace(self.settings, flash_attention=flash)

    def forward(self, ids: list[int], *, traced: bool = False) -> Floats:
        self.was_stepped = traced
        if self.tracer:
            self.start_tracing(self.tracer, len(ids), traced=traced)
        try:
            logits: Floats = self.context.decode(ids, outputs=1)[0]
        finally:
            if self.tracer:
                self.tracer.stop()
        return logits

    def start_tracing(self, tracer: Tracer, tokens: int, *, traced: bool) -> None:
        """Tell the tracer how to time the next pass: by stamping, by stepping, or not at all."""
        if self.info.device and traced:
            tracer.start_stepping(partial(wait_for_result, self.library) if self.settings.rpc else None)
        elif self.info.device:
            tracer.start_stamping(NO_ERRANDS)
        elif self.info.tracing_is_free and (traced or self.settings.delay):
            # A batch's graph can change with its size, so only a single token's is known before it runs.
            tracer.start_stamping(self.token_errands if tokens == 1 else None)
        elif traced:
            tracer.start_stepping()

    def last_graph(self, readings: int, *, stamped: bool) -> NamedGraph:
        assert self.tracer is not None
        assert self.graphs is not None
        return self.graphs.of_last_pass(self.tracer, self.context.last_tokens, readings, stamped=stamped)

    def trace(self) -> Trace:
        """Sum the times of the last pass's nodes by stage."""
        assert self.tracer is not None
        if self.info.device:
            return self.trace_splits()
        node_ns = self.tracer.durations()
        graph = self.last_graph(len(node_ns), stamped=self.info.tracing_is_free)
        computed = graph.stage_of_reading != NO_STAGE
        stage_ns = np.bincount(graph.stage_of_reading[computed], node_ns[computed], len(self.stages)).astype(np.int64)
        if self.info.tracing_is_free and self.context.last_tokens == 1:
            self.token_errands = graph.errands

        # The tracer misses some experts if the graph was not the expected one.
        routed = graph.stage_map.routed
        used_experts = self.tracer.experts()
        if len(used_experts) != len(routed):
            return Trace(stage_ns, stage_bytes={}, experts={})
        stage_bytes = {}
        experts = {}
        for product, used in zip(routed, used_experts, strict=True):
            experts[self.stages[product.stage].layer or 0] = used
            if self.context.last_tokens > 1:  # The stage's cost already counts the experts of a single token.
                stage_bytes[product.stage] = product.expert_bytes * len(used)
        return Trace(stage_ns, stage_bytes, experts)

    def trace_splits(self) -> Trace:
        """Sum the times of the last pass by stage, for a model on a device. Which experts ran is not read there."""
        assert self.tracer is not None
        assert self.graphs is not None
        graph = self.graphs.split_of_last_pass(self.tracer, self.context.last_tokens)
        stops = self.tracer.stops() if self.was_stepped else None
        return Trace(graph.stage_ns(self.tracer.clock(), stops), stage_bytes={}, experts={})

    def all_logits(self, ids: list[int], tap: Tap | None = None) -> Floats:
        """Give every token's logits, and show `tap` the result of each node with its stage."""
        if tap is None or self.tracer is None:
            return self.context.decode(ids, len(ids))
        results: list[Floats | None] = []
        self.tracer.start_stepping(lambda address: results.append(read_values(self.library, address)))
        try:
            logits = self.context.decode(ids, len(ids))
        finally:
            self.tracer.stop()
        graph = self.last_graph(len(results), stamped=False)
        for stage, values in zip(graph.stage_of_reading, results, strict=True):
            if stage != NO_STAGE and values is not None:
                tap(self.stages[stage], values)
        return logits

    def snapshot(self) -> object:
        return self.context.snapshot()

    def restore(self, snapshot: object) -> None:
        self.context.restore(snapshot)

    def clear(self) -> None:
        self.context.clear()

    def set_threads(self, threads: int) -> None:
        self.context.set_threads(threads)
        self.settings = replace(self.settings, threads=threads)

    def rest(self) -> None:
        """Wait until llama.cpp's idle threads stop spinning. Nothing can tell them to."""
        for _ in range(MAX_NAPS):
            before = time.process_time()
            time.sleep(NAP_SECONDS)
            if time.process_time() - before < IDLE_CORES * NAP_SECONDS:
                return

    def memory(self) -> Memory:
        state = None if self.settings.gpu_layers else self.footprint.state_at(self.position)
        return Memory(state=state, scratch=None)

    def close(self) -> None:
        self.context.close()

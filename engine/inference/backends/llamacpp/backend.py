"""Runs a model on llama.cpp.

On the processor, tracing only reads the clock after each node, so every step is traced. Other backends have no place
for that. Their stages are timed by stopping the scheduler after each node, which is done only in some steps. With a
model on a device, the other steps are still timed split by split.
"""

import ctypes
import time
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from msgspec.structs import replace

from engine.errors import EngineError, InputError
from engine.ggml.stages import NO_STAGE
from engine.ggml.table import StageTable
from engine.inference.backends.interface import Memory, Trace
from engine.inference.backends.llamacpp.graphs import Graphs, NamedGraph
from engine.inference.backends.llamacpp.library import Device, load_library
from engine.inference.backends.llamacpp.nodes import read_values, wait_for_result
from engine.inference.backends.llamacpp.placements import read_placements
from engine.inference.backends.llamacpp.threadpools import ThreadPools
from engine.inference.backends.llamacpp.tracer import NO_ERRANDS, Integers, Tracer
from engine.inference.kernels.arrays import Floats
from engine.inference.kernels.program import Tap
from engine.model.file import ModelFile
from engine.model.footprint import footprint
from engine.progress import Progress, silent
from engine.records.descriptions import EngineInfo, Placement
from engine.settings import Settings

DEFAULT_BATCH = 512
STEPPED_TRACE_EVERY = 8  # the default where tracing stops the scheduler
NAP_SECONDS = 0.005
MAX_NAPS = 50
IDLE_CORES = 0.25  # A process that keeps fewer busy during a nap has no spinning thread.
FLASH_ATTENTION = {None: -1, False: 0, True: 1}  # in llama_flash_attn_type, where -1 lets llama.cpp choose


class LlamaCppBackend:
    """The `Backend` that runs llama.cpp in this process."""

    def __init__(self, file: ModelFile, settings: Settings, progress: Progress = silent) -> None:
        if settings.kernels != "vector":
            raise InputError("--kernels is for the numpy engine. Leave it out, or use --engine numpy.")
        self.library = load_library(settings.library)
        self.api = self.library.api
        self.file = file
        self.position = 0
        self.library.connect(settings.rpc)
        gpu = self.library.gpu() if settings.gpu_layers else None
        self.settings = replace(
            settings,
            batch=min(settings.batch or DEFAULT_BATCH, settings.context),
            gpu_layers=settings.gpu_layers if gpu else 0,
            trace_every=1 if settings.trace_every is None else settings.trace_every,
        )
        self.info = self.describe(settings, gpu)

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

        self.model = self.load_model(progress)
        self.context = self.make_context()
        self.pools = ThreadPools(self.library, self.context)
        self.pools.attach(settings.threads)
        self.batch = self.api.llama_batch_init(self.settings.batch, 0, 1)
        self.last_tokens = 0  # the number of tokens in the last pass
        self.vocabulary = self.api.llama_vocab_n_tokens(self.api.llama_model_get_vocab(self.model))

    def describe(self, asked: Settings, gpu: Device | None) -> EngineInfo:
        """Describe the build and its GPU, with notes on whatever will differ from what the user may expect."""
        notes = []
        if asked.gpu_layers and not gpu:
            notes.append("This llama.cpp has no usable GPU, so it runs on the processor.")
        if not gpu and (idle := self.library.gpus()):
            names = ", ".join(map(self.library.description_of, idle))
            notes.append(
                f"No layer is on {names}. Use --gpu-layers all, or --gpu-layers auto for as many as fit in free memory."
            )
        if gpu and asked.rpc and self.settings.trace_every:
            notes.append("Each node of a remote device includes a round trip, so its small stages look too large.")
        if asked.delay:
            notes.append("On llama.cpp, --delay leaves out the steps that take several tokens, such as a prompt's.")
        instructions, missing = self.library.instructions()
        return EngineInfo(
            name="llama.cpp",
            version=self.library.version,
            instructions=instructions,
            features=self.library.features,
            missing_instructions=missing,
            device=gpu.name if gpu else None,
            device_bytes=gpu.memory_bytes if gpu else None,
            notes=tuple(notes),
        )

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

    def load_model(self, progress: Progress) -> Any:
        def report(share: float, _user: Any) -> bool:
            progress("Loading the model", int(100 * share), 100)
            return True

        options = self.library.default_model_params()
        options.n_gpu_layers = self.settings.gpu_layers
        options.progress_callback = self.api.llama_progress_callback(report)
        return self.library.load_model(self.file, options, use_gpu=bool(self.settings.gpu_layers))

    def make_context(self) -> Any:
        """Make llama.cpp's context, with the tracer's callbacks in it, and note the batch size that it took."""
        settings = self.settings
        options = self.library.default_context_params()
        options.n_ctx = settings.context
        options.n_batch = settings.batch
        options.n_ubatch = settings.batch
        options.n_threads = options.n_threads_batch = settings.threads
        options.flash_attn_type = FLASH_ATTENTION[settings.flash_attention]
        options.type_k = options.type_v = GGMLQuantizationType[settings.cache_type.upper()]
        options.swa_full = False  # as llama-cli and llama-bench have it
        if self.tracer:
            options.cb_eval = ctypes.cast(self.tracer.evaluation_callback, self.api.ggml_backend_sched_eval_callback)
            options.cb_eval_user_data = self.tracer.state.ctypes.data
        if not (context := self.library.init_from_model(self.model, options)):
            raise InputError(f"llama.cpp refuses these settings: {self.library.first_error()}. Change them.")
        if self.tracer:
            self.library.set_abort_callback(context, self.tracer.abort_callback, self.tracer.state.ctypes.data)
        self.settings = replace(settings, batch=min(settings.batch, self.api.llama_n_ubatch(context)))
        return context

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

    def decode(self, ids: list[int], outputs: int) -> Floats:
        """Run tokens as one batch. Give the logits of the last `outputs` of them, in llama.cpp's own memory."""
        if self.position + len(ids) > self.settings.context:
            raise InputError(f"The context of {self.settings.context:,} tokens is full. Raise it with -c.")
        batch = self.batch
        batch.n_tokens = len(ids)
        self.last_tokens = len(ids)
        for place, token in enumerate(ids):
            batch.token[place] = token
            batch.pos[place] = self.position + place
            batch.logits[place] = place >= len(ids) - outputs
            batch.n_seq_id[place] = 1
            batch.seq_id[place][0] = 0
        if code := self.api.llama_decode(self.context, batch):
            raise EngineError(f"llama.cpp failed to decode ({code}): {self.library.first_error()}. Try other settings.")
        self.position += len(ids)
        address = ctypes.addressof(self.api.llama_get_logits(self.context).contents)
        logits = (ctypes.c_float * (outputs * self.vocabulary)).from_address(address)
        return np.frombuffer(logits, np.float32).reshape(outputs, -1)

    def forward(self, ids: list[int], *, traced: bool = False) -> Floats:
        self.was_stepped = traced
        if self.tracer:
            self.start_tracing(self.tracer, len(ids), traced=traced)
        try:
            logits: Floats = self.decode(ids, outputs=1)[0]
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
        return self.graphs.of_last_pass(self.tracer, self.last_tokens, readings, stamped=stamped)

    def trace(self) -> Trace:
        """Sum the times of the last pass's nodes by stage."""
        assert self.tracer is not None
        if self.info.device:
            return self.trace_splits()
        node_ns = self.tracer.durations()
        graph = self.last_graph(len(node_ns), stamped=self.info.tracing_is_free)
        computed = graph.stage_of_reading != NO_STAGE
        stage_ns = np.bincount(graph.stage_of_reading[computed], node_ns[computed], len(self.stages)).astype(np.int64)
        if self.info.tracing_is_free and self.last_tokens == 1:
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
            if self.last_tokens > 1:  # The stage's cost already counts the experts of a single token.
                stage_bytes[product.stage] = product.expert_bytes * len(used)
        return Trace(stage_ns, stage_bytes, experts)

    def trace_splits(self) -> Trace:
        """Sum the times of the last pass by stage, for a model on a device. Which experts ran is not read there."""
        assert self.tracer is not None
        assert self.graphs is not None
        graph = self.graphs.split_of_last_pass(self.tracer, self.last_tokens)
        stops = self.tracer.stops() if self.was_stepped else None
        return Trace(graph.stage_ns(self.tracer.clock(), stops), stage_bytes={}, experts={})

    def all_logits(self, ids: list[int], tap: Tap | None = None) -> Floats:
        """Give every token's logits, and show `tap` the result of each node with its stage."""
        if tap is None or self.tracer is None:
            return self.decode(ids, len(ids))
        results: list[Floats | None] = []
        self.tracer.start_stepping(lambda address: results.append(read_values(self.library, address)))
        try:
            logits = self.decode(ids, len(ids))
        finally:
            self.tracer.stop()
        graph = self.last_graph(len(results), stamped=False)
        for stage, values in zip(graph.stage_of_reading, results, strict=True):
            if stage != NO_STAGE and values is not None:
                tap(self.stages[stage], values)
        return logits

    def snapshot(self) -> object:
        """Give the position, which restores a KV cache, and a copy of any recurrent state or sliding windows."""
        flags = self.api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        forgets = self.api.llama_model_is_recurrent(self.model) or self.api.llama_model_is_hybrid(self.model)
        if not self.position or not (forgets or self.api.llama_model_n_swa(self.model)):
            return self.position, None
        saved = (ctypes.c_uint8 * self.api.llama_state_seq_get_size_ext(self.context, 0, flags))()
        self.api.llama_state_seq_get_data_ext(self.context, saved, len(saved), 0, flags)
        return self.position, saved

    def restore(self, snapshot: Any) -> None:
        self.position, saved = snapshot
        memory = self.api.llama_get_memory(self.context)
        flags = self.api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        restored = saved is None or self.api.llama_state_seq_set_data_ext(self.context, saved, len(saved), 0, flags)
        if not restored or not self.api.llama_memory_seq_rm(memory, 0, self.position, -1):
            raise EngineError("llama.cpp could not go back to the start of the run. Leave out --depth.")

    def clear(self) -> None:
        """Zero the cache too. Attention gives unused positions a weight of 0, and 0 times NaN is NaN."""
        self.position = 0
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), True)

    def set_threads(self, threads: int) -> None:
        self.pools.attach(threads)
        self.api.llama_set_n_threads(self.context, threads, threads)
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
        self.api.llama_batch_free(self.batch)
        self.api.llama_free(self.context)
        self.pools.close()
        self.api.llama_model_free(self.model)

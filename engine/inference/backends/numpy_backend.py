"""llmtop's own engine: an architecture's tape, run on generated kernels or on their numpy references."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from llmtop.engine import __version__
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress, silent
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.architectures import record_forward
from llmtop.engine.inference.backends.interface import Memory, Trace
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen.compiler import compiler_for
from llmtop.engine.kernels.codegen.target import host_target, portable_kernel_notes
from llmtop.engine.kernels.pool import Pool
from llmtop.engine.kernels.program import Program, Tap, clock_cost_ns, plant_delay
from llmtop.engine.kernels.tape import State, Tape, TapeSetup
from llmtop.engine.model.file import ModelFile
from llmtop.engine.records.descriptions import EngineInfo, Placement

DEFAULT_BATCH = 128
DEFAULT_EXPERT_BATCH = 512  # Each expert sees only a few of a batch's tokens, and needs enough to repay its unpacking.
CACHE_TYPES = {"f16": np.float16, "f32": np.float32}


class Pass(NamedTuple):
    """A recorded forward pass, and the array in which it leaves its logits."""

    tape: Tape
    logits: Floats


class NumpyBackend:
    """The `Backend` that records a model's forward pass on a tape, and then replays the tape for each step.

    There is a tape for single tokens and one for batches. A `Program` is a tape with its kernels compiled.
    """

    def __init__(self, file: ModelFile, settings: Settings, progress: Progress = silent) -> None:
        if settings.cache_type not in CACHE_TYPES:
            raise InputError(f"The numpy engine has no {settings.cache_type} cache. Use f16 or f32.")
        if settings.gpu_layers or settings.library or settings.rpc:
            raise InputError("The numpy engine uses no GPU and no llama.cpp build. Use --engine llama.cpp.")
        self.file = file
        self.progress = progress
        self.position = 0
        default_batch = DEFAULT_EXPERT_BATCH if file.get(".expert_count", int, 0) else DEFAULT_BATCH
        self.settings = replace(
            settings,
            batch=min(settings.batch or default_batch, settings.context),
            flash_attention=settings.flash_attention is not False and settings.kernels == "vector",
            trace_every=1 if settings.trace_every is None else settings.trace_every,
        )

        self.compiler = compiler_for(host_target())
        self.state = State()
        self.pool: Pool | None = None
        self.passes: dict[tuple[int, bool], Pass] = {}  # by their rows, and whether they give all logits
        self.programs: dict[Tape, Program] = {}
        self.last = self.recorded(1).tape  # the tape that ran last
        self.last_tokens = 0  # the number of tokens that it ran
        self.encoder_tapes = self.with_delay(*self.record_encoder())

        self.stages = [stage for tape in (*self.encoder_tapes, self.last) for stage in tape.stages()]
        self.check_delay()
        self.slots: dict[Hashable, int] = {stage.identity: slot for slot, stage in enumerate(self.stages)}
        self.times = np.zeros(len(self.stages), np.int64)  # nanoseconds by slot, which the programs add to

        instructions = self.compiler.target.name if settings.kernels == "vector" else "reference"
        notes = portable_kernel_notes(self.compiler.target) if settings.kernels == "vector" else ()
        self.info = EngineInfo(name="numpy", version=__version__, instructions=instructions, notes=notes)
        self.placements: list[Placement] = []

    def check_delay(self) -> None:
        """Refuse a --delay whose stage has no generated kernel to slow."""
        if not self.settings.delay:
            return
        label, _milliseconds = self.settings.delay
        known = dict.fromkeys(stage.label for stage in self.stages if stage.kernel == "vector")
        if label not in known:
            choices = ", ".join(known) or "none here"
            raise InputError(f"--delay found no vector kernel in a stage '{label}'. Choose from: {choices}.")

    def new_tape(self, rows: int) -> Tape:
        settings = self.settings
        vector = settings.kernels == "vector"
        flash = bool(settings.flash_attention)
        cache = CACHE_TYPES[settings.cache_type]
        plan = TapeSetup(self.compiler.target, settings.threads, settings.context, vector, flash, cache)
        return Tape(plan, rows, self.state)

    def record_encoder(self) -> list[Tape]:
        """Record the passes that come before the decoder's. A text model has none."""
        return []

    def with_delay(self, *tapes: Tape) -> tuple[Tape, ...]:
        """Plant the delay of --delay in these tapes, if one was asked for."""
        if self.settings.delay:
            for tape in tapes:
                plant_delay(tape, *self.settings.delay)
        return tapes

    def recorded(self, rows: int, all_logits: bool = False) -> Pass:
        """Give the forward pass for up to `rows` tokens, which is recorded on first use."""
        if (rows, all_logits) not in self.passes:
            tape = self.new_tape(rows)
            self.passes[rows, all_logits] = Pass(tape, record_forward(self.file, tape, all_logits=all_logits))
            self.with_delay(tape)
        return self.passes[rows, all_logits]

    def running_pool(self) -> Pool:
        self.pool = self.pool or Pool(self.compiler, self.settings.threads)
        return self.pool

    def prepare_kernels(self, *tapes: Tape) -> None:
        codes = (job.code for tape in tapes for operation in tape.operations for job in operation.jobs)
        self.compiler.prepare(codes, self.progress)

    def program(self, tape: Tape) -> Program:
        """Give the program that runs a tape, which is compiled on first use."""
        if tape not in self.programs:
            self.prepare_kernels(tape)
            self.programs[tape] = Program(tape.operations, self.running_pool(), self.slots, self.times)
            if self.programs[tape].in_numpy:
                threadpool_limits(self.settings.threads)  # BLAS would take every core
        return self.programs[tape]

    def compile(self, batches: bool) -> None:
        """Compile the tapes that will run, and measure what reading the clock adds to each token."""
        decode = self.recorded(1).tape
        tapes = [decode, *self.encoder_tapes]
        if batches:
            tapes.append(self.recorded(self.settings.batch).tape)
        self.prepare_kernels(*tapes)  # together, which is quicker than tape by tape
        for tape in tapes:
            self.program(tape)
        program = self.programs[decode]
        self.info = replace(self.info, timer_ns=round(program.clock_reads * clock_cost_ns(program.pool)))

    def run(self, tape: Tape, ids: list[int], *, traced: bool, tap: Tap | None = None) -> None:
        if self.position + len(ids) > self.settings.context:
            raise InputError(f"The context of {self.settings.context:,} tokens is full. Raise it with -c.")
        program = self.programs.get(tape) or self.program(tape)
        tape.ids[: len(ids)] = ids
        program.run(self.position, len(ids), timed=traced, tap=tap)
        self.position += len(ids)
        self.last = tape
        self.last_tokens = len(ids)

    def forward(self, ids: list[int], *, traced: bool = False) -> Floats:
        tape, logits = self.recorded(1 if len(ids) == 1 else self.settings.batch)
        self.run(tape, ids, traced=traced)
        last: Floats = logits[0]
        return last

    def trace(self) -> Trace:
        """Take the times of the last pass, and count the bytes of the experts that it used."""
        times = self.times.copy()
        self.times.fill(0)
        experts = {}
        stage_bytes = {}
        for layer, route in self.last.routes.items():
            used = sorted(set(route.experts[: self.last_tokens].ravel().tolist()))
            experts[layer] = used
            if self.last_tokens > 1:  # The stage's cost already counts the experts of a single token.
                for stage, expert_bytes in route.expert_bytes.items():
                    stage_bytes[self.slots[stage]] = expert_bytes * len(used)
        return Trace(times, stage_bytes, experts)

    def all_logits(self, ids: list[int], tap: Tap | None = None) -> Floats:
        tape, logits = self.recorded(1 if len(ids) == 1 else self.settings.batch, all_logits=True)
        self.run(tape, ids, traced=False, tap=tap)
        return logits[: len(ids)]

    def snapshot(self) -> object:
        # Later tokens only append to a KV cache, so a position restores it. Recurrent state must be copied.
        return self.position, {key: array.copy() for key, array in self.state.recurrent.items()}

    def restore(self, snapshot: Any) -> None:
        self.position, saved = snapshot
        for key, array in saved.items():
            self.state.recurrent[key][...] = array

    def clear(self) -> None:
        self.position = 0
        for array in self.state.recurrent.values():
            array.fill(0)

    def set_threads(self, threads: int) -> None:
        """Record and compile all tapes again, because each is planned for a number of threads."""
        self.close()
        batches = len(self.passes) > 1
        self.settings = replace(self.settings, threads=threads)
        self.passes = {}
        self.programs = {}
        self.encoder_tapes = self.with_delay(*self.record_encoder())
        self.compile(batches)

    def rest(self) -> None:
        self.running_pool().rest()

    def memory(self) -> Memory:
        scratch = sum(tape.scratch_bytes for tape in self.programs)
        return Memory(state=self.state.bytes_at(self.position), scratch=scratch)

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()
            self.pool = None

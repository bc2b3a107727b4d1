"""Compiles kernels, keeps the machine code on disk by processor and source, and loads it."""

import hashlib
import logging
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding

from llmtop.engine.common.files import cache_folder, replacing
from llmtop.engine.common.progress import Progress
from llmtop.engine.kernels.codegen.kernel import Specialization
from llmtop.engine.kernels.codegen.target import Target

logger = logging.getLogger(__name__)

CHECKSUM_BYTES = 32
# After each of its calls, LLVM's thread waits this long for the interpreter. The usual 5 ms would keep it idle.
SECONDS_BETWEEN_THREAD_SWITCHES = 0.0001


@cache
def source_digest() -> str:
    """Hash all source that emits code, so that an edit never meets stale machine code."""
    engine = Path(__file__).parents[2]
    sources = sorted([*engine.glob("kernels/**/*.py"), *engine.glob("inference/backends/llamacpp/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def target_machine(target: Target) -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    family = binding.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, codemodel="jitdefault", jit=True)


def optimized(assembly: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    """Parse a kernel's LLVM text, and clean it up for the code generator."""
    module = binding.parse_assembly(assembly)
    module.data_layout = str(machine.target_data)
    # The kernels are vectorized and unrolled by hand, so clean-up passes are all that they need.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module


class Compiler:
    """Keeps the machine code of kernels for one instruction set loaded in this process."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.machine = target_machine(target)
        self.linker = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(target))
        self.addresses: dict[Specialization, int] = {}
        versions = (target, source_digest(), llvmlite.__version__, sys.version_info[:2])
        self.folder = cache_folder("kernels") / f"{target.name}-{digest(versions)}"

    def address(self, code: Specialization) -> int:
        """Give the address of a kernel's machine code, which is loaded or compiled on first use."""
        if code not in self.addresses:
            machine_code = read_checked(self.path_of(code))
            if machine_code is None:
                machine_code = self.compile(code, code.build(symbol_of(code), self.target))
            self.link(code, machine_code)
        return self.addresses[code]

    def path_of(self, code: Specialization) -> Path:
        return self.folder / f"{symbol_of(code)}.o"

    def compile(self, code: Specialization, assembly: str) -> bytes:
        """Turn a kernel's LLVM text into machine code, and keep that in the cache."""
        machine_code: bytes = self.machine.emit_object(optimized(assembly, self.machine))
        write_checked(self.path_of(code), machine_code)
        return machine_code

    def link(self, code: Specialization, machine_code: bytes) -> None:
        self.linker.add_object_file(binding.ObjectFileRef.from_data(machine_code))
        self.linker.finalize_object()
        self.addresses[code] = self.linker.get_function_address(symbol_of(code))

    def prepare(self, codes: Iterable[Specialization], progress: Progress) -> None:
        """Load or compile many kernels. While Python writes the text of one, LLVM compiles the one before."""
        missing = [code for code in dict.fromkeys(codes) if code not in self.addresses]
        if not missing:
            return
        what = f"Preparing kernels for {self.target.name}"
        progress(what, 0, len(missing))
        compiling: dict[Specialization, Future[bytes]] = {}
        cached: dict[Specialization, bytes] = {}
        with llvm_thread() as thread:
            for code in missing:
                if machine_code := read_checked(self.path_of(code)):
                    cached[code] = machine_code
                else:
                    compiling[code] = thread.submit(self.compile, code, code.build(symbol_of(code), self.target))
            for done, future in enumerate(compiling.values(), len(cached)):
                progress(what, done, len(missing))
                future.result()
        for code in missing:
            self.link(code, cached.get(code) or compiling[code].result())
        logger.info("Compiled %d kernels, and found %d in %s", len(compiling), len(cached), self.folder)


@contextmanager
def llvm_thread() -> Iterator[ThreadPoolExecutor]:
    """Give a thread for calls to LLVM. More would not help, since llvmlite lets in one call at a time."""
    usual_seconds = sys.getswitchinterval()
    sys.setswitchinterval(SECONDS_BETWEEN_THREAD_SWITCHES)
    thread = ThreadPoolExecutor(max_workers=1)
    try:
        yield thread
    finally:
        thread.shutdown(cancel_futures=True)
        sys.setswitchinterval(usual_seconds)


def symbol_of(code: Specialization) -> str:
    return f"{code.title}_{digest(str(code))}"


@cache
def compiler_for(target: Target) -> Compiler:
    return Compiler(target)


def digest(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def read_checked(path: Path) -> bytes | None:
    """Read cached machine code. Damaged code would crash the process, so it counts as absent."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum = stored[:CHECKSUM_BYTES]
    code = stored[CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def write_checked(path: Path, code: bytes) -> None:
    with suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(hashlib.sha256(code).digest() + code)

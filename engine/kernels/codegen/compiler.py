"""Compiles kernels, keeps the machine code on disk by processor and source, and loads it."""

import hashlib
import logging
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding

from engine.files import cache_folder, replacing
from engine.kernels.codegen.kernel import Specialization
from engine.kernels.codegen.target import Target
from engine.progress import Progress

logger = logging.getLogger(__name__)

CHECKSUM_BYTES = 32


@cache
def source_digest() -> str:
    sources = sorted(
        [*Path(__file__).parents[1].rglob("*.py"), *Path(__file__).parents[2].glob("backends/llamacpp/*.py")]
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def target_machine(target: Target) -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    family = binding.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, codemodel="jitdefault", jit=True)


def optimized(code: Specialization, symbol: str, target: Target, machine: binding.TargetMachine) -> binding.ModuleRef:
    module = binding.parse_assembly(code.build(symbol, target))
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
    def __init__(self, target: Target) -> None:
        self.target, self.machine = target, target_machine(target)
        self.linker = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(target))
        self.addresses: dict[Specialization, int] = {}
        versions = (target, source_digest(), llvmlite.__version__, sys.version_info[:2])
        self.folder = cache_folder("kernels") / f"{target.name}-{digest(versions)}"
        self.compiled = 0  # kernels that were not in the cache

    def address(self, code: Specialization) -> int:
        if code not in self.addresses:
            symbol = f"{code.title}_{digest(str(code))}"
            path = self.folder / f"{symbol}.o"
            machine_code = read_checked(path)
            if machine_code is None:
                machine_code = self.machine.emit_object(optimized(code, symbol, self.target, self.machine))
                write_checked(path, machine_code)
                self.compiled += 1
            self.linker.add_object_file(binding.ObjectFileRef.from_data(machine_code))
            self.linker.finalize_object()
            self.addresses[code] = self.linker.get_function_address(symbol)
        return self.addresses[code]

    def prepare(self, codes: Iterable[Specialization], progress: Progress) -> None:
        missing = [code for code in dict.fromkeys(codes) if code not in self.addresses]
        compiled_before = self.compiled
        for done, code in enumerate(missing):
            progress(f"Preparing kernels for {self.target.name}", done, len(missing))
            self.address(code)
        if missing:
            compiled = self.compiled - compiled_before
            logger.info("Compiled %d kernels, and found %d in %s", compiled, len(missing) - compiled, self.folder)


@cache
def compiler_for(target: Target) -> Compiler:
    return Compiler(target)


def digest(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def read_checked(path: Path) -> bytes | None:
    """Damaged machine code would crash the process, so it counts as absent."""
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

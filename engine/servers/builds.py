"""Learns how a running server was built, from the files that it has mapped."""

import logging
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.discovery import mapped_files
from llmtop.engine.servers.help_text import output_of, parse_help

logger = logging.getLogger(__name__)

FEATURES = ("avx2", "avx512", "avx512_vnni", "neon", "dotprod")
BRANCH_MARKS = (b"\xf3\x0f\x1e\xfa", b"\x5f\x24\x03\xd5")  # endbr64 and bti c, which may begin a function
# The machine code of `return 1` and `return 0`, on x86-64 and on Arm.
RETURNS = {
    b"\xb8\x01\x00\x00\x00\xc3": True,
    b"\x31\xc0\xc3": False,
    b"\x20\x00\x80\x52\xc0\x03\x5f\xd6": True,
    b"\x00\x00\x80\x52\xc0\x03\x5f\xd6": False,
}
CODE_BYTES = 16  # enough for a branch mark and any of those
GPU_FILES = re.compile(r"/dev/(nvidia\d|dri/|kfd|dxg)")
# Flags that advice may name, and whose spelling differs between builds.
CHANGING_FLAGS = (
    "--spec-draft-n-max", "--draft-max", "--ctx-checkpoints", "--swa-checkpoints", "--swa-full", "--cache-ram",
    "--cache-reuse", "--load-mode", "--no-mmap", "--mlock", "--n-cpu-moe", "--fit", "--kv-unified",
)  # fmt: skip
HELP_SECONDS = 5.0


def built_features(pid: int) -> list[str] | None:
    """List the instruction sets that a process's ggml uses, as llama.cpp names them, if that can be told."""
    libraries = [file for file in mapped_files(pid) if Path(file).name.startswith("libggml-cpu")]
    if len(libraries) != 1:
        return None
    return features_of_library(Path(f"/proc/{pid}/root{libraries[0]}"))


def features_of_library(path: Path) -> list[str] | None:
    """Each ggml_cpu_has_* returns a constant, which is read from its machine code. So no foreign code is run."""
    try:
        with path.open("rb") as file:
            library = ELFFile(file)
            symbols = library.get_section_by_name(".dynsym")
            if not isinstance(symbols, SymbolTableSection):
                return None
            answers = {}
            for feature in FEATURES:
                for symbol in symbols.get_symbol_by_name(f"ggml_cpu_has_{feature}") or ():
                    file.seek(next(library.address_offsets(symbol["st_value"]), 0))
                    answers[feature.upper()] = constant_returned(file.read(CODE_BYTES))
    except (OSError, ELFError):
        return None
    if len(answers) < len(FEATURES) or None in answers.values():
        return None
    return [feature for feature, has in answers.items() if has]


def constant_returned(code: bytes) -> bool | None:
    """Tell whether a function's machine code returns 1 or 0. Give None if it does anything else."""
    for mark in BRANCH_MARKS:
        code = code.removeprefix(mark)
    return next((value for start, value in RETURNS.items() if code.startswith(start)), None)


def uses_a_gpu(pid: int) -> bool | None:
    """Tell whether a process has a GPU open. Give None if its files cannot be seen."""
    with suppress(OSError):
        links = list(Path(f"/proc/{pid}/fd").iterdir())
        return any(GPU_FILES.match(os.path.realpath(link)) for link in links)
    return None


def may_have_a_gpu() -> bool:
    """Tell whether this machine may have a GPU. Only Linux shows that it has none."""
    return not psutil.LINUX or any(GPU_FILES.match(f"{path}/") for path in Path("/dev").iterdir())


def spellings_of(pid: int) -> tuple[str, ...]:
    """List the changing flags that a llama-server knows. Another user's program is never run, so it gives none."""
    with suppress(psutil.Error, OSError, AttributeError):  # Windows has no user ids.
        process = psutil.Process(pid)
        program = Path(process.exe())
        is_the_same_file = program.samefile(f"/proc/{pid}/exe") if Path("/proc").is_dir() else True
        if process.uids().effective == os.geteuid() and is_the_same_file and program.name.startswith("llama-server"):
            return flags_in_help(program, program.stat().st_mtime_ns)
    return ()


@lru_cache(maxsize=16)
def flags_in_help(program: Path, _modified_ns: int) -> tuple[str, ...]:
    """List the changing flags in a program's --help. The file's time makes the cache miss after a rebuild."""
    try:
        listed = parse_help(output_of([str(program), "--help"], HELP_SECONDS))
    except InputError:
        return ()
    return tuple(flag for flag in CHANGING_FLAGS if flag in listed)

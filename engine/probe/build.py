"""Compiles the probe on first use, so that llmtop's wheel stays pure Python."""

import hashlib
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from engine.errors import EngineError, InputError
from engine.files import cache_folder, replacing
from engine.progress import Progress, silent

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "c"
# Unwind tables let a C++ exception pass through a hook.
FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-funwind-tables")
LIBRARIES = ("-ldl", "-lpthread")
LONGEST_CAUSE = 300  # characters of a compiler's message, so that the error stays one line


def find_compiler() -> list[str]:
    """Choose the compiler that CC names, or the system's, or else the one that `llmtop[probe]` brings."""
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen)
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [path]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    raise InputError("The probe needs a C compiler. Install gcc, or in llmtop's checkout run: pip install '.[probe]'")


def compile_probe(path: Path, extra_flags: Sequence[str] = ()) -> None:
    """Write the shared library to `path`."""
    sources = sorted(str(source) for source in SOURCES.glob("*.c"))
    command = [*find_compiler(), *FLAGS, *extra_flags, *sources, "-o", str(path), *LIBRARIES]
    logger.info("Compiling the probe: %s", shlex.join(command))
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise InputError(f"Cannot run the C compiler {command[0]}: {error.strerror}. Set CC to another.") from None
    if result.returncode != 0:
        lines = result.stderr.splitlines() or [f"exit code {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        cause = cause[:LONGEST_CAUSE]
        raise EngineError(f"{command[0]} could not compile the probe: {cause}. Set CC to another compiler.")


def probe_library(progress: Progress = silent) -> Path:
    """Give the compiled probe's path. It holds a digest of the sources, so a running server keeps its own."""
    digest = hashlib.sha256(repr((FLAGS, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    path = cache_folder("probe").absolute() / f"llmtop-probe-{digest.hexdigest()[:12]}.so"
    if path.exists():
        return path
    progress("Compiling the probe", 0, 0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            compile_probe(scratch)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Set LLMTOP_CACHE to another folder.") from None
    return path


def can_be_preloaded(path: Path) -> bool:
    """The loader splits LD_PRELOAD at spaces and colons, and has no way to escape them."""
    return " " not in str(path) and ":" not in str(path)

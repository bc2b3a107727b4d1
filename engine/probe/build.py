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

from llmtop.engine.common.errors import EngineError, InputError
from llmtop.engine.common.files import cache_folder, replacing
from llmtop.engine.common.progress import Progress, silent

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "c"
# Unwind tables let a C++ exception pass through a hook.
FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-funwind-tables")
OLDEST_GLIBC = "2.28"
# A compiler's default may be a newer processor, or the one that it runs on.
OLDEST_PROCESSORS = {"x86_64": "x86-64", "aarch64": "armv8-a"}
# Linked with libc, the probe would ask for this machine's version of each function. Without it, any version will do.
# The two libraries hold dlopen and the mutexes before glibc 2.34, and packed relocations need 2.36.
FOR_ANY_GLIBC = (
    "-nostdlib",
    "-Wl,--no-as-needed,-z,nopack-relative-relocs",
    "-l:libdl.so.2",
    "-l:libpthread.so.0",
    "-lgcc",
)
INSTALLED_NAME = "llmtop-probe.so"
READABLE_BY_ALL = 0o644  # A service or a container runs as another user.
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


def portable_flags(compiler: Sequence[str]) -> list[str]:
    """Give the flags with which the probe loads on any processor of this architecture, and on an older glibc."""
    machine = platform.machine()
    has_glibc = platform.libc_ver()[0] == "glibc"
    if any(Path(word).name.startswith(("zig", "python-zig")) for word in compiler):
        libc = f"gnu.{OLDEST_GLIBC}" if has_glibc else "musl"
        return ["-target", f"{machine}-linux-{libc}", "-mcpu=baseline"]
    flags = [f"-march={OLDEST_PROCESSORS[machine]}"] if machine in OLDEST_PROCESSORS else []
    return [*flags, *FOR_ANY_GLIBC] if has_glibc else flags


def run_compiler(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise InputError(f"Cannot run the C compiler {command[0]}: {error.strerror}. Set CC to another.") from None


def compile_probe(path: Path, extra_flags: Sequence[str] = ()) -> None:
    """Write the shared library to `path`."""
    compiler = find_compiler()
    sources = sorted(str(source) for source in SOURCES.glob("*.c"))
    command = [*compiler, *FLAGS, *extra_flags, *sources, "-o", str(path), *portable_flags(compiler)]
    logger.info("Compiling the probe: %s", shlex.join(command))
    result = run_compiler(command)
    if result.returncode != 0:
        lines = result.stderr.splitlines() or [f"exit code {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        cause = cause[:LONGEST_CAUSE]
        raise EngineError(f"{command[0]} could not compile the probe: {cause}. Set CC to another compiler.")


def write_probe(path: Path, progress: Progress) -> None:
    """Compile a new file, and rename it to `path`. Writing into the old one would crash each program that has it."""
    progress("Compiling the probe", 0, 0)
    with replacing(path) as scratch:
        scratch.touch()  # A folder that cannot be written to must not look like the compiler's fault.
        compile_probe(scratch)
        scratch.chmod(READABLE_BY_ALL)
        with scratch.open("rb") as file:
            os.fsync(file.fileno())  # Half a library, after a power cut, would keep a service from starting.


def probe_library(progress: Progress = silent) -> Path:
    """Give the path of the probe in the cache. It holds a digest of the sources, the compiler and its flags."""
    compiler = find_compiler()
    version = run_compiler([*compiler, "--version"]).stdout
    recipe = compiler, version, FLAGS, portable_flags(compiler), platform.machine()
    digest = hashlib.sha256(repr(recipe).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    path = cache_folder("probe").absolute() / f"llmtop-probe-{digest.hexdigest()[:12]}.so"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_probe(path, progress)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Set LLMTOP_CACHE to another folder.") from None
    return path


def install_probe(folder: Path, progress: Progress = silent) -> Path:
    """Put the probe into a folder, under a name that stays the same from one version to the next."""
    path = folder.absolute() / INSTALLED_NAME
    if not can_be_preloaded(path):
        raise InputError(f"LD_PRELOAD cannot hold the space or colon in {path}. Choose another folder.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file. Remove it, or choose another folder.")
    try:
        write_probe(path, progress)
    except OSError as error:
        remedy = "Use sudo, or choose" if isinstance(error, PermissionError) else "Choose"
        raise InputError(f"Cannot write {path}: {error.strerror}. {remedy} another folder.") from None
    return path


def can_be_preloaded(path: Path) -> bool:
    """The loader splits LD_PRELOAD at spaces and colons, and has no way to escape them."""
    return " " not in str(path) and ":" not in str(path)

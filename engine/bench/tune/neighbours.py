"""Checks that the trials can run beside this machine's servers, from the process list and counters alone."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from llmtop.engine.bench.tune.usage import Command
from llmtop.engine.common.errors import InputError, LlmtopError
from llmtop.engine.machine.facts import free_memory, parse_cpu_list, quota_cores
from llmtop.engine.meters.devices import list_gpus
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import footprint
from llmtop.engine.model.summary import describe_model
from llmtop.engine.servers.commands import CommandLine, unwrapped
from llmtop.engine.servers.discovery import Server, has_library, mapped_files, runners_of, word_after

THREAD_FLAGS = ("-t", "--threads", "LLAMA_ARG_THREADS")
BATCH_THREAD_FLAGS = ("-tb", "--threads-batch")
CONTEXT_FLAGS = ("-c", "--ctx-size", "LLAMA_ARG_CTX_SIZE")
GPU_LAYER_FLAGS = ("-ngl", "--gpu-layers", "--n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS")
GPU_LIBRARIES = ("libcuda", "libamdhip", "libvulkan")
LEAST_CONTEXT = 4096  # to which llama-server shrinks a context that the command leaves open


class Claim(NamedTuple):
    """The processors on which a server may run, and the threads that it runs there."""

    cpus: frozenset[int]
    threads: int | None  # None for one on each core

    def fits_beside(self, other: "Claim") -> bool:
        """Tell whether both can work at once with a core for each thread."""
        if self.cpus.isdisjoint(other.cpus):
            return True
        if self.threads is None or other.threads is None:
            return False
        cpus_per_core = (psutil.cpu_count() or 1) / (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1)
        cores = len(self.cpus | other.cpus) / cpus_per_core
        return self.threads + other.threads <= min(cores, quota_cores())


class Neighbour(NamedTuple):
    """A process that holds a model for a running server."""

    server: Server
    claim: Claim
    mapped_bytes: int  # of its weights in the page cache
    is_locked: bool  # Unless they are, the system counts those as free.
    files: set[str]  # that it has mapped; none if they cannot be seen

    @property
    def may_use_a_gpu(self) -> bool:
        return not self.files or has_library(self.files, *GPU_LIBRARIES)


def as_typed(words: Sequence[str], variables: Mapping[str, str]) -> CommandLine:
    """Give a command in which each word's value is the next word. Nothing is masked, since none of it is shown."""
    return CommandLine("llama-server", {**variables, **dict(pairwise([*words, ""]))})


def count_in(command: CommandLine, flags: Sequence[str]) -> int | None:
    """Give a flag's value if it is a number above 0."""
    value = command.value(*flags) or ""
    return int(value) if value.isdecimal() and int(value) > 0 else None


def threads_of(command: CommandLine) -> int | None:
    """Give the most threads that a command computes with, or None if it leaves that to the server."""
    threads = count_in(command, THREAD_FLAGS)
    return max(threads, count_in(command, BATCH_THREAD_FLAGS) or 0) if threads else None


def cpus_of(pid: int) -> frozenset[int]:
    """Give the processors that a process may use. The pid 0 means this process."""
    return frozenset(os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cpus_under(wrapper: Sequence[str]) -> frozenset[int]:
    """Give the processors that `taskset -c` or `numactl -C` leaves a server, or else llmtop's own."""
    flags_by_program = {"taskset": ("-c", "--cpu-list"), "numactl": ("-C", "--physcpubind")}
    for place, word in enumerate(wrapper):
        for flag in flags_by_program.get(Path(word).name, ()):
            with suppress(ValueError):
                if cpus := parse_cpu_list(word_after(flag, wrapper[place:])):
                    return frozenset(cpus)
    return cpus_of(0)


def neighbours_among(servers: Sequence[Server]) -> list[Neighbour]:
    """List the processes that hold models. An Ollama or a router that has none loaded is in nobody's way."""
    neighbours = []
    for server in servers:
        if server.pid is None:
            continue
        for pid in [runner.pid for runner in runners_of(server.pid)] or [server.pid]:
            with suppress(psutil.Error, OSError):  # It may have ended meanwhile.
                process = psutil.Process(pid)
                command = as_typed(process.cmdline(), {})
                if pid == server.pid and is_empty(server, command):
                    continue
                neighbour = Neighbour(
                    server=server,
                    claim=Claim(cpus_of(pid), threads_of(command)),
                    mapped_bytes=getattr(process.memory_info(), "shared", 0),
                    is_locked=command.value("--mlock") is not None,
                    files=mapped_files(pid),
                )
                neighbours.append(neighbour)
    return neighbours


def is_empty(server: Server, command: CommandLine) -> bool:
    """Tell whether a server without runners holds no model. A llama-server with only --help to print has none."""
    if server.api == "ollama":
        return True
    is_router = command.value("--models-dir", "--models-preset") is not None
    only_prints = command.value("--help", "--list-devices", "--version") is not None
    return is_router or only_prints


def bytes_needed(command: CommandLine) -> tuple[int, int]:
    """Give the bytes of a command's weights, and those of its KV cache. A file that cannot be read counts as 0."""
    weights = cache = 0
    for path in filter(None, (command.model_path("main"), command.model_path("draft"))):
        with suppress(LlmtopError):  # The first trial will say what is wrong with it.
            file = ModelFile(path)
            weights += describe_model(file).weight_bytes
            cache += footprint(file).state_at(count_in(command, CONTEXT_FLAGS) or LEAST_CONTEXT)
    return weights, cache


def refuse_lack_of_memory(command: CommandLine, neighbours: Sequence[Neighbour]) -> None:
    """Raise an error if a trial does not fit into the memory that the running servers leave."""
    weights, cache = bytes_needed(command)
    needed = weights + cache
    avoids_gpus = command.value(*GPU_LAYER_FLAGS) == "0" or command.value("-dev", "--device") == "none"
    gpus = [] if avoids_gpus else list_gpus()
    free_on_gpus = sum((gpu.total_bytes or 0) - (gpu.used_bytes or 0) for gpu in gpus)
    on_gpus = [each for each in neighbours if each.may_use_a_gpu]
    if gpus and on_gpus and needed > free_on_gpus:
        raise lack_of("GPU memory", needed, free_on_gpus, on_gpus[0])

    # Pushing a server's weights out of the page cache stalls it. But two servers share those of the same file.
    own_file = str(command.model_path("main"))
    is_mapped = command.value("--no-mmap", "--direct-io") is None
    sharers = [each for each in neighbours if is_mapped and own_file in each.files]
    shared = min(weights, max((each.mapped_bytes for each in sharers), default=0))
    free = max(0, free_memory() - sum(each.mapped_bytes for each in neighbours if not each.is_locked))
    if (in_ram := needed - shared - free_on_gpus) > free:
        raise lack_of("memory", in_ram, free, max(neighbours, key=lambda each: each.mapped_bytes))


def lack_of(what: str, needed: int, free: int, neighbour: Neighbour) -> InputError:
    """Make the error for a trial that does not fit."""
    sizes = f"A trial needs {needed / 1e9:,.1f} GB of {what}, and {free / 1e9:,.1f} GB are free"
    return InputError(f"{sizes} beside {neighbour.server.title}. Stop that server first.")


def check_room(words: Command, servers: Sequence[Server], *, keeps_threads: bool, may_share_cores: bool) -> None:
    """Raise an error if the trials of a command and a running server need the same memory or the same cores.

    An idle server counts too, because its next request may come at any time.
    """
    neighbours = neighbours_among(servers)
    if not neighbours:
        return
    server_words, variables = unwrapped(words, os.environ)
    command = as_typed(server_words, variables)
    refuse_lack_of_memory(command, neighbours)
    wrapper = words[: len(words) - len(server_words)]
    claim = Claim(cpus_under(wrapper), threads_of(command) if keeps_threads else None)
    for neighbour in neighbours:
        if not may_share_cores and not claim.fits_beside(neighbour.claim):
            raise InputError(
                f"The trials would share cores with {neighbour.server.title}, which slows both. "
                "Stop it, give each its own cores with taskset -c, or add --share-cores if it will stay idle."
            )

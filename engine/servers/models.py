"""Describes a server's model from outside."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

from llmtop.engine.adapters.llama_server import GPU_LAYERS
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import CACHE_TYPES, MAX_BATCH, MAX_CONTEXT, MAX_THREADS, Settings
from llmtop.engine.machine.facts import default_threads
from llmtop.engine.machine.instructions import best_instructions, unused_instructions
from llmtop.engine.meters.peaks import known_peaks
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import cache_reads, footprint
from llmtop.engine.model.summary import describe_model
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.servers.builds import built_features, may_have_a_gpu, spellings_of, uses_a_gpu
from llmtop.engine.servers.commands import CommandLine

# A server may say anything, so its text is cut to these lengths.
LONGEST_NAME = 200
LONGEST_PATH = 4096
MOST_DIGITS = 19  # of a 64-bit number


def number_flag(command: CommandLine, most: int, *names: str) -> int:
    """Give a flag's number, or 0 if it is not set."""
    value = command.value(*names) or ""
    is_number = value.isascii() and value.isdecimal() and len(value) <= MOST_DIGITS
    return min(int(value), most) if is_number else 0


def settings_of(command: CommandLine, context: int) -> Settings:
    """Give what the command line says. What the server chose by itself is 0 or None."""
    cache_type = command.value("-ctk", "--cache-type-k", "LLAMA_ARG_CACHE_TYPE_K")
    flash = command.value("-fa", "--flash-attn", "LLAMA_ARG_FLASH_ATTN")
    return Settings(
        engine=command.engine,
        threads=number_flag(command, MAX_THREADS, "-t", "--threads", "LLAMA_ARG_THREADS"),
        context=min(max(0, context), MAX_CONTEXT),
        batch=number_flag(command, MAX_BATCH, "-ub", "--ubatch-size", "LLAMA_ARG_UBATCH"),
        flash_attention=None if flash in (None, "auto") else flash not in ("off", "0", "false"),
        cache_type=next((name for name in CACHE_TYPES if name == cache_type), "f16"),
    )


def keeps_off_the_gpu(command: CommandLine) -> bool:
    """Tell whether the flags leave all layers on the processor. A GPU build opens its card all the same."""
    layers = command.value(*GPU_LAYERS)
    return layers == "0" or command.value("-dev", "--device", "LLAMA_ARG_DEVICE") == "none"


class OutsideModel:
    """A model that a process on this machine holds, or that a server elsewhere names."""

    def __init__(self, pid: int | None, command: CommandLine, path: str, context: int) -> None:
        self.pid = pid
        self.command = command
        self.path = path
        self.settings = settings_of(command, context)
        self.file: ModelFile | None = None
        if pid and path:  # Another machine's path means nothing here.
            with suppress(InputError):
                file = ModelFile(command.file_at(path))
                self.footprint = footprint(file, self.settings.cache_type)
                self.file = file

    @property
    def files(self) -> list[Path]:
        return [path.resolve() for path in self.file.paths] if self.file else []

    def token_bytes(self, positions: list[int]) -> int:
        """Count what a pass reads that generates a token at each position. Give 0 if that cannot be counted."""
        if self.file is None or self.command.drafts:  # With drafts, a pass gives an unknown number of tokens.
            return 0
        caches = sum(cache_reads(self.file, self.footprint, position) for position in positions)
        return self.footprint.bytes_per_token + caches

    def describe_engine(self, version: str, device: str | None) -> EngineInfo:
        """Describe the program's build. Its instruction sets and its GPU show only on this machine."""
        used = built_features(self.pid) if self.pid else None
        has_gpu_open = uses_a_gpu(self.pid) if self.pid else None
        is_kept_off = keeps_off_the_gpu(self.command)
        return EngineInfo(
            name=self.command.engine,
            version=version[:LONGEST_NAME],
            instructions="" if used is None else best_instructions(used),
            features=" ".join(used or ()),
            missing_instructions=() if used is None else unused_instructions(used),
            device=device or ("GPU" if has_gpu_open and not is_kept_off else None),
            may_use_gpu=bool(self.pid) and has_gpu_open is None and not is_kept_off and may_have_a_gpu(),
            device_bytes=0 if is_kept_off else None,
        )

    def loaded(self, model_id: int, at_ns: int, version: str = "", device: str | None = None) -> ModelLoaded:
        """Make the record that announces this model."""
        name = PurePosixPath(self.path.replace("\\", "/")).name[:LONGEST_NAME] or "model"
        return ModelLoaded(
            id=model_id,
            at_ns=at_ns,
            description=describe_model(self.file) if self.file else ModelInfo(name=name, path=self.path[:LONGEST_PATH]),
            engine=self.describe_engine(version, device),
            settings=self.settings,
            peaks=(known_peaks(self.settings.threads) or known_peaks(default_threads())) if self.pid else None,
            flags=self.command.flags,
            pid=self.pid,
            spellings=spellings_of(self.pid) if self.pid else (),
        )

"""What the user may choose about a measurement. Light to import, since the command line takes its defaults here."""

from msgspec import Struct

ENGINES = ("numpy", "llama.cpp")
DEFAULT_CONTEXT = 4096
DEFAULT_TOKENS = 128
DEFAULT_THRESHOLD = 0.05
DEFAULT_DRIFT = 0.20
MAX_THREADS = 1024
MAX_CONTEXT = 1 << 24
MAX_BATCH = 1 << 14
MAX_TOP = 1000
MAX_PROMPT_BYTES = 16 << 20


class Settings(Struct, frozen=True, kw_only=True):
    """How the engine runs. A request may leave 0 for "choose"; a backend reports what took effect."""

    engine: str = "numpy"
    threads: int = 0
    context: int = 0
    batch: int = 0
    flash_attention: bool | None = None
    cache_type: str = "f16"
    kernels: str = "vector"  # or "reference"
    gpu_layers: int = 0
    trace_every: int | None = None  # 1 times the stages of every step, 0 of none
    delay: tuple[str, float] | None = None  # a stage, and milliseconds that each step wastes in it
    library: str | None = None  # the folder of a llama.cpp build


class Sampling(Struct, frozen=True, kw_only=True):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


class Load(Struct, frozen=True, kw_only=True):
    """What the engine is given to do. At most one of `prompt`, `ids`, `prompt_tokens` and `audio` is set."""

    prompt: str | None = None
    ids: tuple[int, ...] | None = None
    prompt_tokens: int | None = None
    audio: str | None = None
    language: str | None = None
    raw: bool = False
    tokens: int | None = None  # None: until an end token
    depth: int = 0
    warmup: int = 1  # runs
    runs: int | None = None  # None: for ever
    top: int = 8
    sampling: Sampling = Sampling()

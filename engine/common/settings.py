"""What the user may choose about a measurement. Light to import, since the command line takes its defaults here."""

import sys
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

ENGINES = ("numpy", "llama.cpp")
CacheType = Literal["f16", "f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
CACHE_TYPES = get_args(CacheType)
DEFAULT_CONTEXT = 4096
DEFAULT_TOKENS = 128
DEFAULT_THRESHOLD = 0.05  # the least change of a speed that matters, as a share of it
ENOUGH_RUNS = 5  # for their scatter to give a useful interval
DEFAULT_BENCH_BUDGET = 27  # seconds, so that a whole gate ends within 30
DEFAULT_BENCH_TIMEOUT = 900  # seconds
MAX_THREADS = 1024
MAX_CONTEXT = 1 << 24
MAX_BATCH = 1 << 14
MAX_TOP = 1000
MAX_PROMPT_BYTES = 16 << 20
MAX_RUNS = 1_000_000
# of a server that generates no text
EMBEDDING_FLAGS = (
    "--embedding",
    "--embeddings",
    "--rerank",
    "--reranking",
    "LLAMA_ARG_EMBEDDINGS",
    "LLAMA_ARG_RERANKING",
)
UNKNOWN_ROLE = "unknown"  # of a graph whose weights have no names, so that nothing tells what it computes
MAX_STREAMS = 500 if sys.platform == "win32" else 4096  # of a load test; Windows waits for at most 512 sockets at once
ALL_LAYERS = -1
AUTO_LAYERS = -2  # as many as fit; only a request holds this, and a backend reports the number
GPU_LAYER_WORDS = {"all": ALL_LAYERS, "auto": AUTO_LAYERS}

Tokens = Annotated[int, Meta(ge=0, le=MAX_CONTEXT)]


class Settings(Struct, frozen=True, kw_only=True):
    """How the engine runs. A request may leave 0 for "choose"; a backend reports what took effect."""

    engine: str = "numpy"
    threads: Annotated[int, Meta(ge=0, le=MAX_THREADS)] = 0
    context: Tokens = 0
    batch: Annotated[int, Meta(ge=0, le=MAX_BATCH)] = 0
    flash_attention: bool | None = None
    cache_type: CacheType = "f16"
    kernels: Literal["vector", "reference"] = "vector"
    gpu_layers: int = 0
    trace_every: Tokens | None = None  # 1 times the stages of every step, 0 of none
    delay: tuple[str, float] | None = None  # a stage, and milliseconds that each step wastes in it
    library: str | None = None  # the folder of a llama.cpp build
    rpc: str | None = None  # llama.cpp's RPC servers, as HOST:PORT with commas between them
    skip_memory_check: bool = False


class Sampling(Struct, frozen=True, kw_only=True):
    """How the next token is picked. A temperature of 0 is greedy, and a `top_k` of 0 keeps all tokens."""

    temperature: Annotated[float, Meta(ge=0)] = 0.0
    top_k: Tokens = 0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    seed: Annotated[int, Meta(ge=0)] = 0


class Load(Struct, frozen=True, kw_only=True):
    """What the engine is given to do. At most one of `prompt`, `ids` and `prompt_tokens` is set."""

    prompt: str | None = None
    ids: tuple[int, ...] | None = None
    prompt_tokens: Tokens | None = None
    audio: str | None = None
    language: str | None = None
    raw: bool = False
    tokens: Tokens | None = None  # None: until an end token
    depth: Tokens = 0
    warmup: Annotated[int, Meta(ge=0, le=MAX_RUNS)] = 1  # runs
    runs: Annotated[int, Meta(ge=1, le=MAX_RUNS)] | None = None  # None: for ever
    top: Annotated[int, Meta(ge=1, le=MAX_TOP)] = 8
    sampling: Sampling = Sampling()

"""What a recording says of the model, the engine and the machine."""

from typing import Annotated

from msgspec import Meta, Struct

from llmtop.engine.records.names import file_name

Rate = Annotated[float, Meta(ge=1e-6, le=1e12)]
LARGE_TYPE_SHARE = 0.05  # of the weights' bytes
LEAST_SHOWN_SHARE = 0.005  # A smaller one would round to 0%.


class ModelInfo(Struct, frozen=True, kw_only=True):
    """A model's name and sizes. What its file does not say is None."""

    name: str  # as the file's metadata has it
    given_name: str = ""  # what the user typed, without folders
    path: str = ""
    architecture: str = ""
    parameters: int = 0
    weight_bytes: int = 0
    quantization: str = ""  # as the file names it, such as Q4_K_M
    types: dict[str, int] = {}  # bytes of each weight type, largest first
    layers: int | None = None
    width: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    experts: int | None = None
    experts_used: int | None = None
    vocabulary: int | None = None
    trained_context: int | None = None

    @property
    def short_name(self) -> str:
        """What the user calls the model: the name that was typed, or else that of its file."""
        return self.given_name or file_name(self.path) or self.name

    @property
    def main_type(self) -> str:
        """The file's quantization. Where that has no name, all types that hold over 5% of the bytes: "Q4_K+Q6_K"."""
        large = [name for name, size in self.types.items() if size > LARGE_TYPE_SHARE * sum(self.types.values())]
        return self.quantization or "+".join(large)

    @property
    def mix(self) -> str:
        """Each weight type with its share of the bytes, as in "Q4_K 80%, Q6_K 20%"."""
        shares = {name: size / max(1, self.weight_bytes) for name, size in self.types.items()}
        parts = [
            f"{name} {share:.0%}" if share >= LEAST_SHOWN_SHARE else f"{name} <1%" for name, share in shares.items()
        ]
        return ", ".join(parts)


class EngineInfo(Struct, frozen=True, kw_only=True):
    """The program that runs the model, and how it was built."""

    name: str
    version: str = ""
    instructions: str = ""  # that its kernels use
    features: str = ""  # of the build, in its own words
    missing_instructions: tuple[str, ...] = ()  # that the processor has and this build leaves unused
    device: str | None = None  # a GPU that holds layers
    may_use_gpu: bool = False  # There is one, and whether the process uses it cannot be seen.
    device_bytes: int | None = None  # 0 if a GPU is known to hold no layer
    loaded_bytes: int | None = None  # on the GPU and beside it together, as Ollama counts them
    tracing_is_free: bool = True  # if not, speeds come from the steps that were not traced
    timer_ns: int | None = None  # measured cost of the clock reads of one traced step
    notes: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        """The name with the instructions and the GPU, as in "llama.cpp AVX2 + CUDA0"."""
        return " ".join(filter(None, (self.name, self.instructions, self.device and f"+ {self.device}")))


class Machine(Struct, frozen=True, kw_only=True):
    """The computer that the model ran on. What its system does not tell is None."""

    processor: str
    system: str = ""
    cores: int = 1  # physical ones that the process may use
    performance_cores: int | None = None  # of those, if the others are efficiency cores
    memory_bytes: int | None = None
    cache_bytes: int | None = None  # the last level


class Placement(Struct, frozen=True, kw_only=True):
    """What of a model lies on one device. Sizes are those of ggml's real tensors and buffers."""

    device: str  # as ggml has it: CPU, CUDA0, Vulkan0, RPC0
    description: str = ""  # as ggml has it too: the card's name, or a remote device's address
    layers: tuple[int, ...] = ()  # whose attention or recurrent weights it holds
    expert_layers: tuple[int, ...] = ()  # whose experts it holds
    has_head: bool = False
    weight_bytes: int = 0
    embedding_bytes: int = 0  # of those, the tables that are only looked up, which always stay on the processor
    expert_bytes: int = 0  # of those, the experts
    state_bytes: int = 0  # KV cache and recurrent state
    scratch_bytes: int = 0
    total_bytes: int | None = None  # the device's capacity


class Peaks(Struct, frozen=True, kw_only=True):
    """The most that this machine was measured to do on a number of threads."""

    threads: int
    gb_s: Rate  # reading memory, as the median of many sweeps
    gflop_s: Rate  # float32 multiply-adds, two operations each
    integer_gop_s: Rate  # 8-bit multiply-adds, two operations each
    buffer_bytes: int = 0
    measured: str = ""
    disturbed: bool = False  # other processes were busy meanwhile, so these may be low

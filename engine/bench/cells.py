"""A cell of the matrix, the samples that it gives, and what everything that can be benchmarked offers."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from engine.profiling.spec import RunSpec
from engine.progress import Progress
from engine.records.descriptions import ModelInfo
from engine.settings import Settings


class Sample(NamedTuple):
    """Of one run. What a program does not tell is None."""

    decode_tok_s: float | None
    prefill_tok_s: float | None
    ttft_ms: float | None = None
    forward_tok_s: float | None = None
    peak_rss_mb: float | None = None
    rtf: float | None = None
    stage_ms: dict[str, float] | None = None
    matmul_ms: float | None = None

    @property
    def speed(self) -> float | None:
        """What cells are compared by: seconds of sound a second, or else tokens a second."""
        return 1 / self.rtf if self.rtf else self.decode_tok_s


@dataclass(eq=False)
class Cell:
    request: RunSpec
    engine: str  # a backend, llama-bench or ollama
    program: str = ""  # llama-bench's path, or Ollama's name for the model
    model: ModelInfo | None = None
    settings: Settings | None = None  # as they took effect
    version: str = ""
    includes: str = ""  # what its figures cover
    same_weights: bool | None = True
    memory_bytes: int = 0  # while it is loaded
    samples: list[Sample] = field(default_factory=list)
    error: str | None = None


class Runner(Protocol):
    """Making one loads and warms up the model. Failures are LlmtopErrors."""

    def __init__(self, cell: Cell, progress: Progress, timeout: float) -> None: ...

    def run(self) -> Sample: ...

    def close(self) -> None: ...

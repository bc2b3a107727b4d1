"""What every engine offers. Nothing above this package knows which one it has."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.common.settings import Settings
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.program import Tap
from llmtop.engine.records.descriptions import EngineInfo, Placement
from llmtop.engine.records.stages import Stage


class Trace(NamedTuple):
    """What was measured during one pass."""

    stage_ns: NDArray[np.int64]  # in the order of `Backend.stages`
    stage_bytes: dict[int, int]  # of the stages whose traffic depends on routing
    experts: dict[int, list[int]]  # by layer, those that ran


class Memory(NamedTuple):
    """The bytes that an engine holds besides the weights. None means that it cannot tell."""

    state: int | None  # KV cache in use, and recurrent state
    scratch: int | None


class Backend(Protocol):
    """An engine with one model loaded."""

    info: EngineInfo
    settings: Settings  # as they took effect
    stages: list[Stage]  # may grow
    placements: list[Placement]  # once it is compiled; empty if no device is in use

    @property
    def position(self) -> int:
        """The number of tokens in the context."""

    def compile(self, batches: bool) -> None:
        """Do now what would otherwise slow the first step."""

    def forward(self, ids: list[int], *, traced: bool = False) -> Floats:
        """Run up to `settings.batch` tokens and give the last one's logits, valid until the next call."""

    def trace(self) -> Trace:
        """Give the times of the last pass, which was traced. On a device all are, and `traced` asks for stepping."""

    def all_logits(self, ids: list[int], tap: Tap | None = None) -> Floats:
        """Do as `forward` does, but give the logits of every token. `tap` is shown each stage's output."""

    def snapshot(self) -> object:
        """Give what `restore` needs to come back to the present context."""

    def restore(self, snapshot: object) -> None:
        """Go back to a snapshot whose tokens are still the first ones in the context."""

    def clear(self) -> None:
        """Empty the context, so that not even a NaN of its tokens reaches later ones."""

    def set_threads(self, threads: int) -> None: ...

    def rest(self) -> None:
        """Return once no thread of the engine spins, so that another process can be timed."""

    def memory(self) -> Memory: ...

    def close(self) -> None: ...


class AudioBackend(Backend, Protocol):
    """The backend of a speech model, which has an audio encoder before its decoder."""

    def spectrogram(self, samples: Floats, *, traced: bool = False) -> int:
        """Make the mel spectrogram of one window of sound, and give its number of frames."""

    def encode(self, *, traced: bool = False) -> int:
        """Encode the last spectrogram, and give the number of positions that tokens attend to from now on."""

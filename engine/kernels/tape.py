"""A forward pass, written down once so that it can be run for every token without Python in between.

An architecture's `forward` calls operations such as `matmul(tape, ...)`. Each returns its output array and adds to the
tape its stage, its numpy reference and its jobs. Arrays have a row for each token of the largest batch; a step fills
the first rows.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import DTypeLike, NDArray

from llmtop.engine.kernels.arrays import Floats, aligned
from llmtop.engine.kernels.codegen.kernel import Job
from llmtop.engine.kernels.codegen.target import Target
from llmtop.engine.model.header import Tensor
from llmtop.engine.records.stages import Amount, Cost, Stage, TensorInfo, group_of

Reference = Callable[[int, int], None]  # (position, tokens)
CHUNKS_PER_THREAD = 4


@dataclass(frozen=True)
class TapeSetup:
    """What the operations may know about how they will be run."""

    target: Target
    threads: int
    context: int
    vector: bool = True  # False runs the numpy references
    flash_attention: bool = True
    cache_type: DTypeLike = np.float16


@dataclass(frozen=True)
class Operation:
    """One entry of a tape. Its `reference` and its `jobs` are two ways to fill the same `output`."""

    stage: Stage
    output: NDArray[Any]
    reference: Reference
    jobs: Sequence[Job]  # If there are none, the reference runs.


@dataclass
class State:
    """What a model remembers between steps. All of its tapes share one."""

    caches: dict[Hashable, NDArray[Any]] = field(default_factory=dict)  # a slot for each position
    recurrent: dict[Hashable, Floats] = field(default_factory=dict)  # overwritten by every token
    cross_caches: dict[Hashable, NDArray[Any]] = field(default_factory=dict)  # written whole by an encoder
    position_bytes: dict[Hashable, int] = field(default_factory=dict)  # of each layer's cache

    def bytes_at(self, position: int) -> int:
        """Count the bytes in use once `position` tokens have been processed."""
        fixed = sum(array.nbytes for array in (*self.recurrent.values(), *self.cross_caches.values()))
        return position * sum(self.position_bytes.values()) + fixed


@dataclass
class Route:
    """Where one layer sends each token."""

    experts: NDArray[np.int64]  # [token][slot]
    weights: Floats  # the same shape
    # A pair is a token's slot, numbered `token * slots + slot`. For batches, the pairs are sorted by expert.
    pairs: NDArray[np.int64]
    starts: NDArray[np.int64]  # [expert]: where its pairs begin. One more entry ends the last expert's.
    expert_bytes: dict[Hashable, int] = field(default_factory=dict)  # of one expert, by the identity of a stage


class Tape:
    """The operations of one forward pass for up to `rows` tokens, and the arrays that they work on."""

    def __init__(self, plan: TapeSetup, rows: int, state: State | None = None) -> None:
        self.plan = plan
        self.rows = rows
        self.state = state or State()
        self.stack = "decoder"
        self.layer: int | None = None
        self.operations: list[Operation] = []
        self.buffers: dict[Hashable, NDArray[Any]] = {}
        self.memo: dict[Hashable, Any] = {}  # lets operations share work, such as a quantized input
        self.scratch_bytes = 0
        self.last_token_only = False  # from the head on
        self.always_full = False  # every step fills all rows, as an encoder's does
        self.routes: dict[int, Route] = {}  # by layer
        self.ids = self.buffer("ids", (rows,), np.int64)

    def buffer(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Give scratch that every layer reuses. Each call makes a new view, so `is` tells if two values are one."""
        key = name, shape, np.dtype(dtype)
        if key not in self.buffers:
            self.buffers[key] = aligned(shape, dtype)
            self.scratch_bytes += self.buffers[key].nbytes
        return self.buffers[key][...]

    def kept(self, store: dict[Hashable, Any], name: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Give this layer's array in one of the `State`'s stores, where it lasts from step to step."""
        key = self.stack, self.layer, name
        if key not in store:
            store[key] = aligned(shape, dtype)
        array: NDArray[Any] = store[key]
        return array

    def by_rows(self, job: Job, x: NDArray[Any]) -> Job:
        """Share out a job whose tokens are independent. A single token is not worth waking a thread."""
        return job.split(min(len(x), CHUNKS_PER_THREAD * self.plan.threads))

    def add(
        self,
        name: str,
        output: NDArray[Any],
        reference: Reference,
        jobs: Sequence[Job],
        cost: Cost,
        tensors: Sequence[Tensor] = (),
        *,
        matmul: bool = False,
        parts: tuple[str, ...] = (),
        kernel: str = "",
    ) -> None:
        """Append an operation to the stage `name` of the current layer.

        `tensors` are the weights that it reads, and `parts` names the matrices that a fused one stands for.
        """
        jobs = jobs if self.plan.vector else ()
        if self.last_token_only or self.always_full:  # The cost does not grow with the step's tokens.
            rows = len(output) if self.always_full else 1
            cost = Cost(
                bytes=Amount(cost.bytes.fixed + rows * cost.bytes.per_token),
                flops=Amount(cost.flops.fixed + rows * cost.flops.per_token),
            )
        infos = tuple(TensorInfo(tensor.name, tensor.shape, tensor.type) for tensor in tensors)
        kernel = kernel or ("vector" if jobs else "numpy")
        stage = Stage(name, group_of(name), self.layer, self.stack, matmul, infos, cost, parts, kernel)
        self.operations.append(Operation(stage, output, reference, jobs))

    def stages(self) -> list[Stage]:
        """List the stages. Operations with one identity, such as a layer's two residuals, make one stage."""
        stages: dict[Hashable, Stage] = {}
        for operation in self.operations:
            stage = operation.stage
            if earlier := stages.get(stage.identity):
                tensors = tuple(dict.fromkeys(earlier.tensors + stage.tensors))
                stage = replace(earlier, cost=earlier.cost + stage.cost, tensors=tensors)
            stages[stage.identity] = stage
        return list(stages.values())


def streaming(width: int, arrays: int, flops_each: int, weight_bytes: int = 0) -> Cost:
    """Count the cost of passing once over `arrays` float32 arrays of `width` elements a token."""
    return Cost(Amount(weight_bytes, 4 * arrays * width), Amount(per_token=flops_each * width))

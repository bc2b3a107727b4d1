"""The records that the probe writes. `c/records.h` says what each field means."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llmtop.engine.ggml.graph import Graph
from llmtop.engine.ggml.placement import Buffer

NO_HASHES = np.zeros(0, np.uint32)


class Gap(NamedTuple):
    """Records were dropped here."""


class Remark(NamedTuple):
    """The probe says what it cannot do."""

    text: str


class Build(NamedTuple):
    """ggml's version, and which instruction sets it was built for."""

    version: str
    features: dict[str, bool]


class Context(NamedTuple):
    """The sizes of one llama_context."""

    context: int
    positions: int
    micro_batch: int
    sequences: int
    splits_equally: bool


class ContextFreed(NamedTuple):
    """The address may next belong to another context."""

    context: int


class DeviceDescribed(NamedTuple):
    """What ggml says of a device."""

    name: str
    description: str
    total_bytes: int | None


class GraphDescribed(NamedTuple):
    """The structure that later passes name by its id."""

    id: int
    path: str
    graph: Graph
    buffers: list[Buffer]  # for each of the graph's tensors


class RawSpan(NamedTuple):
    """Consecutive tokens of one sequence, whose request is not yet known."""

    sequence: int
    position: int
    tokens: int
    outputs: int


@dataclass(eq=False)
class Prompt:
    """A text was tokenized."""

    arrival: int
    hashes: np.ndarray
    message_ends: np.ndarray  # the positions of the tokens that end a chat message
    text: bytes = b""  # only with --show-prompts


class BatchBegun(NamedTuple):
    """A call of llama_decode began."""

    context: int
    start: int
    threads: int
    spans: list[RawSpan]
    hashes: np.ndarray  # one for each token


class BatchEnded(NamedTuple):
    """That call returned. Its status is 0 if it succeeded."""

    context: int
    end: int
    status: int


class Split(NamedTuple):
    """Consecutive nodes on one backend."""

    start: int
    end: int
    first_node: int
    nodes: int
    stamps: np.ndarray  # the time at which each node ended
    is_stepped: bool
    backend: str
    kernels: np.ndarray | None = None  # as in `Kernels`, once they have come


class Kernels(NamedTuple):
    """The kernels of one split on a device, with the fields `node`, `nodes` and `ns`."""

    split_start: int
    kernels: np.ndarray


class Pass(NamedTuple):
    """One computation of a graph."""

    context: int
    scheduler: int
    graph: int
    start: int
    end: int
    tokens: int
    outputs: int
    threads: int
    splits: list[Split]
    spans: list[RawSpan]
    hashes: np.ndarray = NO_HASHES  # one for each token of the spans


class Transfer(NamedTuple):
    """A copy, or a wait for `source` if there is no target."""

    start: int
    end: int
    size: int
    source: str
    target: str


class Sample(NamedTuple):
    """A token was chosen from one row of logits."""

    context: int
    sampler: int
    start: int
    end: int
    row: int
    is_last: bool  # the token ends a generation


class SamplerCloned(NamedTuple):
    """The clone may take the original's place."""

    original: int
    clone: int


class SamplerRetired(NamedTuple):
    """The sampler was reset or freed, so its next sample belongs to another request."""

    sampler: int


ProbeRecord = (
    Gap
    | Remark
    | Build
    | Context
    | ContextFreed
    | DeviceDescribed
    | GraphDescribed
    | Prompt
    | BatchBegun
    | BatchEnded
    | Pass
    | Kernels
    | Transfer
    | Sample
    | SamplerCloned
    | SamplerRetired
)

"""Where the numpy engine knows a model, a stage takes the cost of its twin there, so that both engines count alike."""

from collections import Counter
from collections.abc import Hashable

from msgspec.structs import replace

from engine.errors import InputError
from engine.inference.architectures import record_forward
from engine.inference.kernels.codegen.target import host_target
from engine.inference.kernels.tape import Plan, Tape
from engine.model.file import ModelFile
from engine.model.windows import sliding_windows
from engine.records.stages import Stage

COUNTED_FROM_GRAPH = ("attn_core", "kv_store")  # llama.cpp has cache types that the numpy engine lacks.


class Twins:
    """The numpy engine's stages for a model. There are none if it cannot run that model."""

    def __init__(self, file: ModelFile) -> None:
        self.stages: dict[Hashable, Stage] = {stage.identity: stage for stage in numpy_stages(file)}
        self.windows = sliding_windows(file)

    def match(self, stages: list[Stage]) -> list[Stage]:
        """Give the stages of one graph the costs and parts of their twins."""
        devices_of_stage = Counter(stage.identity for stage in stages)
        matched = []
        for stage in stages:
            twin = self.stages.get(stage.identity)
            # A twin's cost is that of the whole stage, so it does not fit a stage that is split between devices.
            if twin is None or devices_of_stage[stage.identity] > 1:
                matched.append(stage)
            elif stage.name in COUNTED_FROM_GRAPH:
                matched.append(replace(stage, parts=twin.parts))
            else:
                matched.append(replace(stage, parts=twin.parts, cost=twin.cost))
        return matched


def numpy_stages(file: ModelFile) -> list[Stage]:
    """Write down the numpy engine's forward pass without running it, and list its stages."""
    tape = Tape(Plan(host_target(), threads=1, context=1, vector=False), rows=1)
    try:
        record_forward(file, tape)
    except InputError:
        return []
    return tape.stages()

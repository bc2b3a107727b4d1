"""Finds the first stage at which two backends diverge, by running both a token at a time with taps."""

import math

import numpy as np

from llmtop.engine.analysis.agreement import Identity, StageError, first_jump, relative_error
from llmtop.engine.bench.verify_format import Divergence
from llmtop.engine.common.progress import Progress
from llmtop.engine.inference.backends.interface import Backend
from llmtop.engine.inference.profiling.finite import is_finite
from llmtop.engine.records.stages import Stage

WITHOUT_WEIGHTS = ("attn_core", "ffn_act", "residual")  # whose outputs every engine lays out alike


class Activations:
    """The output of each stage for one token. Of a stage that takes several operations, the last one counts."""

    def __init__(self, backend: Backend, token: int) -> None:
        self.values: dict[Identity, np.ndarray] = {}
        self.not_finite: Stage | None = None
        backend.all_logits([token], self.tap)

    def tap(self, stage: Stage, output: np.ndarray) -> None:
        """Keeps a stage's output, which the backend hands over as soon as it is computed."""
        if self.not_finite is None and not is_finite(stage, output):
            self.not_finite = stage
        if stage.tensors or stage.name in WITHOUT_WEIGHTS:
            self.values.pop(stage.identity, None)  # keeps the order in which stages end
            self.values[stage.identity] = output.ravel().copy()


def stage_errors(ours: Activations, theirs: Activations) -> list[StageError]:
    """Returns the relative error of each stage that both sides have in the same shape, in the order of the pass."""
    errors = []
    for identity, values in ours.values.items():
        other = theirs.values.get(identity)
        if other is not None and other.shape == values.shape:
            errors.append(StageError(identity, relative_error(values, other)))
    return errors


def by_layer(errors: list[StageError]) -> dict[int, float]:
    """Returns the largest finite error of each layer."""
    largest: dict[int, float] = {}
    for (_, layer, _), error in errors:
        if layer is not None and math.isfinite(error):
            largest[layer] = max(error, largest.get(layer, 0))
    return largest


def find_divergence(
    backends: tuple[Backend, Backend], ids: list[int], floor: float, progress: Progress
) -> tuple[Divergence | None, dict[int, float]]:
    """Returns the first stage whose error jumps above `floor` or is not finite, and each layer's error at that token.

    Both backends must be empty. Without a divergence, the errors are those of the last token.
    """
    errors: list[StageError] = []
    for position, token in enumerate(ids):
        progress("Comparing activations", position, len(ids))
        ours, theirs = (Activations(backend, token) for backend in backends)
        errors = stage_errors(ours, theirs)
        for side, stage in (("the model", ours.not_finite), ("the other side", theirs.not_finite)):
            if stage:
                detail = f"NaN or infinity first appears here, in {side}"
                return Divergence(position, stage.layer, stage.name, detail), by_layer(errors)
        if jump := first_jump(errors, floor):
            before = max((stage.error for stage in errors[: errors.index(jump)]), default=0)
            detail = f"its output is off by {jump.error:.2%}, and those before it by at most {before:.2%}"
            _, layer, name = jump.identity
            return Divergence(position, layer, name, detail), by_layer(errors)
    return None, by_layer(errors)

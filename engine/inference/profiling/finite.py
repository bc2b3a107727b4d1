"""Notices logits that are NaN or infinite, and finds the stage in which the numbers went wrong."""

import numpy as np

from llmtop.engine.inference.backends.interface import Backend
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.records.stages import Stage
from llmtop.engine.records.steps import NotFinite

MASKED_STAGES = ("attn_core", "ffn_route")  # these hide positions or experts behind minus infinity


def are_usable(logits: Floats) -> bool:
    """Say whether logits give a distribution. Minus infinity only rules a token out, and any NaN reaches `max`."""
    return bool(np.isfinite(logits.max()))


def is_finite(stage: Stage, output: np.ndarray) -> bool:
    """Say whether a stage's output is finite, apart from what a mask hides."""
    finite = np.isfinite(output)
    if stage.name in MASKED_STAGES:
        finite |= np.isneginf(output)
    return bool(finite.all())


def feed(backend: Backend, ids: list[int]) -> None:
    """Add tokens to the context, in batches."""
    for first in range(0, len(ids), backend.settings.batch):
        backend.forward(ids[first : first + backend.settings.batch])


def locate(backend: Backend, ids: list[int], first_suspect: int) -> NotFinite:
    """Run the context `ids` again, and watch every stage from `first_suspect` on.

    The backend ends with all of `ids` in its context.
    """
    failed: list[Stage] = []

    def tap(stage: Stage, output: np.ndarray) -> None:
        if not failed and not is_finite(stage, output):
            failed.append(stage)

    backend.clear()
    feed(backend, ids[:first_suspect])
    for position in range(first_suspect, len(ids)):
        failed.clear()
        if are_usable(backend.all_logits([ids[position]], tap)):
            continue
        feed(backend, ids[position + 1 :])
        if not failed:  # llama.cpp shows no stages when tracing is off
            return NotFinite(position=position)
        stage = failed[0]
        tensors = tuple(tensor.name for tensor in stage.tensors)
        return NotFinite(position=position, stage=stage.name, layer=stage.layer, tensors=tensors)
    return NotFinite(position=len(ids) - 1)  # only the kernels for batches go wrong

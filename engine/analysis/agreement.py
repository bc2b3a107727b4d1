"""How far two sets of logits, or of activations, are apart, and whether that is more than rounding."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

Identity = tuple[str, int | None, str]
JUMP = 3  # an error that is this many times all those before it is no longer their echo


class Tolerance(Struct, frozen=True):
    kl: float  # of the mean over positions, in nats
    tie: float  # two logits that are closer than this may swap
    activation: float  # relative error of a stage's output


EXACT = Tolerance(1e-6, 0.01, 1e-3)
# By the start of a weight type's name: when both sides have it, and when only one does. The coarsest type counts.
TOLERANCES: dict[tuple[str, ...], tuple[Tolerance, Tolerance]] = {
    ("F32", "F16"): (Tolerance(1e-3, 0.1, 0.01), Tolerance(1e-3, 0.1, 0.01)),
    ("BF16",): (Tolerance(0.005, 0.5, 0.03), Tolerance(0.005, 0.5, 0.03)),
    ("Q8",): (Tolerance(0.03, 1.5, 0.08), Tolerance(0.03, 1.5, 0.08)),
    ("Q6", "Q5"): (Tolerance(0.03, 1.5, 0.08), Tolerance(0.15, 2.5, 0.2)),
    ("Q4", "IQ4", "MXFP4", "NVFP4"): (Tolerance(0.03, 1.5, 0.08), Tolerance(0.5, 4, 0.4)),
    ("",): (Tolerance(0.03, 1.5, 0.08), Tolerance(1.5, 6, 0.8)),
}


def tolerance_for(types: Iterable[tuple[str, str]], *, same_arithmetic: bool) -> Tolerance:
    """`types` pairs each tensor's type on the two sides."""
    pairs = set(types)
    if same_arithmetic and all(a == b for a, b in pairs):
        return EXACT
    each = (
        next(t for starts, t in TOLERANCES.items() if kind.startswith(starts))[a != b]
        for a, b in pairs
        for kind in (a, b)
    )
    return max(each, key=lambda tolerance: tolerance.kl, default=EXACT)


class Agreement(Struct, kw_only=True):
    position: int
    kl: float | None  # of this model's distribution from the other's; None if a logit is not finite
    top: int
    other_top: int
    largest_difference: float | None
    verdict: Literal["same", "near tie", "differs", "not finite"]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def agreement(
    position: int, ours: np.ndarray, theirs: np.ndarray, tolerance: Tolerance,
    ids: np.ndarray | None = None, their_logprobs: np.ndarray | None = None,
) -> Agreement:  # fmt: skip
    """With `ids`, the other side gives only those tokens, and all the rest count as one."""
    listed = np.arange(len(ours)) if ids is None else ids
    top = int(ours.argmax())
    other_top = int(listed[theirs.argmax()])
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return Agreement(
            position=position, kl=None, top=top, other_top=other_top, largest_difference=None, verdict="not finite"
        )
    q, p = log_softmax(ours[listed]), log_softmax(theirs)
    if their_logprobs is not None:
        q, p = (
            np.append(x, np.log(max(1 - np.exp(x).sum(), 1e-4))) for x in (log_softmax(ours)[listed], their_logprobs)
        )
        q, p = log_softmax(q), log_softmax(p)
    # A token that the other side does not list is at most as likely as its last one.
    their_gap = theirs.max() - theirs[listed == top].min(initial=theirs.max() if top in listed else theirs.min())
    is_tie = max(ours[top] - ours[other_top], their_gap) <= tolerance.tie
    return Agreement(
        position=position,
        kl=max(0.0, float(np.exp(p) @ (p - q))),
        top=top,
        other_top=other_top,
        largest_difference=float(np.abs(ours[listed] - theirs).max()),
        verdict="same" if top == other_top else "near tie" if is_tie else "differs",
    )


class StageError(NamedTuple):
    identity: Identity
    error: float  # relative; infinite where a side is not finite


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        error = np.linalg.norm(ours.astype(np.float64) - theirs) / max(
            float(np.linalg.norm(theirs.astype(np.float64))), 1e-12
        )
    return float(error) if np.isfinite(error) else np.inf


def first_jump(errors: list[StageError], floor: float) -> StageError | None:
    """Rounding noise grows smoothly from stage to stage. A fault is a step above all that came before."""
    noise = 0.0
    for stage in errors:
        if stage.error > max(floor, JUMP * noise):
            return stage
        noise = max(noise, stage.error)
    return None

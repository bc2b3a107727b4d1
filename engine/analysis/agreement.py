"""How far two sets of logits, or of activations, are apart, and whether that is more than rounding."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

Identity = tuple[str, int | None, str]  # of a stage: its stack, its layer and its name
JUMP = 3  # an error that is this many times all those before it is no longer their echo
LEAST_REST = 1e-4  # of the probability of all unlisted tokens, so that its logarithm is finite


class Tolerance(Struct, frozen=True):
    """How far two engines may differ by rounding alone."""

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


def tolerance_of(weight_type: str, *, is_on_both_sides: bool) -> Tolerance:
    """Look a weight type up in `TOLERANCES`, whose last entry matches any."""
    on_both, on_one = next(row for starts, row in TOLERANCES.items() if weight_type.startswith(starts))
    return on_both if is_on_both_sides else on_one


def tolerance_for(types: Iterable[tuple[str, str]], *, same_arithmetic: bool) -> Tolerance:
    """Give the tolerance of the coarsest weight type. `types` pairs each tensor's type on the two sides."""
    pairs = set(types)
    if same_arithmetic and all(a == b for a, b in pairs):
        return EXACT
    each = [tolerance_of(kind, is_on_both_sides=a == b) for a, b in pairs for kind in (a, b)]
    return max(each, key=lambda tolerance: tolerance.kl, default=EXACT)


class Agreement(Struct, kw_only=True):
    """How the logits of two engines compare at one position."""

    position: int
    kl: float | None  # of this model's distribution from the other's; None if a logit is not finite
    top: int
    other_top: int
    largest_difference: float | None
    verdict: Literal["same", "near tie", "differs", "not finite"]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def with_the_rest(logprobs: np.ndarray) -> np.ndarray:
    """Make a whole distribution of some tokens' log-probabilities, with one more entry for all other tokens."""
    rest = max(1 - np.exp(logprobs).sum(), LEAST_REST)
    return log_softmax(np.append(logprobs, np.log(rest)))


def agreement(
    position: int,
    ours: np.ndarray,
    theirs: np.ndarray,
    tolerance: Tolerance,
    ids: np.ndarray | None = None,
    their_logprobs: np.ndarray | None = None,
) -> Agreement:
    """Compare two rows of logits. With `ids`, the other side gives only those tokens, and all the rest count as one."""
    listed = np.arange(len(ours)) if ids is None else ids
    top = int(ours.argmax())
    other_top = int(listed[theirs.argmax()])
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return Agreement(
            position=position, kl=None, top=top, other_top=other_top, largest_difference=None, verdict="not finite"
        )
    if their_logprobs is None:
        log_q = log_softmax(ours[listed])
        log_p = log_softmax(theirs)
    else:
        log_q = with_the_rest(log_softmax(ours)[listed])
        log_p = with_the_rest(their_logprobs)
    # A token that the other side does not list is at most as likely as its last one.
    their_logit_of_top = theirs[listed == top].min() if top in listed else theirs.min()
    their_gap = theirs.max() - their_logit_of_top
    is_tie = max(ours[top] - ours[other_top], their_gap) <= tolerance.tie
    return Agreement(
        position=position,
        kl=max(0.0, float(np.exp(log_p) @ (log_p - log_q))),
        top=top,
        other_top=other_top,
        largest_difference=float(np.abs(ours[listed] - theirs).max()),
        verdict="same" if top == other_top else "near tie" if is_tie else "differs",
    )


class StageError(NamedTuple):
    """How far one stage's output is from the other engine's."""

    identity: Identity
    error: float  # relative; infinite where a side is not finite


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Give the distance between two outputs as a share of the length of theirs."""
    with np.errstate(all="ignore"):
        distance = np.linalg.norm(ours.astype(np.float64) - theirs)
        length = float(np.linalg.norm(theirs.astype(np.float64)))
        error = distance / max(length, 1e-12)
    return float(error) if np.isfinite(error) else np.inf


def first_jump(errors: list[StageError], floor: float) -> StageError | None:
    """Find the first error that is far above all before it. Rounding noise grows smoothly, and a fault does not."""
    noise = 0.0
    for stage in errors:
        if stage.error > max(floor, JUMP * noise):
            return stage
        noise = max(noise, stage.error)
    return None

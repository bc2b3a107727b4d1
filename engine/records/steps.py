"""A step is one forward pass, or one piece of the work before it. A number that is not finite is written as null."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from llmtop.engine.common.settings import Settings
from llmtop.engine.records.descriptions import Peaks, Placement
from llmtop.engine.records.readings import Counters, SystemLoad
from llmtop.engine.records.stages import Count, Stage

SETUP_PHASES = ("load", "compile", "depth", "warmup")  # reported apart; every other phase is measured work
GENERATING_PHASES = ("decode", "mixed")  # a mixed pass holds both prompt tokens and generated ones
NOT_FINITE_ADVICE = "Download or convert the model again, or try --cache-type f32."


class Candidate(Struct, array_like=True, gc=False):
    """One of the likeliest next tokens."""

    id: int
    text: str
    logit: float | None


class Span(Struct, array_like=True, gc=False):
    """The consecutive tokens that one request has in a pass."""

    request: Count | None  # None if it is not known
    position: Count  # of the first token in its sequence
    tokens: Count
    outputs: Count  # how many of the tokens give logits
    generated: bool = False  # the tokens came from a model, and not from the prompt
    rejected: Count = 0  # drafted tokens that were computed and then thrown away

    @property
    def kept(self) -> int:
        """The tokens that count towards a speed."""
        return self.tokens - self.rejected


class Changes(Struct, omit_defaults=True):
    """What differs from the model's header, from this step on."""

    settings: Settings | None = None
    peaks: Peaks | None = None
    stages: list[Stage] = []  # added at the end
    placements: list[Placement] | None = None  # in place of the earlier ones


class NotFinite(Struct, frozen=True, kw_only=True):
    """Where a model's numbers first became NaN or infinite. What could not be found out is left empty."""

    position: Count
    stage: str | None = None
    layer: Count | None = None
    tensors: tuple[str, ...] = ()  # the weights that the stage reads

    @property
    def summary(self) -> str:
        """A sentence that names the place."""
        place = f"at position {self.position:,}"
        if self.stage:
            place += f", in {self.stage}"
        if self.layer is not None:
            place += f" of layer {self.layer}"
        if self.tensors:
            place += f" ({', '.join(self.tensors)})"
        return f"The model's numbers stopped being finite {place}."

    @property
    def message(self) -> str:
        """The place, and what to do about it."""
        return f"{self.summary} {NOT_FINITE_ADVICE}"


class Yardstick(Struct, frozen=True, kw_only=True):
    """The time of a fixed piece of work, which tells how fast the machine itself was."""

    work: str  # what was done; only times of the same work can be compared
    wall_ns: Annotated[int, Meta(ge=1, le=1 << 62)]


class Step(Struct, tag_field="kind", tag="step", omit_defaults=True, kw_only=True, gc=False):
    """A pass that serves several requests is one step, and its time is never divided among them.

    In llmtop's own loop, a decode step samples `token` from `top`'s distribution, and then passes it through the model.
    """

    run: Count
    phase: str
    start_ns: Count  # since the producer began
    wall_ns: Annotated[int, Meta(ge=1, le=1 << 62)]
    position: Count  # with several spans, the lowest of theirs
    tokens: Count  # that all spans together kept
    stage_ns: np.ndarray | None  # in the order of the model's stages; 0 for a stage that did not run
    model: Count = 0  # the id of a `ModelLoaded`, or 0 for the model in the header
    spans: list[Span] = []  # left out where `position` and `tokens` say it all; read them through `all_spans`
    sample_ns: Count = 0
    batch_goes_on: bool = False  # The next pass is of the same batch, and no token is sampled before its last.
    is_stepped: bool = False  # The devices ran its nodes one by one, so it has their stages' times.
    is_stamped: bool = False  # A device timed its kernels by its own clock.
    is_disturbed: bool = False  # by stepping, in this pass or just before it; it counts in no speed
    prompt: str | None = None  # on a run's first step
    yardstick: Yardstick | None = None  # on a run's first step; it was measured just before
    audio_s: float | None = None  # of sound taken in by this step
    token: int | None = None
    text: str = ""  # that the token completes
    logit: float | None = None
    top: list[Candidate] = []
    log_sum_exp: float | None = None
    entropy: float | None = None  # in nats
    not_finite: NotFinite | None = None  # on each step whose logits are NaN or infinite: where that first began
    counters: Counters | None = None
    surroundings: SystemLoad | None = None
    stage_bytes: dict[int, Count] | None = None  # by stage number, in place of its cost in the header
    experts: dict[int, list[Count]] | None = None  # by layer
    changes: Changes | None = None

    @property
    def at_ns(self) -> int:
        """The time at which the step ended."""
        return self.start_ns + self.wall_ns

    @property
    def generates(self) -> bool:
        """Whether the pass holds generated tokens."""
        return self.phase in GENERATING_PHASES

    @property
    def all_spans(self) -> list[Span]:
        """A step that lists no spans has one: that of its run, with logits for the last token."""
        return self.spans or [Span(self.run, self.position, self.tokens, 1, self.phase == "decode")]

    @property
    def span_count(self) -> int:
        """The length of `all_spans`, without making that list."""
        return len(self.spans) or 1


def phase_of(spans: Iterable[Span]) -> str:
    """Name the phase of a pass by the tokens that it holds."""
    kinds = {"decode" if span.generated else "prefill" for span in spans}
    if "decode" not in kinds:
        return "prefill"
    return "mixed" if "prefill" in kinds else "decode"


def of_phase(steps: Iterable[Step], phase: str) -> list[Step]:
    """Pick the steps of one phase."""
    return [step for step in steps if step.phase == phase]


def not_finite_places(steps: Iterable[Step]) -> list[NotFinite]:
    """Give one entry for each step whose logits were NaN or infinite."""
    places = []
    for step in steps:
        if step.not_finite:
            places.append(step.not_finite)
        elif step.top and step.logit is None and step.log_sum_exp is None:
            # Older recordings show it only by these nulls, which describe the logits of the token before.
            places.append(NotFinite(position=max(0, step.position - 1)))
    return places


def compact(nanoseconds: np.ndarray) -> np.ndarray:
    """Store stage times in half the memory, unless a stage took over two seconds."""
    return nanoseconds.astype(np.int32) if nanoseconds.max(initial=0) < 1 << 31 else nanoseconds

"""The comparison of two recordings, which is also the JSON format of `llmtop diff`."""

from typing import Literal

from msgspec import Struct

from llmtop.engine.analysis.intervals import Verdict
from llmtop.engine.analysis.report_format import Waits

Outcome = Literal["passed", "failed", "undecided"]


class Difference(Struct):
    """A part of the setup in which the recordings differ."""

    name: str
    a: str
    b: str


class Figure(Struct):
    """One figure of the report, in both recordings."""

    name: str
    a: float | None
    b: float | None


class PhaseChange(Struct, kw_only=True):
    """How the time of one phase changed. Ratios are B's time ÷ A's, with any measured drift taken out."""

    name: str
    ratio: float
    interval: tuple[float, float] | None
    most_ratio: float | None  # an upper bound at 95%, which must lie within the threshold for the gate to pass
    smallest_detectable_change: float | None
    verdict: Verdict


class StageChange(Struct, kw_only=True):
    """How one stage of a phase's median step changed. Ratios are B's time ÷ A's."""

    name: str
    phase: str
    a_ms: float | None
    b_ms: float | None
    ratio: float | None
    interval: tuple[float, float] | None
    a_share: float
    b_share: float
    share_interval: tuple[float, float] | None  # of the change in share, allowance included
    verdict: Verdict


class WaitChange(Struct, kw_only=True):
    """What the clients of two servers felt. The verdict on it is `phases.wait`."""

    a: Waits  # for each request that was answered
    b: Waits
    is_same_traffic: bool  # If not, the ratio of the phase is for the same work.
    traffic: tuple[str, str]  # in words
    findings_that_went: list[str]
    findings_that_came: list[str]


class Diff(Struct, kw_only=True):
    """The comparison of two recordings. The first four fields describe the total, which is `phase_changes[0]`."""

    verdict: Verdict
    ratio: float  # B's time ÷ A's, for a token or for a second of speech
    interval: tuple[float, float] | None
    smallest_detectable_change: float | None
    threshold: float
    drift: float  # the share by which the phases' intervals were widened, for drift that was not taken out
    measured_drift: float | None  # B's time ÷ A's for the fixed work between the runs
    is_drift_known: bool  # whether it was measured or given
    engines: tuple[str, str]
    differences: list[Difference]
    figures: list[Figure]
    stages: list[StageChange]  # those that explain the change first; see `judges_prefill_stages` for prefill's
    phases: dict[str, Verdict]  # the verdict of each other phase that both have
    regressed: bool  # whether any phase or stage is slower, or a side is not finite
    outcome: Outcome  # of the gate
    unmatched_phases: list[str]  # that only one side has
    not_finite: list[str]  # the sides, A or B, whose logits were NaN or infinite
    phase_changes: list[PhaseChange] = []  # the total, and then each other phase
    notes: list[str] = []  # what limits the comparison
    models: tuple[str, str] = ("", "")  # what the user calls each side's model
    wait: WaitChange | None = None  # of two recordings of servers

"""What a stream of records is about: its source, its machine and its models."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from llmtop.engine.common.settings import Settings
from llmtop.engine.records.descriptions import EngineInfo, Machine, ModelInfo, Peaks, Placement
from llmtop.engine.records.stages import Count, Stage
from llmtop.engine.records.steps import Step

# What a producer can provide, and a pane can need. A recording may name features that this release does not know.
Feature = Literal["steps", "stages", "experts", "logits", "text", "memory", "requests", "devices", "server"]
OWN_FEATURES: tuple[Feature, ...] = ("steps", "stages", "experts", "logits", "text", "memory")


class Source(Struct, frozen=True, kw_only=True):
    """Where the records come from: llmtop's `own` loop, the `probe` inside a program, or polling a `server`."""

    kind: str = "own"
    program: str | None = None
    version: str | None = None
    pid: int | None = None
    url: str | None = None


class ModelLoaded(Struct, tag_field="kind", tag="model", frozen=True, kw_only=True):
    """A model that steps and requests name by its id. It can come at any time before them."""

    id: Count
    at_ns: Count = 0
    role: str = "main"  # or draft, or projector
    description: ModelInfo
    engine: EngineInfo | None = None  # None: as in the header
    settings: Settings | None = None
    peaks: Peaks | None = None
    stages: list[Stage] = []
    placements: list[Placement] = []
    flags: dict[str, str] = {}  # in the program's own spelling
    pid: int | None = None  # of the process that holds it
    load_ns: Count | None = None  # from that process's start until it was seen to hold the model
    is_restart: bool = False  # the server itself was started again
    spellings: tuple[str, ...] = ()  # those flags that advice may name and that this build's --help lists
    has_sliding_windows: bool = False
    is_polled: bool = False  # The probe could not see it, so it was watched from outside.

    def as_in(self, header: "Header") -> "ModelLoaded":
        """Give a copy with all that steps have since changed in this model's header."""
        return replace(
            self, settings=header.settings, peaks=header.peaks, stages=header.stages, placements=header.placements
        )


class Header(Struct, frozen=True, kw_only=True):
    """All that is needed to read one model's steps.

    llmtop's own loop has one model, which the stream's header describes. A server's models come later, each in a
    `ModelLoaded`, and `of_model` makes their headers.
    """

    model: ModelInfo
    engine: EngineInfo
    settings: Settings
    machine: Machine
    peaks: Peaks | None = None
    stages: list[Stage]
    placements: list[Placement] = []
    llmtop: str = ""
    created: str = ""
    source: Source = Source()
    provides: tuple[str, ...] = OWN_FEATURES
    is_redacted: bool = False  # Prompts, generated text and folders were left out.

    @property
    def features(self) -> frozenset[str]:
        """What the producer provides, less what this model or these settings rule out."""
        features = set(self.provides)
        if self.settings.trace_every == 0:
            features -= {"stages", "experts"}
        if not self.model.experts:
            features.discard("experts")
        return frozenset(features)

    def of_model(self, loaded: ModelLoaded) -> "Header":
        """Make the header for the steps of a model that was loaded later."""
        engine = self.engine
        if loaded.engine:
            engine = replace(loaded.engine, notes=self.engine.notes + loaded.engine.notes)
        return replace(
            self.from_outside() if loaded.is_polled else self,
            model=loaded.description,
            engine=engine,
            settings=loaded.settings or self.settings,
            peaks=loaded.peaks or self.peaks,
            stages=loaded.stages,
            placements=loaded.placements,
        )

    def from_outside(self) -> "Header":
        """Give the header that this stream would have had without the probe."""
        provides = tuple(feature for feature in self.provides if feature not in ("steps", "stages"))
        return replace(self, source=replace(self.source, kind="server"), provides=provides)

    def after(self, step: Step) -> "Header":
        """Apply a step's changes."""
        changes = step.changes
        if changes is None:
            return self
        # Peaks belong to a thread count, so new settings without them leave none.
        peaks = changes.peaks or (None if changes.settings else self.peaks)
        settings = changes.settings or self.settings
        placements = self.placements if changes.placements is None else changes.placements
        return replace(self, settings=settings, peaks=peaks, stages=self.stages + changes.stages, placements=placements)

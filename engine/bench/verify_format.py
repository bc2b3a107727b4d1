"""The result of `verify`, which is also its JSON format."""

from msgspec import Struct

from llmtop.engine.analysis.agreement import Agreement, Tolerance


class Divergence(Struct):
    """The first place at which two sides differ. Against a file of logits there is no layer or stage."""

    position: int
    layer: int | None
    stage: str | None
    detail: str


class Verification(Struct, kw_only=True):
    """How far a model's logits are from the other side's, at each position and as a whole."""

    passed: bool
    kl_mean: float | None
    top1_agreement: float
    first_divergence: Divergence | None = None
    model: str
    against: str
    titles: tuple[str, str] = ("", "")  # the two sides as `model` and `against` name them, but without folders
    tolerance: Tolerance
    positions: list[Agreement]
    error_by_layer: dict[int, float] = {}  # the largest relative error of each, at the first divergence

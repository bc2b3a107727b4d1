"""Which stages the user wants to see."""

from typing import TYPE_CHECKING

from llmtop.engine.common.errors import InputError
from llmtop.engine.records.stages import Stage

if TYPE_CHECKING:
    from llmtop.engine.analysis.report_format import Hotspot

FOCI = ("all", "attn", "mlp", "matmul", "embedding")
ALIASES = {"attention": "attn", "ffn": "mlp", "gemm": "matmul", "embed": "embedding"}


def parse_focus(text: str) -> str:
    """Give the focus that a value of --focus names, in any of its spellings."""
    focus = ALIASES.get(text.lower(), text.lower())
    if focus not in FOCI:
        raise InputError(f"There is no focus '{text}'. Choose from {', '.join(FOCI)}.")
    return focus


def in_focus(stage: "Stage | Hotspot", focus: str) -> bool:
    return focus in ("all", stage.group) or (focus == "matmul" and stage.matmul)

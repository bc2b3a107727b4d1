"""What `llmtop logits` writes, and what `llmtop verify` reads from the author of another engine."""

from msgspec import Struct

from llmtop.engine.records.steps import NotFinite


class Entry(Struct, kw_only=True):
    """One candidate for the next token."""

    id: int
    text: str = ""
    logit: float | None
    logprob: float | None = None


class Position(Struct, kw_only=True):
    """The likeliest tokens after one position of the prompt."""

    position: int | None = None
    text: str = ""  # of the token at this position
    top: list[Entry]  # for the token after it


class Logits(Struct, kw_only=True):
    """The likeliest tokens after every position of the prompt `ids`."""

    model: str = ""
    engine: str = ""
    ids: list[int]
    positions: list[Position]
    not_finite: NotFinite | None = None

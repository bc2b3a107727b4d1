"""The result of `logits`, as a table and as the rows of a CSV."""

from typing import Any

from msgspec.structs import asdict

from llmtop.engine.inference.profiling.logits_format import Logits
from llmtop.exports.document import Table
from llmtop.tui.text import number, token_text


def logits_table(title: str, result: Logits) -> Table:
    """List the candidates after each position. Only the first of them names the position."""
    rows = []
    for place in result.positions:
        for rank, candidate in enumerate(place.top):
            position = [str(place.position), token_text(place.text)] if rank == 0 else ["", ""]
            scores = [number(candidate.logit, 3), number(candidate.logprob, 3)]
            rows.append([*position, str(candidate.id), token_text(candidate.text), *scores])
    return Table(title, ("position", "<after", "id", "<next", "logit", "logprob"), rows)


def csv_rows(result: Logits) -> list[dict[str, Any]]:
    return [{"position": place.position} | asdict(candidate) for place in result.positions for candidate in place.top]

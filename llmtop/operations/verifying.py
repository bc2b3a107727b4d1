"""The work that `llmtop verify` and `llmtop.verify` share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from llmtop.engine.common.progress import Progress
from llmtop.requests import FilePath, RunOptions

if TYPE_CHECKING:
    from llmtop.engine.bench.verify_format import Verification


def compare_outputs(
    model: FilePath, against: str, run: RunOptions, tolerances: Mapping[str, float | None], progress: Progress
) -> "Verification":
    """Compare in a process of its own. A tolerance that is None keeps its default."""
    from llmtop.engine.bench.verify import verify
    from llmtop.engine.common.child import isolated

    overrides = {name: value for name, value in tolerances.items() if value is not None}
    # verify never uses a chat template, so --raw asks for what it does anyway.
    spec = run.with_load(replace(run.load, raw=False)).spec(model)
    return isolated(verify, spec, against, overrides, progress=progress)

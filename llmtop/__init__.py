"""llmtop: where a language model's time and memory go.

>>> report = llmtop.profile("model.gguf", tokens=64, record="run.json")
>>> report.decode.tok_s
>>> llmtop.diff("before.json", "run.json").verdict
"""

import importlib
from typing import TYPE_CHECKING, Any

from llmtop import shadowing

shadowing.check()

from engine import __version__  # noqa: E402 (only once it is known to be ours)
from engine.errors import EngineError, InputError, LlmtopError  # noqa: E402

if TYPE_CHECKING:
    from llmtop.api import Diff, Recording, Report, diff, load, profile

__all__ = [
    "Diff", "EngineError", "InputError", "LlmtopError", "Recording", "Report", "__version__", "diff", "load", "profile",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'llmtop' has no attribute '{name}'")
    return getattr(importlib.import_module("llmtop.api"), name)


def __dir__() -> list[str]:
    return __all__

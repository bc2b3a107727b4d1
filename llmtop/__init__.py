"""llmtop: where a language model's time and memory go.

>>> report = llmtop.profile("model.gguf", tokens=64, record="run.json")
>>> report.decode.tok_s
>>> llmtop.diff("before.json", "run.json").verdict
"""

import importlib
from typing import TYPE_CHECKING, Any

from llmtop.engine import __version__
from llmtop.engine.common.errors import EngineError, InputError, LlmtopError

if TYPE_CHECKING:
    from llmtop.api import Diff, Recording, Report, diff, load, profile
    from llmtop.api.benchmarking import Benchmark, bench
    from llmtop.api.describing import Info, info
    from llmtop.api.history import history
    from llmtop.api.tuning import Tuning, tune
    from llmtop.api.verifying import Verification, verify
    from llmtop.api.watching import attach, run

__all__ = [
    "Benchmark", "Diff", "EngineError", "Info", "InputError", "LlmtopError", "Recording", "Report", "Tuning",
    "Verification", "__version__", "attach", "bench", "diff", "history", "info", "load", "profile", "run", "tune",
    "verify",
]  # fmt: skip

NAMES_BY_MODULE = {
    "llmtop.api": ("Diff", "Recording", "Report", "diff", "load", "profile"),
    "llmtop.api.benchmarking": ("Benchmark", "bench"),
    "llmtop.api.describing": ("Info", "info"),
    "llmtop.api.history": ("history",),
    "llmtop.api.tuning": ("Tuning", "tune"),
    "llmtop.api.verifying": ("Verification", "verify"),
    "llmtop.api.watching": ("attach", "run"),
}


def __getattr__(name: str) -> Any:
    """Import a name of the API on first use, so that the command line starts quickly."""
    for module, names in NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'llmtop' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__

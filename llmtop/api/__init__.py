"""The public Python API, whose names `import llmtop` offers. Each function checks its arguments and runs an operation.

The names that `llmtop.api` itself offers are those for profiles and recordings.
"""

from llmtop.api.profiling import Diff, Recording, Report, diff, load, profile

__all__ = ["Diff", "Recording", "Report", "diff", "load", "profile"]

"""llmtop's packages `engine` and `tui` have names that a user's own files may have too."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def check() -> None:
    """Refuse to go on if another module would be imported in place of one of llmtop's packages."""
    is_run_as_module = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == "llmtop"
    if is_run_as_module and Path.cwd() != ROOT:  # `python -m llmtop` would search the current folder first.
        sys.path[:] = [entry for entry in sys.path if Path(entry) != Path.cwd()]
    for name in ("engine", "tui"):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve() != (ROOT / name / "__init__.py").resolve():
            raise ImportError(f"{spec.origin} hides llmtop's own package '{name}'. Rename it, or run from elsewhere.")

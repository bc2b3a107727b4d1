"""llmtop's packages `engine` and `tui` have names that a user's own files may have too."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def check() -> None:
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == "llmtop":  # `python -m llmtop` searches here first
        sys.path[:] = [entry for entry in sys.path if Path(entry) != Path.cwd() or Path.cwd() == ROOT]
    for name in ("engine", "tui"):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve() != (ROOT / name / "__init__.py").resolve():
            raise ImportError(f"{spec.origin} hides llmtop's own package '{name}'. Rename it, or run from elsewhere.")

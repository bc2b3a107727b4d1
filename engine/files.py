"""Where llmtop keeps files, and how it replaces them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """Give the path of one of llmtop's caches, which may not exist yet."""
    root = os.environ.get("LLMTOP_CACHE") or platformdirs.user_cache_dir("llmtop")
    return Path(root) / name


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once it is whole, so that no reader sees half a file."""
    if path.exists() and not path.is_file():  # a device or a pipe is written to, never replaced
        yield path
        return
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)

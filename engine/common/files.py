"""Where llmtop keeps files, who may read them, and how it replaces them."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from llmtop.engine.common.errors import InputError

OWNER_ONLY = 0o600


def cache_folder(name: str) -> Path:
    """Give the path of one of llmtop's caches, which may not exist yet."""
    root = os.environ.get("LLMTOP_CACHE") or platformdirs.user_cache_dir("llmtop")
    return Path(root) / name


def open_privately(path: str | Path, flags: int) -> int:
    """Serve as the `opener` of `open`, so that a new file is for its owner alone. One that exists keeps its mode."""
    return os.open(path, flags, OWNER_ONLY)


def copy_access(old: Path, new: Path) -> None:
    """Give a file the owner, the group, the mode and the access list of the one that it replaces."""
    before = old.stat()
    mode = stat.S_IMODE(before.st_mode)
    if sys.platform != "win32":
        with suppress(OSError):  # Only root may give a file away.
            os.chown(new, before.st_uid, -1)
        try:
            os.chown(new, -1, before.st_gid)
        except OSError:  # What one group was allowed must not pass to another.
            with suppress(OSError):
                new.chmod(mode & ~stat.S_IRWXG)
            return
    with suppress(OSError):  # Some file systems have no modes.
        shutil.copystat(old, new)
    os.utime(new)  # The times were copied too.


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once it is whole, so that no reader sees half a file.

    A file that is replaced keeps its mode. A new one is for its owner alone if it is `private`.
    """
    if path.exists() and not path.is_file():  # a device or a pipe is written to, never replaced
        yield path
        return
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        if private or path.exists():
            scratch.unlink(missing_ok=True)  # A killed process with the same pid may have left it.
            scratch.touch(OWNER_ONLY, exist_ok=False)
        yield scratch
        with suppress(FileNotFoundError):  # There is nothing to replace.
            copy_access(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def read_text_file(path: Path, most_characters: int) -> str:
    """Read a UTF-8 file without its byte order mark, and with CRLF as LF. Even an endless one is refused quickly."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(most_characters + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it in that encoding.") from None
    if len(text) > most_characters:
        raise InputError(f"{path} has more than {most_characters:,} characters. Use a part of it.")
    return text

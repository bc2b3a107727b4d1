"""Reads a text file that the user named."""

from pathlib import Path

from engine.errors import InputError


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

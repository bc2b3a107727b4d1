"""Writes commands so that the user can paste them into this system's shell."""

import re
import shlex
import sys
from collections.abc import Iterable

PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")  # PowerShell would make a list of words with a comma between them.
BACKSLASHES_BEFORE_A_QUOTE = re.compile(r'(\\*)("|\Z)')


def quoted(word: str) -> str:
    """Quote a word if the shell would change it. On Windows, only double quotes work in both cmd and PowerShell."""
    if sys.platform != "win32":
        return shlex.quote(word)
    if PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # A program on Windows splits its own command line. There a backslash is special only before a quote.
    escaped = BACKSLASHES_BEFORE_A_QUOTE.sub(lambda match: 2 * match[1] + 2 * match[2], word)
    return f'"{escaped}"'


def command_line(words: Iterable[object]) -> str:
    """Join the words of a command, each quoted as it needs to be."""
    return " ".join(quoted(str(word)) for word in words)

"""Short names for models, as titles and tables show them."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

# Ollama's store and Hugging Face's cache name a file by its hash, which tells a reader nothing.
HASH = re.compile(r"(?:sha256[-:])?[0-9a-f]{64}")
FILE_ENDING = re.compile(r"(?:-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
LONGEST_FILE_NAME = 255  # No file system takes more, but a server can claim any path.


def path_parts(source: str) -> tuple[str, ...]:
    """Split a path of any system, or the name of a repository, at its separators."""
    return PurePosixPath(source.replace("\\", "/")).parts or (source,)


def without_folders(source: str) -> str:
    """Return what the user typed as MODEL without its folders or its owner. An Ollama name stays whole."""
    return source if source.startswith("ollama:") else path_parts(source)[-1]


def file_name(path: str) -> str:
    """Return the name of the file at a path, or nothing if that is only a hash."""
    name = path_parts(path)[-1][:LONGEST_FILE_NAME]
    return "" if HASH.fullmatch(name) else name


def forms_of(source: str) -> list[str]:
    """List the ways to write a model, from the shortest to the whole of what was typed."""
    parts = path_parts(FILE_ENDING.sub("", source) or source)
    if source.startswith("ollama:"):
        return [source]
    tails = [str(PurePosixPath(*parts[-count:])) for count in range(1, len(parts) + 1)]
    return [*tails, source]


def short_names(sources: Iterable[object]) -> list[str]:
    """Name each model as briefly as tells it from the others. A model that is given twice gets one name.

    The sources are what the user typed, as strings or paths. `a/m.gguf`, `b/m.gguf` and `c/x.gguf` become `a/m`,
    `b/m` and `x`.
    """
    typed = [str(source) for source in sources]
    forms = {source: forms_of(source) for source in typed}
    names = []
    for source in typed:
        taken = {form for other in forms if other != source for form in forms[other]}
        names.append(next((form for form in forms[source] if form not in taken), source))
    return names

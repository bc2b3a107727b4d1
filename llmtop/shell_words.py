"""Writes names as the words of a command that the user can paste."""


def as_argument(name: object) -> str:
    """Write the name of a model or a file so that it is not taken for an option."""
    return f"./{name}" if str(name).startswith("-") else str(name)

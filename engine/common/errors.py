"""Failures that are told to the user in one line: the cause, then the remedy."""


class LlmtopError(Exception):
    """Base of every failure that llmtop expects."""

    exit_code = 3


class InputError(LlmtopError):
    """A file, prompt or option cannot be used."""

    exit_code = 2


class EngineError(LlmtopError):
    """The input was fine, but the engine failed."""

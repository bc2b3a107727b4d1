"""Where a server's API key comes from."""

import os

from engine.redaction import hide

KEY_VARIABLE = "LLMTOP_API_KEY"


def api_key_from(given: str | None) -> str | None:
    """Give the key from the option or the environment, and keep it out of the log."""
    key = (given or os.environ.get(KEY_VARIABLE, "")).strip()
    hide(key)
    return key or None

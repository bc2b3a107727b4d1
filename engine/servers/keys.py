"""Where a server's API key comes from."""

import os
from collections.abc import Sequence
from urllib.parse import urlsplit

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.redaction import hide

KEY_VARIABLE = "LLMTOP_API_KEY"


def api_key_from(given: str | None) -> str | None:
    """Give the key from the option or the environment, and keep it out of the log."""
    key = (given or os.environ.get(KEY_VARIABLE, "")).strip()
    hide(key)
    return key or None


def api_keys_for(urls: Sequence[str], given: str | Sequence[str | None] | None) -> list[str | None]:
    """Give each server its key, from a list or from a text with commas. An empty place means no key.

    A single key serves only a single server. Another port counts as another, since it may be a tunnel to anywhere.
    """
    if given and not isinstance(given, str):
        parts = [key or "" for key in given]
    else:
        text = api_key_from(given if isinstance(given, str) else None) or ""
        parts = text.split(",") if len(urls) > 1 else [text]
    keys = [part.strip() or None for part in parts]
    for key in filter(None, keys):
        hide(key)
    if len(keys) == len(urls):
        return keys
    remedy = f"Give one for each URL in --api-key or {KEY_VARIABLE}, as in KEY_A,KEY_B. An empty place means none"
    if len(keys) > 1:
        raise InputError(f"The number of API keys is not that of the URLs. {remedy}.")
    origins = {(address.scheme, address.netloc) for address in map(urlsplit, urls)}
    if keys[0] and len(origins) > 1:
        raise InputError(f"One API key would go to several hosts or ports. {remedy}.")
    return keys * len(urls)

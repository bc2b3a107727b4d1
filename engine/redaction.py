"""Removes secrets from text that people will attach to bug reports."""

import os
import re

MASK = "***"
SHORTEST_SECRET = 6  # shorter values, such as 1 or "false", are settings, and would match all over the text
SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
VALUE = r"""[^\s'"]+"""
# In each pattern the first group stays, and the rest of the match is the secret.
PATTERNS = (
    r"(://)[^\s/]+(?=@)",  # https://user:password@host
    rf"(://[^\s?]{{1,2000}}\?){VALUE}",  # the query of a signed address
    rf"(\b(?:Bearer|Basic) ){VALUE}",  # an Authorization header
    rf"""((?:--api-key|--hf-token|-hft)['",= ]+){VALUE}""",  # llama-server's flags, in a line or in a list
    rf"""((?:api[-_]?key|_token|secret|password)['"]?\s?[=:]\s?['"]?){VALUE}""",  # an assignment or a dictionary
    r"(\b(?:hf_|sk-))[\w-]{20,}",  # the tokens of Hugging Face and OpenAI
)

known_secrets: set[str] = set()


def hide(secret: str) -> None:
    """Keep this text out of the log from now on. Call it for a key that the user gives as an option."""
    known_secrets.add(secret)


def redacted(text: str) -> str:
    """Return the text without the hidden secrets, those of the environment, and whatever has the form of one."""
    from_environment = {value for name, value in os.environ.items() if SECRET_VARIABLE.search(name)}
    for secret in sorted(known_secrets | from_environment, key=len, reverse=True):  # one may hold another
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    for pattern in PATTERNS:
        text = re.sub(pattern, rf"\g<1>{MASK}", text, flags=re.IGNORECASE)
    return text

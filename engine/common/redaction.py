"""Removes secrets from text that people will attach to bug reports."""

import os
import re
from pathlib import Path

MASK = "***"
SHORTEST_SECRET = 6  # shorter values, such as 1 or "false", are settings, and would match all over the text
SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
VALUE = r"""[^\s'"]+"""
# In each pattern the first group stays, and the rest of the match is the secret.
PATTERNS = (
    r"(://)[^\s/]+(?=@)",  # https://user:password@host
    rf"(://[^\s?]{{1,2000}}\?){VALUE}",  # the query of a signed address
    rf"(\b(?:Bearer|Basic) ){VALUE}",  # an Authorization header
    # A server's flags, in a line or in a list. vLLM takes several keys after one flag.
    rf"""(--api[-_]key['",= ]+){VALUE}(?:['", ]+[^\s'",\]-][^\s'"]*)*""",
    rf"""((?:--hf[-_]token|-hft)['",= ]+){VALUE}""",
    rf"""((?:api[-_]?key|_token|secret|password)['"]?\s?[=:]\s?['"]?){VALUE}""",  # an assignment or a dictionary
    r"(\b(?:hf_|sk-))[\w-]{20,}",  # the tokens of Hugging Face and OpenAI
)

# A user's name may hold spaces. Then a separator must follow, to tell it from the next word of a command line.
USER_NAME = r"""[^/\\\s'"]+(?: [^/\\\s'"=-][^/\\\s'"=]*){1,3}(?=[/\\])|[^/\\\s'",]+"""
HOME_FOLDER = re.compile(
    rf"(?:\b[A-Z]:)?(?:[/\\][\w.-]+){{0,4}}?[/\\](?:home\d*|Users)[/\\]+(?:{USER_NAME})|(?<![\w.])/root(?![\w.-])",
    re.IGNORECASE,
)

known_secrets: set[str] = set()


def hide(secret: str) -> None:
    """Keep this text out of the log from now on. Call it for a key that the user gives as an option."""
    known_secrets.add(secret)


def without_known_secrets(text: str) -> str:
    """Return the text without the hidden secrets and those of the environment."""
    from_environment = {value for name, value in os.environ.items() if SECRET_VARIABLE.search(name)}
    for secret in sorted(known_secrets | from_environment, key=len, reverse=True):  # one may hold another
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    return text


def shareable(text: str) -> str:
    """Return a report's text with no known secret, and with ~ in place of anybody's home folder."""
    own_home = Path.home()
    if own_home != own_home.parent:  # A container's user may have the root folder as a home.
        text = re.sub(rf"(?<![\w.]){re.escape(str(own_home))}(?![\w.-])", "~", text)
    return without_known_secrets(HOME_FOLDER.sub("~", text))


def redacted(text: str) -> str:
    """Return the text without the known secrets, and whatever has the form of one."""
    text = without_known_secrets(text)
    for pattern in PATTERNS:
        text = re.sub(pattern, rf"\g<1>{MASK}", text, flags=re.IGNORECASE)
    return text

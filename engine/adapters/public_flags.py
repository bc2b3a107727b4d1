"""Which values of a program's flags and variables may be written down. Any other may be a secret, and is masked.

Only flags that take a value are listed, so a stray word after a switch is masked too.
"""

import re

from llmtop.engine.adapters import ADAPTERS, of_program
from llmtop.engine.adapters.llama_server import BENCH_FLAGS
from llmtop.engine.common.redaction import MASK, redacted

OF_ANY_PROGRAM = BENCH_FLAGS.union(*(adapter.public_flags for adapter in ADAPTERS))

FLAG = re.compile(r"(--[a-z][a-z0-9_.-]{0,60}|-[A-Za-z][a-z0-9-]{0,6})(=.*)?", re.DOTALL)
VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*")
# No secret fits into a small number, or into a word that turns something on or off.
SMALL_VALUE = re.compile(r"-?[0-9]{1,5}(\.[0-9]{1,5})?|on|off|auto|true|false|", re.IGNORECASE)
# These hold a secret or somebody's text, so even a small number is masked.
PRIVATE_NAME = re.compile(
    r"(key|token|password|secret|auth|pin|prompt|prefix|suffix|grammar|schema|kwargs|message|config)$|^-(p|r|j|sys|hft)$",
    re.IGNORECASE,
)
SWITCHES = re.compile(r"--(no-.*|cache-prompt|verbose-prompt|display-prompt|log-prefix)")  # They only look private.
BUILT_IN_TEMPLATE = re.compile(r"[a-z][a-z0-9_.-]{0,23}")  # Any other value of --chat-template is a template's text.


def public_flags_of(program: str) -> frozenset[str]:
    """Give the flags and variables whose values are public in the program of this name."""
    if "llama-bench" in program:
        return BENCH_FLAGS
    adapter = of_program(program)
    return adapter.public_flags if adapter else frozenset()


def is_private(name: str) -> bool:
    """Tell whether a flag or a variable is known to hold a secret or somebody's text."""
    return PRIVATE_NAME.search(name) is not None and not SWITCHES.fullmatch(name)


def is_public(name: str, value: str, public: frozenset[str]) -> bool:
    """Tell whether this value of a flag or a variable may be written down."""
    if name in public or not value:
        return True
    if name == "--chat-template":
        return BUILT_IN_TEMPLATE.fullmatch(value) is not None
    return SMALL_VALUE.fullmatch(value) is not None and not is_private(name)


def public_value(name: str, value: str, public: frozenset[str]) -> str:
    """Give a value as it may be written down."""
    return redacted(value) if is_public(name, value, public) else MASK


def without_private_values(flags: dict[str, str]) -> dict[str, str]:
    """Mask the flags of a recording, whose writer may have kept secrets. It does not say whose flags they are."""
    return {
        name: value if is_public(name, value, OF_ANY_PROGRAM) else MASK
        for name, value in flags.items()
        if FLAG.fullmatch(name) or VARIABLE.fullmatch(name)
    }

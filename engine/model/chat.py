"""Wraps a prompt in the model's chat template, as `apply_chat_template` of `transformers` does.

A template is a stranger's program, so it runs in a sandbox.
"""

import json
import sys
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from datetime import datetime
from types import FrameType
from typing import Any, ClassVar

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llmtop.engine.common.errors import InputError
from llmtop.engine.model.tokenizer import Tokenizer

MAX_TEMPLATE_CHARACTERS = 1 << 18
MAX_ADDED_CHARACTERS = 1 << 20
MAX_INTEGER_BITS = 1 << 14
MAX_RENDER_SECONDS = 2
EXTENSIONS = ("jinja2.ext.loopcontrols", "jinja2.ext.do")  # `do` goes beyond what transformers accepts
# The names by which a template knows further special tokens, and GGUF's names for them (its own spelling).
SPECIAL_TOKENS = {"unk_token": "unknown", "pad_token": "padding", "sep_token": "seperator", "mask_token": "mask"}


class GenerationTag(Extension):
    """`{% generation %}` marks the answer for training; here it only passes its body through."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def is_huge(operator: str, left: Any, right: Any) -> bool:
    """Tell beforehand whether a product or a power would be too large, since nothing can interrupt it."""
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        return bits > MAX_INTEGER_BITS
    for sequence, count in ((left, right), (right, left)):
        if isinstance(sequence, Sized) and isinstance(count, int):
            return len(sequence) * count > MAX_ADDED_CHARACTERS
    return False


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a limit on the size of products and powers."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if is_huge(operator, left, right):
            raise TemplateError("it builds a huge value")
        return super().call_binop(context, operator, left, right)


def raise_exception(message: str) -> None:
    """Let a template refuse a conversation. Templates call this by its name."""
    raise TemplateError(message)


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` escapes HTML. This one has the parameters of that in `transformers`, in their order."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@contextmanager
def bounded(max_characters: int) -> Iterator[None]:
    """Stop template code that runs too long or grows a string past all need. Jinja's sandbox limits neither."""
    deadline = time.monotonic() + MAX_RENDER_SECONDS
    previous = sys.gettrace()

    def watch(_frame: FrameType, event: str, value: Any) -> Any:
        if time.monotonic() > deadline:
            raise TemplateError(f"it ran for more than {MAX_RENDER_SECONDS} s")
        if event == "return" and isinstance(value, str | list) and len(value) > max_characters:
            raise TemplateError("it builds a huge value")
        return watch

    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(previous)


def render(template: str, prompt: str, bos: str, eos: str, **special_tokens: str) -> str:
    """Run a template on a conversation of one message from the user, up to where the answer begins."""
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, *EXTENSIONS])
    sandbox.filters["tojson"] = to_json
    try:
        if len(template) > MAX_TEMPLATE_CHARACTERS:
            raise TemplateError(f"it is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")
        program = sandbox.from_string(template)
        with bounded(2 * len(prompt) + MAX_ADDED_CHARACTERS):
            return program.render(
                messages=[{"role": "user", "content": prompt}],
                tools=None,  # left undefined, these two would pass the test `is not none`
                documents=None,
                add_generation_prompt=True,
                bos_token=bos,
                eos_token=eos,
                raise_exception=raise_exception,
                strftime_now=datetime.now().strftime,
                **special_tokens,
            )
    except Exception as error:  # a template can raise anything
        raise InputError(f"The model's chat template failed: {error}. Pass --raw to do without it.") from None


def encode_chat(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Give the ids of a one-message conversation, or of the bare prompt when the file has no template."""
    template = tokenizer.file.get("tokenizer.chat_template", str, "")
    if not template:
        return tokenizer.encode(prompt)
    bos = "" if tokenizer.bos is None else tokenizer.label(tokenizer.bos)
    eos = "" if tokenizer.eos is None else tokenizer.label(tokenizer.eos)
    special_tokens = {}
    for name, role in SPECIAL_TOKENS.items():
        if (token := tokenizer.named_token(role)) is not None:
            special_tokens[name] = tokenizer.label(token)
    ids = tokenizer.encode_verbatim(render(template, prompt, bos, eos, **special_tokens))
    if tokenizer.adds_bos and tokenizer.bos is not None and ids[:1] != [tokenizer.bos]:
        ids.insert(0, tokenizer.bos)
    return ids

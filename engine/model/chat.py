"""Wraps a prompt in the model's chat template. A template is a stranger's program, so it runs in a sandbox."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from types import FrameType
from typing import Any, ClassVar

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.errors import InputError
from engine.model.tokenizer import Tokenizer

MAX_TEMPLATE_CHARACTERS = 1 << 18
MAX_ADDED_CHARACTERS = 1 << 20
MAX_RENDER_SECONDS = 2


class GenerationTag(Extension):
    """`{% generation %}` marks the answer for training; here it only passes its body through."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, str | list | tuple) else abs(side) for side in (left, right)]
        if operator == "**" or (operator == "*" and sizes[0] * sizes[1] > MAX_ADDED_CHARACTERS):
            raise TemplateError("it builds a huge value")
        return super().call_binop(context, operator, left, right)


def raise_exception(message: str) -> None:
    raise TemplateError(message)


def to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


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


def render(template: str, prompt: str, bos: str, eos: str) -> str:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, "jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = to_json
    try:
        if len(template) > MAX_TEMPLATE_CHARACTERS:
            raise TemplateError(f"it is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")
        program = sandbox.from_string(template)
        with bounded(2 * len(prompt) + MAX_ADDED_CHARACTERS):
            return program.render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                bos_token=bos,
                eos_token=eos,
                raise_exception=raise_exception,
                strftime_now=datetime.now().strftime,
            )
    except Exception as error:  # a template can raise anything
        raise InputError(f"The model's chat template failed: {error}. Pass --raw to do without it.") from None


def encode_chat(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Ids of a one-message conversation, or of the bare prompt when the file has no template."""
    template = tokenizer.file.get("tokenizer.chat_template", str, "")
    if not template:
        return tokenizer.encode(prompt)
    bos, eos = ("" if token is None else tokenizer.label(token) for token in (tokenizer.bos, tokenizer.eos))
    ids = tokenizer.encode_verbatim(render(template, prompt, bos, eos))
    if tokenizer.adds_bos and tokenizer.bos is not None and ids[:1] != [tokenizer.bos]:
        ids.insert(0, tokenizer.bos)
    return ids

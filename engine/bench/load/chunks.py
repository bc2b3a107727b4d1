"""Reads the lines of a streamed answer: OpenAI's server-sent events, and Ollama's JSON lines."""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=0, le=1 << 40)]
# Why a whole answer ends, in the words of OpenAI and Ollama, and then in those of TGI and of gateways.
GOOD_ENDINGS = (
    "stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "max_tokens",
)  # fmt: skip
ENDINGS_AT_THE_LIMIT = ("length", "max_tokens")


class Delta(Struct):
    """What a chunk adds to the answer. Servers have three names for reasoning."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[Any] | None = None

    @property
    def text(self) -> str:
        return self.content or self.reasoning_content or self.reasoning or self.thinking or ""

    @property
    def holds_a_token(self) -> bool:
        return bool(self.text or self.tool_calls)


class Choice(Struct):
    """One of the answers in a chunk of OpenAI's API. llmtop asks for only one."""

    delta: Delta = field(default_factory=Delta)
    finish_reason: str | None = None


class PromptDetails(Struct):
    """How many of a prompt's tokens came from the server's cache."""

    cached_tokens: Count | None = None


class Usage(Struct):
    """The server's own counts. Its completion tokens include those of reasoning."""

    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None


class Timings(Struct):
    """The server's own clock and counts, under llama-server's names."""

    cache_n: Count | None = None
    prompt_n: Count | None = None
    prompt_ms: float | None = None
    predicted_n: Count | None = None
    predicted_ms: float | None = None


class Line(Struct):
    """One line of a stream as it is sent, with the fields of both APIs."""

    error: Any = None
    choices: list[Choice] | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    message: Delta | None = None  # This and the following are Ollama's.
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: Count | None = None
    prompt_eval_duration: Count | None = None
    eval_count: Count | None = None
    eval_duration: int | None = None


class Chunk(NamedTuple):
    """One line, in the same terms for both APIs."""

    holds_a_token: bool = False
    is_last: bool = False  # it says that the answer is whole
    usage: Usage | None = None
    timings: Timings | None = None
    error: str | None = None
    ending: str | None = None  # why the server ended the answer
    text: str = ""


decode_line = msgspec.json.Decoder(Line).decode


def error_text(error: Any) -> str:
    """Give the message of an error, which is a string or an object with one."""
    return str(error.get("message", error) if isinstance(error, dict) else error)


def refusal_text(body: bytes) -> str | None:
    """Give the message in the body of a refusal. Servers put it under one of three names."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return None
    error = fields.get("error") or fields.get("message") or fields.get("detail")
    return error_text(error) if error else None


def read_chunk(line: bytes) -> Chunk | None:
    """Parse one line of a stream.

    Give None for a line that carries nothing, such as a comment. Raise a ValueError for one that is no JSON.
    """
    line = line.strip()
    if line.startswith(b"error:"):  # Older llama-servers send their errors under this name.
        return Chunk(error=line.removeprefix(b"error:").decode(errors="replace").strip())
    payload = line.removeprefix(b"data:").lstrip()
    if payload == b"[DONE]":
        return Chunk(is_last=True)
    if not payload or line.startswith((b":", b"event:", b"id:", b"retry:")):
        return None
    fields = decode_line(payload)
    if fields.error:
        return Chunk(error=error_text(fields.error))
    if fields.message is not None or fields.done:
        return ollama_chunk(fields)
    choices = fields.choices or []
    reasons = (choice.finish_reason for choice in choices)
    ending = next((reason for reason in reasons if reason and reason != "null"), None)  # KoboldCpp writes it as text.
    return Chunk(
        holds_a_token=any(choice.delta.holds_a_token for choice in choices),
        is_last=ending is not None,
        usage=fields.usage,
        timings=fields.timings,
        ending=ending,
        text=choices[0].delta.text if choices else "",
    )


def ollama_chunk(fields: Line) -> Chunk:
    """Translate a line of Ollama's own API. Only its last line has counts."""
    holds_a_token = fields.message is not None and fields.message.holds_a_token
    if not fields.done:
        return Chunk(holds_a_token, text=fields.message.text if fields.message else "")
    # Ollama leaves zeros out. Its count of prompt tokens includes the cached ones, while its duration does not.
    usage = Usage(prompt_tokens=fields.prompt_eval_count or 0, completion_tokens=fields.eval_count or 0)
    timings = Timings(
        prompt_ms=(fields.prompt_eval_duration or 0) / 1e6, predicted_ms=(fields.eval_duration or 0) / 1e6
    )
    return Chunk(holds_a_token, is_last=True, usage=usage, timings=timings, ending=fields.done_reason)

"""Totals of all requests of a watch, which outlast the requests that the history remembers."""

from dataclasses import dataclass

from llmtop.engine.analysis.wording import counted
from llmtop.engine.records.requests import Request
from llmtop.tui.text import figure


@dataclass
class Tally:
    """Sums up the requests that have ended, for the line that stays in the terminal after a watch."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    timed_tokens: int = 0  # those after each request's first, whose time belongs to the prompt
    decode_ms: float = 0.0  # that the timed tokens took

    def add(self, request: Request) -> None:
        """Count a request, if it has ended."""
        if request.ended_ns is None:
            return
        self.requests += 1
        self.prompt_tokens += request.prompt_tokens or 0
        self.cached_tokens += request.cached_tokens or 0
        self.generated_tokens += request.generated_tokens
        if request.tpot_ms is not None:
            after_the_first = request.generated_tokens - 1
            self.timed_tokens += after_the_first
            self.decode_ms += request.tpot_ms * after_the_first

    def describe(self) -> str:
        """Give the totals in words, without those that are not known."""
        if not self.requests:
            return "no request was completed"
        parts = [counted(self.requests, "request")]
        if self.prompt_tokens:
            cached = f" ({self.cached_tokens:,} cached)" if self.cached_tokens else ""
            parts.append(counted(self.prompt_tokens, "prompt token") + cached)
        generated = counted(self.generated_tokens, "output token")
        if self.decode_ms:
            tok_s = self.timed_tokens / self.decode_ms * 1000
            generated += f" at {figure(tok_s, 'tok/s')} per request"
        return ", ".join([*parts, generated])

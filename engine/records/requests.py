"""One request to a server, from which latency and throughput come. It holds counts and times, and never text."""

from msgspec import Struct
from msgspec.structs import replace

from llmtop.engine.records.stages import Count
from llmtop.engine.records.waits import Booked, Miss, Repeat


class Request(Struct, tag_field="kind", tag="request", omit_defaults=True, kw_only=True, gc=False):
    """A request may be published several times as it advances. The last record with its id stands."""

    id: Count
    model: Count = 0
    slot: Count | None = None
    arrived_ns: Count  # or, where that could not be seen, when its work began
    started_ns: Count | None = None  # when its work began; None if its arrival could not be seen
    first_token_ns: Count | None = None
    ended_ns: Count | None = None  # when it gave its last token; None while it is being served
    prompt_tokens: Count | None = None  # with the cached ones
    cached_tokens: Count | None = None
    unread_tokens: Count = 0  # of its prompt, if it ended before all was computed; they are not in `prompt_tokens`
    first_message_tokens: Count | None = None  # if other messages follow, as they do after a system prompt
    generated_tokens: Count = 0
    drafted_tokens: Count = 0
    accepted_tokens: Count = 0  # of the drafted ones
    is_polled: bool = False  # Its times are those of the polls that saw it, which are too coarse for a TTFT.
    polled_tpot_ms: float | None = None  # between the first and the last poll that saw it generate
    heavy_sampling: tuple[str, ...] = ()  # its settings that make each sample expensive, such as "top_k 0"
    failed: bool = False  # The server gave it up.
    booked: Booked | None = None
    repeats: tuple[Repeat, ...] | None = None  # None if its prompt's tokens could not be seen
    miss: Miss | None = None

    @property
    def sent_tokens(self) -> int:
        """The length of the whole prompt, as far as it is known."""
        return (self.prompt_tokens or 0) + self.unread_tokens

    @property
    def began_ns(self) -> int:
        """The time at which it got its slot."""
        return self.arrived_ns if self.started_ns is None else self.started_ns

    @property
    def at_ns(self) -> int:
        """The time of the last event that this record tells of."""
        return self.ended_ns or self.first_token_ns or self.began_ns

    def as_of(self, now_ns: int) -> "Request":
        """Leave out the events that came after a moment. The counts stay, since their times are not known."""
        if self.at_ns <= now_ns:
            return self
        has_begun = self.first_token_ns is not None and self.first_token_ns <= now_ns
        return replace(self, first_token_ns=self.first_token_ns if has_begun else None, ended_ns=None)

    @property
    def ttft_ms(self) -> float | None:
        """The time to the first token. llama-bench generates without a prompt, and then has none."""
        if self.first_token_ns is None or self.is_polled or self.prompt_tokens == 0:
            return None
        return (self.first_token_ns - self.arrived_ns) / 1e6

    @property
    def tpot_ms(self) -> float | None:
        """The time per output token: (last token − first token) ÷ (tokens − 1)."""
        if self.is_polled:
            return self.polled_tpot_ms
        if self.first_token_ns is None or self.ended_ns is None or self.generated_tokens < 2:
            return None
        return (self.ended_ns - self.first_token_ns) / (self.generated_tokens - 1) / 1e6

"""What one request asks for, and how that is put into the body of OpenAI's API or of Ollama's."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

# Ollama's own API has these fields of OpenAI's and llama-server's among its options.
OLLAMA_OPTIONS = (
    "temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "stop", "frequency_penalty", "presence_penalty",
    "repeat_penalty", "repeat_last_n",
)  # fmt: skip
OLLAMA_FIELDS = ("tools", "format", "options", "think", "keep_alive", "logprobs", "top_logprobs", "truncate", "shift")
SET_BY_LLMTOP = ("model", "stream", "stream_options")  # The report names the model, and needs a stream with counts.


class Job(NamedTuple):
    """What one request asks for."""

    messages: list[dict[str, Any]]
    tokens: int
    fields: Mapping[str, Any] = MappingProxyType({})  # the others of a line of the user's own prompts
    keeps_answer: bool = False  # because a later prompt holds it

    @property
    def words(self) -> int:
        """The words of the messages' text, which no tokenizer makes much fewer tokens of."""
        contents = [message.get("content") for message in self.messages]
        return sum(len(content.split()) for content in contents if isinstance(content, str))

    def for_openai(self) -> dict[str, Any]:
        """Give the job's part of a body in OpenAI's API, which has two names for the length of the answer."""
        length = {} if "max_completion_tokens" in self.fields else {"max_tokens": self.tokens}
        return {"messages": self.messages, **length, **self.fields}

    def for_ollama(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Give the job's part of a body in Ollama's own API. The job's options win over these."""
        fields = dict(self.fields)
        sampling = {name: fields.pop(name) for name in OLLAMA_OPTIONS if name in fields}
        if isinstance(sampling.get("stop"), str):
            sampling["stop"] = [sampling["stop"]]
        all_options = {**options, "num_predict": self.tokens, **sampling, **(fields.get("options") or {})}
        return {"messages": self.messages, **fields, "options": all_options}

    def unknown_to_ollama(self) -> set[str]:
        """Name the fields that Ollama's own API would pass over without a word."""
        return set(self.fields) - {*OLLAMA_OPTIONS, *OLLAMA_FIELDS, *SET_BY_LLMTOP, "max_completion_tokens", "n"}

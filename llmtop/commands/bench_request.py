"""What `bench` was asked to compare, on the command line or from Python."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llmtop.engine.bench.axes import Value
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import DEFAULT_BENCH_BUDGET, DEFAULT_BENCH_TIMEOUT
from llmtop.options.table import Option
from llmtop.options.traffic import TrafficOptions
from llmtop.options.values import MOST_SECONDS, PATH, SERVER_URL, ListOf, Number
from llmtop.requests import RunOptions

BENCH_OPTIONS = {
    "binaries": Option("--llama-bench", ListOf(PATH, unique=False), "PATH,...", "Binaries to run."),
    "ollama_models": Option("--ollama-model", ListOf(str), "NAME,...", "Of a running Ollama."),
    "served_models": Option("--served-model", ListOf(str, unique=False), "NAME,...", "Of a URL."),
    "timeout": Option(
        "--timeout", Number(0.01, MOST_SECONDS), "SECONDS", f"For a run or turn. Default: {DEFAULT_BENCH_TIMEOUT}."
    ),
    "budget": Option(
        "--budget", Number(0, MOST_SECONDS), "SECONDS", f"For rounds against noise. Default: {DEFAULT_BENCH_BUDGET}."
    ),
    "quality": Option("--quality", None, "", "Add KL divergence and top-token agreement."),
    "reference": Option("--reference", PATH, "MODEL", "For --quality. Default: the most precise file."),
}


class Comparison(NamedTuple):
    """Each field means what the option of `llmtop bench` does."""

    models: Sequence[str]  # or URLs
    axes: Mapping[str, Sequence[Value]]  # the lists that were given, by the name of the option
    run: RunOptions  # what all cells have in common
    traffic: TrafficOptions = TrafficOptions()
    threshold: float | None = None  # the slowdown that fails the gate, as a share; None for no gate
    api_key: str | Sequence[str | None] | None = None  # one, or one for each URL
    binaries: Sequence[str] = ()
    ollama_models: Sequence[str] = ()
    served_models: Sequence[str] = ()
    timeout: float = DEFAULT_BENCH_TIMEOUT
    budget: float | None = None
    quality: bool = False
    reference: str | None = None

    def is_of_servers(self) -> bool:
        """Tell whether servers or models were given, and refuse the options that only the others have."""
        urls = [name for name in self.models if SERVER_URL.match(name)]
        has_model_options = self.binaries or self.ollama_models or self.quality or self.reference
        if urls and (len(urls) < len(self.models) or has_model_options):
            raise InputError("A server is compared only with other servers. Give URLs alone, or no URL.")
        flags = self.traffic.given_flags
        if self.served_models:
            flags.append("--served-model")
        if self.api_key:
            flags.append("--api-key")
        if self.run.record:
            flags.append("--record")
        if flags and not urls:
            raise InputError(f"{flags[0]} is for a server. Give its URL, or leave that out.")
        if not self.models and (self.binaries or not self.ollama_models):  # Only Ollama brings models of its own.
            raise InputError("Give at least one model: a GGUF file, or `demo`.")
        return bool(urls)

"""`llmtop.tune` searches a llama-server's flags from Python."""

from collections.abc import Mapping, Sequence

from msgspec.structs import asdict

from llmtop.api.outcomes import Tuning
from llmtop.commands.tune import DEFAULT_BUDGET, SEARCH_OPTIONS, Search
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.options.keywords import Command, checked, words_of
from llmtop.options.traffic import TRAFFIC_OPTIONS, TrafficOptions
from llmtop.requests import FilePath, parse_run_options

__all__ = ["Tuning", "tune"]


def tune(
    command: Command,
    *,
    objective: str | None = None,
    budget: float = DEFAULT_BUDGET,
    tries: Mapping[str, Sequence[str | int]] | None = None,
    keep: Sequence[str] = (),
    share_cores: bool = False,
    concurrency: int | None = None,
    rate: float | None = None,
    requests: int | None = None,
    prompts: FilePath | None = None,
    like: FilePath | None = None,
    max_ttft: float | None = None,
    max_tpot: float | None = None,
    prompt_tokens: int | str | None = None,
    tokens: int | str | None = None,
    depth: int | str | None = None,
) -> Tuning:
    """Search a llama-server's flags for a faster command. Each trial starts a server on a free loopback port.

    Args:
        command: The server's words, such as `["llama-server", "-m", "model.gguf"]`.
        objective: What to make faster: "decode", "prefill", "throughput" or "wait". It is the flag `--for`. The
            default is "decode", or "wait" with `like`.
        budget: The seconds that the search may take.
        tries: More values to search, by flag, such as `{"-ctk": ["q8_0", "f16"]}`. It is the flag `--try`.
        keep: The flags to leave as they are, such as `["-t"]`.
        share_cores: Whether to start although a running server uses the same cores. It should stay idle.
        concurrency: The number of clients that each wait for their answer.
        rate: Requests a second, in place of `concurrency`.
        requests: The number of requests in each round.
        prompts: A JSON Lines file of your own prompts.
        like: A recording, whose traffic is sent with made-up words. `concurrency` then multiplies it.
        max_ttft: The longest time to the first token that is good, in milliseconds.
        max_tpot: The longest time per output token that is good, in milliseconds.
        prompt_tokens: The length of each prompt. The default depends on the objective.
        tokens: The length of each answer. The default depends on the objective.
        depth: The tokens in the context before each prompt.

    Returns:
        A `Tuning`. Its `best.command` is the command to use, and `verdict` says whether that is faster. After a
        KeyboardInterrupt it holds the trials so far, and `interrupted` is set.

    Raises:
        InputError: The command is no llama-server's, an argument cannot be used, or a running server needs the
            same memory or cores.
    """
    keywords = dict(locals())
    if isinstance(keep, str) or any(isinstance(values, str | int) or not values for values in (tries or {}).values()):
        raise InputError("keep and each value of tries are lists, as in keep=['-t'] and tries={'-ctk': ['q8_0']}.")
    search = Search(**checked(SEARCH_OPTIONS, **keywords))
    traffic = TrafficOptions(**checked(TRAFFIC_OPTIONS, **keywords))
    load = parse_run_options({"prompt_tokens": prompt_tokens, "tokens": tokens, "depth": depth}).load
    tried = {flag: [str(value) for value in values] for flag, values in (tries or {}).items()}
    return Tuning(**asdict(search.run(words_of(command), tried, tuple(keep), traffic, load, silent)))

"""`llmtop.verify` compares the logits of two engines or files from Python."""

import os
from typing import Unpack

from msgspec.structs import asdict

from llmtop.api.outcomes import Verification
from llmtop.commands.verify import TOLERANCE_OPTIONS, Tolerances, compare_outputs
from llmtop.engine.common.progress import silent
from llmtop.options.keywords import check_names, checked
from llmtop.options.table import ENGINE
from llmtop.requests import PROMPT_OPTIONS, FilePath, Options, parse_run_options

__all__ = ["Verification", "verify"]


def verify(
    model: FilePath,
    against: FilePath = "reference",
    *,
    max_kl: float | None = None,
    tie: float | None = None,
    max_error: float | None = None,
    **options: Unpack[Options],
) -> Verification:
    """Compare a model's logits with those of another engine or file, and find where they diverge.

    Args:
        model: A GGUF file, a Hugging Face repository or folder, "ollama:NAME" or "demo".
        against: "reference" for the plain numpy kernels, "llama.cpp", another model, or a JSON file of logits.
        max_kl: The mean KL divergence that passes, in nats. The default depends on the weight types.
        tie: How close two top logits must be for their tokens to swap without a failure.
        max_error: The relative error of a stage that still counts as noise, as a share.
        **options: The engine's options, such as `engine` and `threads`, and one of `prompt`, `ids` and `prompt_tokens`.

    Returns:
        A `Verification`. A disagreement raises nothing: read `passed`, `kl_mean` and `first_divergence`.

    Raises:
        InputError: A file cannot be opened, or an argument cannot be used.
        EngineError: An engine failed.
    """
    check_names(options, (*ENGINE, *PROMPT_OPTIONS, "raw"))
    tolerances = Tolerances(**checked(TOLERANCE_OPTIONS, max_kl=max_kl, tie=tie, max_error=max_error))
    result = compare_outputs(os.fspath(model), os.fspath(against), parse_run_options(options), tolerances, silent)
    return Verification(**asdict(result))

"""Picks the next token. As in llama.cpp, top-k comes first, then top-p, then the temperature."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.common.settings import Sampling
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.model.file import ModelFile


def suppressed_tokens(file: ModelFile) -> list[int]:
    """Return the tokens that the file forbids. As in llama.cpp, ids outside the vocabulary are left out."""
    listed = file.numbers("tokenizer.ggml.suppress_tokens", 0)
    if listed is None:
        return []
    return [int(token) for token in listed if 0 <= token < file.vocabulary_size]


def nucleus(logits: NDArray[np.float64], top_p: float) -> NDArray[np.intp]:
    """Give the indices of the fewest tokens whose probabilities add up to `top_p`. The largest logit must be 0."""
    probabilities = np.exp(logits)
    probabilities /= probabilities.sum()
    # Tokens below this probability cannot add up to 1 - p, so they need no sorting.
    floor = min((1 - top_p) / len(logits), probabilities.max())
    likely = np.flatnonzero(probabilities >= floor)
    likely = likely[np.argsort(-probabilities[likely], kind="stable")]
    last_needed = np.searchsorted(probabilities[likely].cumsum(), top_p)
    return likely[: last_needed + 1]


class Sampler:
    """Draws a token from logits, and never one of the `suppressed` tokens."""

    def __init__(self, sampling: Sampling, suppressed: Sequence[int] = ()) -> None:
        self.sampling = sampling
        self.suppressed = np.array(suppressed, np.intp)
        self.random = np.random.default_rng(sampling.seed) if sampling.temperature else None

    def __call__(self, logits: Floats) -> int:
        """Pick a token. At a temperature of 0, or if the logits are broken, it is the one with the largest logit."""
        if len(self.suppressed):
            logits = logits.copy()  # the caller goes on to show the model's own probabilities
            logits[self.suppressed] = -np.inf
        best = int(logits.argmax())
        if self.random is None or not np.isfinite(logits[best]):
            return best

        top_k = self.sampling.top_k
        ids = np.argpartition(logits, -top_k)[-top_k:] if 0 < top_k < len(logits) else np.arange(len(logits))
        shifted = logits[ids].astype(np.float64) - logits[best]  # so that no exponential overflows
        if self.sampling.top_p < 1:
            kept = nucleus(shifted, self.sampling.top_p)
            ids = ids[kept]
            shifted = shifted[kept]

        with np.errstate(over="ignore"):
            cumulative = np.exp(shifted / self.sampling.temperature).cumsum()
        draw = self.random.random() * cumulative[-1]
        return int(ids[np.searchsorted(cumulative, draw, side="right")])

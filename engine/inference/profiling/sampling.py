"""Picks the next token. As in llama.cpp, top-k comes first, then top-p, then the temperature."""

from collections.abc import Sequence

import numpy as np

from engine.inference.kernels.arrays import Floats
from engine.model.file import ModelFile
from engine.settings import Sampling


def suppressed_tokens(file: ModelFile) -> list[int]:
    """Return the tokens that the file forbids. As in llama.cpp, ids outside the vocabulary are left out."""
    listed = file.numbers("tokenizer.ggml.suppress_tokens", 0)
    if listed is None:
        return []
    return [int(token) for token in listed if 0 <= token < file.vocabulary_size]


class Sampler:
    """Draws a token from logits, and never one of the `suppressed` tokens."""

    def __init__(self, sampling: Sampling, suppressed: Sequence[int] = ()) -> None:
        self.sampling = sampling
        self.suppressed = np.array(suppressed, np.intp)
        self.random = np.random.default_rng(sampling.seed) if sampling.temperature else None

    def __call__(self, logits: Floats) -> int:
        if len(self.suppressed):
            logits = logits.copy()  # the caller goes on to show the model's own probabilities
            logits[self.suppressed] = -np.inf
        best = int(logits.argmax())
        top_k = self.sampling.top_k
        top_p = self.sampling.top_p
        if self.random is None or not np.isfinite(logits[best]):
            return best
        ids = np.argpartition(logits, -top_k)[-top_k:] if 0 < top_k < len(logits) else np.arange(len(logits))
        shifted = logits[ids].astype(np.float64) - logits[best]
        if top_p < 1:
            chances = np.exp(shifted)
            chances /= chances.sum()
            # Tokens below this chance cannot add up to 1 - p, so they need no sorting.
            likely = np.flatnonzero(chances >= min((1 - top_p) / len(ids), chances.max()))
            likely = likely[np.argsort(-chances[likely], kind="stable")]
            kept = likely[: np.searchsorted(chances[likely].cumsum(), top_p) + 1]
            ids, shifted = ids[kept], shifted[kept]
        with np.errstate(over="ignore"):
            cumulative = np.exp(shifted / self.sampling.temperature).cumsum()
        return int(ids[np.searchsorted(cumulative, self.random.random() * cumulative[-1], side="right")])

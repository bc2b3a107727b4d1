"""A running Ollama as a peer. It is only asked to describe and to generate, which changes nothing in its store.

A model is measured as it is loaded, or else as its Modelfile and the server configure it. A request sets the number of
tokens, and besides that only the options that the user gave.
"""

import hashlib
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path

from llmtop.engine.analysis.totals import ratio
from llmtop.engine.bench.axes import OLLAMA, SHARED_AXES, Value
from llmtop.engine.bench.cells import Cell, Effective, Sample
from llmtop.engine.bench.ollama_api import Answer, LoadedModel, OllamaApi, Reply, whole_parameters
from llmtop.engine.bench.ollama_loan import Loan
from llmtop.engine.bench.text import SAMPLE_TEXT
from llmtop.engine.common.errors import EngineError
from llmtop.engine.common.progress import Progress

WARMUPS = 2
ATTEMPTS = 4  # at an answer that does not end early
WORDS = sorted(set(re.findall(r"\b[a-z]{2,5}\b", SAMPLE_TEXT)))  # short ones, mostly one token each
CONTINUATION = "count: 1, 2, 3, 4,"  # Ollama stops at an end token, so the prompt invites a long answer


@cache
def file_digest(path: str) -> str:
    """Returns a file's SHA-256, by which Ollama names its copy."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_what_cannot_be_set(cell: Cell) -> None:
    """Raises an error if the user gave a value for which Ollama has no option."""
    load = cell.request.load
    unsupported = [axis for axis in SHARED_AXES if axis.place == "settings" and OLLAMA not in axis.spellings]
    if load.audio or load.depth or any(cell.was_given(axis) for axis in unsupported):
        raise EngineError("Ollama's API cannot set a depth, audio, flash attention or a cache type. Leave those out.")


def given_options(cell: Cell) -> dict[str, Value]:
    """Returns the options that the user gave, under Ollama's names."""
    context = cell.request.settings.context
    return cell.peer_options() | ({"num_ctx": context} if context else {})


@contextmanager
def borrowed_models(cells: Sequence[Cell], timeout: float, warnings: list[str]) -> Iterator[None]:
    """Has Ollama's cells use the models that are loaded as they are, and hands those back at the end."""
    loans: dict[str, Loan] = {}
    with ExitStack() as clients:
        for cell in cells:
            if cell.engine != OLLAMA:
                continue
            try:
                if cell.program not in loans:
                    loans[cell.program] = Loan(clients.enter_context(closing(OllamaApi(timeout))), cell.program)
                cell.loaded_options = loans[cell.program].options
            except EngineError as error:
                cell.error = str(error)
        try:
            yield
        finally:
            for name, loan in loans.items():
                was_given_options = any(given_options(cell) for cell in cells if cell.program == name)
                warnings += loan.hand_back(was_given_options=was_given_options)


class Ollama:
    """Measures a cell through the API of a running Ollama."""

    def __init__(self, cell: Cell, progress: Progress, timeout: float) -> None:
        refuse_what_cannot_be_set(cell)
        self.cell = cell
        self.first_words = random.sample(WORDS, len(WORDS))
        self.prompt_words = cell.request.load.prompt_tokens or 1
        self.options: dict[str, Value] = {**cell.loaded_options, **given_options(cell)}
        self.api = OllamaApi(timeout)
        try:
            self.prepare(progress)
        except BaseException:
            self.close()
            raise

    def prepare(self, progress: Progress) -> None:
        """Loads and warms up the model, and notes in the cell what it is and how it runs."""
        cell = self.cell
        cell.version = f"Ollama {self.api.call('version').answer.version}"
        cell.includes = "its own counters, with sampling, on a new text for each run; first token as its client sees it"
        shown = self.api.call("show", {"model": cell.program}).answer
        cell.effective = self.effective_settings(shown, LoadedModel())  # so that a failed cell has them too

        wanted_tokens = cell.request.load.prompt_tokens or 1
        for _ in range(WARMUPS):  # these also find how many words make the wanted tokens
            surplus = self.generate(tokens=2).answer.prompt_eval_count - wanted_tokens
            self.prompt_words = max(1, self.prompt_words - surplus)

        loaded = self.api.loaded_model(cell.program)
        cell.effective = self.effective_settings(shown, loaded)
        positions = wanted_tokens + (cell.request.load.tokens or 1)
        if 0 < loaded.context_length < positions:  # Ollama would cut the prompt without a word
            raise EngineError(
                f"The load needs {positions:,} positions, and Ollama gives this model {loaded.context_length:,}. "
                "Raise -c, or lower --prompt-tokens and -n."
            )

        progress("Comparing Ollama's weights", 0, 0)
        blob = re.search(r"^FROM .*sha256[-:](\w{64})", shown.modelfile, re.MULTILINE)
        cell.same_weights = blob[1] == file_digest(cell.model.path) if blob and cell.model else None

    def effective_settings(self, shown: Answer, loaded: LoadedModel) -> Effective:
        """Returns the settings that are known. A request's options win over the Modelfile's."""
        values = whole_parameters(shown.parameters)
        values |= {name: value for name, value in self.options.items() if isinstance(value, int)}
        gpu_layers = values.get("num_gpu")
        if loaded.size and not loaded.size_vram:
            gpu_layers = 0
        return Effective(
            threads=values.get("num_thread") or None,
            context=loaded.context_length or values.get("num_ctx"),
            batch=values.get("num_batch"),
            gpu_layers=gpu_layers,
            device=f"{loaded.size_vram / loaded.size:.0%} of its memory on a GPU" if loaded.size else None,
        )

    def generate(self, tokens: int) -> Reply:
        """Generates from a new prompt. Ollama counts a cached prefix and does not time it, so none begin alike."""
        self.first_words.append(self.first_words.pop(0))
        prompt = " ".join([self.first_words[0], *random.choices(WORDS, k=self.prompt_words - 1), CONTINUATION])
        options = self.options | {"num_predict": tokens}
        return self.api.call(
            "generate", {"model": self.cell.program, "prompt": prompt, "raw": True, "options": options}
        )

    def run(self) -> Sample:
        """Runs the cell's load once, and again if the model ends its answer before half of the tokens."""
        self.api.renew_deadline()
        wanted = self.cell.request.load.tokens or 1
        for _ in range(ATTEMPTS):
            answer, first_seconds = self.generate(wanted)
            if 2 * answer.eval_count >= wanted:
                break
        if not answer.done or not answer.eval_duration:
            raise EngineError("Ollama's answer has no decode counters. Try another model.")
        processed = answer.prompt_eval_count - answer.prompt_eval_cached_count
        return Sample(
            decode_tok_s=ratio(answer.eval_count, answer.eval_duration, 1e9),
            prefill_tok_s=ratio(processed, answer.prompt_eval_duration, 1e9),
            ttft_ms=1000 * first_seconds,
        )

    def close(self) -> None:
        """Closes the connection. The server unloads the model when it sees fit."""
        self.api.close()

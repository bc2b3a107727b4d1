"""The loop for speech: each window of sound is encoded, and then transcribed."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter_ns
from typing import cast

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.common.errors import InputError
from llmtop.engine.inference.backends.interface import AudioBackend, Backend
from llmtop.engine.inference.profiling.audio import windows
from llmtop.engine.inference.profiling.loop import WARMUP_TOKENS, Loop
from llmtop.engine.inference.profiling.sampling import Sampler
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.mel import SAMPLE_RATE
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.tokenizer import Tokenizer
from llmtop.engine.records.steps import Step

STEPS_BEFORE_DECODE = 3  # mel, encode and prefill
SPARE_POSITIONS = 2  # for a language that is detected, and one token of text


def listed_tokens(file: ModelFile, key: str) -> NDArray[np.int_]:
    """Give the ids that the file lists under a key, without any that lie outside the vocabulary."""
    listed = file.numbers(key, 0)
    if listed is None:
        return np.zeros(0, int)
    return np.intersect1d(listed, np.arange(file.vocabulary_size)).astype(int)


class ControlTokens:
    """Whisper's control tokens. Their ids follow those of text, beginning with `end`.

    The decoder's prompt is `start`, then the language if the model has several, and then the `task`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        file = tokenizer.file
        try:
            self.end = tokenizer.ids[b"<|endoftext|>"]
            self.start = tokenizer.ids[b"<|startoftranscript|>"]
            translate = tokenizer.ids[b"<|translate|>"]
            transcribe = tokenizer.ids[b"<|transcribe|>"]
            no_timestamps = tokenizer.ids[b"<|notimestamps|>"]
        except KeyError:
            raise InputError(f"{file.path} lacks Whisper's tokens. Convert a folder that has tokenizer.json.") from None
        language_tokens = range(self.start + 1, translate) if file.get(".multilingual", bool, True) else ()
        self.languages = {tokenizer.label(token).strip("<|>"): token for token in language_tokens}
        self.task = [transcribe, no_timestamps] if self.languages else [no_timestamps]
        self.suppressed = listed_tokens(file, ".suppress_tokens")
        self.suppressed_at_first = listed_tokens(file, ".begin_suppress_tokens")

    def language(self, code: str | None) -> list[int] | None:
        """Give a language's part of the prompt, which is empty for an English-only model. None means "detect it"."""
        if code is None:
            return None if self.languages else []
        without_region = code.lower().replace("_", "-").partition("-")[0]
        known = self.languages or ["en"]
        if without_region not in known:
            raise InputError(f"This model knows no language '{code}'. Choose from {', '.join(sorted(known))}.")
        return [self.languages[without_region]] if self.languages else []

    def sample(self, sampler: Sampler, logits: Floats, *, is_first: bool) -> int:
        """Draw a token that Whisper allows here. The logits of the others are overwritten."""
        logits[self.suppressed] = -np.inf
        if is_first:
            logits[self.suppressed_at_first] = -np.inf
        return sampler(logits)


def hear_first_window(backend: Backend, audio: str) -> None:
    """Encode the start of an audio file, so that the decoder has something to attend to."""
    audio_backend = cast(AudioBackend, backend)
    audio_backend.spectrogram(next(windows(audio)))
    audio_backend.encode()


class SpeechLoop(Loop):
    """A loop in which each run transcribes one audio file."""

    def read_prompt(self) -> list[int]:
        """Give the control tokens that ask for a transcript."""
        load = self.load
        if load.depth or any(prompt is not None for prompt in (load.prompt, load.ids, load.prompt_tokens)):
            raise InputError("Speech takes no prompt and no --depth. Give --audio alone.")
        self.controls = ControlTokens(self.tokenizer)
        self.language = self.controls.language(load.language)
        return [self.controls.start, *(self.language or ()), *self.controls.task]

    def positions_needed(self) -> int:
        return len(self.ids) + SPARE_POSITIONS

    def set_prompt(self, prompt: str) -> None:
        raise InputError("A speech model takes no prompt. Start it again with another --audio.")

    def transcribe(self) -> Iterator[Step]:
        """Yield the steps of the whole file. The language is detected once, in the first window."""
        controls = self.controls
        stepper = self.stepper
        sampler = self.sampler()
        language = self.language
        sound = windows(self.load.audio or "")
        while mel_step := self.next_spectrogram(sound):
            yield mel_step
            yield self.encode()
            self.backend.restore(self.start)
            if language is None:
                yield from stepper.prefill([controls.start], "prefill")
                language = [max(controls.languages.values(), key=stepper.logits.item)]
                prompt = [*language, *controls.task]
            else:
                prompt = [controls.start, *language, *controls.task]
            yield from stepper.prefill(prompt, "prefill")
            yield from self.decode_window(sampler)

    def next_spectrogram(self, sound: Iterator[Floats]) -> Step | None:
        """Take the phase `mel`, which includes reading the file. Give None after the last window."""
        backend = cast(AudioBackend, self.backend)
        traced = self.stepper.is_traced(self.stepper.run, first=True)
        start = perf_counter_ns()
        samples = next(sound, None)
        if samples is None:
            return None
        rows = backend.spectrogram(samples, traced=traced)
        step = self.stepper.finish("mel", start, position=0, tokens=rows, traced=traced)
        step.audio_s = len(samples) / SAMPLE_RATE
        step.prompt = Path(self.load.audio or "").name.encode(errors="replace").decode()
        return step

    def encode(self) -> Step:
        """Run the encoder on the last spectrogram."""
        backend = cast(AudioBackend, self.backend)
        traced = self.stepper.is_traced(self.stepper.run, first=True)
        start = perf_counter_ns()
        rows = backend.encode(traced=traced)
        return self.stepper.finish("encode", start, position=0, tokens=rows, traced=traced)

    def decode_window(self, sampler: Sampler) -> Iterator[Step]:
        """Decode up to the end token. A decoder that repeats itself stops with the context, or after -n tokens."""
        max_tokens = self.backend.settings.context - self.backend.position
        if self.load.tokens is not None:
            max_tokens = min(max_tokens, self.load.tokens)
        for number in range(max_tokens):
            step = self.stepper.decode(partial(self.controls.sample, sampler, is_first=number == 0))
            is_control = (step.token or 0) >= self.controls.end
            if is_control:
                step.text = ""
            yield step
            if step.token == self.controls.end:
                return

    def warm_up(self, ids: list[int]) -> Iterator[Step]:
        """Transcribe the start of the audio. Speech has no prompt, so `ids` is not used."""
        for step in islice(self.transcribe(), STEPS_BEFORE_DECODE + WARMUP_TOKENS):
            step.phase = "warmup"
            step.audio_s = None
            step.stage_ns = None
            step.prompt = None
            yield step

    def run(self) -> Iterator[Step]:
        self.stepper.run = next(self.runs)
        for step in self.transcribe():
            yield self.metered(step, closely=step.phase == "encode" or step.token == self.controls.end)
